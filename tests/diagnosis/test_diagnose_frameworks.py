"""Each problem is planted in each framework, beside a sound twin of which nothing is reported.

The model is `stem`, three `blocks` of a linear layer and a BatchNorm, `head`, and `side`, a second
output. `fault` says what is wrong with it. Everything is shapes.
"""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import unifreeze

WIDTH, DEPTH = 4, 3
X = jax.ShapeDtypeStruct((2, WIDTH), jnp.float32)


def forward(x, fault, stem, blocks, side, head):
    """The loss. `blocks(x, reverse)` runs all of them."""
    x = stem(x)
    if fault == "head first":
        x = head(x)
    x = blocks(x, fault == "reversed")
    if fault == "stopped":
        x = jax.lax.stop_gradient(x)
    aside = 0 if fault == "unread" else side(x).sum()
    return (x if fault == "head first" else head(x)).sum() + aside


def in_order(reverse):
    return range(DEPTH)[:: -1 if reverse else 1]


def in_haiku(stacked):
    def block(x, train):
        x = hk.Linear(WIDTH, name="linear")(x)
        return hk.BatchNorm(True, True, 0.9, name="norm")(x, train)

    @hk.without_apply_rng
    @hk.transform_with_state
    def net(x, fault=None, train=True):
        def blocks(x, reverse):
            if stacked:
                stack = hk.layer_stack(DEPTH, name="blocks")(functools.partial(block, train=train))
                return stack(x, reverse=reverse)
            for i in in_order(reverse):
                x = hk.to_module(block)(name=f"blocks_{i}")(x, train)
            return x

        stem, side, head = (hk.Linear(WIDTH, name=name) for name in ("stem", "side", "head"))
        return forward(x, fault, stem, blocks, side, head)

    return net.apply, *jax.eval_shape(net.init, jax.random.key(0), X)


def in_linen(stacked):
    class Block(nn.Module):
        train: bool

        @nn.compact
        def __call__(self, x, _):
            return nn.BatchNorm(not self.train, name="norm")(
                nn.Dense(WIDTH, name="linear")(x)
            ), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, fault=None, train=True):
            def blocks(x, reverse):
                if stacked:
                    axes, rngs = {"params": 0, "batch_stats": 0}, {"params": True}
                    scan = nn.scan(Block, axes, split_rngs=rngs, length=DEPTH, reverse=reverse)
                    return scan(train, name="blocks")(x, None)[0]
                for i in in_order(reverse):
                    x, _ = Block(train, name=f"blocks_{i}")(x, None)
                return x

            stem, side, head = (nn.Dense(WIDTH, name=name) for name in ("stem", "side", "head"))
            return forward(x, fault, stem, blocks, side, head)

    def loss(params, state, x, **how):
        variables = {"params": params, "batch_stats": state}
        return Net().apply(variables, x, mutable="batch_stats", **how)

    variables = jax.eval_shape(Net().init, jax.random.key(0), X)
    return loss, variables["params"], variables["batch_stats"]


def in_nnx(stacked):
    def block(key):
        rngs = nnx.Rngs(key)
        return nnx.Dict(
            linear=nnx.Linear(WIDTH, WIDTH, rngs=rngs), norm=nnx.BatchNorm(WIDTH, rngs=rngs)
        )

    def make():
        keys, rngs = jax.random.split(jax.random.key(0), DEPTH), nnx.Rngs(0)
        layers = {name: nnx.Linear(WIDTH, WIDTH, rngs=rngs) for name in ("stem", "side", "head")}
        return nnx.Dict(
            blocks=nnx.vmap(block)(keys) if stacked else nnx.List(map(block, keys)), **layers
        )

    def loss(model, _, x, fault=None, train=True):
        def run(x, block):
            return block.norm(block.linear(x), not train)

        def blocks(x, reverse):
            if stacked:
                scan = nnx.scan(run, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, reverse=reverse)
                return scan(x, model.blocks)
            return functools.reduce(run, (model.blocks[i] for i in in_order(reverse)), x)

        return forward(x, fault, model.stem, blocks, model.side, model.head), None

    return loss, nnx.eval_shape(make), None


def in_equinox(stacked):
    class Block(eqx.Module):
        linear: eqx.nn.Linear
        norm: eqx.nn.BatchNorm

        def __init__(self, key):
            self.linear = eqx.nn.Linear(WIDTH, WIDTH, key=key)
            self.norm = eqx.nn.BatchNorm(WIDTH, "batch", mode="batch")

    class Net(eqx.Module):
        stem: eqx.nn.Linear
        blocks: Block | list
        side: eqx.nn.Linear
        head: eqx.nn.Linear
        activation: object

        def __init__(self, key):
            keys, self.activation = jax.random.split(key, DEPTH), jnp.tanh
            self.stem, self.side, self.head = (eqx.nn.Linear(WIDTH, WIDTH, key=key) for key in keys)
            self.blocks = eqx.filter_vmap(Block)(keys) if stacked else list(map(Block, keys))

    def loss(model, state, x, fault=None, train=True):
        def run(x, block, state):
            return block.norm(model.activation(block.linear(x)), state, inference=not train)

        def of_one(x, state):
            def blocks(x, reverse):
                nonlocal state
                if not stacked:
                    for i in in_order(reverse):
                        x, state = run(x, model.blocks[i], state)
                    return x
                arrays, rest = eqx.partition(model.blocks, eqx.is_array)
                x, own = jax.lax.scan(
                    lambda x, layer: run(x, eqx.combine(layer[0], rest), layer[1]),
                    x,
                    (arrays, state.substate(model.blocks)),
                    reverse=reverse,
                )
                state = state.update(own)
                return x

            return forward(x, fault, model.stem, blocks, model.side, model.head), state

        losses, state = jax.vmap(of_one, (0, None), (0, None), axis_name="batch")(x, state)
        return losses.sum(), state

    return loss, *eqx.filter_eval_shape(eqx.nn.make_with_state(Net), jax.random.key(0))


@pytest.fixture(
    scope="module",
    params=[(x, y) for x in (in_haiku, in_linen, in_nnx, in_equinox) for y in (False, True)],
    ids=lambda case: f"{case[0].__name__}-{'stacked' if case[1] else 'listed'}",
)
def model(request):
    build, stacked = request.param
    return *build(stacked), stacked


def problems(model, spec, hold=False, **options):
    loss, params, state, _ = model
    loss = unifreeze.hold_norms(loss, spec) if hold else loss
    return unifreeze.diagnose(loss, params, spec, state, X, has_aux=True, **options).problems


def test_the_sound_twin_has_no_problem(model):
    assert problems(model, "train @blocks[-2:] decay 0.5; train @head, side", hold=True) == []


def test_frozen_statistics_that_move(model):
    [problem] = problems(model, "train @blocks[-2:], @head")
    assert "hold_norms" in problem
    assert any(
        f"in '{x}'," in problem for x in ("blocks_0.norm", "blocks.0.norm", "blocks.norm[0]")
    )


def test_a_layer_that_is_never_read_and_blocks_behind_stop_gradient(model):
    [problem] = problems(model, "train side, head", fault="unread", train=False)
    assert "not computed from" in problem and "'freeze side'" in problem
    [problem] = problems(model, "train **", fault="stopped")
    assert "stop_gradient" in problem and "'stem'" in problem and "'blocks" in problem
    assert "head" not in problem and "side" not in problem


def test_blocks_that_run_backwards(model):
    [problem] = problems(model, "train @blocks[-1], @norm", fault="reversed")
    assert "'@blocks[-1]'" in problem
    assert [x for x in problem.partition("run as")[2] if x.isdigit()] == list("210210")


def test_a_head_that_runs_first(model):
    [problem] = problems(model, "train @head, @norm", fault="head first")
    assert "'head', which is not at the end" in problem and "blocks" in problem
    assert "stem" not in problem


def test_a_dense_array_and_16_bits(model):
    loss, params, state, _ = model

    def squashing(params, *args):
        return loss(jax.tree.map(lambda x: jnp.tanh(x) if eqx.is_array(x) else x, params), *args)

    narrow = unifreeze.cast_frozen(params, "freeze head; train @norm")
    spec = "train head.weight[:2], @norm"
    found = unifreeze.diagnose(squashing, narrow, spec, state, X, has_aux=True).problems
    assert "'head.weight'" in found[0] and "dense because of tanh" in found[0]
    assert "'head.weight[0:2]' is bfloat16" in found[1] and len(found) == 2
    assert problems((loss, narrow, state, None), "train head, @norm", master=jnp.float32) == []
