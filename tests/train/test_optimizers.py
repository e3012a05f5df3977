"""What trains gets what the optimizer would give if that were the whole model."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from train.loops import assert_close, assert_same_bits, at, jit, noise, train

import unifreeze

STEPS = 4
SHAPES = {"body": (4, 3), "head": (5, 4), "offset": (4,), "rows": (7, 4), "ell": (3, 4), "no": None}
SPEC = "train head, offset, rows[:1], rows[3::2], ell[:1], ell[:, :1]"
ELL = np.nonzero([[1, 1, 1, 1], [1, 0, 0, 0], [1, 0, 0, 0]])
WHERE = {"head": (), "offset": (), "rows": ([0, 3, 5],), "ell": ELL}


def cut(tree, lead=0):
    """What `SPEC` trains, taken by hand."""
    return {k: np.asarray(tree[k])[(slice(None),) * lead + where] for k, where in WHERE.items()}


def paste(tree, part):
    return tree | {k: tree[k].at[where].set(part[k]) for k, where in WHERE.items()}


def adafactor():
    return optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9, weight_decay_rate=0.1)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.1, momentum=0.9, nesterov=True),
    "adamw": lambda: optax.adamw(optax.linear_schedule(0.1, 0.01, 3), weight_decay=0.5),
    "adamw with a mask": lambda: optax.adamw(0.1, weight_decay=0.5, mask=matrices),
    "adafactor": adafactor,
    "lamb": lambda: optax.lamb(0.1, weight_decay=0.1),
    "lion": lambda: optax.lion(0.1, weight_decay=0.5),
    "muon": lambda: optax.contrib.muon(0.1, ns_steps=2, weight_decay=0.1),
    "multi-steps": lambda: optax.MultiSteps(optax.adamw(0.1), 2),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adamw(0.1), 3),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adamw)(0.1),
}


@functools.cache
def by_hand(name):
    return train(OPTIMIZERS[name](), cut(noise(SHAPES)), cut(noise(SHAPES, 1, (STEPS,)), 1))


def poisoned(grads):
    """`grads` with NaN wherever `SPEC` freezes."""
    spoilt = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), grads)
    for name, where in WHERE.items():
        spoilt[name][:, *where] = np.asarray(grads[name])[:, *where]
    return spoilt


@pytest.mark.halved
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_the_optimizer_on_a_model_cut_by_hand(name):
    params, grads = noise(SHAPES), poisoned(noise(SHAPES, 1, (STEPS,)))
    tx = unifreeze.optimizer(params, SPEC, OPTIMIZERS[name]())
    ours, state = train(tx, params, grads)
    part, plain = by_hand(name)
    assert_close(ours, paste(params, part))
    assert_same_bits(paste(ours, cut(params)), params)
    assert not np.allclose(part["rows"], cut(params)["rows"])
    # The same arrays and no others: nothing is kept for what is frozen.
    assert_close(jax.tree.leaves(state), jax.tree.leaves(plain))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("stages", ["", " lr 0.5 from 2"])
def test_bfloat16_keeps_the_dtypes_that_plain_optax_keeps(name, stages):
    params, inner = noise(SHAPES, dtype=jnp.bfloat16), OPTIMIZERS[name]()

    def types(tx, params):
        def step(params):
            state = tx.init(params)
            return state, tx.update(params, state, params)

        state, (updates, after) = jax.eval_shape(step, params)
        assert jax.tree.structure(state) == jax.tree.structure(after)
        return jax.tree.leaves(state), jax.tree.leaves(after), updates

    state, after, updates = types(unifreeze.optimizer(params, SPEC + stages, inner), params)
    plain, plain_after, plain_updates = types(inner, cut(params))
    assert state[bool(stages) :] == plain
    assert after[bool(stages) :] == plain_after
    assert {k: updates[k].dtype for k in WHERE} == {k: plain_updates[k].dtype for k in WHERE}
    assert updates["body"].dtype == jnp.bfloat16


def test_a_float32_update_to_a_bfloat16_slice_is_rounded_once():
    params = {"whole": jnp.ones(2, jnp.bfloat16), "rows": jnp.ones(2, jnp.bfloat16)}
    # In bfloat16 this is exactly half a unit in the last place, and the sum rounds back to 1.
    nudge = optax.stateless_with_tree_map(lambda g, _: jnp.full(g.shape, 2**-8 + 2**-18, "f4"))
    tx = unifreeze.optimizer(params, "train whole, rows[1:]", nudge)
    moved = unifreeze.apply_updates(params, tx.update(params, tx.init(params), params)[0])
    assert moved["whole"].tolist() == [1 + 2**-7] * 2
    assert moved["rows"].tolist() == [1, 1 + 2**-7]
    assert moved["rows"].dtype == jnp.bfloat16


def test_a_staged_step_is_traced_once():
    params = noise(SHAPES, dtype=jnp.bfloat16)
    spec = "train head; train rows[3:] lr 0.5 from 1"
    tx = unifreeze.optimizer(params, spec, optax.adamw(0.1), before=optax.clip_by_global_norm(1))
    traces = []

    @jit
    def step(params, state):
        traces.append(1)
        updates, state = tx.update(params, state, params)
        return unifreeze.apply_updates(params, updates), state

    carry = params, tx.init(params)
    for _ in range(3):
        carry = step(*carry)
    assert len(traces) == 1


def test_two_groups_in_one_array_are_two_optimizers():
    params, grads = noise({"table": (6, 3)}), noise({"table": (6, 3)}, 1, (STEPS,))
    groups = {"train": optax.lamb(0.1), "slow": optax.sgd(0.01, 0.9)}
    tx = unifreeze.optimizer(params, "train table[::2]; train table[4:] as slow", groups)
    expected = np.array(params["table"])
    for group, rows in (("train", [0, 2]), ("slow", [4, 5])):
        expected[rows] = train(groups[group], expected[rows], at(grads, np.s_[:, rows])["table"])[0]
    assert_close(train(tx, params, grads)[0], {"table": expected})


def test_a_weight_decay_mask_is_a_tree_of_the_whole_model():
    variables = {"params": noise(SHAPES), "batch_stats": {"mean": jnp.ones(3)}}
    grads = noise(variables, 1, (STEPS,))
    mask = jax.tree_util.tree_map_with_path(lambda path, _: path[-1].key != "head", variables)
    tx = unifreeze.optimizer(variables, SPEC, optax.adamw(0.1, weight_decay=0.5, mask=mask))
    plain = optax.adamw(0.1, weight_decay=0.5, mask={name: name != "head" for name in WHERE})
    part, _ = train(plain, cut(variables["params"]), cut(grads["params"], 1))
    expected = variables | {"params": paste(variables["params"], part)}
    assert_close(train(tx, variables, grads)[0], expected)


def test_apply_if_finite_skips_a_step_for_a_trained_nan():
    params = noise(SHAPES)
    grads = jax.tree.map(np.array, noise(SHAPES, 1, (2,)))
    grads["rows"][0, 3, 0] = np.nan
    tx = unifreeze.optimizer(params, SPEC, optax.apply_if_finite(optax.sgd(1.0), 3))
    ours, state = train(tx, params, grads)
    assert optax.tree.get(state, "total_notfinite") == 1
    assert_close(cut(ours), jax.tree.map(np.subtract, cut(params), cut(at(grads, 1))))


def test_reduce_on_plateau_gets_the_value():
    params, grads = noise(SHAPES), noise(SHAPES, 1, (STEPS,))
    inner = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(0.5, patience=1))
    ours, state = train(unifreeze.optimizer(params, SPEC, inner), params, grads, value=jnp.ones(4))
    part, plain = train(inner, cut(params), cut(grads, 1), value=jnp.ones(4))
    assert_close(ours, paste(params, part))
    assert optax.tree.get(state, "scale") == optax.tree.get(plain, "scale") < 1


def test_an_injected_rate_is_read_and_set():
    params = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
    sgd = optax.inject_hyperparams(optax.sgd)
    groups = {"train": sgd(0.5), "slow": sgd(0.25)}
    tx = unifreeze.optimizer(params, "train a; train b[1:] as slow", groups)
    state, ones = tx.init(params), jax.tree.map(jnp.ones_like, params)
    assert optax.tree.get(state.inner_states["slow"], "learning_rate") == 0.25
    state.inner_states["slow"].inner_state.hyperparams["learning_rate"] = jnp.float32(2)
    assert jax.tree.map(np.ndarray.tolist, at(tx.update(ones, state)[0], ())) == {
        "a": [-0.5, -0.5],
        "b": [0, -2],
    }
    updates, _ = tx.update(ones, optax.tree.set(state, learning_rate=jnp.float32(3)))
    assert (updates["a"].tolist(), updates["b"].tolist()) == ([-3, -3], [0, -3])


@pytest.mark.parametrize("stages", ["", " from 1"])
def test_tree_map_params_finds_the_moments(stages):
    params = noise(SHAPES)
    tx = unifreeze.optimizer(params, SPEC + stages, optax.adam(0.1), before=optax.trace(0.5))
    state = optax.tree_map_params(tx, lambda x: x + 1, tx.init(params))
    for moment in ("mu", "nu", "trace"):
        ones = jax.tree.leaves(jax.tree.map(np.ones_like, cut(params)))
        assert_same_bits(jax.tree.leaves(optax.tree.get(state, moment)), ones)
    assert optax.tree.get(state, "count") == state.step == 0


def coupled(params, scale=1.0):
    """A loss in which the frozen values decide where the trained ones should go."""
    total = sum(jnp.sum(x) for x in jax.tree.leaves(params))
    return scale * (total**2 / 50 + sum(jnp.sum(jnp.cosh(x)) for x in jax.tree.leaves(params)))


def minimise(tx, loss, params):
    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, 2.0)
        extra = {"value": value, "grad": grads, "value_fn": loss, "scale": 2.0}
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=3)[0][0])(params)


def test_lbfgs_searches_along_a_line_in_the_whole_model():
    params = noise(SHAPES)
    ours = minimise(unifreeze.optimizer(params, SPEC, optax.lbfgs()), coupled, params)
    part = minimise(optax.lbfgs(), lambda p, scale: coupled(paste(params, p), scale), cut(params))
    assert_close(ours, paste(params, part), 1e-4)
    assert coupled(ours) < 0.9 * coupled(params)


class Layers(eqx.Module):
    layers: dict
    activation: object = jnp.tanh

    def __call__(self):
        raise AssertionError("the model was called")


@pytest.mark.parametrize("name", ["adafactor", "lamb", "muon", "adamw with a mask"])
def test_equinox_modules_whole_or_filtered(name):
    filtered = name in ("adafactor", "lamb")
    params, grads, inner = noise(SHAPES), noise(SHAPES, 1), OPTIMIZERS[name]()
    model = Layers(params, None if filtered else jnp.tanh)
    tx = unifreeze.optimizer(model, SPEC, inner)

    @jit
    def both(params, grads):
        own = Layers(params, model.activation)
        updates, _ = tx.update(Layers(grads, None), tx.init(own), own)
        part, part_grads = ({k: x[k][where] for k, where in WHERE.items()} for x in (params, grads))
        moved = optax.apply_updates(part, inner.update(part_grads, inner.init(part), part)[0])
        return eqx.apply_updates(own, updates).layers, paste(params, moved)

    assert_close(*both(params, grads))


class Variables(nnx.Module):
    def __init__(self, arrays, annotated=False):
        for name, array in arrays.items():
            if array is not None:
                axes = {"out_sharding": ("x", "y")[: array.ndim], "eager_sharding": False}
                setattr(self, name, nnx.Param(array, **axes if annotated else {}))


@pytest.mark.parametrize(
    ("name", "annotated"),
    [("adafactor", True), ("adamw with a mask", False)],
)
def test_nnx_optimizer(name, annotated):
    params, grads = noise(SHAPES), noise(SHAPES, 1, (STEPS,))
    model = Variables(params, annotated)
    tx = unifreeze.optimizer(model, SPEC, OPTIMIZERS[name]())
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for i in range(STEPS):
        step(model, optimizer, nnx.state(Variables(at(grads, i), annotated)))
    part, _ = by_hand(name)
    assert_close(nnx.to_pure_dict(nnx.state(model)) | {"no": None}, paste(params, part))
    held = [v for _, v in nnx.to_flat_state(nnx.state(optimizer)) if jax.tree.leaves(v)]
    named = [v for v in held if v.get_metadata().get("out_sharding")]
    assert bool(named) == annotated
    assert all(len(v.out_sharding) == v.ndim and v.size > 1 for v in named)


def test_partitioned_boxes_with_adafactor():
    def boxed(tree, lead=0):
        return jax.tree.map(lambda x: nn.Partitioned(x, ("x", "y")[: x.ndim - lead]), tree)

    params, grads = noise(SHAPES), noise(SHAPES, 1, (STEPS,))
    tx = unifreeze.optimizer(boxed(params), SPEC + "; train body from 9", adafactor())
    ours, state = train(tx, boxed(params), boxed(grads, 1))
    assert_close(ours, boxed(paste(params, by_hand("adafactor")[0])))
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nn.Partitioned))
    boxes = [node for node in nodes if isinstance(node, nn.Partitioned) and jax.tree.leaves(node)]
    assert boxes
    assert all(len(box.names) == box.value.ndim and box.value.size > 1 for box in boxes)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("train rows[-1:]", "train rows[-2:]"),
        ("train rows[-2:]", "train rows[-1:]"),
        ("train rows[-2:]", "train rows[-3:]"),
        ("train rows[:2]", "train rows[-2:]"),
        ("train rows[:2], head[-2:]", "train rows[3:5], head[:2]"),
        ("train rows[0]; train rows[1] from 1", "train rows[1]; train rows[0] from 1"),
        ("train head", "train head, body"),
        ("train head, body", "train head"),
        ("train head", "train body"),
        ("train head", "train head from 3"),
    ],
)
def test_the_state_of_another_spec_is_refused(old, new):
    params = noise(SHAPES)
    state = jax.eval_shape(unifreeze.optimizer(params, old, optax.adam(0.1)).init, params)
    with pytest.raises(unifreeze.SpecError, match="carry_state"):
        jax.eval_shape(unifreeze.optimizer(params, new, optax.adam(0.1)).update, params, state)


def test_another_spelling_of_the_same_slices_takes_the_state():
    params = noise(SHAPES)
    old, new = (
        unifreeze.optimizer(params, spec, optax.adam(0.1))
        for spec in ("train rows[-2:]", "train rows[5]; train rows[6] lr 0.5")
    )
    state = jax.eval_shape(old.init, params)
    assert jax.eval_shape(new.update, params, state)[1] == state


def test_an_optimizers_own_error_is_not_disguised():
    params = noise(SHAPES)
    tx = unifreeze.optimizer(params, SPEC, optax.adamw(0.1))
    with pytest.raises(ValueError, match="not passing `params`"):
        jax.eval_shape(tx.update, params, jax.eval_shape(tx.init, params))
