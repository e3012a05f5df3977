"""The engine on plain lists of arrays, against `jax.grad` of the whole arrays."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from unifreeze.autodiff.differentiate import differentiate
from unifreeze.autodiff.jaxprs import nested
from unifreeze.regions.region import Region

LAYERS, WIDTH, ROWS = 12, 4, 23


def normal(seed, *shape):
    return (0.5 * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


W, B, X = normal(0, LAYERS, WIDTH, WIDTH), normal(1, LAYERS, WIDTH), normal(2, 8, WIDTH)
TABLE = normal(3, ROWS, WIDTH)


def along(array, *runs, axis=0):
    return Region.along(array.shape, axis, runs)


def layer(x, weights):
    return x + jnp.tanh(x @ weights[0] + weights[1]), x.mean(0)


def stack_loss(arrays, x=X, body=layer, **options):
    x, means = lax.scan(body, x, arrays, **options)
    return (x**2).mean() + (means * np.arange(LAYERS)[:, None]).mean(), means


def run(fn, arrays, regions):
    """Our loss, aux and gradients under `jit`, and what ran dense."""
    dense = {}

    @jax.jit
    def ours(arrays):
        result = differentiate(fn, arrays, regions)
        dense.update(result.dense)
        return result.loss, result.aux, result.gradients

    return ours(arrays), dense


def expected(fn, arrays, regions):
    (loss, aux), gradients = jax.jit(jax.value_and_grad(fn, has_aux=True))(arrays)
    return loss, aux, [r and cut(g, r) for g, r in zip(gradients, regions, strict=True)]


def cut(array, region):
    """`region.take` in NumPy."""
    parts = [
        np.asarray(array)[np.ix_(*[[i for run in runs for i in range(*run)] for runs in box])]
        for box in region.boxes
    ]
    return parts[0] if len(parts) == 1 else np.concatenate([part.ravel() for part in parts])


def assert_close(got, want, tolerance=2e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True),
        got,
        want,
    )


def check(fn, arrays, regions, dense=None, tolerance=2e-5):
    got, found = run(fn, arrays, regions)
    assert_close(got, expected(fn, arrays, regions), tolerance)
    assert found == (dense or {})


def traced(fn, arrays, regions):
    jaxpr = jax.make_jaxpr(lambda arrays: differentiate(fn, arrays, regions).gradients)(arrays)
    return [inner for eqn in jaxpr.eqns for inner in nested(eqn)]


def scans(fn, arrays, regions):
    """(length, whether it runs backwards) of each loop in the gradient's program."""
    found = [e.params for e in traced(fn, arrays, regions) if e.primitive.name == "scan"]
    return [(params["length"], params["reverse"]) for params in found]


LAST = [along(W, (9, 12)), along(B, (9, 12))]


def test_the_frozen_layers_of_a_stack_have_no_backward_pass():
    assert scans(stack_loss, [W, B], LAST) == [(9, False), (3, False), (3, True)]


def test_a_reversed_stack_skips_the_layers_that_run_first():
    first = [along(W, (0, 3)), None]
    assert scans(partial(stack_loss, reverse=True), [W, B], first) == [
        (9, True),
        (3, True),
        (3, False),
    ]


def test_the_frozen_layers_are_not_copied():
    eqns = traced(stack_loss, [W, B], LAST)
    assert (9, WIDTH, WIDTH) not in {v.aval.shape for eqn in eqns for v in eqn.outvars}


def test_a_short_run_is_written_out():
    assert scans(stack_loss, [W, B], [along(W, (10, 12)), None]) == [(10, False)]


def test_a_strided_spec_compiles_the_body_a_few_times():
    regions = [along(W, *[(i, i + 1) for i in range(3, 12, 2)]), None]
    eqns = traced(stack_loss, [W, B], regions)
    assert sum(eqn.primitive.name == "tanh" for eqn in eqns) <= 4
    assert scans(stack_loss, [W, B], regions) == [(3, False), (4, False), (4, True)]
    check(stack_loss, [W, B], regions)


def test_many_runs_without_a_period_run_dense_between_the_frozen_ends():
    regions = [along(W, (3, 4), (5, 7), (10, 11)), None]
    assert scans(stack_loss, [W, B], regions)[:2] == [(3, False), (8, False)]
    check(stack_loss, [W, B], regions, {0: "scan"})


@pytest.mark.parametrize(
    ("regions", "options"),
    [
        (LAST, {}),
        (LAST, {"reverse": True, "unroll": 2}),
        ([along(W, (1, 3), (7, 10)), along(B, (1, 3), (7, 10))], {"reverse": True}),
        ([along(W, (10, 12)), along(B, (0, 5))], {"unroll": True}),
        ([along(W, (11, 12)), Region.all(B.shape)], {}),
    ],
)
def test_cut_stacks(regions, options):
    check(partial(stack_loss, **options), [W, B], regions)


def random_region(rng, shape):
    def runs(length):
        edges = sorted(rng.sample(range(length + 1), 2 * rng.randint(1, (length + 1) // 4 + 1)))
        return tuple(zip(edges[::2], edges[1::2], strict=True))

    def box():
        return [
            runs(n) if rng.random() < (0.3 if i else 0.9) else ((0, n),)
            for i, n in enumerate(shape)
        ]

    if rng.random() < 0.7:
        return Region(shape, (tuple(box()),))
    middle = rng.randint(2, shape[0] - 2)
    return Region(shape, ((((1, middle),), *box()[1:]), (((middle, shape[0]),), *box()[1:])))


@pytest.mark.parametrize("seed", range(6))
def test_any_regions_of_a_table_and_a_stack(seed):
    def fn(arrays):
        return stack_loss(arrays[1:], arrays[0][np.arange(ROWS)], reverse=seed % 2 == 1)

    rng = random.Random(seed)
    arrays = [TABLE, W, B]
    regions = [random_region(rng, array.shape) for array in arrays]
    assert_close(run(fn, arrays, regions)[0], expected(fn, arrays, regions), 1e-4)


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def with_dropout(arrays):
    def body(x, weights):
        x, mean = layer(x, weights)
        return x * jax.random.bernoulli(weights[2], 0.8, x.shape), mean

    return stack_loss([*arrays, jax.random.split(jax.random.key(0), LAYERS)], body=body)


def in_microbatches(arrays):
    losses, means = lax.map(partial(stack_loss, arrays), X.reshape(2, 4, WIDTH))
    return losses.sum(), means


def in_python(arrays):
    x = X
    for i in range(LAYERS):
        x, _ = layer(x, [array[i] for array in arrays])
    return x.mean(), None


def constrained(arrays):
    mesh = Mesh(jax.devices()[:4], ["x"])
    specs = [P("x"), P(None, "x")]
    return stack_loss(lax.with_sharding_constraint(arrays, [NamedSharding(mesh, s) for s in specs]))


SEEN_THROUGH = {
    "jit": jax.jit(stack_loss),
    "jit that returns the stack": lambda a: stack_loss(jax.jit(partial(jax.tree.map, jnp.copy))(a)),
    "remat outside": jax.checkpoint(stack_loss),
    "remat inside": partial(stack_loss, body=jax.checkpoint(layer, prevent_cse=False)),
    "sharding constraint": constrained,
    "per-layer keys": with_dropout,
    "custom_vjp in the body": partial(stack_loss, body=lambda x, w: layer(doubled_gradient(x), w)),
    "custom_jvp in the body": partial(stack_loss, body=lambda x, w: layer(jax.nn.relu(x), w)),
    "a loop around": in_microbatches,
    "a Python loop": in_python,
    "parameters in aux": lambda a: (stack_loss(a)[0], (a, jnp.linalg.norm(a[1]))),
    "a stopped use": lambda a: (stack_loss(a)[0] * lax.stop_gradient(a[0]).std(), None),
}


@pytest.mark.parametrize("name", SEEN_THROUGH)
def test_the_cut_sees_through(name):
    check(SEEN_THROUGH[name], [W, B], LAST)
    assert all(length < LAYERS for length, _ in scans(SEEN_THROUGH[name], [W, B], LAST))


def test_the_cut_sees_through_a_cast():
    def fn(arrays):
        return stack_loss([array.astype(jnp.float32) for array in arrays])

    got, dense = run(fn, arrays := [W.astype(np.float16), B.astype(np.float16)], LAST)
    assert_close(got, expected(fn, arrays, LAST), 2e-3)
    assert not dense


def test_a_stack_on_axis_one():
    arrays = [W.swapaxes(0, 1), B.T]
    regions = [along(array, (9, 12), axis=1) for array in arrays]
    check(lambda a: stack_loss([jnp.moveaxis(array, 1, 0) for array in a]), arrays, regions)


def test_remat_is_kept():
    eqns = traced(jax.checkpoint(stack_loss), [W, B], LAST)
    assert any(eqn.params.get("differentiated") for eqn in eqns)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda w: w * 2, "mul"),
        (lambda w: w[::-1], "rev"),
        (doubled_gradient, "custom_vjp_call"),
        (lambda w: lax.cond(X[0, 0] > 0, jnp.sin, jnp.cos, w), "cond"),
    ],
)
def test_anything_else_runs_dense_and_says_why(change, reason):
    check(lambda a: stack_loss([change(a[0]), a[1]]), [W, B], LAST, {0: reason})


def test_nothing_is_traced_when_nothing_is_sliced(monkeypatch):
    monkeypatch.delattr(jax, "make_jaxpr")
    check(stack_loss, [W, B], [None, Region.all(B.shape)])


def test_python_may_branch_on_values_outside_jit():
    def fn(arrays):
        return (arrays[0] ** 2).sum() * (2 if arrays[0][0, 0] > -9 else 3), "text"

    result = differentiate(fn, [TABLE], [along(TABLE, (20, 23))])
    assert_close(result.gradients, [4 * TABLE[20:]])
    assert result.aux == "text"
    assert result.dense == {0: "a call outside jit"}
    with pytest.raises(jax.errors.TracerBoolConversionError):
        run(fn, [TABLE], [along(TABLE, (20, 23))])


def test_a_custom_derivative_may_close_over_a_computed_value():
    def fn(arrays):
        factor = jnp.exp(X[0])
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
        return scaled(arrays[0][np.array([1, 21])]).sum(), None

    reason = "a custom derivative that closes over an array"
    check(fn, [TABLE], [along(TABLE, (20, 23))], {0: reason})


def test_aux_may_hold_anything():
    aux = {"name": "run", "fn": len, "count": 3, "none": None}
    result = differentiate(lambda a: (a[0][21].sum(), aux), [TABLE], [along(TABLE, (20, 23))])
    assert result.aux == aux
    assert type(result.aux["count"]) is int


def test_vmap_around():
    def ours(x):
        return differentiate(partial(stack_loss, x=x), [W, B], LAST).gradients

    def dense(x):
        return [g[9:] for g in jax.grad(lambda a: stack_loss(a, x)[0])([W, B])]

    assert_close(*(jax.jit(jax.vmap(fn))(X[:, None]) for fn in (ours, dense)))


def test_second_derivatives_reach_frozen_values_too():
    def fn(arrays):
        return stack_loss(arrays)[0] + (arrays[0] ** 3).mean(), None

    def ours(arrays):
        return (differentiate(fn, arrays, LAST).gradients[0] ** 2).sum()

    def dense(arrays):
        return (jax.grad(fn, has_aux=True)(arrays)[0][0][9:] ** 2).sum()

    assert_close(*(jax.jit(jax.grad(f))([W, B]) for f in (ours, dense)), 1e-3)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_around(check_vma):
    mesh = Mesh(jax.devices()[:4], ["data"])
    regions = [along(TABLE, (20, 23)), *LAST]
    dense = {}

    def fn(arrays, ids):
        return lax.pmean(stack_loss(arrays[1:], arrays[0][ids])[0], "data"), None

    def ours(arrays, ids):
        result = differentiate(partial(fn, ids=ids), arrays, regions)
        dense.update(result.dense)
        return lax.pmean(result.gradients, "data")

    def plain(arrays, ids):
        gradients = lax.pmean(jax.grad(fn, has_aux=True)(arrays, ids)[0], "data")
        return [gradient[-3:] for gradient in gradients]

    shard = partial(
        jax.shard_map, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma
    )
    assert_close(*(jax.jit(shard(f))([TABLE, W, B], np.arange(15, 23)) for f in (ours, plain)))
    assert not dense


IDS = np.array([[0, 5, 22, 22, 19], [-1, -4, 23, 99, -99]])
LOOKUPS = {
    "take": lambda t: jnp.take(t, IDS, axis=0),
    "take, clip": lambda t: jnp.take(t, IDS, axis=0, mode="clip"),
    "take, wrap": lambda t: jnp.take(t, IDS, axis=0, mode="wrap"),
    "take, axis 1": lambda t: jnp.take(t.T, IDS, axis=1, fill_value=7),
    "index": lambda t: t[IDS],
    "index, int8": lambda t: t[IDS.astype(np.int8)],
    "index, unsigned": lambda t: t[abs(IDS).astype(np.uint32)],
    "index, two axes": lambda t: t[IDS, IDS % WIDTH],
    "sorted and unique": lambda t: t.at[np.arange(ROWS)].get(
        unique_indices=True, indices_are_sorted=True
    ),
    "vmap": lambda t: jax.vmap(jax.vmap(lambda i: t[i]))(IDS),
    "one at a time": lambda t: lax.map(lambda i: t[i], IDS.ravel()),
    "take_along_axis": lambda t: jnp.take_along_axis(t, IDS[:, 1:], axis=0),
    "cast": lambda t: jnp.take(t.astype(jnp.bfloat16), IDS[0, :3], axis=0).astype(jnp.float32),
}


@pytest.mark.parametrize(
    ("name", "runs"),
    [("index", [(19, 23)]), *((name, [(0, 1), (4, 6), (22, 23)]) for name in LOOKUPS)],
)
def test_lookups(name, runs):
    def fn(arrays):
        rows = LOOKUPS[name](arrays[0])
        return (jnp.nan_to_num(rows) ** 2 * normal(4, *rows.shape)).sum(), rows

    regions = [along(TABLE, *runs)]
    check(fn, [TABLE], regions)
    for eqn in traced(fn, [TABLE], regions):
        if eqn.primitive.name in ("scatter-add", "dynamic_update_slice"):
            assert ROWS not in eqn.outvars[0].aval.shape


def test_rows_together_with_columns_are_reported():
    region = Region(B.shape, ((((0, 9),), ((0, 1),)), (((9, 12),), ((0, WIDTH),))))
    reason = "slices that together reach every row and column"
    check(stack_loss, [W, B], [None, region], {1: reason})


def test_a_tied_table():
    def fn(arrays):
        return jax.nn.logsumexp(arrays[0][IDS[0]] @ arrays[0].T), None

    check(fn, [TABLE], [along(TABLE, (19, 23))])


def test_a_nan_gradient_of_a_frozen_row_stays_out():
    table = np.abs(TABLE) * (np.arange(ROWS) > 0)[:, None]

    def fn(arrays):
        return jnp.sqrt(arrays[0][IDS[0]] ** 2).sum(), None

    assert np.isnan(jax.grad(fn, has_aux=True)([table])[0][0][0]).all()
    (_, _, [gradient]), _ = run(fn, [table], [along(table, (19, 23))])
    assert_close(gradient, np.float32([[1], [0], [0], [2]]).repeat(WIDTH, 1))


@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["rows", "columns"])
def test_shardings_in_the_types(spec):
    def fn(arrays):
        rows = arrays[0].at[np.arange(14, 20)].get(out_sharding=P())
        return stack_loss([jax.sharding.reshard(array, P()) for array in arrays[1:]], rows)

    devices = jax.devices()[:4]
    mesh = jax.make_mesh((len(devices),), ("x",), (AxisType.Explicit,), devices=devices)
    with jax.sharding.set_mesh(mesh):
        arrays = jax.device_put([TABLE[:20], W, B], [spec, P(None, "x"), P()])
        check(fn, arrays, [along(arrays[0], (17, 20)), *LAST])
