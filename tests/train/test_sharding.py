"""On eight devices: the same numbers, state beside its parameters, no frozen gradient sent."""

import functools
import math
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from train.loops import assert_close, assert_same_bits, at, jit, noise, train

import unifreeze

AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


def make_mesh(kind):
    return jax.make_mesh(
        (4, 2), ("data", "model"), (AXIS_TYPES[kind],) * 2, devices=jax.devices("cpu")
    )


@pytest.fixture(params=AXIS_TYPES)
def mesh(request):
    with jax.set_mesh(mesh := make_mesh(request.param)):
        yield mesh


@pytest.fixture
def auto_mesh():
    with jax.set_mesh(mesh := make_mesh("auto")):
        yield mesh


def on(mesh, specs):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def draw(shapes, seed=0, steps=()):
    with jax.set_mesh(None):
        return at(noise(shapes, seed, steps), ())


def assert_sharded(tree, shardings):
    pairs = zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(shardings), strict=True)
    for (path, array), sharding in pairs:
        assert array.sharding.is_equivalent_to(sharding, array.ndim), (path, array.sharding)


# Every way to cut a sharded array: its shape and sharding, the slice, and the slice's sharding.
CUTS = {
    "whole": ((8, 4), P("data", "model"), "", P("data", "model")),
    "across": ((6, 8), P(None, "data"), "[-3:]", P(None, "data")),
    "along": ((16, 4), P("data", "model"), "[4:12]", P("data", "model")),
    "uneven": ((16, 4), P("data", "model"), "[-3:]", P(None, "model")),
    "halfway": ((16, 2), P(("data", "model")), "[-4:]", P("data")),
    "strided": ((24, 4), P("data", "model"), "[::2]", P("data", "model")),
    "ell": ((4, 4), P("data", "model"), "[0], ell[:, 0]", P()),
}
CUT_SHAPES = {name: cut[0] for name, cut in CUTS.items()} | {"frozen": (8, 2)}
CUT_SPECS = {name: cut[1] for name, cut in CUTS.items()} | {"frozen": P("data")}
JOINED_SPECS = {name: cut[3] for name, cut in CUTS.items()}
CUT_SPEC = "train " + ", ".join(name + cut[2] for name, cut in CUTS.items())


@pytest.mark.parametrize("how", ["eager", "jit"])
def test_state_is_sharded_like_its_parameters(mesh, how):
    params = jax.device_put(draw(CUT_SHAPES), on(mesh, CUT_SPECS))
    tx = unifreeze.optimizer(params, CUT_SPEC, optax.sgd(0.1, momentum=0.9))
    shardings = unifreeze.state_shardings(tx, params)
    # On automatic axes nothing ties a jitted array of zeros to a sharding, with any optimizer.
    out = None if mesh.explicit_axes else shardings
    state = tx.init(params) if how == "eager" else jit(tx.init, out_shardings=out)(params)
    assert_sharded(state, on(mesh, JOINED_SPECS))
    assert_sharded(state, shardings)


def test_eager_results_keep_their_shardings(mesh):
    names = ("uneven", "frozen", "whole")
    values, specs = draw({k: CUT_SHAPES[k] for k in names}), {k: CUT_SPECS[k] for k in names}
    params, spec = jax.device_put(values, on(mesh, specs)), "train uneven[-3:]"
    tx = unifreeze.optimizer(params, spec + "; train whole from 9", optax.identity())
    updates, _ = tx.update(params, tx.init(params))
    whole = unifreeze.combine(*unifreeze.partition(params, spec))
    moved = unifreeze.apply_updates(params, updates)
    for tree in (updates, moved, whole, unifreeze.stop_gradient(params, spec)):
        assert_sharded(tree, on(mesh, specs))
    assert_same_bits(whole, values)
    values["uneven"] = values["uneven"] * np.float32([[1]] * 13 + [[2]] * 3)
    assert_same_bits(moved, values)


def cut_optimizer():
    spec = CUT_SPEC + "; train along[4:8] lr 0.5; train strided[::2] from 1"
    inner = optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9)
    return unifreeze.optimizer(draw(CUT_SHAPES), spec, inner, before=optax.clip_by_global_norm(1))


@functools.cache
def cuts_on_one_device():
    with jax.set_mesh(None):
        return at(train(cut_optimizer(), draw(CUT_SHAPES), draw(CUT_SHAPES, 1, (2,))), ())


def test_every_cut_updates_as_on_one_device(mesh):
    tx, placed = cut_optimizer(), on(mesh, CUT_SPECS)
    params = jax.device_put(draw(CUT_SHAPES), placed)
    shardings = placed, unifreeze.state_shardings(tx, params)

    @functools.partial(jit, out_shardings=None if mesh.explicit_axes else shardings)
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return unifreeze.apply_updates(params, updates), state

    carry = params, jit(tx.init, out_shardings=shardings[1])(params)
    for i in range(2):
        carry = step(*carry, jax.device_put(at(draw(CUT_SHAPES, 1, (2,)), i), placed))
    assert_close(carry, cuts_on_one_device())
    assert_sharded(carry, shardings)


# A model whose frozen arrays are much larger than what trains.
SHAPES = {
    "embed": (400, 8),
    "stem": (8, 16),
    "blocks": {"kernel": (6, 16, 16), "bias": (6, 16)},
    "head": (16, 4),
}
LAYOUTS = {
    "replicated": jax.tree.map(lambda _: P(), SHAPES, is_leaf=lambda node: type(node) is tuple),
    "fsdp": {
        "embed": P("data"),
        "stem": P("data"),
        "blocks": {"kernel": P(None, "data"), "bias": P(None, "data")},
        "head": P("data"),
    },
    "tensor": {
        "embed": P(None, "model"),
        "stem": P(None, "model"),
        "blocks": {"kernel": P(None, None, "model"), "bias": P(None, "model")},
        "head": P("model"),
    },
}
SPEC = "train head, embed[-3:]; train @blocks[-2:] decay 0.5 from 1"
TRAINED = 16 * 4 + 3 * 8 + 2 * (16 * 16 + 16)
# Under tensor parallelism a device has half of each array, though it may sum the biases whole.
SUMMED = {"replicated": TRAINED, "fsdp": TRAINED, "tensor": TRAINED // 2 + 16}
# No size in the model is a multiple of 7, so an array of such a size holds activations.
TOKENS = np.resize(np.int32([399, 5, 397, 398, 200, 399, 0, 396, 17]), 28)


def loss(params, tokens):
    rows = P("data") if jax.sharding.get_abstract_mesh().explicit_axes else None
    dot = functools.partial(jnp.dot, out_sharding=rows)

    def block(x, layer):
        bias = layer["bias"] if rows is None else jax.sharding.reshard(layer["bias"], P())
        return x + jnp.tanh(dot(x, layer["kernel"]) / 4 + bias), None

    x = dot(params["embed"].at[tokens].get(out_sharding=rows), params["stem"]) / 4
    x, _ = jax.lax.scan(block, x, params["blocks"])
    return jnp.mean(dot(x, params["head"]) ** 2)


def model_optimizer(before=optax.clip_by_global_norm(1.0)):  # noqa: B008
    return unifreeze.optimizer(draw(SHAPES), SPEC, optax.adamw(0.01), before=before)


def make_step(tx, gradient):
    def step(params, state, tokens):
        updates, state = tx.update(gradient(params, tokens), state, params)
        return unifreeze.apply_updates(params, updates), state

    return step


@functools.cache
def on_one_device(clipped=True):
    with jax.set_mesh(None):
        tx = model_optimizer() if clipped else model_optimizer(None)
        step, params = jit(make_step(tx, jax.grad(loss))), draw(SHAPES)
        return at(step(*step(params, tx.init(params), TOKENS), TOKENS), ())


def summed_between_devices(compiled):
    """How many numbers a program sums across devices, on each device and in all turns of loops.

    Scalars and activations are left out, which leaves the gradients of parameters.
    """
    parts = re.split(r"^(?:ENTRY )?%(\S+) \(.*\{$", text := compiled.as_text(), flags=re.M)
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))

    def count(line):
        if found := re.search(r"= (.*?) (all-reduce|reduce-scatter)(-start)?\(", line):
            shapes = [list(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", found[1])]
            return sum(math.prod(shape) for shape in shapes if math.prod(shape) % 7)
        turns = re.search(r'known_trip_count":\{"n":"(\d+)', line)
        called = [name for name in re.findall(r"%([\w.\-]+)", line) if name in bodies]
        return sum(map(total, called)) * (int(turns[1]) if turns else 1)

    def total(name):
        return sum(map(count, bodies[name].splitlines()))

    return total(re.search(r"^ENTRY %(\S+)", text, re.M)[1])


def placed_run(mesh, layout, tx):
    shardings = on(mesh, LAYOUTS[layout])
    params = jax.device_put(draw(SHAPES), shardings)
    shardings = shardings, unifreeze.state_shardings(tx, params)
    state = jit(tx.init, out_shardings=shardings[1])(params)
    return (params, state), jax.device_put(TOKENS, NamedSharding(mesh, P("data"))), shardings


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_donated_step_equals_one_device(mesh, layout):
    tx = model_optimizer()
    carry, tokens, shardings = placed_run(mesh, layout, tx)
    step = jit(make_step(tx, unifreeze.grad(loss, SPEC)), donate_argnums=(0, 1))
    compiled = step.lower(*carry, tokens).compile()
    for _ in range(2):
        donated, carry = carry, compiled(*carry, tokens)
        assert all(array.is_deleted() for array in jax.tree.leaves(donated))
        assert_sharded(carry, shardings)
    assert_close(carry, on_one_device())
    assert 0 < summed_between_devices(compiled) <= SUMMED[layout]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_that_count_does_see_frozen_gradients(auto_mesh, layout):
    params = jax.device_put(draw(SHAPES), on(auto_mesh, LAYOUTS[layout]))
    tokens = jax.device_put(TOKENS, NamedSharding(auto_mesh, P("data")))
    dense = jit(jax.grad(loss)).lower(params, tokens).compile()
    assert summed_between_devices(dense) > SUMMED[layout]


@pytest.mark.parametrize("check_vma", [True, False])
def test_data_parallel_shard_map(auto_mesh, check_vma):
    def gradient(params, tokens):
        if check_vma:
            return unifreeze.grad(lambda p: jax.lax.pmean(loss(p, tokens), "data"), SPEC)(params)
        trainable, zeros = unifreeze.partition(unifreeze.grad(loss, plan)(params, tokens), plan)
        return unifreeze.combine(jax.lax.pmean(trainable, "data"), zeros)

    tx, plan = model_optimizer(), unifreeze.plan(draw(SHAPES), SPEC)
    carry, tokens, _ = placed_run(auto_mesh, "replicated", tx)
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    compiled = jit(jax.shard_map(make_step(tx, gradient), **specs)).lower(*carry, tokens).compile()
    assert_close(compiled(*compiled(*carry, tokens), tokens), on_one_device())
    assert summed_between_devices(compiled) == TRAINED


def test_shard_map_over_shards_of_the_parameters(mesh):
    layout = LAYOUTS["fsdp"] | {"embed": P(None, "data")}
    tx, plan = model_optimizer(before=None), unifreeze.plan(draw(SHAPES), SPEC)

    def gathered_loss(shards, tokens):
        def gather(shard, spec):
            return jax.lax.all_gather(shard, "data", axis=tuple(spec).index("data"), tiled=True)

        return jax.lax.pmean(loss(jax.tree.map(gather, shards, layout), tokens), "data")

    params = jax.device_put(draw(SHAPES), on(mesh, layout))
    specs = layout, jax.tree.map(lambda s: s.spec, unifreeze.state_shardings(tx, params))
    step = make_step(tx, unifreeze.grad(gathered_loss, plan))
    step = jit(jax.shard_map(step, in_specs=(*specs, P("data")), out_specs=specs))
    state = jit(jax.shard_map(tx.init, in_specs=(layout,), out_specs=specs[1]))(params)
    tokens = jax.device_put(TOKENS, NamedSharding(mesh, P("data")))
    assert_close(step(*step(params, state, tokens), tokens), on_one_device(clipped=False))


@pytest.mark.parametrize(
    ("spec", "made", "message"),
    [
        ("train a[-2:]", "outside", r"splits 'a' from \(8, 4\) to \(2, 4\)"),
        ("train a[:, 0]; train a[-1] lr 2", "outside", "not the same part of every shard"),
        ("train a[-1:]", "inside", r"Make unifreeze.plan\(params, spec\) outside"),
        ("train a[-2:]", "inside", r"Make unifreeze.plan\(params, spec\) outside"),
    ],
)
def test_shard_map_refuses_a_slice_that_would_mean_something_else(auto_mesh, spec, made, message):
    params = {"a": jax.ShapeDtypeStruct((8, 4), jnp.float32)}
    spec = unifreeze.plan(params, spec) if made == "outside" else spec
    for fn in (
        unifreeze.grad(lambda p: p["a"].sum(), spec),
        lambda p: unifreeze.optimizer(p, spec, optax.adam(0.1)).init(p),
        lambda p: unifreeze.stop_gradient(p, spec),
    ):
        with pytest.raises(unifreeze.SpecError, match=message):
            jax.eval_shape(jax.shard_map(fn, in_specs=P("data"), out_specs=P("data")), params)


def test_a_slice_is_a_warning_where_shards_are_not_marked(auto_mesh):
    gradient = unifreeze.grad(lambda p: p["a"].sum(), "train a[-1:]")
    mapped = jax.shard_map(gradient, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    with pytest.warns(UserWarning, match="cannot be told from the whole array"):
        jax.eval_shape(mapped, {"a": jax.ShapeDtypeStruct((8, 4), jnp.float32)})


@pytest.mark.parametrize(
    ("second_axis", "in_context", "of_params", "of_grads"),
    [
        (AxisType.Explicit, False, P("data", "model"), P("data", "model")),
        (AxisType.Auto, True, P("data", "model"), P("data", "model")),
        (AxisType.Explicit, True, P("data"), P()),
        (AxisType.Explicit, True, P(), P("data")),
    ],
    ids=["no context", "mixed axes", "replicated gradients", "replicated parameters"],
)
def test_stages_and_slices_whatever_the_types_say(second_axis, in_context, of_params, of_grads):
    mesh = make_mesh("explicit").update(axis_types=(AxisType.Explicit, second_axis))
    values = draw(dict.fromkeys("abc", (8, 4)))
    inner = optax.chain(optax.add_decayed_weights(1.0), optax.trace(0.9))
    tx = unifreeze.optimizer(values, "train a[4:], b[::3]; train c from 1", inner)
    with jax.set_mesh(mesh if in_context else None):
        params, grads = (jax.device_put(values, on(mesh, spec)) for spec in (of_params, of_grads))
        step = jit(make_step(tx, lambda _, grads: grads))
        moved, _ = step(params, tx.init(params), grads)
    rows = np.arange(8)[:, None]
    masks = {"a": rows >= 4, "b": rows % 3 == 0, "c": rows < 0}
    assert_close(moved, {k: values[k] + 2 * values[k] * masks[k] for k in values})
    assert_sharded(moved, jax.tree.map(lambda x: x.sharding, params))


@pytest.mark.parametrize("placed", [P("data"), P()], ids=["sharded", "replicated"])
@pytest.mark.parametrize("spec", ["train w[-3:]", "train w[:, [0, 2]]", "train w[0], w[:, 0]"])
def test_gradients_of_slices_on_explicit_axes_while_no_mesh_is_set(placed, spec):
    def cubes(params):
        return (params["w"] ** 3).sum()

    values = draw({"w": (16, 4)})
    params = jax.device_put(values, on(make_mesh("explicit"), placed))
    expected = unifreeze.grad(cubes, spec)(values)
    assert_close(jit(unifreeze.grad(cubes, spec))(params), expected)
    of_half = jit(jax.grad(unifreeze.on_parts(cubes)))(*unifreeze.partition(params, spec))
    assert_close(of_half, unifreeze.partition(expected, spec)[0])


def test_state_shardings_for_70_billion_parameters_on_256_devices():
    mesh = AbstractMesh((32, 8), ("data", "model"))
    column, row = P(None, "data", "model"), P(None, "model", "data")

    def array(spec, *shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))

    blocks = {name: array(column, 80, 8192, 1024) for name in ("key", "value")}
    blocks |= {name: array(column, 80, 8192, 28672) for name in ("gate", "up")}
    blocks |= {"query": array(column, 80, 8192, 8192), "out": array(row, 80, 8192, 8192)}
    blocks |= {"down": array(row, 80, 28672, 8192), "norm": array(P(), 80, 8192)}
    params = {"embed": array(P("model", "data"), 128256, 8192), "blocks": blocks}
    params["head"] = array(P("data", "model"), 8192, 128256)
    assert sum(x.size for x in jax.tree.leaves(params)) // 10**9 == 70

    spec = "stacked blocks axis 0; train head, embed[-3:], blocks[-4:]"
    tx = unifreeze.optimizer(params, spec, optax.adamw(1e-5))
    before = len(jax.live_arrays())
    adam = unifreeze.state_shardings(tx, params).inner_states["train"].inner_state[0]
    assert len(jax.live_arrays()) <= before
    assert adam.mu == adam.nu
    assert adam.count == NamedSharding(mesh, P())
    assert adam.mu["blocks"]["down"].shard_shape((4, 28672, 8192)) == (4, 3584, 256)
    assert adam.mu["blocks"]["up"].shard_shape((4, 8192, 28672)) == (4, 256, 3584)
    assert adam.mu["head"] == params["head"].sharding
    assert adam.mu["embed"].spec == P(None, "data")


def test_state_shardings_follow_factors_and_wrappers():
    mesh, params = make_mesh("auto"), {"a": jax.ShapeDtypeStruct((16, 4), jnp.float32)}
    inner = optax.adafactor(0.1, min_dim_size_to_factor=2)
    tx = optax.MultiSteps(unifreeze.optimizer(params, "train a[8:]", inner), 2)
    found = unifreeze.state_shardings(tx, params, NamedSharding(mesh, P("data", "model")))
    specs = [optax.tree.get(found, name)["a"].spec for name in ("v_row", "v_col", "acc_grads")]
    assert specs == [P("model"), P("data"), P("data", "model")]


def test_state_shardings_of_an_equinox_module():
    mesh, mlp = (
        make_mesh("auto"),
        eqx.filter_eval_shape(eqx.nn.MLP, 2, 8, 8, 1, key=jax.random.key(0)),
    )
    tx = unifreeze.optimizer(mlp, "train layers[-1].weight", optax.sgd(0.1, 0.9))
    found = unifreeze.state_shardings(tx, mlp, NamedSharding(mesh, P("data")))
    assert jax.tree.structure(found) == jax.tree.structure(eqx.filter_eval_shape(tx.init, mlp))
    assert jax.tree.leaves(found) == [NamedSharding(mesh, P("data", None))]


def test_state_shardings_says_what_is_missing():
    params = dict.fromkeys("ab", jax.ShapeDtypeStruct((8,), jnp.float32))
    one, other = (NamedSharding(make_mesh(kind), P()) for kind in AXIS_TYPES)
    for shardings, message in [
        ({"a": one, "b": None}, "'b' has no NamedSharding"),
        ({"a": one}, "that fits the parameters"),
        ({"a": one, "b": other}, "one mesh"),
        (P("data"), "NamedSharding"),
    ]:
        with pytest.raises(unifreeze.SpecError, match=message):
            unifreeze.state_shardings(optax.adam(0.1), params, shardings)


ANNOTATED_SPEC = "train a, b[-3:]"


def factored():
    return optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9)


@functools.cache
def annotated_by_hand():
    with jax.set_mesh(None):
        values = draw(dict.fromkeys("abc", (8, 4)))
        part = {"a": values["a"], "b": values["b"][-3:]}
        part = at(train(factored(), part, at(part, None))[0], ())
    return values, values | {"a": part["a"], "b": np.concatenate([values["b"][:-3], part["b"]])}


def test_linen_boxes_give_the_state_its_shardings(auto_mesh):
    values, expected = annotated_by_hand()
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, ("data", "model")), values)
    params = jax.device_put(boxed, nn.get_sharding(boxed, auto_mesh))
    tx = unifreeze.optimizer(params, ANNOTATED_SPEC, factored())
    from_boxes = nn.get_sharding(jax.eval_shape(tx.init, params), auto_mesh)
    for shardings in (
        unifreeze.state_shardings(tx, boxed, nn.get_sharding(boxed, auto_mesh)),
        from_boxes,
    ):
        state = jit(tx.init, out_shardings=shardings)(params)
        momentum = optax.tree.get(state, "ema")
        assert_sharded(momentum["a"], NamedSharding(auto_mesh, P("data", "model")))
        assert_sharded(momentum["b"], NamedSharding(auto_mesh, P(None, "model")))
    step = jit(lambda p, state: optax.apply_updates(p, tx.update(p, state, p)[0]))
    assert_close({k: box.value for k, box in step(params, state).items()}, expected)


def test_nnx_annotations_give_the_state_its_shardings(mesh):
    values, expected = annotated_by_hand()
    model = nnx.Dict({k: nnx.Param(x, out_sharding=("data", "model")) for k, x in values.items()})
    tx = unifreeze.optimizer(model, ANNOTATED_SPEC, factored())
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    momentum = optax.tree.get(nnx.as_pure(optimizer.opt_state), "ema")
    assert_sharded(momentum["a"], NamedSharding(mesh, P("data", "model")))
    assert_sharded(momentum["b"], NamedSharding(mesh, P(None, "model")))
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected)
