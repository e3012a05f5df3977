import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx
from zoo.reference import WIDTH

import unifreeze
from unifreeze import SpecError, precompute

pytestmark = pytest.mark.filterwarnings("error:precompute")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 5)).astype("f"), RNG.normal(size=6).astype("f")
PARAMS = {
    "body": {"kernel": RNG.normal(size=(5, 4)).astype("f")},
    "head": {"kernel": RNG.normal(size=(4, 1)).astype("f")},
}
KEY = jax.random.key(0)


def features(params, x):
    return jnp.tanh(x @ params["body"]["kernel"])


def error(params, hidden, y):
    return (((hidden @ params["head"]["kernel"])[:, 0] - y) ** 2).mean()


def loss(params, x, y):
    return error(params, features(params, x), y)


def dropout(x, key):
    return x * jax.random.bernoulli(key, 0.5, x.shape)


def shapes(stored):
    return sorted(leaf.shape for leaf in jax.tree.leaves(stored))


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-6), got, want)


def moved(weights, trained):
    return {name: x + 0.1 if name.startswith(trained) else x for name, x in weights.items()}


@pytest.mark.halved
@pytest.mark.parametrize(
    ("name", "framework", "stacked", "block"),
    [
        ("transformer", "haiku", True, 3),
        ("transformer", "nnx", True, 2),
        ("transformer", "linen", False, 3),
        ("mlp", "linen", True, 1),
        ("mlp", "equinox", True, 2),
        ("convnet", "haiku", False, 3),
        ("convnet", "equinox", False, 3),
    ],
)
def test_one_activation_is_stored_and_stays_right_as_training_goes_on(
    name, framework, stacked, block
):
    model = zoo.build(name, framework, stacked)
    spec = f"train @blocks[{block}], @head"
    trunk, rest = precompute(model.loss, model.params, spec)
    stored = jax.tree.map(np.asarray, trunk(model.batch))
    inputs, labels = model.batch
    positions = inputs.shape if name == "transformer" else inputs.shape[:-1]
    for_labels, activation = sorted(jax.tree.leaves(stored), key=np.size)
    assert for_labels.nbytes <= labels.nbytes
    assert activation.size == np.prod(positions) * WIDTH

    trained = (f"blocks.{block}.", "head.")
    weights = moved(zoo.weights(name), trained)
    weights |= {key: x for key, x in zoo.weights(name).items() if "running" in key}
    params = model.from_reference(weights)
    value, grads = eqx.filter_jit(unifreeze.value_and_grad(rest, spec))(params, stored)
    want, dense = reference_gradient(name, weights, model.batch)
    assert_close(value, want)
    for key, gradient in model.to_reference(grads).items():
        assert_close(gradient, dense[key] * (key.startswith(trained) and "running" not in key))
    assert unifreeze.dense_arrays(rest, params, spec, stored) == {}


reference_gradient = jax.jit(jax.value_and_grad(zoo.reference.loss, argnums=1), static_argnums=0)


@pytest.mark.parametrize("stacked", [False, True])
def test_for_a_head_alone_the_pooled_features_are_stored(stacked):
    model = zoo.build("transformer", "linen", stacked)
    trunk, rest = precompute(jax.jit(model.loss), model.params, "train @head")
    stored = jax.eval_shape(trunk, model.batch)
    assert [x.shape for x in jax.tree.leaves(stored) if x.dtype == "f"] == [(7, WIDTH)]
    assert str(jax.make_jaxpr(rest)(model.params, stored)).count("dot_general") == 1


def test_stored_values_outlive_the_functions_that_made_them():
    saved = pickle.dumps(precompute(loss, PARAMS, "train head")[0](X, Y))
    _, rest = precompute(lambda *args: loss(*args), PARAMS, "train head")
    assert_close(jax.jit(rest)(PARAMS, pickle.loads(saved)), loss(PARAMS, X, Y))


def test_examples_can_be_shuffled_between_batches_of_one_size():
    def centred(params, x, y):
        hidden = features(params, x)
        return error(params, hidden - hidden.mean(0), y / y.std())

    trunk, rest = precompute(centred, PARAMS, "train head")
    everything = jax.tree.map(
        lambda *x: np.concatenate(x), trunk(X[:3], Y[:3]), trunk(X[3:], Y[3:])
    )
    pick = np.array([5, 0, 3])
    assert_close(
        rest(PARAMS, jax.tree.map(lambda x: x[pick], everything)), centred(PARAMS, X[pick], Y[pick])
    )
    with pytest.raises(SpecError, match=r"float32\[6, 4\].*float32\[3, 4\]"):
        rest(PARAMS, everything)


def test_batches_of_several_sizes_and_aux():
    def with_aux(params, batch):
        return loss(params, **batch), {"features": features(params, batch["x"]), "name": "run"}

    trunk, rest = precompute(with_aux, PARAMS, "train head")
    for size in (6, 2):
        batch = {"x": X[:size], "y": Y[:size]}
        (value, aux), (want, _) = rest(PARAMS, trunk(batch)), with_aux(PARAMS, batch)
        assert_close((value, aux["features"]), (want, features(PARAMS, X[:size])))
        assert aux["name"] == "run"


def test_values_of_another_trunk_are_refused():
    def scaled(params, x, y, scale):
        return loss(params, x * scale, y)

    trunk, rest = precompute(scaled, PARAMS, "train head")
    stored = trunk(X, Y, scale=2.0)
    assert_close(rest(PARAMS, stored, scale=2.0), loss(PARAMS, 2 * X, Y))
    with pytest.raises(SpecError, match="computes something else"):
        rest(PARAMS, stored, scale=3.0)
    with pytest.raises(SpecError, match=r"trunk\(batch\)"):
        rest(PARAMS, (X, Y))


def in_trunk(params, x, y, key=KEY):
    return loss(params, dropout(x, key), y)


def in_head(params, x, y, key=KEY):
    return error(params, dropout(features(params, x), key), y)


def in_scan(params, x, y, key=KEY):
    x, _ = jax.lax.scan(lambda x, key: (dropout(x, key), None), x, jax.random.split(key, 2))
    return loss(params, x, y)


@pytest.mark.parametrize("fn", [in_trunk, in_head, in_scan])
@pytest.mark.parametrize(
    "key", [(), (KEY,), (jax.random.PRNGKey(0),)], ids=["constant", "in the batch", "raw"]
)
def test_a_draw_that_would_repeat_is_refused(fn, key):
    trunk, _ = precompute(fn, PARAMS, "train head")
    with pytest.raises(SpecError, match=r"random numbers .* by keyword"):
        trunk(X, Y, *key)


def test_a_key_given_by_keyword_is_drawn_anew():
    trunk, rest = precompute(in_head, PARAMS, "train head")
    stored, other = trunk(X, Y, key=KEY), jax.random.key(1)
    assert_close(jax.jit(rest)(PARAMS, stored, key=other), in_head(PARAMS, X, Y, other))
    assert in_head(PARAMS, X, Y, other) != in_head(PARAMS, X, Y, KEY)


@pytest.mark.parametrize("fn", [in_trunk, in_scan])
def test_dropout_in_the_trunk_stays_random_and_warns_of_the_cost(fn):
    trunk, rest = precompute(fn, PARAMS, "train head")
    with pytest.warns(UserWarning, match="run again on every step"):
        stored = trunk(X, Y, key=KEY)
    other = jax.random.key(1)
    assert_close(jax.jit(rest)(PARAMS, stored, key=other), fn(PARAMS, X, Y, other))


def test_a_spec_that_trains_the_first_layer_warns():
    trunk, rest = precompute(loss, PARAMS, "train body")
    with pytest.warns(UserWarning, match="nothing is saved"):
        stored = trunk(X, Y)
    assert_close(rest(PARAMS, stored), loss(PARAMS, X, Y))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Linear(5, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.body = nnx.Linear(4, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(3, 1, rngs=rngs)

    def loss(self, x):
        return (self.head(self.dropout(self.body(self.norm(self.stem(x))))) ** 2).mean()


def test_an_nnx_models_keys_and_statistics_go_on_moving():
    ours, theirs = Net(), Net()
    trunk, rest = precompute(Net.loss, ours, "train head")
    stored = trunk(X)
    assert shapes(stored) == [(4,), (4,), (6, 3)]
    step, plain = nnx.jit(unifreeze.value_and_grad(rest, "train head")), nnx.jit(Net.loss)
    losses = [(float(step(ours, stored)[0]), float(plain(theirs, X))) for _ in range(3)]
    assert_close(*zip(*losses, strict=True))
    assert len(set(losses)) == 3
    assert_close(ours.norm.var[...], theirs.norm.var[...])

    ours.eval()
    with pytest.raises(SpecError, match="the model's mode"):
        rest(ours, stored)


def test_statistics_returned_as_aux_go_on_moving():
    model = zoo.build("convnet", "linen")
    trunk, rest = precompute(model.train_loss, model.params, "train @head")
    stored, ours, theirs = trunk(model.batch), model.params, model.params
    step, plain = jax.jit(rest), jax.jit(model.train_loss)
    for _ in range(2):
        (a, ours), (b, theirs) = step(ours, stored), plain(theirs, model.batch)
    assert_close((a, ours), (b, theirs))


class Scanned(nnx.Module):
    def __init__(self):
        def block(key):
            rngs = nnx.Rngs(key)
            layers = nnx.Linear(5, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs)
            return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs), jnp.tanh)

        self.blocks = nnx.vmap(block)(jax.random.split(KEY, 4))
        self.head = nnx.Linear(5, 1, rngs=nnx.Rngs(0))

    def loss(self, x):
        scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return (self.head(scan(x, self.blocks)) * np.arange(6)[:, None]).mean()


@pytest.mark.parametrize("spec", ["train head", "train blocks[-1:]"])
def test_keys_that_a_scan_does_not_use_hold_nothing_back(spec):
    model = Scanned()
    model.eval()
    trunk, rest = precompute(Scanned.loss, model, spec)
    stored = trunk(X)
    assert shapes(stored) == [X.shape]
    assert "scan" not in str(jax.make_jaxpr(rest)(model, stored))
    assert_close(jax.jit(rest)(model, stored), jax.jit(Scanned.loss)(model, X))


@pytest.mark.parametrize("reverse", [False, True])
def test_no_trained_value_of_a_sliced_array_is_stored(reverse):
    def fn(params, x, ids):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), x.sum(1)))
        x, sums = jax.lax.scan(layer, x, params["stack"].astype("f"), reverse=reverse)
        return (x * params["table"][ids]).mean() + sums.mean()

    rng, ids = np.random.default_rng(1), np.array([0, 1, 3, 3, -1, 99])
    params = {"stack": rng.normal(size=(11, 5, 5)).astype("f") / 2, "table": X[:4].copy()}
    trunk, rest = precompute(fn, params, "train stack[2:9:2], table[-1:]")
    stored = jax.device_get(trunk(X, ids))
    params["stack"][2:9:2] += 0.1
    params["table"][-1] += 1
    assert_close(*(jax.jit(f)(params, *x) for f, x in [(rest, [stored]), (fn, [X, ids])]))
