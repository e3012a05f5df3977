"""Each rule of the engine on halves whose trained values have moved, against plain JAX."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff.test_differentiate import IDS, LOOKUPS, along, assert_close, cut, normal, run
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import unifreeze
from unifreeze.autodiff import jaxprs
from unifreeze.planning.halves import Around
from unifreeze.regions.grid import as_mask
from unifreeze.regions.region import Region


def halves(arrays, regions):
    """Halves of `arrays`, in which the frozen one has other values where they train."""
    pairs = list(zip(arrays, regions, strict=True))
    trainable = [region and cut(array, region) for array, region in pairs]
    frozen = [Around(array + 9 * as_mask(r).astype("f"), r) if r else array for array, r in pairs]
    return trainable, frozen


def scalar(fn):
    def loss(arrays):
        results = jax.tree.leaves(fn(arrays))
        return sum((jnp.nan_to_num(x) * normal(7, *x.shape)).sum() for x in results), results

    return loss


VIEWS = ("transpose", "reshape", "stop_gradient", "pvary", "remat2", "checkpoint")


def check(fn, arrays, regions, dense=None, views=VIEWS, tolerance=1e-4):
    """Gives the shapes of all that a step on the halves computes, apart from `views`."""
    loss = scalar(fn)
    ours = jax.jit(jax.value_and_grad(unifreeze.on_parts(loss), has_aux=True))
    (value, results), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(arrays)
    want = [region and cut(grad, region) for grad, region in zip(grads, regions, strict=True)]
    traced = ours.trace(*halves(arrays, regions))
    assert_close(
        traced.lower().compile()(*halves(arrays, regions)), ((value, results), want), tolerance
    )
    whole_trees, found = run(loss, arrays, regions)
    assert_close(whole_trees, (value, results, want), tolerance)
    assert found == (dense or {})
    program = jaxprs.pruned(jaxprs.opened(traced.jaxpr)[0])
    eqns = (inner for eqn in program.eqns for inner in jaxprs.nested(eqn))
    return {
        var.aval.shape for eqn in eqns if eqn.primitive.name not in views for var in eqn.outvars
    }


def random_box(rng, shape):
    def runs(length):
        edges = sorted(rng.sample(range(length + 1), rng.choice([2, 4] if length > 3 else [2])))
        found = tuple(zip(edges[::2], edges[1::2], strict=True))
        return ((1, length),) if found == ((0, length),) else found

    axes = rng.sample(range(len(shape)), rng.choice([1, 1, 2]))
    box = tuple(runs(n) if i in axes else ((0, n),) for i, n in enumerate(shape))
    return Region(shape, (box,))


LENGTHS = {"t": 2, "e": 7, "d": 5, "f": 11, "b": 3}
PRODUCTS = ["td,edf->tef", "tef,efd->ted", "tef,efd->td", "edf,td->ft", "bef,ebdf->be", "df,e->fed"]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("equation", PRODUCTS)
def test_products_with_any_box(equation, seed):
    operands = equation.split("->")[0].split(",")
    arrays = [normal(i, *map(LENGTHS.get, axes)) for i, axes in enumerate(operands)]
    weight = max((0, 1), key=lambda i: arrays[i].size)
    regions = [Region.all(array.shape) for array in arrays]
    regions[weight] = random_box(random.Random(f"{equation} {seed}"), arrays[weight].shape)
    left, right = operands
    shared = [
        (left.index(x), right.index(x), x in equation.split(">")[1]) for x in left if x in right
    ]
    numbers = [
        tuple([pair[side] for pair in shared if pair[2] == kept] for side in (0, 1))
        for kept in (False, True)
    ]
    check(lambda a: lax.dot_general(*a, numbers), arrays, regions)


TABLE, X = normal(3, 23, 4), normal(2, 6, 4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: jnp.tanh(a[0][IDS[0]]) @ a[0].T,
        lambda a: jax.nn.one_hot(IDS[0], 23) @ a[0],
        lambda a: X @ lax.stop_gradient(a[0]).T * (X @ a[0].T),
    ],
    ids=["tied", "one-hot", "stopped"],
)
def test_a_table_is_neither_copied_nor_differentiated(fn):
    assert {(23, 4), (4, 23)}.isdisjoint(check(fn, [TABLE], [along(TABLE, (3, 5), (20, 23))]))


def test_of_two_sliced_operands_one_runs_dense():
    check(lambda a: a[0] @ a[0].T, [TABLE], [along(TABLE, (20, 23))], {0: "dot_general"})


@pytest.mark.parametrize(
    "name", ["take", "take, clip", "index", "index, unsigned", "one at a time"]
)
def test_an_index_out_of_range_reads_the_trained_row_at_the_edge(name):
    check(lambda a: LOOKUPS[name](a[0]), [TABLE], [along(TABLE, (0, 1), (22, 23))])


EXPERTS = normal(4, 7, 4, 5)
SIZES = np.int32([1, 0, 2, 1, 0, 0, 1])  # The last row is in no group.


@pytest.mark.parametrize("seed", range(5))
def test_ragged_dot(seed):
    rng = random.Random(seed)
    region = random_box(rng, EXPERTS.shape) if seed else along(EXPERTS, (1, 3), (5, 7))
    check(lambda a: lax.ragged_dot(a[1], a[0], SIZES), [EXPERTS, X], [region, Region.all(X.shape)])


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: jnp.einsum("td,tkdf->tkf", X, a[0][np.arange(12).reshape(6, 2) % 7]),
        lambda a: jax.vmap(lambda x, e: x @ a[0][e])(X, np.arange(6)),
        lambda a: X @ a[0][jnp.argmax(jnp.arange(7) == 5)],
        lambda a: [X @ expert for expert in a[0]],
    ],
    ids=["top 2", "vmap", "one", "a Python loop"],
)
def test_gathered_experts(fn):
    assert EXPERTS.shape not in check(fn, [EXPERTS], [along(EXPERTS, (2, 3), (5, 6))])


FUSED = normal(5, 4, 24)
RESHAPES = {
    "whole heads": (lambda w: w.reshape(4, 6, 4), [(8, 16)], None),
    "the end of each head": (lambda w: w.reshape(4, 3, 8), [(6, 8), (14, 16), (22, 24)], None),
    "a head and a half": (lambda w: w.reshape(4, 6, 4), [(18, 24)], None),
    "axes of length 1": (lambda w: w[:, None, :, None].squeeze(1), [(20, 24)], None),
    "merged": (lambda w: w.T.reshape(-1).reshape(12, 8).T.reshape(4, 24), [(20, 24)], None),
    "split": (lambda w: jnp.split(w, 3, axis=1)[2], [(14, 18)], None),
    "everywhere": (lambda w: w.reshape(4, 2, 12), [(6, 18)], {0: "reshape"}),
}


@pytest.mark.parametrize("name", RESHAPES)
def test_reshapes(name):
    change, runs, dense = RESHAPES[name]
    region = along(FUSED, *runs, axis=1)
    check(lambda a: jnp.tensordot(X, change(a[0]), 1), [FUSED], [region], dense)


W, B = normal(0, 13, 4, 4), normal(1, 13, 4)


def layer(x, weights):
    return x + jnp.tanh(x @ weights[0] + weights[1]), x.mean(0)


def stack(arrays, x=X, body=layer, **options):
    return lax.scan(body, x, arrays, **options)


def every(step, start, length=1, stop=13):
    return [(i, min(i + length, stop)) for i in range(start, stop, step)]


@pytest.mark.parametrize(
    ("of_weights", "of_biases", "options"),
    [
        (every(4, 3), every(4, 3), {}),
        (every(3, 0), [], {"reverse": True}),
        (every(5, 1, 3), every(5, 1, 3), {"unroll": 2}),
        (every(3, 1), every(3, 2), {"body": jax.checkpoint(layer)}),
        (every(2, 1), [(1, 12)], {}),
    ],
)
def test_periodic_layers(of_weights, of_biases, options):
    regions = [along(W, *of_weights), along(B, *of_biases) if of_biases else None]
    assert W.shape not in check(partial(stack, **options), [W, B], regions)


@pytest.mark.parametrize("body", [layer, jax.checkpoint(layer)], ids=["plain", "remat"])
def test_a_backward_pass_through_frozen_layers_keeps_no_copy_of_them(body):
    def fn(arrays):
        return stack([arrays[0].astype("f"), arrays[1]], arrays[2], body)[0]

    shapes = check(fn, [W, B, X], [along(W, (10, 13)), None, Region.all(X.shape)])
    assert (10, *X.shape) in shapes
    assert (10, 4, 4) not in shapes


def test_a_layer_under_remat_is_not_wrapped_in_another():
    fn = unifreeze.on_parts(partial(stack, body=jax.checkpoint(layer)))
    program = jax.make_jaxpr(fn)(*halves([W, B], [along(W, (0, 3)), None]))
    eqns = (inner for eqn in program.eqns for inner in jaxprs.nested(eqn))
    assert list(map(jaxprs.operation, eqns)).count("remat") == 2


def on_axis_one(arrays):
    return stack([jnp.moveaxis(array, 1, 0) for array in arrays])[0]


def in_two_scans(arrays):
    x, _ = stack([array[:7] for array in arrays])
    return stack([array[7:].astype(jnp.float16) for array in arrays], x)


def test_a_stack_is_not_transposed_sliced_or_cast_as_a_whole():
    arrays = [W.swapaxes(0, 1), B.T]
    shapes = check(on_axis_one, arrays, [along(arrays[0], *every(4, 3), axis=1), None], views=())
    assert {W.shape, B.shape}.isdisjoint(shapes)
    rounded = [array.astype(np.float16).astype("f") for array in (W, B)]
    shapes = check(in_two_scans, rounded, [along(W, (10, 13)), None], tolerance=2e-2)
    assert {(7, 4, 4), (6, 4, 4)}.isdisjoint(shapes)


MOE = normal(6, 5, 7, 4, 4)


def mixture(x, experts):
    return x + jnp.tanh(jnp.einsum("td,edf->tef", x, experts)).mean(1), None


@pytest.mark.parametrize("layers", [((0, 5),), ((1, 4),), ((4, 5),), ((0, 1), (2, 3), (4, 5))])
def test_experts_inside_a_scanned_layer(layers):
    region = Region(MOE.shape, ((layers, ((2, 3), (5, 6)), ((0, 4),), ((0, 4),)),))
    shapes = check(lambda a: stack(a[0], body=mixture), [MOE], [region])
    assert not [
        shape for shape in shapes if len(shape) == 4 and shape[0] > 1 and shape[1:] == (7, 4, 4)
    ]


def test_experts_in_a_loop_that_picks_its_layers_by_index():
    def fn(arrays):
        return lax.fori_loop(0, 5, lambda i, x: mixture(x, arrays[0][i])[0], X)

    check(fn, [MOE], [along(MOE, (2, 4), axis=1)])
    check(fn, [MOE], [along(MOE, (3, 5))], {0: "dynamic_slice"})


@pytest.mark.parametrize("runs", [[(10, 12)], [(6, 12)], every(4, 3, stop=12)])
def test_nested_scans(runs):
    def fn(arrays):
        groups = [array.reshape(3, 4, *array.shape[1:]) for array in arrays]
        return stack(groups, body=jax.checkpoint(lambda x, group: stack(group, x)))

    arrays = [W[:12], B[:12]]
    shapes = check(fn, arrays, [along(array, *runs) for array in arrays])
    assert {(12, 4, 4), (3, 4, 4, 4)}.isdisjoint(shapes)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_scan_inside_shard_map(check_vma):
    def gathering(x, weights):
        return layer(x, [lax.all_gather(weights[0], "x", axis=1, tiled=True), weights[1]])

    @jax.shard_map(
        mesh=Mesh(jax.devices()[:2], ["x"]),
        in_specs=([P(None, None, "x"), P()], P("x")),
        out_specs=P("x"),
        check_vma=check_vma,
    )
    def sharded(arrays, x):
        return stack(arrays, x, gathering)[0]

    shapes = check(lambda a: sharded(a, X), [W, B], [along(W, (10, 13)), along(B, (10, 13))])
    assert {W.shape, (13, 4, 2)}.isdisjoint(shapes)


def test_shard_map_that_splits_the_cut_axis_runs_dense():
    mesh = Mesh(jax.devices()[:2], ["x"])
    sharded = jax.shard_map(
        lambda w: X @ w, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x")
    )
    check(lambda a: sharded(a[0]), [FUSED], [along(FUSED, (20, 24), axis=1)], {0: "shard_map"})


@pytest.mark.parametrize("layout", [P("x"), P(None, "x")], ids=["summed", "cut"])
def test_shardings_in_the_types_of_a_product(layout):
    def fn(arrays):
        heads = jnp.einsum("td,dhk->thk", X, arrays[0].reshape(4, 4, 6), out_sharding=P())
        return jnp.dot(X, arrays[0], out_sharding=P(None, "x")), heads

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=jax.devices()[:4])
    with jax.set_mesh(mesh):
        params = {"w": jax.device_put(FUSED, layout)}
        trainable, frozen = unifreeze.partition(params, "train w[:, -3:]")
        loss = scalar(lambda params: fn([params["w"]]))
        ours = jax.jit(jax.grad(unifreeze.on_parts(loss), has_aux=True))(trainable, frozen)
        dense, results = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(ours, ({"w": np.asarray(dense["w"])[:, -3:]}, results))
    assert ours[1][0].sharding == results[0].sharding


def test_a_layer_may_set_the_explicit_axes_aside():
    def body(x, w):
        return jnp.tanh(jax.sharding.auto_axes(jnp.dot, out_sharding=P())(x, w)), None

    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices()[:2])
    loss = scalar(lambda params: stack(params["w"], body=body)[0])
    with jax.set_mesh(mesh):
        params = {"w": jax.device_put(W, P(None, None, "x"))}
        parts = unifreeze.partition(params, "train w[:2]")
        ours, _ = jax.jit(jax.grad(unifreeze.on_parts(loss), has_aux=True))(*parts)
        dense, _ = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(ours["w"], np.asarray(dense["w"])[:2])
