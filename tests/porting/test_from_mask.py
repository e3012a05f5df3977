import random

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import real_trees
import zoo
from flax import nnx
from flax.core import FrozenDict

import unifreeze
from unifreeze import Spec, SpecError

NAMES = [
    *("a", "u", "u1", "u_2", "0", "1", "2", "10", "03", "blocks", "blocks_1", "blocks_2"),
    *("blocks-3", "blocks2", "linear", "linear_1", "norm", "ln_1", "head", "embed", "value"),
    *("w", "b", "kernel", "bias", "scale", "weight", "offset"),
    *("odd key", "st*r", "**", 'q"uote', "", "é", "a,b", "#", "@norm", "except", "as", "re", "[0]"),
]
SHAPES = [(), (3,), (3, 2), (3, 2, 2), (2, 3)]


def random_tree(rng, depth=3):
    if depth == 0 or rng.random() < 0.25:
        return np.ones(rng.choice(SHAPES), np.float32)
    if rng.random() < 0.25:
        seed = rng.random()
        return [random_tree(random.Random(seed), depth - 1) for _ in range(rng.randint(1, 5))]
    names = rng.choice([NAMES, NAMES[:17], NAMES[21:28]])
    return {name: random_tree(rng, depth - 1) for name in rng.sample(names, rng.randint(1, 4))}


def multipliers(params, spec):
    """What each element's update is multiplied by, leaf by leaf."""
    plan = unifreeze.plan(params, str(spec))
    found = [np.zeros(leaf.shape) for leaf in plan.view.leaves]
    for array, pieces in zip(found, plan.pieces, strict=True):
        for piece in (piece for piece in pieces if piece.label != "frozen"):
            for box in piece.region.boxes:
                array[np.ix_(*([i for r in runs for i in range(*r)] for runs in box))] = piece.rate
    return found


@pytest.mark.parametrize("backend", [None, "haiku"])
def test_random_labels_on_random_trees_come_back(backend):
    for seed in range(120):
        rng = random.Random(seed)
        params = {"net": random_tree(rng)} if seed % 3 else random_tree(rng)
        names = rng.choice([["train", "frozen"], ["frozen"] * 4 + ["x y"], ["a", "b", "train"]])
        labels = jax.tree.map(lambda _: rng.choice(names), params)  # noqa: B023
        spec = Spec.from_mask(params, labels, backend=backend)
        assert Spec.parse(str(spec)) == spec
        assert unifreeze.labels(params, str(spec), backend=backend) == labels, (seed, spec)


def test_random_array_masks_on_random_trees_come_back():
    for seed in range(50):
        params, rng = random_tree(random.Random(seed)), np.random.default_rng(seed)

        def draw(array, rng=rng):
            shape = [length if rng.random() < 0.5 else 1 for length in array.shape]
            return np.asarray(rng.choice([0.0, 0.0, 1.0, 0.25], shape))

        mask = jax.tree.map(draw, params)
        found = multipliers(params, Spec.from_mask(params, mask))
        for ours, theirs in zip(found, jax.tree.leaves(mask), strict=True):
            np.testing.assert_array_equal(ours, np.broadcast_to(theirs, ours.shape), f"{seed=}")


@pytest.mark.parametrize("case", zoo.CASES, ids=str)
def test_random_masks_on_the_zoo_come_back(case):
    params, rng = zoo.build(*case).params, random.Random(str(case))
    for share in (0.1, 0.5, 0.9):
        mask = jax.tree.map(
            lambda can: can and rng.random() < share,  # noqa: B023
            unifreeze.mask(params, "train **"),
        )
        again = unifreeze.mask(params, str(Spec.from_mask(params, mask)))
        assert jax.tree.leaves(again) == jax.tree.leaves(mask)


@pytest.fixture
def params():
    def layer():
        return {"kernel": jnp.ones((4, 4)), "bias": jnp.ones(4)}

    return {"body": {f"Dense_{i}": layer() for i in range(12)}, "head": layer()}


@pytest.mark.parametrize(
    ("mask", "text"),
    [
        ({"body": False, "head": True}, "train head"),
        (FrozenDict({"body": "slow", "head": "freeze"}), "train body as slow"),
        ({"params": {"body": 0, "head": np.True_}}, "train head"),
        ({"body": 0.1, "head": jnp.float32(0.1)}, "train ** lr 0.1"),
        (True, "train **"),
        (False, "freeze **"),
        (lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree), "freeze @bias"),
        (jax.tree_util.Partial(lambda tree: {"body": False, "head": True}), "train head"),
        (eqx.is_array, "train **"),
        ({"body": False, "head": lambda x: x.ndim == 1}, "train head.bias"),
    ],
)
def test_prefixes_and_functions(params, mask, text):
    assert str(Spec.from_mask(params, mask)) == text


def test_labels_train_as_they_do_in_optax(params):
    labels = {
        "body": {f"Dense_{i}": "slow" if i > 9 else "frozen" for i in range(12)},
        "head": "fast",
    }
    transforms = {"slow": optax.sgd(0.1), "fast": optax.adamw(1.0)}
    theirs = optax.multi_transform({**transforms, "frozen": optax.set_to_zero()}, labels)
    ours = unifreeze.optimizer(params, Spec.from_mask(params, labels), transforms)
    updates = [
        jax.jit(lambda p, tx=tx: tx.update(p, tx.init(p), p)[0])(params) for tx in (ours, theirs)
    ]
    jax.tree.map(np.testing.assert_allclose, *updates)


def test_a_mask_that_updates_were_multiplied_by_becomes_slices():
    params = zoo.build("transformer", "linen", stacked=True).params

    def factor(path, array):
        rows = np.arange(len(array)).reshape(-1, *[1] * (array.ndim - 1))
        return {"blocks": rows >= 2, "embed": jnp.bfloat16(rows >= 9)}.get(path[1].key, 0.0)

    spec = Spec.from_mask(params, jax.tree_util.tree_map_with_path(factor, params))
    assert str(spec) == "train blocks[-2:]; train embed.weight[-2:]"


def test_an_equinox_filter_tree():
    model = eqx.nn.MLP(2, 2, 4, 2, key=jax.random.key(0))
    nothing = jax.tree.map(lambda _: False, model)
    last = eqx.tree_at(lambda m: m.layers[-1], nothing, eqx.is_array)
    assert str(Spec.from_mask(model, last)) == "train layers[-1]"
    assert str(Spec.from_mask(eqx.filter(model, eqx.is_array), last)) == "train layers[-1]"


def test_an_nnx_filter():
    model = zoo.build("convnet", "nnx").params
    trains = nnx.All(nnx.Param, nnx.Any(nnx.PathContains("norm"), nnx.PathContains("head")))
    spec = Spec.from_mask(model, nnx.map_state(trains, nnx.state(model)))
    assert str(spec) == "freeze @conv"
    chosen = sum(x.size for x in jax.tree.leaves(nnx.state(model, trains)))
    assert unifreeze.summary(model, spec).trainable == chosen


def test_a_haiku_predicate():
    params = real_trees.tree("resnet18_haiku")["params"]

    def trains(module, name, value):
        return "block_group_3" in module or "logits" in module

    spec = Spec.from_mask(params, hk.data_structures.map(trains, params))
    assert str(spec) == "train @blocks[-2:], logits"


def test_haikus_bare_first_member():
    params = {f"net/linear{n}": {"w": np.ones((2, 2))} for n in ("", "_1", "_2", "_3")}
    mask = {name: name == "net/linear" for name in params}
    assert str(Spec.from_mask(params, mask)) == "train linear_0"


def test_an_array_with_more_under_its_name():
    params = {"q": np.ones(2), "q.absmax": np.ones(1), "r": np.ones(2)}
    for mask in (
        {"q": True, "q.absmax": False, "r": False},
        {"q": False, "q.absmax": True, "r": True},
    ):
        assert unifreeze.mask(params, Spec.from_mask(params, mask)) == mask


def test_siblings_of_params(params):
    variables = {"params": params, "lora": {"head": {"a": np.ones(2), "b": np.ones(2)}}}
    assert str(Spec.from_mask(variables, {"params": False, "lora": True})) == "train lora"
    assert str(Spec.from_mask(variables, {"params": True})) == "freeze lora"
    half = {"params": True, "lora": {"head": {"a": True, "b": False}}}
    assert str(Spec.from_mask(variables, half)) == "train **; train lora.head.a"


@pytest.mark.parametrize("trains", [True, False])
def test_tied_parameters(trains):
    class Tied(nnx.Module):
        def __init__(self):
            self.a, self.b, self.c = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(3))
            self.c.kernel = self.a.kernel

    model = Tied()
    mask = nnx.map_state(lambda path, _: (path == ("a", "kernel")) == trains, nnx.state(model))
    spec = Spec.from_mask(model, mask)
    assert unifreeze.summary(model, spec).trainable == (4 if trains else 10)
    with pytest.raises(SpecError, match=r"'a\.weight' and 'c\.weight' are tied"):
        Spec.from_mask(model, {"a": trains, "b": True, "c": not trains})


def test_state_in_a_mask_is_left_out_with_a_warning():
    params = zoo.build("convnet", "linen").params
    with pytest.warns(UserWarning, match="True for state, such as 'batch_stats"):
        assert str(Spec.from_mask(params, jax.tree.map(lambda _: True, params))) == "train **"


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"body": True}, "nothing for 'head.bias', 'head.weight'"),
        ({"body": True, "head": None}, "Write False, not None"),
        ({"body": True, "head": True, "haed": False}, "the model has no 'haed'"),
        ({"body": True, "head": 2}, "'head.bias' holds integers other than 0 and 1"),
        ({"body": True, "head": -1.0}, "negative or non-finite"),
        ({"body": True, "head": float("nan")}, "negative or non-finite"),
        ({"body": True, "head": ""}, "must be True or False, a label"),
        ({"body": True, "head": optax}, "must be True or False, a label"),
        ({"body": True, "head": np.ones(3)}, r"shape \(3,\), which does not broadcast to \(4,\)"),
    ],
)
def test_bad_masks(params, mask, message):
    with pytest.raises(SpecError, match=message):
        Spec.from_mask(params, mask)


def test_a_pruning_mask_is_refused():
    mask = np.random.default_rng(0).random((200, 200)) < 0.5
    with pytest.raises(SpecError, match="'weight' is too scattered"):
        Spec.from_mask({"w": np.ones((200, 200))}, {"w": mask})
