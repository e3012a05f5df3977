"""The optimizer on halves, with `around` and `compact`, and the other functions given halves."""

import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from train.loops import assert_close, assert_same_bits, at, jit, noise, train

import unifreeze
from unifreeze import SpecError, combine, partition

SHAPES = {"stem": {"w": (3, 4)}, "blocks": {"w": (5, 4, 4), "b": (5, 4)}, "head": {"w": (4, 3)}}
PARAMS, GRADS = noise(SHAPES), noise(SHAPES, 1, (6,))
STAGED = "train head; train blocks[-2:] lr 0.5; train blocks[1] as slow from 2"
GROUPS = {"train": optax.adamw(0.1), "slow": optax.sgd(0.1, momentum=0.9)}
CLIP = optax.clip_by_global_norm(1.0)


def halves_of(steps, spec):
    return jax.vmap(lambda tree: partition(tree, spec)[0])(steps)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("spec", [STAGED, "train stem.w[0]; train stem.w[:, 1] as slow lr 0.5"])
def test_halves_and_whole_trees_give_the_same_numbers_and_state(spec, compact):
    tx = unifreeze.optimizer(PARAMS, spec, GROUPS, before=CLIP, compact=compact)
    trainable, frozen = partition(PARAMS, spec)
    trainable, state = train(tx, trainable, halves_of(GRADS, spec))
    assert_close((combine(trainable, frozen), state), train(tx, PARAMS, GRADS))


def test_around_accumulates_then_clips_and_stages_count_applied_updates():
    tx = unifreeze.optimizer(
        PARAMS, STAGED, GROUPS, before=CLIP, around=lambda tx: optax.MultiSteps(tx, 2)
    )
    means = jax.tree.map(lambda x: x.reshape(3, 2, *x.shape[1:]).mean(1), GRADS)
    want, _ = train(unifreeze.optimizer(PARAMS, STAGED, GROUPS, before=CLIP), PARAMS, means)
    # Neither what is frozen nor a stage that waits may reach the buffer.
    poisoned = GRADS | {"stem": {"w": GRADS["stem"]["w"] * np.nan}}
    poisoned["blocks"] = jax.tree.map(lambda x: x.at[:4, 1].set(np.nan), GRADS["blocks"])
    params, state = train(tx, PARAMS, poisoned)
    assert_close(params, want)
    assert not np.allclose(params["blocks"]["w"][1], PARAMS["blocks"]["w"][1])
    assert optax.tree.size(state.inner_state.acc_grads) == 3 * 20 + 12
    trainable, frozen = partition(PARAMS, STAGED)
    assert_close(combine(train(tx, trainable, halves_of(poisoned, STAGED))[0], frozen), want)


def test_around_skips_a_step_for_all_groups_and_moves_no_waiting_stage():
    def around(tx):
        return optax.apply_if_finite(optax.chain(tx, optax.add_decayed_weights(-0.1)), 9)

    tx = unifreeze.optimizer(PARAMS, STAGED, GROUPS, around=around)
    grads = at(GRADS, np.s_[:3]) | {"head": {"w": GRADS["head"]["w"][:3].at[1].set(np.inf)}}
    params, state = train(tx, PARAMS, grads)
    assert_close(params, train(tx, PARAMS, at(GRADS, [0, 2]))[0])
    assert_same_bits(params["blocks"]["w"][:3], PARAMS["blocks"]["w"][:3])
    assert optax.tree.get(state, "total_notfinite") == 1


@pytest.mark.parametrize("around", [optax.sgd(1), lambda tx: None])
def test_around_must_wrap_an_optimizer(around):
    with pytest.raises(SpecError, match="around"):
        unifreeze.optimizer(PARAMS, "train head", optax.sgd(1), around=around)


def test_around_must_keep_the_tree():
    tx = unifreeze.optimizer(PARAMS, "train blocks", optax.sgd(1), around=optax.flatten)
    with pytest.raises(SpecError, match="must keep the tree"):
        tx.init(PARAMS)


def test_a_frozen_half_can_still_be_cast():
    trainable, frozen = partition(PARAMS, "train blocks[-2:]")
    small = unifreeze.cast_frozen(frozen, "freeze **")
    assert {x.dtype.name for x in jax.tree.leaves(small)} == {"bfloat16"}
    assert_same_bits(combine(trainable, small)["blocks"]["w"][-2:], PARAMS["blocks"]["w"][-2:])


def test_a_line_search_on_halves():
    spec, tx = "train head.w[:2]", optax.lbfgs()
    trainable, frozen = partition(PARAMS, spec)

    def fn(trainable):
        return ((combine(trainable, frozen)["head"]["w"] - 1) ** 2).sum()

    ours = unifreeze.optimizer(PARAMS, spec, tx)

    @jit
    def step(half):
        value, grads = jax.value_and_grad(fn)(half)
        extra = {"value": value, "grad": grads, "value_fn": fn}
        return [x.update(grads, x.init(half), half, **extra)[0] for x in (ours, tx)]

    assert_close(*step(trainable))


OPTIONS = [{"compact": True}, {"master": "float32"}, {"around": lambda tx: tx}]


@pytest.mark.parametrize("options", OPTIONS)
def test_the_state_of_another_optimizer_is_refused(options):
    tx = unifreeze.optimizer(PARAMS, "train blocks.w[:2]", optax.adam(1), **options)
    for spec in ("train blocks.w[-2:]", "train blocks.b[:2]", "train head"):
        other = unifreeze.optimizer(PARAMS, spec, optax.adam(1), **options)
        with pytest.raises(SpecError, match="carry_state"):
            tx.update(PARAMS, other.init(PARAMS), PARAMS)
    plain = unifreeze.optimizer(PARAMS, "train blocks.w[:2]", optax.adam(1))
    with pytest.raises(SpecError, match="carry_state"):
        plain.update(PARAMS, tx.init(PARAMS), PARAMS)


def linears(count):
    return nnx.Dict(layers=nnx.List([nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(count)]))


@pytest.mark.parametrize("wrt", [nnx.Param, lambda path, _: path[1] == 3], ids=["all", "trained"])
@pytest.mark.parametrize("compact", [False, True])
def test_nnx_optimizer(compact, wrt):
    model, spec = linears(4), "train layers[-1]"
    adamw = optax.adamw(1.0, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
    optimizer = nnx.Optimizer(
        model, unifreeze.optimizer(model, spec, adamw, compact=compact), wrt=wrt
    )
    before = model.layers[3].kernel[...]
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
    assert_close(model.layers[3].kernel[...], before / 2)


def test_a_compact_state_does_not_grow_with_what_is_frozen():
    def nodes(model):
        tx = unifreeze.optimizer(model, "train layers[-1]", optax.adam(1), compact=True)
        return jax.tree.structure(nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param))).num_nodes

    assert nodes(linears(2)) == nodes(linears(6))


def test_a_compact_optimizer_takes_masks_and_a_state_with_empty_entries():
    adamw = optax.adamw(0.1, weight_decay=0.5, mask=jax.tree.map(lambda x: x.ndim == 2, PARAMS))
    spec = "train head, blocks[-2:]"
    full, compact = (unifreeze.optimizer(PARAMS, spec, adamw, compact=x) for x in (False, True))
    params, state = train(full, PARAMS, GRADS)
    carried, _ = unifreeze.carry_state(state, compact.init(params), params, spec, spec)
    assert set(optax.tree.get(carried, "mu")) == {"blocks", "head"}
    for given in (state, carried):
        assert_close(train(compact, params, GRADS, given)[0], train(full, params, GRADS, state)[0])


def test_a_half_needs_a_plan_of_the_whole_model():
    plan = unifreeze.plan(PARAMS, STAGED)
    trainable, frozen = halves = partition(PARAMS, plan)
    grads = halves_of(GRADS, plan)
    ours, theirs = (unifreeze.optimizer(x, plan, GROUPS) for x in (trainable, PARAMS))
    assert_close(train(ours, trainable, grads)[0], train(theirs, trainable, grads)[0])
    summary = str(unifreeze.summary(PARAMS, STAGED))
    assert (
        str(unifreeze.summary(trainable, plan)) == str(unifreeze.summary(halves, STAGED)) == summary
    )
    rows = unifreeze.plan(PARAMS, "train blocks[-2:] as slow")
    assert unifreeze.labels(partition(PARAMS, rows)[0], rows)["blocks"]["w"] == "slow"
    for tree in (frozen, halves):
        with pytest.raises(SpecError, match="frozen half"):
            unifreeze.optimizer(tree, "train **", optax.sgd(1))
    with pytest.raises(SpecError, match="this is the trainable half"):
        unifreeze.stop_gradient(trainable, plan)


def test_carry_state_between_halves_with_a_buffer():
    plans = [unifreeze.plan(PARAMS, f"train blocks[-{n}:]") for n in (2, 3)]
    sgd, around = optax.sgd(0.1, momentum=0.9), lambda tx: optax.MultiSteps(tx, 4)
    old, new = (unifreeze.optimizer(PARAMS, plan, sgd, around=around) for plan in plans)
    trainable, state = train(old, partition(PARAMS, plans[0])[0], halves_of(GRADS, plans[0]))
    fresh = new.init(partition(PARAMS, plans[1])[0])
    carried, report = unifreeze.carry_state(state, fresh, trainable, *plans)
    assert report.new == ("blocks.bias[2]", "blocks.weight[2]")
    for field in ("trace", "acc_grads"):
        before, after = (optax.tree.get(x, field)["blocks"]["w"] for x in (state, carried))
        assert before.any() and not after[0].any()
        assert_same_bits(after[1:], before)
    assert carried.inner_state.mini_step == 2


MODELS = {"dict": lambda: PARAMS, "nnx": lambda: linears(3)}
SAVED = {"dict": "train head, blocks[-2:]", "nnx": "train layers[2], layers[1].kernel[:, 1]"}


def tuned_halves(name):
    model = jax.tree.map(lambda x: x.astype(jnp.bfloat16), MODELS[name]())
    trainable, frozen = partition(model, SAVED[name], master=jnp.float32)
    return model, (trainable, frozen), (jax.tree.map(lambda x: x + 1e-3, trainable), frozen)


@pytest.mark.parametrize("name", MODELS)
def test_save_and_restore_keep_the_master_copy(name, tmp_path):
    model, fresh, tuned = tuned_halves(name)
    unifreeze.save(file := tmp_path / "tuned.safetensors", tuned, SAVED[name])
    with pytest.raises(SpecError, match=r"Pass the model, or the tuple \(trainable, frozen\)"):
        unifreeze.save(file, list(tuned), SAVED[name])
    trainable, frozen = unifreeze.restore(file, fresh)
    assert_same_bits(trainable, tuned[0])
    assert jax.tree.structure(frozen) == jax.tree.structure(fresh[1])
    assert_same_bits(combine(trainable, frozen), combine(*tuned))
    with pytest.warns(unifreeze.SpecWarning, match="rounded"):
        assert_same_bits(unifreeze.restore(file, model), combine(*tuned))
    with pytest.raises(unifreeze.MismatchError, match="another base"):
        unifreeze.restore(file, jax.tree.map(lambda x: x + 1, fresh))


def test_a_pair_of_models_is_no_pair_of_halves(tmp_path):
    pair, file = (PARAMS, noise(SHAPES, 2)), tmp_path / "pair.safetensors"
    unifreeze.save(file, pair, "train 1.head")
    assert_same_bits(unifreeze.restore(file, pair), pair)
    # Release 0.1 read halves as it does any list of two trees.
    listed = list(partition(PARAMS, "train head"))
    unifreeze.save(file, listed, "train 0")
    assert_same_bits(unifreeze.restore(file, listed), listed)


@pytest.mark.parametrize("name", MODELS)
def test_orbax(name, tmp_path):
    model, fresh, tuned = tuned_halves(name)
    tx = unifreeze.optimizer(model, SAVED[name], optax.adam(1), compact=True)
    saved = {"halves": tuned, "state": tx.update(tuned[0], tx.init(tuned[0]))[1]}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        like = {"halves": fresh, "state": tx.init(fresh[0])}
        assert_same_bits(checkpointer.restore(tmp_path / "run", like), saved)


def test_boxes_that_a_slice_cannot_fill_are_fitted_in_every_part_of_the_state():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices()[:4])
    params = {"table": nn.Partitioned(jnp.ones((8, 4), jnp.bfloat16), ("x", None))}
    options = {"master": jnp.float32, "around": lambda tx: optax.MultiSteps(tx, 1)}
    with jax.set_mesh(mesh):
        tx = unifreeze.optimizer(params, "train table[-3:]", optax.sgd(1, 0.9), **options)
    updates, state = jit(tx.update)(params, tx.init(params), params)
    assert updates["table"].value[:, 0].tolist() == [0] * 5 + [-1] * 3
    assert not any(map(any, jax.tree.leaves(nn.get_partition_spec(state))))


def test_on_several_devices_no_frozen_gradient_is_sent():
    def loss(params, tokens):
        x = params["embed"][tokens]
        x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
        return jax.nn.logsumexp(x @ params["embed"].T, -1).mean()

    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    everywhere, by_example = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    shapes = {"embed": (200, 8), "layers": (30, 8, 8)}
    params = {k: jax.ShapeDtypeStruct(v, "f", sharding=everywhere) for k, v in shapes.items()}
    trainable, frozen = partition(params, "stacked layers axis 0; train embed[-2:], layers[-3:]")
    tokens = jax.ShapeDtypeStruct((16,), "i", sharding=by_example)

    def sent(fn):
        text = (
            jit(jax.grad(fn), out_shardings=everywhere).lower(trainable, frozen, tokens).compile()
        )
        results = re.findall(r"= (.*?) (?:all-\w+|reduce-scatter|collective-\w+)\(", text.as_text())
        found = re.findall(r"f32\[([\d,]+)\]", " ".join(results))
        return sum(math.prod(map(int, shape.split(","))) for shape in found)

    # The rows are used twice, and each use may send its own gradient.
    assert 0 < sent(unifreeze.on_parts(loss)) <= 3 * 8 * 8 + 2 * (2 * 8)
    assert sent(lambda t, f, x: loss(combine(t, f), x)) > 200 * 8


def test_shapes_keep_their_shardings_in_the_halves_and_the_state():
    mesh = jax.make_mesh((4, 2), ("a", "b"), (AxisType.Auto,) * 2)
    params = {
        "w": jax.ShapeDtypeStruct((16, 4), "bfloat16", sharding=NamedSharding(mesh, P("a", "b")))
    }
    trainable, frozen = partition(params, "train w[-3:]", master=jnp.float32)
    tx = unifreeze.optimizer(params, "train w[-3:]", optax.sgd(1, 0.9))
    [moment] = jax.tree.leaves(unifreeze.state_shardings(tx, trainable))
    assert trainable["w"].sharding.spec == moment.spec == P(None, "b")
    assert (trainable["w"].dtype, combine(trainable, frozen)) == (jnp.float32, params)
