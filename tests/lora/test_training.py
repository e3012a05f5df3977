"""A run with adapters is that of plain optax on factors made by hand, in every framework."""

import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx, serialization
from lora.by_hand import KEY, assert_close, halves, noise, rounded

import unifreeze

STEPS = 20
SPECS = {
    "transformer": """
        train embed lora 2 alpha 1
        train @blocks[1:].attn.{query,out} lora 3 alpha 6
        train @blocks[-1].attn.query lora 1 lr 0.5
        train @blocks[0].mlp.up lora 2 as late from 5
        train @blocks[-1].mlp.up, @head
    """,
    "convnet": "train stem, @blocks[-2:] lora 2; train head.bias as late from 5",
}
# What those specs say, for the reference: name -> (rank, scale, rate, first step).
ADAPTED = {
    "transformer": {
        "embed.weight": (2, 0.5, 1, 0),
        **{f"blocks.{i}.attn.out.weight": (3, 2, 1, 0) for i in (1, 2, 3)},
        **{f"blocks.{i}.attn.query.weight": (3, 2, 1, 0) for i in (1, 2)},
        "blocks.3.attn.query.weight": (1, 1, 0.5, 0),
        "blocks.0.mlp.up.weight": (2, 1, 1, 5),
    },
    "convnet": dict.fromkeys(
        ["stem.weight", "blocks.2.conv.weight", "blocks.3.conv.weight"], (2, 1, 1, 0)
    ),
}
WHOLE = {
    "transformer": dict.fromkeys(
        ["blocks.3.mlp.up.weight", "blocks.3.mlp.up.bias", "head.weight", "head.bias"], 0
    ),
    "convnet": {"head.bias": 5},
}
ADAMW = optax.adamw(1e-2, eps=1e-3)


def first_factors(model):
    """Ours for the reference's own listed weights, which every framework must start from too."""
    nested = {}
    for name, value in zoo.weights(model).items():
        *layers, last = name.split(".")
        last = {"weight": "embedding" if layers == ["embed"] else "kernel"}.get(last, last)
        last = "scale" if last == "kernel" and value.ndim == 1 else last
        functools.reduce(lambda x, key: x.setdefault(key, {}), layers, nested)[last] = value
    trainable, _ = unifreeze.partition(nested, SPECS[model], key=KEY)
    layers = {x: functools.reduce(dict.get, x.split(".")[:-1], trainable) for x in ADAPTED[model]}
    return {name: layer.get("kernel") or layer["embedding"] for name, layer in layers.items()}


@functools.cache
def by_hand(model):
    base, adapted = zoo.weights(model), ADAPTED[model]
    trained = first_factors(model) | {name: base[name] for name in WHOLE[model]}
    starts = {name: adapted[name][3] for name in adapted} | WHOLE[model]
    assert all(trained[name]["lora_a"].shape[1] == x[0] for name, x in adapted.items())

    def merged(trained):
        def weight(name, x):
            if name not in adapted:
                return x
            update = adapted[name][1] * x["lora_a"] @ x["lora_b"]
            return base[name] + update.reshape(base[name].shape)

        return base | {name: weight(name, x) for name, x in trained.items()}

    @functools.partial(jax.jit, static_argnums=2)
    def step(trained, states, running):
        value, grads = jax.value_and_grad(
            lambda x: zoo.reference.loss(model, merged(x), zoo.batch(model))
        )(trained)
        for name in running:
            updates, states[name] = ADAMW.update(grads[name], states[name], trained[name])
            updates = optax.tree.scale(adapted[name][2] if name in adapted else 1, updates)
            trained[name] = optax.apply_updates(trained[name], updates)
        return trained, states, value

    states, losses = {name: ADAMW.init(x) for name, x in trained.items()}, []
    for i in range(STEPS):
        trained, states, value = step(trained, states, tuple(x for x in starts if starts[x] <= i))
        losses.append(value)
    return losses, merged(trained)


def run(loss, trainable, frozen, tx, steps):
    @eqx.filter_jit
    def step(trainable, state, frozen):
        value, grads = jax.value_and_grad(unifreeze.on_parts(loss))(trainable, frozen)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, value

    state, losses = tx.init(trainable), []
    for _ in range(steps):
        trainable, state, value = step(trainable, state, frozen)
        losses.append(value)
    return trainable, state, losses


@pytest.mark.halved
@pytest.mark.parametrize(("name", "framework", "stacked"), [x for x in zoo.CASES if x[0] != "mlp"])
def test_twenty_steps_from_one_key_are_those_by_hand(name, framework, stacked):
    model, spec = zoo.build(name, framework, stacked=stacked), SPECS[name]
    trainable, frozen = unifreeze.partition(model.params, spec, key=KEY)
    tx = unifreeze.optimizer(model.params, spec, {"train": ADAMW, "late": ADAMW})
    tuned, _, losses = run(lambda p: model.loss(p, model.batch), trainable, frozen, tx, STEPS)
    found = model.to_reference(unifreeze.combine(tuned, frozen))
    assert_close((losses, found), by_hand(name))
    for path in found.keys() - ADAPTED[name].keys() - WHOLE[name].keys():
        assert (found[path] == zoo.weights(name)[path]).all()
    assert unifreeze.dense_arrays(model.loss, model.params, spec, model.batch) == {}
    count = sum(x.size for x in jax.tree.leaves(trainable))
    assert unifreeze.summary(model.params, spec).trainable == count


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_eight_bits_round_each_output_of_each_layer(framework):
    model = zoo.build("transformer", framework, stacked=True)
    parts = unifreeze.partition(model.params, "train @blocks[-1].mlp, @norm", bits=8)
    expected = {
        name: x if x.ndim == 1 or "3.mlp" in name else rounded(x, int(name == "embed.weight"))
        for name, x in zoo.weights("transformer").items()
    }
    assert_close(model.to_reference(unifreeze.combine(*parts)), expected, 1e-6)
    value = eqx.filter_jit(unifreeze.on_parts(model.loss))(*parts, model.batch)
    assert_close(value, zoo.reference.loss("transformer", expected, model.batch))


PARAMS = noise(
    {"layers": {"kernel": (4, 6, 6), "bias": (4, 6)}, "head": {"kernel": (6, 3), "bias": (3,)}}
)
SPEC = "train layers[1:] lora 2; set layers[-1] as fast; train head"
GROUPS = {"train": optax.adam(0.1), "fast": optax.adam(0.2)}


def loss(params, x=None):
    def layer(x, own):
        return jnp.tanh(x @ own["kernel"] + own["bias"]), None

    x = jnp.ones((2, 6), params["head"]["bias"].dtype) if x is None else x
    x = jax.lax.scan(layer, x, params["layers"])[0]
    return ((x @ params["head"]["kernel"]).astype("f") ** 2).sum()


def test_factors_start_as_in_peft_and_change_nothing():
    params = noise({"embed": {"embedding": (50, 400)}, "layers": {"kernel": (3, 400, 20)}})
    trainable, frozen = unifreeze.partition(params, "train ** lora 8", key=KEY)
    table, stack = trainable["embed"]["embedding"], trainable["layers"]["kernel"]
    assert not table["lora_a"].any()
    assert not stack["lora_b"].any()
    assert np.std(table["lora_b"]) == pytest.approx(1, abs=0.05)
    assert np.abs(stack["lora_a"]).max() == pytest.approx(400**-0.5, rel=0.01)
    assert np.std(stack["lora_a"]) == pytest.approx(1200**-0.5, rel=0.03)
    assert len({x.tobytes() for x in np.asarray(stack["lora_a"])}) == 3
    assert optax.tree.allclose(unifreeze.combine(trainable, frozen), params, rtol=0, atol=0)

    for key in (KEY, jax.random.PRNGKey(0)):
        last, _ = unifreeze.partition(params, "train layers[-1] lora 8", key=key)
        assert (last["layers"]["kernel"]["lora_a"] == stack["lora_a"][-1]).all()
    other, _ = unifreeze.partition(params, "train ** lora 8", key=jax.random.key(1))
    assert (other["layers"]["kernel"]["lora_a"] != stack["lora_a"]).all()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_other_rules_do_not_change_how_a_matrix_starts(impl):
    params = noise({"a": {"kernel": (2, 4, 5)}, "layers": {"kernel": (3, 4, 4), "bias": (3, 4)}})
    specs = "train layers lora 2", "train a lora 2 inputs [0, 1]; train layers[1:] lora 2"
    every, some = (
        unifreeze.partition(params, spec, key=jax.random.key(0, impl=impl))[0]["layers"]["kernel"]
        for spec in specs
    )
    assert (every["lora_a"][1:] == some["lora_a"]).all()


@pytest.mark.parametrize("split", [False, True])
def test_each_factor_is_a_param_of_its_own(split):
    model = nnx.Linear(4, 6, rngs=nnx.Rngs(0))
    params = nnx.state(model) if split else model
    trainable, frozen = halves(params, "train kernel lora 2")
    blank, _ = unifreeze.partition(params, "train kernel lora 2", key=KEY)
    nnx.replace_by_pure_dict(blank, pure := nnx.to_pure_dict(trainable))
    update = pure["kernel"]["lora_a"] @ pure["kernel"]["lora_b"]
    assert_close(unifreeze.combine(blank, frozen).kernel[...], model.kernel[...] + update)
    tx = unifreeze.optimizer(params, "train kernel lora 2", optax.sgd(1.0, momentum=0.5))
    assert_close(tx.update(blank, tx.init(blank))[0], optax.tree.scale(-1, trainable))


def test_experts_start_alike_stacked_and_listed():
    expert = {"up": {"kernel": np.ones((4, 6), "f")}, "down": {"kernel": np.ones((6, 4), "f")}}
    listed = {"layers": [{"experts": [expert] * 3}] * 2}
    stacked = jax.tree.map(
        lambda x: np.ones((2, 3, *x.shape), "f"), {"layers": {"experts": expert}}
    )
    ours, theirs = (
        unifreeze.partition(x, "train ** lora 2", key=KEY)[0] for x in (listed, stacked)
    )
    for i, j in np.ndindex(2, 3):
        one = jax.tree.map(lambda x, at=(i, j): x[at], theirs["layers"]["experts"])
        assert optax.tree.allclose(ours["layers"][i]["experts"][j], one, rtol=0, atol=0)


def test_whole_trees_are_refused_with_the_form_that_works():
    tx = unifreeze.optimizer(PARAMS, SPEC, GROUPS)
    state = tx.init(unifreeze.partition(PARAMS, SPEC, key=KEY)[0])
    for call in [
        lambda: tx.init(PARAMS),
        lambda: tx.update(PARAMS, state, PARAMS),
        lambda: unifreeze.optimizer(None, SPEC, GROUPS).init(PARAMS),
        lambda: unifreeze.grad(loss, SPEC)(PARAMS),
        lambda: unifreeze.mask(PARAMS, SPEC),
        lambda: unifreeze.labels(PARAMS, SPEC),
        lambda: unifreeze.stop_gradient(PARAMS, SPEC),
        lambda: unifreeze.norms(PARAMS, SPEC),
    ]:
        with pytest.raises(unifreeze.SpecError, match=r"(?s)'layers.weight' has 'lora'.*on_parts"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "key=jax.random.key"), ({"key": 0}, "one PRNG key"), ({"key": KEY, "bits": 4}, "bits=8")],
)
def test_bad_arguments(options, message):
    with pytest.raises(unifreeze.SpecError, match=message):
        unifreeze.partition(PARAMS, SPEC, **options)


def test_halves_of_two_partitions_are_refused():
    _, frozen = unifreeze.partition(PARAMS, SPEC, key=KEY)
    for other in (SPEC.replace("lora 2", "lora 3"), SPEC.replace("lora 2", "")):
        with pytest.raises(unifreeze.SpecError, match=r"two halves of one partition.*layers"):
            unifreeze.combine(unifreeze.partition(PARAMS, other, key=KEY)[0], frozen)


def test_a_plan_serves_for_the_trainable_half():
    plan = unifreeze.plan(PARAMS, SPEC)
    trainable, frozen = halves(PARAMS, plan)
    options = {"before": optax.clip_by_global_norm(1.0), "around": lambda x: optax.MultiSteps(x, 2)}
    ways = [(PARAMS, SPEC, False), (trainable, plan, False), (None, plan, True)]
    first, *others = (
        run(loss, trainable, frozen, unifreeze.optimizer(x, spec, GROUPS, compact=c, **options), 4)
        for x, spec, c in ways
    )
    assert first[2][-1] != first[2][0]
    assert all(optax.tree.allclose(first[0], other[0]) for other in others)
    assert unifreeze.summary(trainable, plan).trainable == 3 * 24 + 21
    last = jax.tree.map(lambda x: x[-1], trainable["layers"]["kernel"])
    for found in unifreeze.norms(trainable, plan), unifreeze.norms((trainable, frozen), SPEC):
        assert_close(found["fast"], optax.tree.norm(last))
    simple = unifreeze.plan(PARAMS, "train layers[1:] lora 2 as low; train head")
    labels = unifreeze.labels(trainable, simple)
    assert labels["layers"]["kernel"] == {"lora_a": "low", "lora_b": "low"}


def test_state_is_carried_reset_and_stored():
    trainable, frozen = halves(PARAMS, SPEC, bits=8)
    tx = unifreeze.optimizer(PARAMS, SPEC, GROUPS)
    tuned, state, _ = run(loss, trainable, frozen, tx, 2)

    joined = "train layers[1:] lora 2; train head"
    fresh = unifreeze.optimizer(PARAMS, joined, GROUPS["train"]).init(tuned)
    carried, report = unifreeze.carry_state(state, fresh, PARAMS, SPEC, joined)
    assert not report.new
    slow, fast = (optax.tree.get(state.inner_states[x], "mu")["layers"] for x in ("train", "fast"))
    expected = jax.tree.map(lambda *x: jnp.concatenate(x), slow, fast)
    assert_close(optax.tree.get(carried, "mu")["layers"], expected)
    with pytest.raises(unifreeze.SpecError, match="different adapters"):
        unifreeze.carry_state(state, fresh, PARAMS, SPEC, "train layers lora 2")

    reset = unifreeze.reset_group(state, tx.init(tuned), PARAMS, SPEC, "fast")
    assert [int(optax.tree.get(reset.inner_states[x], "count")) for x in GROUPS] == [2, 0]

    blank = (trainable, tx.init(trainable))
    loaded = serialization.from_bytes(blank, serialization.to_bytes((tuned, state)))
    assert_close(loaded, (tuned, state))
    unpickled = pickle.loads(pickle.dumps((tuned, frozen)))
    assert_close(unifreeze.combine(*unpickled), unifreeze.combine(tuned, frozen))


def test_a_master_copy_and_a_cast_base():
    small = unifreeze.cast_frozen(PARAMS, "train ** lora 2")
    assert {x.dtype.name for x in jax.tree.leaves(small)} == {"bfloat16"}
    tx = unifreeze.optimizer(small, SPEC, GROUPS)
    with pytest.warns(unifreeze.SpecWarning, match="no master copy"):
        tx.init(unifreeze.partition(small, SPEC, key=KEY)[0])
    trainable, frozen = unifreeze.partition(small, SPEC, key=KEY, master=jnp.float32)
    tuned, _, losses = run(loss, trainable, frozen, tx, 10)
    assert losses[-1] < losses[0] / 2
    assert {x.dtype.name for x in jax.tree.leaves(tuned)} == {"float32"}
    assert {x.dtype.name for x in jax.tree.leaves(unifreeze.combine(tuned, frozen))} == {"bfloat16"}
    [problem] = unifreeze.diagnose(loss, small, "train layers lora 2").problems
    assert "no master copy" in problem
    assert not unifreeze.diagnose(loss, small, "train layers lora 2", master=jnp.float32).problems


def test_diagnose_counts_the_factors():
    found = unifreeze.diagnose(loss, PARAMS, "train layers[1:] lora 2")
    assert (found.problems, found.trained_bytes) == ([], 4 * 3 * 24)


def test_a_stored_trunk_serves_adapters():
    spec, x = "train layers[2:] lora 2", noise((2, 6))
    trainable, frozen = halves(PARAMS, spec)
    trunk, rest = unifreeze.precompute(loss, PARAMS, spec)
    found = jax.jit(jax.grad(unifreeze.on_parts(rest)))(trainable, frozen, trunk(x))
    assert_close(found, jax.grad(unifreeze.on_parts(loss))(trainable, frozen, x))
    with pytest.raises(unifreeze.SpecError, match="precompute was given a spec that freezes it"):
        jax.jit(jax.grad(unifreeze.on_parts(rest)))(
            *halves(PARAMS, "train layers lora 2"), trunk(x)
        )


def test_attention_with_an_axis_for_heads_is_adapted_as_one_matrix():
    x = noise((2, 5, 12))
    for use_bias in (True, False):
        module = nn.MultiHeadDotProductAttention(2, qkv_features=8, use_bias=use_bias)
        typed = nnx.MultiHeadAttention(2, 12, 8, use_bias=use_bias, decode=False, rngs=nnx.Rngs(0))
        for params, apply in (module.init(KEY, x), module.apply), (typed, lambda m, x: m(x)):
            trainable, _ = unifreeze.partition(params, "train query, out lora 3", key=KEY)
            shapes = [leaf.shape for leaf in jax.tree.leaves(trainable)]
            assert shapes == [(8, 3), (3, 12), (12, 3), (3, 8)]
            dense = unifreeze.dense_arrays(
                lambda p, apply=apply: apply(p, x).sum(), params, "train ** lora 3"
            )
            assert dense == {}


def test_a_tied_nnx_table_is_adapted_in_both_uses_beside_changing_state():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(9, 4, rngs=rngs)
            self.norm = nnx.BatchNorm(4, rngs=rngs)

        def __call__(self, ids):
            return (self.embed.attend(self.norm(self.embed(ids))) ** 2).mean()

    model, ids = Tied(nnx.Rngs(0)), jnp.arange(5)
    trainable, frozen = halves(model, "train embed lora 2")
    step = jax.value_and_grad(unifreeze.on_parts(Tied.__call__, with_state=True), has_aux=True)
    (value, state), _ = jax.jit(step)(trainable, frozen, nnx.state(model, nnx.BatchStat), ids)
    factors = nnx.to_pure_dict(trainable)["embed"]["embedding"]
    model.embed.embedding[...] += factors["lora_a"] @ factors["lora_b"]
    assert_close((value, state), (model(ids), nnx.state(model, nnx.BatchStat)))


def test_halves_with_a_box_for_each_factor_can_be_pickled():
    params = {"dense": {"kernel": nn.Partitioned(noise((4, 6)), (None, "model"))}}
    parts = halves(params, "train dense lora 2", bits=8)
    unpickled = pickle.loads(pickle.dumps(parts))
    assert_close(unpickled, parts)
    assert_close(unifreeze.combine(*unpickled), unifreeze.combine(*parts))
