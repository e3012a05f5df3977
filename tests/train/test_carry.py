"""`carry_state`, against plain optax on a model split by hand."""

import random
from typing import NamedTuple

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import unifreeze
from unifreeze import SpecError, carry_state

ADAM = optax.adam(0.1)
SHAPES = {"a": (3,), "b": (3,), "table": (6, 4)}


def noise(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {k: jnp.asarray(rng.normal(size=s).astype(np.float32)) for k, s in shapes.items()}


PARAMS = noise(100)


def build(spec, inner=ADAM, params=PARAMS, **options):
    if spec is None:
        return inner
    groups = unifreeze.plan(params, spec).groups
    return unifreeze.optimizer(params, spec, dict.fromkeys(groups, inner), **options)


def run(tx, steps, state=None, pick=lambda tree: tree, shapes=SHAPES):
    """The last updates and the state. The gradient depends on the step's number alone."""
    params, update = pick(noise(100, shapes)), jax.jit(tx.update)
    state = tx.init(params) if state is None else state
    for step in steps:
        updates, state = update(pick(noise(step, shapes)), state, params)
    return updates, state


def change(old, new, inner=ADAM, steps=3, **options):
    """The updates of the first step after the change, and the report."""
    tx, state = build(new, inner), run(build(old, inner), range(steps))[1]
    state, report = carry_state(state, tx.init(PARAMS), PARAMS, old, new, **options)
    return run(tx, [steps], state)[0], report


def close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def unbroken():
    return run(ADAM, range(4))[0]


@pytest.fixture(scope="module")
def first():
    return run(ADAM, [3])[0]


def test_moments_follow_the_path_and_not_the_shape(unbroken, first):
    updates, report = change("train a, table", "train b; train table as other")
    close(updates, {"a": np.zeros(3), "b": first["b"], "table": unbroken["table"]})
    assert (report.kept, report.dropped, report.new) == (("table",), ("a",), ("b",))
    assert str(report).splitlines() == [
        "kept        1  table",
        "dropped     1  a",
        "new         1  b",
    ]


def test_from_a_plain_run(unbroken):
    updates, report = change(None, "train a, table[1:3]")
    close(updates["a"], unbroken["a"])
    close(updates["table"][1:3], unbroken["table"][1:3])
    assert report.kept == ("a", "table[1:3]")
    assert report.dropped == ("b", "table[0|3:6]")


def test_to_a_plain_run_keeps_moments_and_starts_the_rest_afresh(first):
    spec = "train a, table[1:3]"
    old, by_hand = run(build(spec), range(3))[1], run(ADAM, range(3))[1][0]
    state, report = carry_state(old, ADAM.init(PARAMS), PARAMS, spec, None, count=0)
    close(state[0].mu["a"], by_hand.mu["a"])
    close(state[0].nu["table"][1:3], by_hand.nu["table"][1:3])
    updates = run(ADAM, [3], state)[0]
    close((updates["b"], updates["table"][3:]), (first["b"], first["table"][3:]))
    assert report.new == ("b", "table[0|3:6]")
    assert "It is now 0" in str(report)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("train a", "train a, b", r"trained 0 and 3 steps\. New to it: b\."),
        ("train a", None, "New to it: b, table"),
        ("train table[:2]", "train table[:4]", r"New to it: table\[2:4\]"),
        ("train a; train b from 1", "train a, b", "trained 2 and 3 steps"),
        ("train a; train b from 3", "train a, b", "New to it: b"),
    ],
)
def test_parameters_of_different_ages_never_share_a_count_in_silence(old, new, message):
    with pytest.raises(SpecError, match=f"(?s){message}.*as later.*count=0"):
        change(old, new)


@pytest.mark.parametrize("new", ["train a; train b as later", "train a; train b from 10000"])
def test_no_spike_after_ten_thousand_steps(new):
    old = optax.tree_utils.tree_set(run(build("train a"), [0])[1], count=jnp.int32(10_000))
    tx = build(new)
    state = carry_state(old, tx.init(PARAMS), PARAMS, "train a", new, step=10_000)[0]
    close(np.abs(run(tx, [1], state)[0]["b"]), np.full(3, 0.1))


def test_what_count_zero_does_to_the_kept_parameters():
    ones = jax.tree.map(jnp.ones_like, PARAMS)
    settled = jax.tree.map(jnp.ones_like, build("train a").init(PARAMS))
    state = carry_state(settled, ADAM.init(PARAMS), PARAMS, "train a", None, count=0)[0]
    close(ADAM.update(ones, state)[0]["a"], np.full(3, -0.1 * (1 - 0.999) ** 0.5 / (1 - 0.9)))


def test_moments_wait_in_a_stage_that_has_not_started(unbroken):
    waiting, state = "train a from 50", run(ADAM, range(3))[1]
    state = carry_state(state, build(waiting).init(PARAMS), PARAMS, None, waiting, step=3)[0]
    state = carry_state(state, build("train a").init(PARAMS), PARAMS, waiting, "train a")[0]
    close(run(build("train a"), [3], state)[0]["a"], unbroken["a"])


def test_momentum_has_no_count_so_anything_may_join():
    sgd = optax.sgd(0.1, momentum=0.9)
    updates, _ = change("train table[:2]", "train table[1:4]", sgd)
    close(updates["table"][1], run(sgd, range(4))[0]["table"][1])
    close(updates["table"][2:4], -0.1 * noise(3)["table"][2:4])


@pytest.mark.parametrize("seed", range(4))
def test_each_element_keeps_its_momentum_between_random_slices(seed):
    rng, trace = random.Random(seed), optax.trace(0.5)

    def draw():
        mask, rules = np.zeros((6, 4), bool), []
        for _ in range(3):
            (top, bottom), (left, right) = (sorted(rng.sample(range(n), 2)) for n in (7, 5))
            rules.append(f"train table[{top}:{bottom}, {left}:{right}] as {rng.choice('xy')}")
            mask[top:bottom, left:right] = True
        return "; ".join(rules), mask

    (old, before), (new, after) = draw(), draw()
    updates, _ = change(old, new, trace, steps=1)
    close(updates["table"], after * (noise(1)["table"] + 0.5 * before * noise(0)["table"]))


def test_the_step_is_carried_or_asked_for(unbroken, first):
    staged = "train a; train b from 3; train table from 4"
    for updates, _ in (
        change("train a; train b from 9", staged),
        change("train a", staged, step=3),
    ):
        close(updates, {"a": unbroken["a"], "b": first["b"], "table": np.zeros((6, 4))})
    with pytest.raises(SpecError, match="Pass step="):
        change("train a", staged)


@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(optax.linear_schedule(0.1, 0.0, 8)),
        optax.MultiSteps(ADAM, 2),
        optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.0, 8)),
        optax.apply_if_finite(optax.lion(0.1), 3),
        optax.named_chain(("one", optax.trace(0.5)), ("two", optax.trace(0.9))),
        optax.adagrad(0.1),
    ],
)
def test_a_run_goes_on_as_if_unbroken(inner):
    updates, report = change("train a, b, table[1:5]", "train a as x; train table[2:4]", inner)
    expected = run(inner, range(4))[0]
    close((updates["a"], updates["table"][2:4]), (expected["a"], expected["table"][2:4]))
    assert report.kept == ("a", "table[2:4]")


def test_a_chain_becomes_before_and_wrappers_may_move_outside():
    early, late, spec = optax.trace(0.5), optax.trace(0.9), "train table[2:4]"
    plain = optax.MultiSteps(optax.chain(early, late), 2)
    tx = optax.MultiSteps(build(spec, late, before=early), 2)
    state, report = carry_state(run(plain, range(3))[1], tx.init(PARAMS), PARAMS, None, spec)
    close(run(tx, [3], state)[0]["table"][2:4], run(plain, range(4))[0]["table"][2:4])
    assert (report.kept, report.new) == (("table[2:4]",), ())


def test_from_a_hand_written_multi_transform(unbroken):
    labels = {"a": "on", "b": "off", "table": "on"}
    old = run(optax.multi_transform({"on": ADAM, "off": optax.set_to_zero()}, labels), range(3))[1]
    tx = build("train a")
    state, report = carry_state(old, tx.init(PARAMS), PARAMS, None, "train a")
    close(run(tx, [3], state)[0]["a"], unbroken["a"])
    assert report.dropped == ("table",)


def test_injected_rates_are_the_new_optimizers_even_in_a_model_with_a_b1():
    shapes = {"b1": (3,), "b2": (3,)}
    params, adam = noise(100, shapes), optax.inject_hyperparams(optax.adam)
    tx, old = build("train b1", adam(0.01), params), run(adam(0.1), range(3), shapes=shapes)[1]
    state, report = carry_state(old, tx.init(params), params, None, "train b1")
    expected = run(optax.adam(0.01), range(4), shapes=shapes)[0]
    close(run(tx, [3], state, shapes=shapes)[0]["b1"], expected["b1"])
    assert "learning_rate" in report.notes[0]


def test_adafactors_factors_are_carried_whole_or_restarted_loudly():
    factored = optax.scale_by_factored_rms(min_dim_size_to_factor=2)
    expected = run(factored, range(4))[0]
    updates, _ = change(None, "train table, a[:2]", factored)
    close((updates["table"], updates["a"][:2]), (expected["table"], expected["a"][:2]))
    with pytest.warns(UserWarning, match=r"starts afresh for table\[0:5\]"):
        updates, report = change(None, "train table[:5]", factored)
    close(updates["table"][:5], run(factored, [3], pick=lambda tree: tree["table"][:5])[0])
    assert (report.kept, report.new) == ((), ("table[0:5]",))


def test_the_memory_of_lbfgs_is_carried_whole_or_restarted_loudly():
    lbfgs = optax.scale_by_lbfgs(memory_size=2)
    old, update = lbfgs.init(PARAMS), jax.jit(lbfgs.update)
    for step in range(3):
        old = update(noise(step), old, noise(step))[1]
    state, _ = carry_state(old, build("", lbfgs).init(PARAMS), PARAMS, None, "")
    chex.assert_trees_all_equal(state.inner_states["train"].inner_state, old)
    fresh = build("train a", lbfgs).init(PARAMS)
    with pytest.warns(UserWarning, match="sums over all of its parameters"):
        state, report = carry_state(old, fresh, PARAMS, None, "train a")
    chex.assert_trees_all_equal(state, fresh)
    assert (report.kept, report.new) == ((), ("a",))


def test_muon_which_partitions_by_itself():
    muon = optax.contrib.muon(0.1)
    updates, expected = change(None, "freeze b", muon)[0], run(muon, range(4))[0]
    close((updates["a"], updates["table"]), (expected["a"], expected["table"]))


def test_another_optimizer_starts_afresh_with_a_warning():
    old, fresh = run(optax.lion(0.1), [0])[1], ADAM.init(PARAMS)
    with pytest.warns(UserWarning, match="ScaleByLionState and the new one ScaleByAdamState"):
        state, report = carry_state(old, fresh, PARAMS, None, None)
    chex.assert_trees_all_equal(state, fresh)
    assert report.dropped == report.new == ("a", "b", "table")


class Pair(NamedTuple):
    mu: jax.Array
    count: jax.Array


@pytest.mark.parametrize(
    "pick",
    [
        lambda t: (t["a"], t["b"]),
        lambda t: [Pair(t["a"], t["b"])],
        lambda t: Pair(t["a"], t["b"]),
        lambda t: {"w": t["a"], "mu": {"w": t["b"]}, "count": t["table"]},
        lambda t: t["a"],
    ],
)
def test_models_that_look_like_optimizer_state(pick):
    params, old = pick(PARAMS), run(ADAM, range(3), pick=pick)[1]
    tx = build("", params=params)
    state, report = carry_state(old, tx.init(params), params, None, "")
    chex.assert_trees_all_equal(state.inner_states["train"].inner_state, old)
    assert len(report.kept) == len(jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("framework", "stacked"), [*((f, True) for f in zoo.FRAMEWORKS), ("equinox", False)]
)
def test_every_framework(framework, stacked):
    old, new = "train @blocks[1:3], @head", "train @blocks[2]; train @blocks[3] as later"
    model = zoo.build("mlp", framework, stacked)
    flats = [zoo.weights("mlp", seed) for seed in (1, 2)]
    params, grads = model.params, [model.from_reference(flat) for flat in flats]
    before, after = build(old, params=params), build(new, params=params)
    state = eqx.filter_jit(before.update)(grads[0], before.init(params))[1]
    state, _ = carry_state(state, after.init(params), params, old, new)
    updates = model.to_reference(eqx.filter_jit(after.update)(grads[1], state)[0])
    update, fresh = jax.jit(ADAM.update), ADAM.init(flats[0])
    second, first = update(flats[1], update(flats[0], fresh)[1])[0], update(flats[1], fresh)[0]
    for name, value in updates.items():
        by_block = {"blocks.2": second[name], "blocks.3": first[name]}
        close(value, by_block.get(name[:8], 0 * value))


def test_nnx_optimizer():
    grads = nnx.state(zoo.build("mlp", "nnx", seed=1).params)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, grads))
    model = zoo.build("mlp", "nnx")
    module, reference, spec = model.params, nnx.clone(model.params), "train head"
    old, plain = (nnx.Optimizer(m, ADAM, wrt=nnx.Param) for m in (module, reference))
    step(module, old)
    new = nnx.Optimizer(module, build(spec, params=module, before=optax.identity()), wrt=nnx.Param)
    new.opt_state, report = carry_state(old.opt_state, new.opt_state, module, None, spec)
    grads = jax.tree.map(jnp.cos, grads)
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(module, new)
    step(reference, plain)
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(reference, plain)
    close(module.head.kernel[...], reference.head.kernel[...])
    assert report.kept == ("head.bias", "head.weight")


def test_boxes_integer_leaves_and_a_checkpoint(unbroken):
    def pick(tree):
        boxed = {**tree, "table": nn.Partitioned(tree["table"], ("rows", None))}
        return {"params": boxed, "batch_stats": {"mean": tree["a"]}}

    params, spec = pick(PARAMS), "train table[1:3]"
    saved = serialization.to_bytes(run(ADAM, range(3), pick=pick)[1])
    old = serialization.from_bytes(jax.eval_shape(ADAM.init, params), saved)
    tx = build(spec, params=params)
    state, report = carry_state(old, tx.init(params), params, None, spec)
    chex.assert_trees_all_equal_structs(state, tx.init(params))
    close(run(tx, [3], state, pick)[0]["params"]["table"].value[1:3], unbroken["table"][1:3])
    assert report.dropped == ("a", "b", "table[0|3:6]")


def test_donating_the_result_leaves_both_arguments_usable():
    spec = "train a; train b as later"
    old, fresh = run(build("train a"), [0])[1], build(spec).init(PARAMS)
    state, _ = carry_state(old, fresh, PARAMS, "train a", spec)
    jax.jit(lambda s: jax.tree.map(lambda x: x + 1, s), donate_argnums=0)(state)
    assert all(x.is_deleted() for x in jax.tree.leaves(state))
    assert not any(x.is_deleted() for x in jax.tree.leaves((old, fresh)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharding_and_dtype_are_the_new_states(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    sharding, spec = NamedSharding(mesh, P(None, "x")), "train table[1:3]"

    def place(state):
        return jax.tree.map(lambda x: jax.device_put(x, sharding) if x.ndim == 2 else x, state)

    old = place(run(ADAM, [0])[1])
    fresh = place(build(spec, optax.adam(0.1, mu_dtype=jnp.bfloat16)).init(PARAMS))
    adam = carry_state(old, fresh, PARAMS, None, spec)[0].inner_states["train"].inner_state[0]
    assert adam.mu["table"].dtype == jnp.bfloat16
    assert adam.nu["table"].sharding == sharding
    assert not adam.count.committed
    np.testing.assert_array_equal(adam.nu["table"], np.asarray(old[0].nu["table"])[1:3])


@pytest.mark.parametrize(
    ("real", "claimed", "message"),
    [
        (None, "train a", r"the spec has the parts \['train'\]"),
        ("train a", "train b", "has 'a', which the spec does not put there"),
        ("train table[:2]", "train table[:3]", r"shape \(2, 4\) for 'table\[0:3\]', not \(3, 4\)"),
        ("train table[:2]", "train table[-2:]", "made for other slices"),
        ("train table[:2]", None, r"shape \(2, 4\) for 'table'"),
        ("train a; train b from 5", None, "it has the parts"),
    ],
)
def test_a_wrong_old_spec(real, claimed, message):
    with pytest.raises(SpecError, match=f"old_state does not fit.*{message}"):
        carry_state(build(real).init(PARAMS), ADAM.init(PARAMS), PARAMS, claimed, None)


def test_other_bad_input():
    state = ADAM.init(PARAMS)
    with pytest.raises(SpecError, match="it has 'extra', and the parameters do not"):
        carry_state(ADAM.init({**PARAMS, "extra": jnp.ones(2)}), state, PARAMS, None, None)
    with pytest.raises(SpecError, match="Restore the checkpoint into"):
        carry_state(serialization.to_state_dict(state), state, PARAMS, None, None)
    with pytest.raises(SpecError, match="outside jit"):
        carry_state(state, jax.eval_shape(ADAM.init, PARAMS), PARAMS, None, None)
    with pytest.raises(SpecError, match=r"tx\.init\(params\)"):
        carry_state(state, ADAM, PARAMS, None, None)
    with pytest.raises(SpecError, match="count must be a whole number"):
        carry_state(state, state, PARAMS, None, None, count=-1)
