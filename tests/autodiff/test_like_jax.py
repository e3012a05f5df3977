"""What `jax.grad` and `nnx.grad` accept, `unifreeze.grad` accepts with the same result."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import unifreeze
from unifreeze import SpecError
from unifreeze.autodiff.jaxprs import nested, operation

X = np.arange(6, dtype="f").reshape(2, 3) / 6
TABLE = {"table": jnp.arange(12.0).reshape(4, 3) / 12}
SLICED = "train table[-2:]"
MASK = jnp.array([True, True, False, True])


def branches_and_draws(params, rng):
    noise = rng.normal()
    return noise * (params["table"] ** 2).sum() * (2 if params["table"][0, 1] > 0 else 3)


READS_VALUES = {
    "slice": lambda p, _: (p["table"][: MASK.sum()] ** 2).sum(),
    "shape": lambda p, _: (p["table"] * jnp.ones(jnp.array([1, 3]).max())).sum(),
    "format": lambda p, _: p["table"].sum() * len(f"{jnp.exp(MASK.sum()):.2f}"),
    "host numbers": branches_and_draws,
}


def test_outside_jit_an_integer_loss_of_a_cut_stack_gets_the_error_of_jax():
    params = {"layers": {"kernel": jnp.ones((4, 3, 3)), "bias": jnp.ones((4, 3))}}
    with pytest.raises(TypeError, match="real-valued outputs"):
        unifreeze.grad(lambda p: p["layers"]["bias"].argmax(), "train @blocks[-1]")(params)


@pytest.mark.parametrize("name", READS_VALUES)
def test_outside_jit_a_sliced_loss_reads_values_and_runs_once(name):
    rngs = np.random.default_rng(0), np.random.default_rng(0)
    ours = unifreeze.grad(READS_VALUES[name], SLICED)(TABLE, rngs[0])["table"]
    theirs = jax.grad(READS_VALUES[name])(TABLE, rngs[1])["table"]
    np.testing.assert_allclose(ours, theirs.at[:2].set(0), rtol=1e-6)
    assert rngs[0].random() == rngs[1].random()


@dataclasses.dataclass(frozen=True, slots=True)
class Metrics:
    name: str
    values: dict


@pytest.mark.parametrize("spec", [SLICED, "train table"])
@pytest.mark.parametrize("around", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_aux_may_be_a_plain_dataclass(spec, around):
    def loss(params):
        return params["table"].sum(), Metrics("run", {"top": params["table"].max()})

    def top(params):
        metrics = unifreeze.grad(loss, spec, has_aux=True)(params)[1]
        assert metrics.name == "run"
        return metrics.values["top"] + 1

    assert around(top)(TABLE) == TABLE["table"].max() + 1


@pytest.mark.parametrize("wrap", [unifreeze.grad, unifreeze.value_and_grad, unifreeze.hold_norms])
def test_a_keyword_may_be_named_params(wrap):
    def loss(model, params=2.0):
        return model["table"].sum() * params

    plain = wrap(lambda model: loss(model, 3.0), SLICED)
    chex.assert_trees_all_close(wrap(loss, SLICED)(TABLE, params=3.0), plain(TABLE))
    chex.assert_trees_all_close(plain(params=TABLE), plain(TABLE))
    with pytest.raises(TypeError, match="first argument"):
        plain(model=TABLE)


@pytest.mark.parametrize("inside", [False, True], ids=["around the scan", "in its body"])
def test_a_scan_is_cut_under_remat3(inside):
    def loss(params):
        def layer(x, w):
            return jnp.tanh(x @ w), None

        def stack(weights):
            body = jax.checkpoint(layer) if inside else layer
            return jax.lax.scan(body, X, checkpoint_name(weights, "weights"))[0].sum()

        return (stack if inside else jax.checkpoint(stack))(params["stack"])

    params = {"stack": np.random.default_rng(0).normal(size=(8, 3, 3)).astype("f")}
    spec, want = "train stack[-3:]", jax.jit(jax.grad(loss))(params)["stack"].at[:5].set(0)
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        assert unifreeze.dense_arrays(loss, params, spec) == {}
        traced = jax.jit(unifreeze.grad(loss, spec)).trace(params)
        got = traced.lower().compile()(params)["stack"]
    finally:
        jax.config.update("jax_remat3", before)
    eqns = [inner for eqn in traced.jaxpr.eqns for inner in nested(eqn)]
    assert {e.params["length"] for e in eqns if operation(e) == "scan"} == {3, 5}
    assert "optimization_barrier" in map(operation, eqns)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


def linear(seed):
    return nnx.Linear(3, 3, rngs=nnx.Rngs(seed))


def distil(student, teacher):
    value = ((student(X) - teacher(X)) ** 2).sum()
    teacher.kernel[...] = 0.5 * teacher.kernel[...] + 0.5 * student.kernel[...]
    return value


def count_calls(student, calls):
    calls[...] += 1
    return student(X).sum() * calls[...]


WRITES = {
    "another module": (distil, lambda: (linear(0), linear(1))),
    "under remat": (nnx.remat(distil), lambda: (linear(0), linear(1))),
    "a variable": (count_calls, lambda: (linear(0), nnx.Variable(jnp.ones(())))),
    "a parameter in a dict": (
        lambda student, held: count_calls(student, held["calls"]),
        lambda: (linear(0), {"calls": nnx.Param(jnp.ones(()))}),
    ),
    "the model": (
        lambda both: distil(both.student, both.teacher),
        lambda: (nnx.Dict(student=linear(0), teacher=linear(1)),),
    ),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("around", [nnx.jit, lambda f: f], ids=["jit", "eager"])
def test_writes_to_nnx_arguments_are_kept(name, around):
    loss, make = WRITES[name]
    ours, theirs = make(), make()
    steps = unifreeze.value_and_grad(loss, "train **.weight[1:]"), nnx.value_and_grad(loss)
    our_step, their_step = map(around, steps)
    for _ in range(2):
        np.testing.assert_allclose(our_step(*ours)[0], their_step(*theirs)[0], rtol=1e-5)
    chex.assert_trees_all_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), rtol=1e-5)


def stacked(axis):
    return nnx.vmap(lambda key: linear(key), out_axes=axis)(jax.random.split(jax.random.key(0), 4))


def through(blocks, axis):
    layer = nnx.remat(lambda x, block: block(x))
    return nnx.scan(layer, in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)(X, blocks)


@pytest.mark.parametrize("axis", [0, 1])
def test_parameters_that_only_pass_through_a_transform_are_not_written(axis):
    def loss(student, teacher):
        target = nnx.jit(through, static_argnums=1)(teacher, axis)
        return (through(student.blocks, axis) - target).sum()

    def step(student):
        before = student.blocks.kernel.get_raw_value()
        # The teacher is closed over, so that a write to it would raise.
        unifreeze.grad(loss, f"stacked blocks axis {axis}; train blocks[-1]")(student, teacher)
        assert student.blocks.kernel.get_raw_value() is before

    teacher = stacked(axis)
    jax.eval_shape(step, nnx.Dict(blocks=stacked(axis)))


def with_norm(**options):
    model = nnx.Sequential(linear(0), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    return nnx.with_vars(model, **options) if options else model


@pytest.mark.parametrize("options", [{"hijax": True}, {"ref": True}, {"hijax": True, "ref": True}])
def test_hijax_and_ref_parameters_are_refused_with_a_way_out(options):
    def train(model):
        return unifreeze.grad(lambda m: (m(X) ** 3).sum(), "train layers.1")(model)

    model = with_norm(**options)
    for use in (train, lambda m: unifreeze.optimizer(m, "", optax.sgd(1))):
        with pytest.raises(SpecError, match=r"'layers.0.bias' is a .*nnx.with_vars\(model, "):
            use(model)
    plain = nnx.with_vars(model, **dict.fromkeys(options, False))
    chex.assert_trees_all_close(*(jax.tree.leaves(train(m)) for m in (plain, with_norm())))


@pytest.mark.parametrize("first", [True, False], ids=["the model", "another argument"])
def test_statistics_in_refs_move_and_stay_refs(first):
    ours, theirs = with_norm(ref=True, only=nnx.BatchStat), with_norm()
    theirs(X)
    if first:
        unifreeze.grad(lambda model: model(X).sum(), "")(ours)
    else:
        unifreeze.grad(lambda p, model: p["table"].sum() * model(X).sum(), SLICED)(TABLE, ours)
    assert isinstance(ours.layers[1].mean.get_raw_value(), jax.Ref)
    np.testing.assert_allclose(ours.layers[1].mean[...], theirs.layers[1].mean[...], rtol=1e-5)
