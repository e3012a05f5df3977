"""`hold_norms`, against BatchNorm written out by hand."""

import functools

import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import resnet
import zoo
from flax import nnx
from flax.core import FrozenDict, freeze

import unifreeze
from unifreeze import Spec, SpecError, hold_norms

DEPTH, WIDTH, MOMENTUM, EPSILON = 3, 4, 0.9, 1e-5
X = np.random.default_rng(0).normal(1, 2, (5, WIDTH)).astype(np.float32)
close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)


def normalise(x, mean, var, held):
    """The output and the next statistics of a layer with a scale of 1 and no offset."""
    if held:
        return (x - mean) / jnp.sqrt(var + EPSILON), mean, var
    axes = tuple(range(x.ndim - 1))
    new = x.mean(axes), x.var(axes)
    moved = (MOMENTUM * a + (1 - MOMENTUM) * b for a, b in zip((mean, var), new, strict=True))
    return (x - new[0]) / jnp.sqrt(new[1] + EPSILON), *moved


@functools.cache
def convnet_by_hand():
    """The loss, next statistics and gradients of the zoo's convnet with two blocks held."""
    images, labels = zoo.batch("convnet")

    def loss(flat):
        def conv(name, x):
            layout = ("NHWC", "HWIO", "NHWC")
            return jax.lax.conv_general_dilated(x, flat[name], (1, 1), "SAME", None, None, layout)

        x, statistics = conv("stem.weight", images) + flat["stem.bias"], {}
        for i in range(zoo.DEPTH):
            names = [f"blocks.{i}.norm.running_{name}" for name in ("mean", "var")]
            y, *new = normalise(
                conv(f"blocks.{i}.conv.weight", x), *map(flat.get, names), i in (1, 2)
            )
            x += jnp.tanh(y * flat[f"blocks.{i}.norm.weight"] + flat[f"blocks.{i}.norm.bias"])
            statistics |= zip(names, new, strict=True)
        logits = x.mean((1, 2)) @ flat["head.weight"] + flat["head.bias"]
        return zoo.reference.cross_entropy(logits, labels), statistics

    return jax.jit(jax.value_and_grad(loss, has_aux=True))(zoo.weights("convnet"))


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_a_convnet_trains_like_the_one_written_by_hand(framework):
    model, spec = zoo.build("convnet", framework), "freeze stem, blocks[1:3]"
    step = unifreeze.value_and_grad(hold_norms(model.train_loss, spec), spec, has_aux=True)
    (loss, after), grads = eqx.filter_jit(step)(model.params, model.batch)
    assert jax.tree.structure(after) == jax.tree.structure(model.params)
    (expected, statistics), expected_grads = convnet_by_hand()
    after, grads = model.to_reference(after), model.to_reference(grads)
    close((loss, {name: after[name] for name in statistics}), (expected, statistics))
    for name, value in zoo.weights("convnet").items():
        if name.startswith(("stem", "blocks.1", "blocks.2")):
            np.testing.assert_array_equal(after[name], value)
        elif name not in statistics:
            close(grads[name], expected_grads[name])


@pytest.mark.parametrize("framework", resnet.FRAMEWORKS)
def test_in_a_resnet_only_the_last_stage_writes_its_statistics(framework):
    written = set()

    def trace():
        params, apply = resnet.build(framework, classes=2)
        before = jax.tree.leaves_with_path(params)
        after = hold_norms(apply, "train layer4*, fc")(params, jnp.ones((2, 32, 32, 3)), True)
        for (path, old), new in zip(before, jax.tree.leaves(after[1]), strict=True):
            if new is not old:
                written.add((jax.tree_util.keystr(path), new.size))

    jax.eval_shape(trace)
    # Only layer4 has 512 channels. Its five norms have two statistics each, and Haiku two copies.
    assert {size for _, size in written} - {1} == {512}
    assert sum(size == 512 for _, size in written) == (20 if framework == "haiku" else 10)


# Each of these gives the parameters and `apply(params) -> (output, means)` for DEPTH blocks of
# `tanh(gain * norm(x) + 0.5)`. They ask for training by argument, which beats any attribute.


def in_linen(stacked, affine=True, norm=nn.BatchNorm, axis=0):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            layer = norm(momentum=MOMENTUM, use_scale=affine, use_bias=affine, name="norm")
            gain = self.param("gain", nn.initializers.ones, (WIDTH,))
            return jnp.tanh(gain * layer(x, False) + 0.5), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            if stacked:
                axes, rngs = {"params": axis, "batch_stats": 0}, {"params": True}
                scan = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=rngs, length=DEPTH)
                return scan(name="blocks")(x, None)[0]
            for i in range(DEPTH):
                x, _ = Block(name=f"blocks_{i}")(x, None)
            return x

    def apply(variables):
        y, state = Net().apply(variables, X, mutable=["batch_stats"])
        return y, [block["norm"]["mean"] for block in state["batch_stats"].values()]

    return Net().lazy_init(jax.random.key(0), jax.ShapeDtypeStruct(X.shape, X.dtype)), apply


def in_haiku(stacked, affine=True, norm=hk.BatchNorm):
    def block(x):
        gain = hk.get_parameter("gain", (WIDTH,), init=jnp.ones)
        return jnp.tanh(gain * norm(affine, affine, MOMENTUM, name="norm")(x, True) + 0.5)

    @hk.transform_with_state
    def net(x):
        if stacked:
            return hk.layer_stack(DEPTH, name="blocks")(lambda x: hk.to_module(block)()(x))(x)
        for i in range(DEPTH):
            x = hk.to_module(block)(name=f"blocks_{i}")(x)
        return x

    def apply(tree):
        y, state = net.apply(tree["params"], tree["state"], None, X)
        return y, [state[name]["average"] for name in sorted(state) if name.endswith("mean_ema")]

    def start(path, leaf):
        name = jax.tree_util.keystr(path)
        value = 10_000 if "counter" in name else 0 if "mean" in name or "offset" in name else 1
        return np.full(leaf.shape, value, leaf.dtype)

    params, state = jax.eval_shape(net.init, jax.random.key(0), X)
    return jax.tree.map_with_path(start, {"params": params, "state": state}), apply


def in_nnx(stacked, affine=True, norm=nnx.BatchNorm):
    class Block(nnx.Module):
        def __init__(self, _=None):
            options = {"momentum": MOMENTUM, "use_scale": affine, "use_bias": affine}
            self.norm = norm(WIDTH, **options, rngs=nnx.Rngs(0))
            self.gain = nnx.Param(jnp.ones(WIDTH))

        def __call__(self, x):
            return jnp.tanh(self.gain * self.norm(x, use_running_average=False) + 0.5)

    class Net(nnx.Module):
        def __init__(self):
            listed = nnx.List([Block() for _ in range(DEPTH)])
            self.blocks = nnx.vmap(Block)(jnp.arange(DEPTH)) if stacked else listed

    def apply(net):
        if stacked:
            scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return scan(jnp.asarray(X), net.blocks), [net.blocks.norm.mean[...]]
        y = functools.reduce(lambda x, block: block(x), net.blocks, X)
        return y, [block.norm.mean[...] for block in net.blocks]

    return Net(), apply


def in_equinox(stacked, affine=True, norm=eqx.nn.BatchNorm):
    class Block(eqx.Module):
        norm: eqx.nn.BatchNorm
        gain: jax.Array

        def __init__(self, _=None):
            self.norm = norm(WIDTH, "batch", EPSILON, affine, MOMENTUM, mode="batch")
            self.gain = jnp.ones(WIDTH)

        def __call__(self, x, state):
            x, state = self.norm(x, state, inference=False)
            return jnp.tanh(self.gain * x + 0.5), state

    class Net(eqx.Module):
        blocks: list

        def __init__(self):
            listed = [Block() for _ in range(DEPTH)]
            self.blocks = eqx.filter_vmap(Block)(jnp.arange(DEPTH)) if stacked else listed

        def __call__(self, x, state):
            if stacked:
                arrays, static = eqx.partition(self.blocks, eqx.is_array)
                return jax.lax.scan(
                    lambda x, step: eqx.combine(step[0], static)(x, step[1]), x, (arrays, state)
                )
            for block in self.blocks:
                x, state = block(x, state)
            return x, state

    net, state = eqx.nn.make_with_state(Net)()
    state = jax.tree.map(lambda x: x + 10_000 if x.dtype == jnp.int32 else x, state)

    def apply(net):
        batched = jax.vmap(net, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        y, after = batched(X, jax.tree.map(lambda x: x, state))
        blocks = [net.blocks] if stacked else net.blocks
        return y, [after.get(block.norm.batch_state_index)[0] for block in blocks]

    return net, apply


BUILDERS = [in_haiku, in_linen, in_nnx, in_equinox]


def by_hand(held, scales=None):
    x, means = jnp.asarray(X), []
    for i in range(DEPTH):
        y, mean, _ = normalise(x, jnp.zeros(WIDTH), jnp.ones(WIDTH), i in held)
        x, means = jnp.tanh(y * (1 if scales is None else scales[i]) + 0.5), [*means, mean]
    return x, jnp.stack(means)


def check(result, held):
    y, means = result[0], np.reshape(result[1], (DEPTH, WIDTH))
    close((y, means), by_hand(held))
    assert not means[list(held)].any()


def run(apply, spec, params):
    return eqx.filter_jit(hold_norms(apply, spec))(params)


@pytest.mark.parametrize("build", BUILDERS)
def test_each_layer_of_a_stack_is_held_or_not_by_itself(build):
    params, apply = build(stacked=True)
    declared = "stacked blocks axis 0; "
    check(run(apply, declared + "freeze **", params), (0, 1, 2))
    spec = declared + "train blocks[1]"

    def loss(params):
        y, means = apply(params)
        return (y**2).sum(), (y, means)

    step = unifreeze.grad(hold_norms(loss, spec), spec, has_aux=True)
    grads, result = eqx.filter_jit(step)(params)
    check(result, (0, 2))
    expected = jax.jit(jax.grad(lambda scales: (by_hand((0, 2), scales)[0] ** 2).sum()))
    [gain] = [g for path, g in jax.tree.leaves_with_path(grads) if "gain" in str(path)]
    close(gain[1], expected(jnp.ones((DEPTH, WIDTH)))[1])


def test_a_stack_on_another_axis():
    params, apply = in_linen(stacked=True, axis=1)
    check(run(apply, "stacked blocks axis 1; train blocks[-1]", params), (0, 1))


@pytest.mark.parametrize("build", BUILDERS)
def test_a_layer_without_parameters_goes_with_its_block(build):
    params, apply = build(stacked=False, affine=False)
    check(run(apply, "train blocks[1]", params), (0, 2))


def test_and_in_a_partly_frozen_stack_it_moves_with_a_warning():
    params, apply = in_linen(stacked=True, affine=False)
    with pytest.warns(UserWarning, match="update in every layer of its stack"):
        check(run(apply, "stacked blocks axis 0; train blocks[1]", params), ())


@pytest.mark.parametrize("build", [in_linen, in_equinox])
def test_around_the_gradient_it_leaves_no_marks_in_the_gradients(build):
    params, apply = build(stacked=True)
    spec = "stacked blocks axis 0; train blocks[1]"
    grad = unifreeze.grad(lambda params: apply(params)[0].sum(), spec)
    shapes = [eqx.filter_eval_shape(fn, params) for fn in (hold_norms(grad, spec), grad)]
    chex.assert_trees_all_equal_structs(*shapes)


def test_a_batch_norm_that_is_itself_transformed():
    params, apply = in_linen(stacked=False, norm=nn.remat(nn.BatchNorm, static_argnums=(2,)))
    check(run(apply, "train blocks[1]", params), (0, 2))


def test_one_trained_channel_makes_a_layer_trained():
    params, apply = in_linen(stacked=False)
    check(run(apply, "train blocks[1].@norm.bias[:1]", params), (0, 2))


def test_one_trained_bias_makes_a_layer_trained():
    params, apply = in_linen(stacked=False)
    check(run(apply, "train blocks[0].norm.bias, blocks[1].gain", params), (1, 2))


@pytest.mark.parametrize("build", BUILDERS)
def test_stages_with_an_apply_that_is_jitted_already(build):
    params, apply = build(stacked=False)
    spec, apply = Spec.parse("train blocks[2]; train blocks[1] from 5"), eqx.filter_jit(apply)
    check(apply(params), ())
    check(hold_norms(apply, spec.at(4))(params), (0, 1))
    check(hold_norms(apply, unifreeze.plan(params, spec).at(5))(params), (0,))
    with pytest.raises(SpecError, match=r"from step 5.*spec\.at\(step\)"):
        hold_norms(apply, spec)(params)
    check(apply(params), ())


@pytest.mark.parametrize(("build", "state"), [(in_linen, "batch_stats"), (in_haiku, "state")])
def test_statistics_in_another_argument(build, state):
    def held(affine):
        tree, apply = build(stacked=False, affine=affine)
        fn = hold_norms(lambda p, s: apply({"params": p, state: s}), "train blocks[1]")
        return jax.jit(fn)(tree["params"], tree[state])

    check(held(affine=True), (0, 2))
    with pytest.warns(UserWarning, match="not in the first argument"):
        check(held(affine=False), ())


def test_two_models_with_the_same_names_in_a_frozen_dict():
    variables, apply = in_linen(stacked=False)
    both = freeze({"gen": variables, "disc": jax.tree.map(jnp.copy, variables)})
    gen, disc, back = run(lambda t: (apply(t["gen"]), apply(t["disc"]), t), "freeze disc", both)
    check(gen, ())
    check(disc, (0, 1, 2))
    assert isinstance(back, FrozenDict)
    chex.assert_trees_all_equal(back, both)


@pytest.mark.parametrize("stacked", [False, True])
def test_an_nnx_module_changes_in_place_and_keeps_no_trace(stacked):
    net, apply = in_nnx(stacked)
    spec, before = "stacked blocks axis 0; " * stacked + "train blocks[1]", nnx.graphdef(net)
    nnx.jit(unifreeze.grad(hold_norms(lambda net: apply(net)[0].sum(), spec), spec))(net)
    means = [net.blocks.norm.mean[...]] if stacked else [b.norm.mean[...] for b in net.blocks]
    close(np.reshape(means, (DEPTH, WIDTH)), by_hand((0, 2))[1])
    with pytest.raises(ZeroDivisionError):
        hold_norms(lambda net: 1 / 0, spec)(net)
    assert nnx.graphdef(net) == before


def subclasses(calls_super):
    class InHaiku(hk.BatchNorm):
        def __call__(self, x, train):
            if not calls_super:
                hk.get_parameter("scale", (WIDTH,), init=jnp.ones)
                return x - self.mean_ema(x.mean(0))
            return super().__call__(x, is_training=train)

    class InLinen(nn.BatchNorm):
        @nn.compact
        def __call__(self, x, test):
            if not calls_super:
                self.param("scale", nn.initializers.ones, (WIDTH,))
                return x - self.variable("batch_stats", "mean", jnp.zeros, WIDTH).value
            return super().__call__(x, use_running_average=test)

    class InNNX(nnx.BatchNorm):
        def __call__(self, x, use_running_average):
            return super().__call__(x, use_running_average) if calls_super else x

    class InEquinox(eqx.nn.BatchNorm):
        def __call__(self, x, state, inference):
            return super().__call__(x, state, inference=inference) if calls_super else (x, state)

    return dict(zip(BUILDERS, (InHaiku, InLinen, InNNX, InEquinox), strict=True))


@pytest.mark.parametrize("build", BUILDERS)
def test_subclasses_are_held_or_named_in_a_warning(build):
    params, apply = build(stacked=False, norm=subclasses(calls_super=True)[build])
    check(run(apply, "train blocks[1]", params), (0, 2))
    params, apply = build(stacked=False, norm=subclasses(calls_super=False)[build])
    with pytest.warns(UserWarning, match="hold_norms cannot hold"):
        eqx.filter_eval_shape(hold_norms(apply, "train blocks[1]"), params)


def test_a_norm_of_no_framework_gets_a_warning():
    flat = zoo.weights("convnet")
    with pytest.warns(UserWarning, match=r"cannot hold 'blocks\.0\.norm'"):
        hold_norms(lambda flat: None, "train head")(flat)


def test_what_is_not_a_whole_model_is_refused():
    with pytest.raises(SpecError, match=r"after nnx\.merge"):
        hold_norms(lambda state: None, "train blocks[1]")(nnx.state(in_nnx(False)[0]))
    trainable = unifreeze.partition(in_equinox(False)[0], "train blocks[1]")[0]
    with pytest.raises(SpecError, match="after combine"):
        hold_norms(lambda half: None, "")(trainable)
    with pytest.raises(SpecError, match="wraps a function"):
        hold_norms({"w": 1.0}, "")
