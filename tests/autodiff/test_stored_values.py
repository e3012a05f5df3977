"""What `precompute` stored is right for the loss as it is now, or there is an error."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import unifreeze
from unifreeze import Spec, SpecError, precompute

pytestmark = pytest.mark.filterwarnings("error:precompute")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 3)).astype("f")
PARAMS = {
    "stack": jnp.asarray(RNG.normal(size=(4, 3, 3)), "f"),
    "body": {"kernel": jnp.asarray(RNG.normal(size=(3, 3)), "f").at[0, 0].set(-0.0)},
    "head": {"kernel": jnp.asarray(RNG.normal(size=(3, 2)), "f")},
}
HEAD = "train head"


def features(params, x):
    x = x @ params["body"]["kernel"]
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]


def loss(params, x):
    return ((features(params, x) @ params["head"]["kernel"]) ** 2).sum()


def assert_close(got, want):
    chex.assert_trees_all_close(got, want, rtol=2e-4, atol=1e-5)


def with_scaled_model(fn):
    return lambda params, stored: fn(jax.tree.map(lambda x: x * 1, params), stored)


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("train head; train body from 2", "body.weight"),
        ("train stack[-1]; train stack[1:3] from 2", r"stack\[1:3\]"),
        ("train stack[-1]; train stack[:-1] from 2", r"stack\[0:3\]"),
        ("train head; train stack[-2:] from 2", r"stack\[2:4\]"),
    ],
)
@pytest.mark.parametrize("inner", [jax.jit, with_scaled_model], ids=["jit", "scaled"])
def test_a_gradient_for_a_later_stage_is_refused(text, path, inner):
    spec = Spec.parse(text)
    trunk, rest = precompute(loss, PARAMS, spec.at(0))
    stored, rest = jax.eval_shape(trunk, X), inner(rest)
    jax.eval_shape(unifreeze.grad(rest, spec.at(0)), PARAMS, stored)
    with pytest.raises(SpecError, match=f"'{path}' trains under .* precompute again"):
        jax.eval_shape(unifreeze.grad(rest, spec.at(2)), PARAMS, stored)


def test_a_trunk_for_all_stages_serves_each():
    spec = Spec.parse("train head; train stack[-2:] from 2")
    trunk, rest = precompute(loss, PARAMS, spec)
    stored = trunk(X)
    for now in (spec.at(0), spec.at(2)):
        got = jax.jit(unifreeze.grad(rest, now))(PARAMS, stored)
        assert_close(got, jax.jit(unifreeze.grad(loss, now))(PARAMS, X))
    with pytest.raises(SpecError, match="trains under"):
        unifreeze.grad(rest, "train stack[1:]")(PARAMS, stored)


def test_a_teacher_may_be_stored_while_a_student_of_its_kind_trains():
    trunk, rest = precompute(loss, PARAMS, HEAD)

    def both(student, teacher, stored):
        return (loss(student, X) - 2 * rest(teacher, stored)) ** 2

    arguments = PARAMS, PARAMS, trunk(X)
    got = jax.jit(unifreeze.grad(both, "train **"))(*arguments)
    assert_close(got, jax.jit(jax.grad(both))(*arguments))


@pytest.mark.parametrize("around", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_another_constant_is_noticed(around):
    means = {"a": np.zeros(3, "f"), "b": jnp.ones(3)}

    def centred(params, x, data):
        return loss(params, x - means[data])

    def run(stored, data):
        return around(lambda params, stored: rest(params, stored, data=data))(PARAMS, stored)

    trunk, rest = precompute(centred, PARAMS, HEAD)
    stored = trunk(X, data="a")
    with pytest.raises(SpecError, match="constant array"):
        run(stored, "b")
    means["a"] = np.full(3, 2, "f")
    with pytest.raises(SpecError, match="constant array"):
        run(stored, "a")
    assert_close(run(trunk(X, data="a"), "a"), loss(PARAMS, X - 2))


def test_changed_frozen_values_are_noticed_and_trained_ones_are_not():
    spec = "train head, stack[-1]"
    trunk, rest = precompute(loss, PARAMS, spec)
    stored, tx = trunk(X), unifreeze.optimizer(PARAMS, spec, optax.sgd(0.1))
    ones = jax.tree.map(jnp.ones_like, PARAMS)
    moved = optax.apply_updates(PARAMS, tx.update(ones, tx.init(PARAMS))[0])
    assert_close(rest(moved, stored), loss(moved, X))
    changed = moved | {"stack": moved["stack"].at[1, 0, 0].add(1e-3)}
    for use in (rest, jax.grad(rest), unifreeze.grad(rest, spec)):
        with pytest.raises(SpecError, match="'stack' has changed"):
            use(changed, stored)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem, self.body, self.head = (nnx.Linear(3, 3, rngs=rngs) for _ in range(3))
        self.norm = nnx.BatchNorm(3, use_running_average=True, rngs=rngs)

    def loss(self, x):
        return (self.head(self.body(self.norm(self.stem(x)))) ** 2).sum()


def test_statistics_changed_outside_the_loss_need_the_trunk_again():
    model = Net()
    trunk, rest = precompute(Net.loss, model, HEAD)
    stored = trunk(X)
    model.norm.mean[...] += 1
    fresh = trunk(X)
    with pytest.raises(SpecError, match=r"'norm\.mean' has changed"):
        rest(model, stored)
    assert_close(rest(model, fresh), model.loss(X))


def test_the_trunk_reads_a_model_again_only_when_it_has_changed(monkeypatch):
    model, reads, split = Net(), [], nnx.split
    trunk, rest = precompute(Net.loss, model, HEAD)
    trunk(X)
    monkeypatch.setattr(nnx, "split", lambda *args: reads.append(args) or split(*args))
    trunk(X + 1)
    assert not reads
    model.norm.use_running_average = False
    stored = trunk(X)
    assert reads
    assert_close(rest(model, stored), model.loss(X))


def test_the_trunk_sees_changes_in_a_model_that_is_no_pytree():
    class Opaque(nnx.Module, pytree=False):
        __init__, loss = Net.__init__, Net.loss

    model = Opaque()
    trunk, rest = precompute(Opaque.loss, model, HEAD)
    trunk(X)
    model.norm.mean[...] += 1
    assert_close(rest(model, trunk(X)), model.loss(X))


def test_a_frozen_parameter_that_the_loss_writes_to_is_not_stored():
    def drifting(model, x):
        value = nnx.remat(lambda stem, x: stem(x))(model.stem, x)
        value = (model.head(model.body(value)) ** 2).sum()
        model.body.kernel[...] *= 0.5
        return value

    ours, theirs = Net(), Net()
    trunk, rest = precompute(drifting, ours, HEAD)
    with pytest.warns(UserWarning, match="run again on every step"):
        stored = trunk(X)
    assert_close(jax.tree.leaves(stored), [theirs.stem(X)])
    step = nnx.jit(rest)
    for _ in range(2):
        assert_close(step(ours, stored), drifting(theirs, X))


@dataclasses.dataclass
class Settings:
    scale: float
    shift: object = 0.0


def test_a_plain_dataclass_as_a_keyword():
    def configured(params, x, settings):
        return loss(params, x * settings.scale) + settings.shift

    trunk, rest = precompute(configured, PARAMS, HEAD)
    settings = Settings(2.0)
    for settings.scale in (2.0, 3.0):
        got = rest(PARAMS, trunk(X, settings=settings), settings=settings)
        assert_close(got, loss(PARAMS, X * settings.scale))
    stored = trunk(X, settings=Settings(2.0, jnp.zeros(())))
    got = jax.jit(lambda shift: rest(PARAMS, stored, settings=Settings(2.0, shift)))(jnp.ones(()))
    assert_close(got, loss(PARAMS, X * 2) + 1)


def closing_custom_gradient(hidden, y):
    return jax.custom_gradient(lambda y: (y * hidden.std(), lambda g: g * hidden[:, :2]))(y)


def closing_custom_jvp(hidden, y):
    scaled = jax.custom_jvp(lambda y: y)
    scaled.defjvp(lambda y, dy: (y[0], dy[0] * hidden[:, :2]))
    return scaled(y)


@pytest.mark.parametrize("custom", [closing_custom_gradient, closing_custom_jvp])
def test_a_custom_derivative_may_close_over_a_frozen_value(custom):
    def fn(params, x):
        hidden = features(params, x)
        return (custom(hidden, hidden @ params["head"]["kernel"]) ** 2).sum(), hidden.argmax()

    trunk, rest = precompute(fn, PARAMS, HEAD)
    stored = trunk(X)
    assert "scan" not in str(jax.make_jaxpr(rest)(PARAMS, stored))
    got = jax.jit(unifreeze.value_and_grad(rest, HEAD, has_aux=True))(PARAMS, stored)
    of_head = jax.value_and_grad(lambda head: fn(PARAMS | {"head": head}, X), has_aux=True)
    assert_close((got[0], got[1]["head"]), jax.jit(of_head)(PARAMS["head"]))
    with pytest.raises(SpecError, match="second derivative"):
        jax.eval_shape(jax.jacrev(jax.grad(lambda p: rest(p, stored)[0])), PARAMS)


@pytest.mark.parametrize("inner", [jax.jit, lambda f: f], ids=["jit", "plain"])
def test_python_values_that_are_not_read_cost_no_trace(inner):
    traces = []

    def fn(params, batch, power):
        traces.append(None)
        return inner(lambda params, batch: loss(params, batch["x"]))(params, batch) ** power

    trunk, rest = precompute(fn, PARAMS, HEAD)
    step = jax.jit(rest)
    step(PARAMS, trunk({"x": X, "id": 0}, 2))
    trunk({"x": X, "id": 1}, 2)
    before = len(traces)
    for i in (2, 3):
        stored = trunk({"x": X * i, "id": i}, 2)
        assert_close(step(PARAMS, stored), loss(PARAMS, X * i) ** 2)
    assert len(traces) == before
    stored = pickle.loads(pickle.dumps(trunk({"x": X, "id": 4}, 3)))
    assert_close(step(PARAMS, stored), loss(PARAMS, X) ** 3)


@pytest.mark.parametrize(
    ("read", "first", "second"),
    [
        (lambda name: name == "b", "a", "b"),
        (lambda name: name in {"b"}, "a", "b"),
        (lambda name: name.endswith("b"), "a", "b"),
        (lambda name: f"{name}" == "b", "a", "b"),
        (lambda n: isinstance(n, int) and n > 5, 1, 9),
        (lambda flag: flag is True, False, True),
    ],
)
def test_python_values_that_are_read_stay(read, first, second):
    def fn(params, x, value):
        return (x @ params["body"]["kernel"] @ params["head"]["kernel"]).sum() + read(value)

    trunk, _ = precompute(fn, PARAMS, HEAD)
    one, other = (jax.eval_shape(lambda v=v: trunk(X, v)) for v in (first, second))
    assert jax.tree.structure(one) != jax.tree.structure(other)


def test_a_value_that_only_the_rest_reads_is_an_error():
    def fn(params, x, weight, weighted):
        return loss(params, x) * (weight if weighted else 1)

    trunk, rest = precompute(fn, PARAMS, HEAD)
    with pytest.raises(SpecError, match="reads a Python int"):
        rest(PARAMS, trunk(X, 3, weighted=False), weighted=True)
    assert_close(rest(PARAMS, trunk(X, 3, weighted=True), weighted=True), 3 * loss(PARAMS, X))
