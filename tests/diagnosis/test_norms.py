import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import unifreeze
from unifreeze import SpecError

SPEC = "train blocks[1] as early; train blocks[2] from 9; train blocks[3], head lr 0.5"
SLICES = "train w[2:] as rows; train w[3, :4] as corner; train head"


def norm(*arrays):
    return pytest.approx(np.sqrt(sum(np.sum(np.abs(np.asarray(x, complex)) ** 2) for x in arrays)))


def tree():
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=(4, 8)).astype("f4") for name in ("body", "head", "w")}


def of_slices(arrays):
    w = arrays["w"]
    return {"rows": norm(w[2], w[3, 4:]), "corner": norm(w[3, :4]), "train": norm(arrays["head"])}


def floats(found):
    return {group: float(value) for group, value in found.items()}


@pytest.mark.parametrize(
    ("framework", "stacked"), [("linen", False), *((name, True) for name in zoo.FRAMEWORKS)]
)
def test_whole_models_and_halves_give_numpys_norms(framework, stacked):
    params, weights = zoo.build("mlp", framework, stacked).params, zoo.weights("mlp")

    def under(*names):
        return norm(*(array for name, array in weights.items() if name.startswith(names)))

    expected = {"early": under("blocks.1"), "train": under("blocks.2", "blocks.3", "head")}
    plan, halves = unifreeze.plan(params, SPEC), unifreeze.partition(params, SPEC)
    assert floats(unifreeze.norms(params, SPEC)) == expected
    assert floats(unifreeze.norms(halves, SPEC)) == expected
    assert floats(unifreeze.norms(halves[0], plan)) == expected


def test_nothing_frozen_is_read():
    arrays = tree()
    arrays["body"][:] = arrays["w"][:2] = np.nan
    traced = jax.jit(lambda x: unifreeze.norms(x, SLICES)).trace(arrays)
    assert floats(traced.lower().compile()(arrays)) == of_slices(arrays)
    body, _, w = traced.jaxpr.jaxpr.invars
    readers = [(x, eqn.primitive.name) for eqn in traced.jaxpr.eqns for x in eqn.invars]
    assert {name for x, name in readers if x is body or x is w} == {"slice"}
    assert not any(x is body for x, _ in readers)


def test_a_tie_counts_once_and_gradients_fit_the_models_plan():
    layer = nnx.Param(jnp.arange(3.0))
    model = nnx.Dict(first=layer, second=layer, other=nnx.Param(jnp.ones(2)))
    assert floats(unifreeze.norms(model, "train second")) == {"train": norm(np.arange(3))}
    found = unifreeze.norms(nnx.state(model), unifreeze.plan(model, "train second"))
    assert floats(found) == {"train": norm(np.arange(3))}


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 300), ("bfloat16", 3), ("float8_e4m3fn", 30), ("c8", 3 + 4j)]
)
def test_sums_are_wide_and_real(dtype, value):
    array = np.full(1001, value, jnp.dtype(dtype))
    found = jax.jit(lambda x: unifreeze.norms({"w": x}, "train w"))(array)["train"]
    assert (found.dtype, float(found)) == (jnp.float32, norm(array))


def test_an_empty_group_has_zero():
    found = unifreeze.norms(tree(), "train head; train w[:0] as none")
    assert floats(found) == {"train": norm(tree()["head"]), "none": 0}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_arrays_sharded_along_the_cut(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    placed = jax.device_put(tree(), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        assert floats(jax.jit(lambda x: unifreeze.norms(x, SLICES))(placed)) == of_slices(tree())


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map_the_shards_are_added_up(check_vma):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    arrays, text = tree(), "train w[2:] as rows; train head"
    plan, specs = unifreeze.plan(arrays, text), {"body": P(), "head": P(), "w": P(None, "y")}

    def mapped(fn):
        options = {"in_specs": (specs,), "out_specs": P(), "check_vma": check_vma}
        return jax.jit(jax.shard_map(fn, mesh=mesh, **options))

    def both(x):
        halves = unifreeze.partition(x, plan)
        return [unifreeze.norms(given, plan) for given in (x, halves[0], halves)]

    for found in mapped(both)(arrays):
        assert floats(found) == {"rows": norm(arrays["w"][2:]), "train": norm(arrays["head"])}
    with pytest.raises(SpecError, match=r"rest of 'weight'.*unifreeze\.plan"):
        mapped(lambda x: unifreeze.norms(x, "train w")).trace(arrays)
    with pytest.raises(SpecError, match=r"rest of 'weight'.*unifreeze\.plan"):
        mapped(lambda x: unifreeze.norms(unifreeze.partition(x, "train w"), "train w")).trace(
            arrays
        )
    if check_vma:
        with pytest.raises(SpecError, match="rest of 'weight'"):
            mapped(lambda x: both(x | {"w": x["w"] * jax.lax.axis_index("x")})).trace(arrays)


def test_the_frozen_half_is_refused():
    with pytest.raises(SpecError, match="frozen half"):
        unifreeze.norms(unifreeze.partition(tree(), SLICES)[1], SLICES)


@pytest.mark.torch
def test_a_torch_module_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(SpecError, match="JAX models only"):
        unifreeze.norms(torch.nn.Linear(2, 2), "train bias")
