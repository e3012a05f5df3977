"""`on_parts` as an ordinary JAX function, against the same function of the joined model."""

import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from autodiff.test_differentiate import assert_close, normal
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import unifreeze
from unifreeze import SpecError, combine, on_parts, partition

SPEC = "train embed.weight[-3:], layers[-3:], norm"
PARAMS = {
    "embed": {"embedding": normal(0, 11, 4)},
    "layers": {"kernel": normal(1, 6, 4, 4), "bias": normal(2, 6, 4)},
    "norm": {"scale": normal(3, 4)},
    "gate": {"kernel": normal(4, 4, 4)},
}
TOKENS = np.array([[0, 9, 10], [8, 1, 2], [10, 10, 3], [4, 5, 9]])


def loss(params, tokens):
    def layer(x, p):
        return x + jnp.tanh(x @ p["kernel"] + p["bias"]), None

    table = params["embed"]["embedding"]
    x = lax.scan(layer, table[tokens] @ params["gate"]["kernel"], params["layers"])[0]
    return jax.nn.logsumexp((x * params["norm"]["scale"]) @ table.T, -1).mean()


def moved(params=PARAMS, spec=SPEC, **options):
    trainable, frozen = partition(params, spec, **options)
    return jax.tree.map(lambda x: 0.5 * x + 0.25, trainable), frozen


def through_combine(fn):
    return lambda trainable, frozen, *args: fn(combine(trainable, frozen), *args)


def accumulated(f, t, frozen):
    def add(total, tokens):
        return jax.tree.map(jnp.add, total, jax.grad(f)(t, frozen, tokens)), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, t), TOKENS)[0]


def data_parallel(f, t, frozen):
    @jax.shard_map(mesh=Mesh(jax.devices()[:4], ["x"]), in_specs=(P(), P(), P("x")), out_specs=P())
    def averaged(t, frozen, tokens):
        own = lax.pcast(t, "x", to="varying")
        return lax.pmean(jax.grad(f)(own, frozen, tokens), "x")

    return averaged(t, frozen, TOKENS)


def preference(f, t, frozen):
    reference = partition(PARAMS, SPEC)[0]
    return jax.grad(lambda t: jnp.tanh(f(t, frozen, TOKENS) - f(reference, frozen, TOKENS)))(t)


USES = {
    "jvp": lambda f, t, z: jax.jvp(lambda t: f(t, z, TOKENS), (t,), (t,)),
    "second derivative": lambda f, t, z: jax.grad(
        lambda t: optax.tree.norm(jax.grad(f)(t, z, TOKENS))
    )(t),
    "the frozen half's gradient": lambda f, t, z: jax.grad(f, 1)(t, z, TOKENS),
    "per example": lambda f, t, z: jax.vmap(jax.grad(f), (None, None, 0))(t, z, TOKENS),
    "an ensemble": lambda f, t, z: jax.vmap(jax.grad(f), (0, None, None))(
        jax.tree.map(lambda x: jnp.stack([x, -x]), t), z, TOKENS
    ),
    "jit inside": lambda f, t, z: jax.grad(jax.checkpoint(jax.jit(f)))(t, z, TOKENS),
    "accumulated": accumulated,
    "shard_map": data_parallel,
    "two halves share one": preference,
}


@pytest.mark.parametrize("use", USES)
def test_it_is_an_ordinary_function(use):
    ours, dense = (
        jax.jit(USES[use], static_argnums=0)(f, *moved())
        for f in (on_parts(loss), through_combine(loss))
    )
    assert_close(ours, dense, 1e-4)


def test_outside_jit_the_function_runs_once_and_may_read_values():
    calls = []

    def fn(params):
        calls.append(1)
        return (params["w"] ** 2).sum() * (2 if params["w"][-1] < 1 else 3)

    assert_close(
        jax.grad(on_parts(fn))(*moved({"w": jnp.ones(3)}, "train w[-1]"))["w"], np.float32([3])
    )
    assert calls == [1]


def test_any_arguments_and_any_result():
    @dataclasses.dataclass
    class Result:
        model: dict
        text: str

    def fn(params, power, *, trainable):
        return Result(jax.tree.map(lambda x: x**power, params), trainable), params, None

    @jax.jit
    def run(*halves):
        result, model, nothing = on_parts(fn)(*halves, 2, trainable="kept")
        assert (result.text, nothing) == ("kept", None)
        return result.model, model

    whole = combine(*moved())
    assert_close(run(*moved()), (jax.tree.map(jnp.square, whole), whole))


def test_a_custom_derivative_may_close_over_a_computed_value():
    def fn(params):
        factor = jnp.exp(params["v"])
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
        return scaled(params["w"]).sum()

    grads = jax.jit(jax.grad(on_parts(fn)))(*moved({"w": jnp.ones(3), "v": 1.0}, "train w[-1]"))
    assert_close(grads["w"], np.float32([np.e]))


def test_the_model_sees_its_own_dtypes_and_the_gradient_has_the_masters():
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    trainable, frozen = moved(params, master=jnp.float32)

    def fn(params):
        assert {x.dtype.name for x in jax.tree.leaves(params)} == {"bfloat16"}
        return loss(jax.tree.map(lambda x: x.astype("f"), params), TOKENS)

    ours, dense = (jax.jit(jax.grad(f(fn)))(trainable, frozen) for f in (on_parts, through_combine))
    assert {x.dtype.name for x in jax.tree.leaves(ours)} == {"float32"}
    assert_close(ours, dense, 1e-2)


def test_shards_of_both_halves_inside_shard_map():
    spec, params = "train w[-3:]", {"w": normal(0, 8, 4), "v": normal(1, 4)}
    tx = unifreeze.optimizer(
        params, f"{spec}; train w[-1] as last", {"train": optax.sgd(1), "last": optax.sgd(2)}
    )
    trainable, frozen = moved(params, spec)
    layout = jax.tree.map(lambda x: P(None, "x") if x.ndim == 2 else P("x"), (trainable, frozen))

    def step(trainable, frozen, total):
        grads = jax.grad(on_parts(lambda p: jnp.sin(total(p["w"] @ p["v"])).sum()))(
            trainable, frozen
        )
        return tx.update(grads, tx.init(trainable), trainable)[0]

    sharded = jax.shard_map(
        lambda *halves: step(*halves, lambda x: lax.psum(x, "x")),
        mesh=Mesh(jax.devices()[:2], ["x"]),
        in_specs=layout,
        out_specs=layout[0],
    )
    whole = combine(trainable, frozen)
    slope = np.outer(np.cos(whole["w"] @ whole["v"]), whole["v"])[-3:]
    assert_close(jax.jit(sharded)(trainable, frozen)["w"], -slope * np.float32([[1], [1], [2]]))


def test_with_precompute():
    spec = "train layers[-2:], norm"
    trunk, rest = unifreeze.precompute(loss, PARAMS, spec)
    ours = jax.jit(jax.value_and_grad(on_parts(rest)))
    dense = jax.jit(jax.value_and_grad(through_combine(loss)))
    halves, stored = moved(spec=spec), trunk(TOKENS)
    assert_close(ours(*halves, stored), dense(*halves, TOKENS))
    for more in ("train layers[-3:], norm", "train gate"):
        with pytest.raises(SpecError, match="under this partition, but precompute"):
            ours(*partition(PARAMS, more), stored)
        with pytest.raises(SpecError, match="under this partition, but precompute"):
            jax.grad(jax.jit(on_parts(rest)))(*partition(PARAMS, more), stored)


@pytest.mark.parametrize("wrapper", ["hold_norms", "grad", "value_and_grad"])
def test_no_spec_is_matched_against_a_half(wrapper):
    with pytest.raises(SpecError, match="Put on_parts outside"):
        getattr(unifreeze, wrapper)(jax.jit(on_parts(loss)), SPEC)


@pytest.mark.parametrize("framework", ["haiku", "linen", "equinox"])
def test_with_hold_norms(framework):
    model, spec = zoo.build("convnet", framework), "train @blocks[-1:], head"
    held = unifreeze.hold_norms(model.train_loss, spec)
    _, after = eqx.filter_jit(on_parts(held))(*partition(model.params, spec), model.batch)
    before, after = zoo.weights("convnet"), model.to_reference(after)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"blocks.3.norm.running_mean", "blocks.3.norm.running_var"}


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)
        self.held, self.norm = nnx.BatchNorm(4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    @nnx.jit
    def __call__(self, x):
        return (self.head(self.dropout(self.norm(self.held(self.body(x))))) ** 2).mean()


X = normal(5, 8, 4)
NOISY_SPECS = ["train head, norm", "train head.kernel[:, 1:], norm"]


@pytest.mark.parametrize("spec", NOISY_SPECS)
def test_nnx_state_goes_in_and_comes_back(spec):
    model, twin = Noisy(nnx.Rngs(0)), Noisy(nnx.Rngs(0))
    trainable, frozen = partition(model, spec)
    fn = unifreeze.hold_norms(lambda model, x: model(x), spec)
    step = jax.jit(jax.value_and_grad(on_parts(fn, with_state=True), has_aux=True))
    state = nnx.state(model, nnx.Not(nnx.Param))
    twin.held.use_running_average = True
    for _ in range(2):
        (value, state), grads = step(trainable, frozen, state, X)
        want, dense = nnx.value_and_grad(lambda model: model(X))(twin)
        assert_close((value, grads["norm"]), (want, dense["norm"]))
    statistics = nnx.state(twin, nnx.BatchStat, nnx.RngCount)
    assert_close(nnx.filter_state(state, nnx.BatchStat, nnx.RngCount), statistics)
    assert not nnx.filter_state(state, nnx.Param)
    assert not model.norm.mean[...].any()


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize("spec", NOISY_SPECS)
def test_nnx_state_that_would_be_lost_is_an_error(spec, jit):
    model = Noisy(nnx.Rngs(0))
    with pytest.raises(SpecError, match=r"(?s)changes 'dropout.*count'.*with_state=True"):
        jit(on_parts(lambda model: model(X)))(*partition(model, spec))
    stateful = jit(on_parts(lambda model: model(X), with_state=True))
    with pytest.raises(SpecError, match=r"changes 'held\.mean'"):
        stateful(*partition(model, spec), nnx.state(model, nnx.RngState))
    with pytest.raises(SpecError, match=r"'body\.bias' is a parameter"):
        stateful(*partition(model, spec), nnx.state(model))
    with pytest.raises(SpecError, match="state, but this is one array"):
        stateful(*partition(model, spec), X)
    model.eval()
    assert_close(jit(on_parts(lambda model: model(X)))(*partition(model, spec)), model(X))


def test_a_write_to_a_parameter_is_an_error():
    def fn(model):
        model.body.bias[...] += 1

    with pytest.raises(SpecError, match=r"writes to the parameter 'body\.bias'"):
        on_parts(fn)(*partition(Noisy(nnx.Rngs(0)), "train head"))


@pytest.mark.parametrize("spec", NOISY_SPECS)
def test_an_nnx_argument_sees_its_changes_once(spec):
    @nnx.jit
    def draw(halves, rngs):
        return on_parts(lambda model, rngs: model(rngs.normal(X.shape)))(*halves, rngs)

    model, rngs, twin = Noisy(nnx.Rngs(0)), nnx.Rngs(1), nnx.Rngs(1)
    model.eval()
    for _ in range(2):
        assert_close(draw(partition(model, spec), rngs), model(twin.normal(X.shape)))


def test_two_partitions_of_a_module_have_one_structure():
    first, second = (partition(Noisy(nnx.Rngs(seed)), NOISY_SPECS[1]) for seed in (0, 1))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    other = partition(Noisy(nnx.Rngs(0)), NOISY_SPECS[0])
    assert jax.tree.structure(first[1]) != jax.tree.structure(other[1])


def test_halves_with_a_master_can_be_pickled():
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS)
    halves = pickle.loads(pickle.dumps(partition(params, SPEC, master="float32")))
    assert_close(combine(*halves), params, 0)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("control", ["cond", "while"])
def test_parameters_that_a_branch_or_a_loop_hands_back_were_not_written(control, writes):
    @nnx.remat
    def apply(model, x):
        if writes:
            model.bias[...] += 1
        return model(x)

    def fn(model, x):
        if control == "cond":
            return nnx.cond(x[0] > 0, apply, lambda _, x: x, model, x)
        return nnx.while_loop(
            lambda s: s[2] < 1, lambda s: (s[0], apply(*s[:2]), 1), (model, x, 0)
        )[1]

    model, x = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), jnp.ones(3)
    run = jax.jit(unifreeze.on_parts(fn))
    if writes:
        with pytest.raises(unifreeze.SpecError, match="writes to the parameter 'bias'"):
            run(*unifreeze.partition(model, "train kernel[0]"), x)
    else:
        assert jnp.allclose(run(*unifreeze.partition(model, "train kernel[0]"), x), model(x))
