"""One spec text trains the same parameters to the same numbers in every framework.

The right answer is plain optax on the reference model, split by hand with regular expressions.
"""

import dataclasses
import functools
import re

import chex
import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import zoo

import unifreeze

pytestmark = pytest.mark.optimised

STEPS = 3
CLOSE = {"rtol": 1e-4, "atol": 1e-5}  # a step of the slowest group is about 1e-3


def adamw(scale=1.0):
    # Adam divides by the gradient's size; a larger eps keeps rounding in tiny ones from growing.
    return optax.adamw(1e-2 * scale, weight_decay=0.1, eps=1e-4)


def sgd(scale=1.0):
    return optax.sgd(0.1 * scale, momentum=0.9)


@dataclasses.dataclass(frozen=True)
class Part:
    """The arrays that one hand-written optimizer trains, and the step at which it starts."""

    pattern: str
    tx: optax.GradientTransformation
    start: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    spec: object
    parts: list[Part]
    transforms: object = dataclasses.field(default_factory=adamw)
    models: tuple = ("mlp",)


RECIPES = {
    "last blocks": Recipe("train @blocks[-2:], @head", [
        Part(r"blocks\.[23]\.|head\.", adamw())
    ], models=("mlp", "convnet")),
    "everything": Recipe("", [Part(r".", adamw())], models=("mlp", "convnet")),
    "freeze by name": Recipe("freeze blocks[:3], head.bias", [
        Part(r"(?!blocks\.[012]\.|head\.bias)", adamw())
    ]),
    "every other block": Recipe("train blocks[::2].@linear", [
        Part(r"blocks\.[02]\.linear\.", adamw())
    ]),
    "biases and norms": Recipe("freeze ** except @bias, @norm", [
        Part(r".*(\.bias$|norm\d?\.weight$)", adamw())
    ], models=("convnet", "transformer")),
    "last rule wins": Recipe("train blocks; freeze blocks[1:3]; train blocks[2].**.bias", [
        Part(r"blocks\.[03]\.|blocks\.2\..*bias", adamw())
    ]),
    "two groups": Recipe("train @blocks[-2:], head; train @blocks[0], head.bias as slow", [
        Part(r"blocks\.[23]\.|head\.weight", adamw()),
        Part(r"blocks\.0\.|head\.bias", sgd()),
    ], {"train": adamw(), "slow": sgd()}),
    "dict": Recipe({"**": "frozen", "blocks[1].attn": "train", "@embedding": "slow"}, [
        Part(r"blocks\.1\.attn\.", adamw()),
        Part(r"embed\.", sgd()),
    ], {"train": adamw(), "slow": sgd()}, ("transformer",)),
    "lr": Recipe("train head; train @blocks[1:3] lr 0.3", [
        Part(r"head\.", adamw()),
        Part(r"blocks\.[12]\.", adamw(0.3)),
    ]),
    "decay from the last selected": Recipe("train @blocks[:3] decay 0.5", [
        Part(r"blocks\.0\.", adamw(0.25)),
        Part(r"blocks\.1\.", adamw(0.5)),
        Part(r"blocks\.2\.", adamw()),
    ]),
    "stages": Recipe("train head; train @blocks[-2:] lr 0.5 decay 0.8 from 1", [
        Part(r"head\.", adamw()),
        Part(r"blocks\.3\.", adamw(0.5), start=1),
        Part(r"blocks\.2\.", adamw(0.4), start=1),
    ]),
}  # fmt: skip


def case_id(case):
    return "-".join(case[:2]) + ("-stacked" if case[2] else "")


@functools.cache
def reference_grad(model, train):
    """(flat weights) -> (gradients, weights with their statistics advanced if `train`)."""

    def loss(flat):
        if train:
            return zoo.reference.train_loss(model, flat, zoo.batch(model))
        return zoo.reference.loss(model, flat, zoo.batch(model)), flat

    return jax.jit(jax.grad(loss, has_aux=True))


@functools.cache
def by_hand(model, recipe, train=False):
    """The reference weights after `STEPS` steps, and the names of those that were trained."""
    flat = zoo.weights(model)
    names = [
        [name for name in flat if re.match(part.pattern, name) and "running_" not in name]
        for part in recipe.parts
    ]
    assert all(names)
    states = {}
    for step in range(STEPS):
        grads, flat = reference_grad(model, train)(flat)
        for i, part in enumerate(recipe.parts):
            if step < part.start:
                continue
            own = {name: flat[name] for name in names[i]}
            state = part.tx.init(own) if step == part.start else states[i]
            updates, states[i] = part.tx.update({name: grads[name] for name in own}, state, own)
            flat.update(optax.apply_updates(own, updates))
    return flat, {name for group in names for name in group}


def assert_trained_as_by_hand(result, model, recipe, train=False):
    expected, trained = by_hand(model, recipe, train)
    chex.assert_trees_all_close(result, expected, **CLOSE)
    start = zoo.weights(model)
    moved = {name for name in start if result[name].tobytes() != start[name].tobytes()}
    assert moved == trained | {name for name in start if train and "running_" in name}


@functools.cache
def fine_tune(case, recipe, jit):
    """The loop that a user writes. The convnet runs in training mode."""
    model = zoo.build(*case)
    tx = unifreeze.optimizer(model.params, recipe.spec, recipe.transforms)

    def step(params, state):
        grad = unifreeze.value_and_grad(model.train_loss, recipe.spec, has_aux=True)
        (_, params), grads = grad(params, model.batch)
        updates, state = tx.update(grads, state, params)
        return unifreeze.apply_updates(params, updates), state

    run = eqx.filter_jit(step) if jit else step
    params, state = model.params, tx.init(model.params)
    for _ in range(STEPS):
        params, state = run(params, state)
    assert jax.tree.structure(params) == jax.tree.structure(model.params)
    chex.assert_trees_all_equal_shapes_and_dtypes(*eqx.filter((params, model.params), eqx.is_array))
    return model.to_reference(params)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("case", "jit"),
    [
        pytest.param(case, jit, id=f"{case_id(case)}-{'jit' if jit else 'eager'}")
        for case in zoo.CASES
        for jit in (True, False)
        # Outside `jit` a scan is compiled anew at every step, so the small MLP covers that.
        if jit or case[0] == "mlp" or not case[2]
    ],
)
def test_fine_tuning_matches_plain_optax(case, jit):
    recipe = RECIPES["last blocks"]
    assert_trained_as_by_hand(fine_tune(case, recipe, jit), case[0], recipe, case[0] == "convnet")


@pytest.mark.halved
@pytest.mark.parametrize("model", zoo.MODELS)
def test_frameworks_and_layouts_agree_with_each_other(model):
    cases = [case for case in zoo.CASES if case[0] == model]
    results = [fine_tune(case, RECIPES["last blocks"], True) for case in cases]
    chex.assert_trees_all_close(*results, **CLOSE)


def test_a_stack_unfreezes_in_stages_under_jit():
    case, recipe = ("mlp", "nnx", True), RECIPES["stages"]
    assert_trained_as_by_hand(fine_tune(case, recipe, True), case[0], recipe)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        pytest.param(case, recipe, id=f"{name}-{case_id(case)}")
        for name, recipe in RECIPES.items()
        for case in zoo.CASES
        if case[0] in recipe.models
    ],
)
def test_the_optimizer_alone_freezes(case, recipe):
    # These gradients are dense: frozen weights and running statistics have one too.
    model = zoo.build(*case)
    tx = unifreeze.optimizer(model.params, recipe.spec, recipe.transforms)
    params, state = model.params, tx.init(model.params)
    for _ in range(STEPS):
        grads, _ = reference_grad(case[0], False)(model.to_reference(params))
        updates, state = tx.update(model.from_reference(grads), state, params)
        params = unifreeze.apply_updates(params, updates)
    assert_trained_as_by_hand(model.to_reference(params), case[0], recipe)


@pytest.mark.parametrize("case", zoo.CASES, ids=case_id)
def test_the_summary_counts_what_trains(case):
    params, flat = zoo.build(*case).params, zoo.weights(case[0])
    total = sum(array.size for name, array in flat.items() if "running_" not in name)
    for name, recipe in RECIPES.items():
        if case[0] in recipe.models:
            trained = sum(np.size(flat[name]) for name in by_hand(case[0], recipe)[1])
            summary = unifreeze.summary(params, recipe.spec)
            assert (summary.trainable, summary.frozen) == (trained, total - trained), name


TORCH_SETTINGS = {
    "train": {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-4},
    "plain": {"lr": 3e-2, "weight_decay": 0.0, "eps": 1e-4, "betas": (0.8, 0.99)},
}
PLAIN = optax.adamw(3e-2, 0.8, 0.99, weight_decay=0.0, eps=1e-4)
FOR_TORCH = {
    name: recipe
    for name, recipe in RECIPES.items()
    if not isinstance(recipe.transforms, dict) and name != "stages"
} | {
    "groups and layer-wise rates": Recipe(
        "train head, @blocks[1:] lr 0.5 decay 0.5; train @blocks[-2:].@bias as plain decay 0.5",
        [
            Part(r"head\.", adamw(0.5)),
            Part(r"blocks\.1\.", adamw(0.125)),
            Part(r"blocks\.2\..*weight", adamw(0.25)),
            Part(r"blocks\.3\..*weight", adamw(0.5)),
            Part(r"blocks\.2\..*bias", optax.chain(PLAIN, optax.scale(0.5))),
            Part(r"blocks\.3\..*bias", PLAIN),
        ],
        {"train": adamw(), "plain": PLAIN},
        zoo.MODELS,
    )
}


@pytest.mark.torch
@pytest.mark.parametrize(
    ("model", "recipe"),
    [pytest.param(m, x, id=f"{name}-{m}") for name, x in FOR_TORCH.items() for m in x.models],
)
def test_torchs_adamw_matches_optax(model, recipe):
    torch = pytest.importorskip("torch")
    from zoo import in_torch

    module = in_torch.build(model)
    settings = {name: TORCH_SETTINGS[name] for name in unifreeze.plan(module, recipe.spec).groups}
    optimizer = torch.optim.AdamW(unifreeze.param_groups(module, recipe.spec, settings))
    for _ in range(STEPS):
        optimizer.zero_grad()
        module.loss(zoo.batch(model)).backward()
        optimizer.step()
    assert_trained_as_by_hand(in_torch.to_reference(module), model, recipe)
    if model != "convnet":  # Here the module ran in evaluation mode, and there it does not.
        in_jax = fine_tune((model, "linen", True), recipe, True)
        chex.assert_trees_all_close(in_torch.to_reference(module), in_jax, **CLOSE)
