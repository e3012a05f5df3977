"""Several files on one base, a base that differs, and `save` that is given its base."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unifreeze
from unifreeze import MismatchError, SpecError, restore, save

pytestmark = pytest.mark.usefixtures("either_way")


def model(stacked=True, seed=0):
    rng = np.random.default_rng(seed)

    def dense():
        return {
            "kernel": rng.normal(size=(6, 8)).astype("f"),
            "bias": rng.normal(size=8).astype("f"),
        }

    layers = [dense() for _ in range(4)]
    stack = jax.tree.map(lambda *x: np.stack(x), *layers)
    return {"layers": stack if stacked else layers, "head": dense()}


def tuned(params, spec, by=1.0):
    trainable, frozen = unifreeze.partition(params, spec)
    return unifreeze.combine(jax.tree.map(lambda x: x + by, trainable), frozen)


def assert_equal(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.fixture
def saved(tmp_path):
    def saved(params, spec, **options):
        save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}", params, spec, **options)
        return path

    return saved


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    "specs",
    [
        ["train head", "train layers"],
        ["train layers[0]", "train layers[2:]", "train head.bias"],
        ["train layers[1].kernel[:2], layers[3].kernel[:, ::3]", "train layers[1].kernel[2:]"],
    ],
)
def test_several_files_add_up(saved, specs, stacked):
    files = [saved(tuned(model(k % 2 == 0), spec, k + 1), spec) for k, spec in enumerate(specs)]
    expected = model(stacked)
    for k, spec in enumerate(specs):
        expected = tuned(expected, spec, k + 1)
    assert_equal(restore(files, model(stacked)), expected)
    halves = restore(files[::-1], unifreeze.partition(model(stacked), "train layers[1:3]"))
    assert_equal(unifreeze.combine(*halves), expected)


def test_files_that_overlap_in_one_element_are_refused(saved):
    first = saved(model(), "train layers[1].kernel[:3, :3], head.bias")
    second = saved(model(stacked=False), "train layers[1].kernel[2:, 2:], head.kernel")
    with pytest.raises(MismatchError, match=r"both change these.*\n  layers.weight$"):
        restore([first, second], model())
    with pytest.raises(SpecError, match="empty list"):
        restore([], model())


def test_state_overlaps_only_where_two_files_changed_it_differently(saved):
    def with_mean(mean):
        statistics = {"bn": {"mean": np.full(2, mean, "f"), "var": np.ones(2, "f")}}
        return {"params": model() | {"bn": {"scale": np.ones(2, "f")}}, "batch_stats": statistics}

    for means in [(0, 5), (5, 0), (5, 5)]:
        files = [saved(with_mean(means[0]), "train head"), saved(with_mean(means[1]), "train bn")]
        assert_equal(restore(files, with_mean(0)), with_mean(5))
    with pytest.raises(MismatchError, match=r"both change these.*\n  bn.mean$"):
        restore([files[0], saved(with_mean(6), "train bn")], with_mean(0))


@pytest.mark.parametrize("stacked", [False, True])
def test_a_base_may_differ_where_it_is_said_to(saved, stacked):
    spec = "train layers[3], head.kernel[0]"
    file = saved(tuned(model(), spec), spec)
    other = tuned(model(stacked), "train layers[1], head.kernel", 0.5)
    with pytest.raises(MismatchError, match=r"may_differ=.*\n  head.weight, layers.bias\[1\]"):
        restore(file, other)
    with pytest.raises(MismatchError, match=r"\n  layers.bias\[1\], layers.weight\[1\]$"):
        restore(file, other, may_differ="head, layers[2]")
    expected = tuned(tuned(model(stacked), spec), "train layers[1], head.kernel[1:]", 0.5)
    for selectors in ("**", ["head", "layers[1]"]):
        assert_equal(restore(file, other, may_differ=selectors), expected)


def test_save_fails_at_once_if_anything_frozen_has_moved(saved, tmp_path):
    spec = "train layers[3], head"
    drifted = jax.tree.map(np.array, tuned(model(), spec))
    drifted["layers"]["kernel"][2, 0, 0] += 1e-6
    with pytest.raises(MismatchError, match=r"nothing was saved.*\n  layers.weight$"):
        saved(drifted, spec, base=model(stacked=False))
    with pytest.raises(MismatchError, match="does not fit its base"):
        saved(model(), spec, base={"head": model()["head"]})
    assert not list(tmp_path.iterdir())


def test_a_base_in_another_form_or_in_bfloat16_has_not_moved(saved, tmp_path):
    spec, base = "train head", model(stacked=False)
    arrays = {f"layers.{i}": layer for i, layer in enumerate(base["layers"])} | {
        "head": base["head"]
    }
    file = {f"{name}.weight": layer["kernel"].T.copy() for name, layer in arrays.items()}
    save_file(file | {f"{name}.bias": x["bias"] for name, x in arrays.items()}, tmp_path / "base")
    params = tuned(model(), spec)
    for before in (tmp_path / "base", unifreeze.partition(model(), "train layers[0]")):
        for now in (params, unifreeze.cast_frozen(params, spec)):
            assert_equal(restore(saved(now, spec, base=before), model()), params)
    with pytest.raises(MismatchError, match="are not the base's"):  # `restore` would refuse it.
        saved(unifreeze.cast_frozen(params, spec, jnp.float16), spec, base=model())


@pytest.mark.parametrize(
    "spec",
    ["train layers[1::2]", "train layers[1:].kernel[::2, 3:5]", "train layers[0], layers.*[:, 4]"],
)
def test_the_file_has_slices_in_the_order_of_the_trainable_half(saved, spec):
    halves = unifreeze.partition(jax.tree.map(jnp.asarray, model(seed=1)), spec)
    found = load_file(saved(halves, spec))["layers.kernel"]
    np.testing.assert_array_equal(found, halves[0]["layers"]["kernel"])


def test_only_what_is_frozen_must_be_in_the_base(saved):
    params = tuned(model(), "train head")
    base = model() | {"head": {"kernel": np.ones((6, 1000), "f")}, "pooler": model()["head"]}
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype("f"), params)
    for now in (params, rounded):
        assert_equal(restore(saved(now, "train head", base=base), model())["head"], now["head"])
    named = {name: {"weight": np.ones((2, 3), "f")} for name in ("body", "head")}
    assert saved(named, "train head", base=named, backend="haiku").exists()


def test_two_heads_go_onto_a_base_that_has_only_their_shapes(saved):
    both = model() | {"value": model(seed=1)["head"]}
    files = [saved(both, "train head"), saved(both, "train value")]
    base = jax.eval_shape(lambda: both) | {"layers": both["layers"]}
    assert_equal(restore(files, base, may_differ="head, value"), both)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_decay_by_less_than_a_step_of_bfloat16_is_a_move(saved, dtype):
    base = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(dtype), model())
    params = jax.tree.map(lambda x: x.astype("f"), base)
    params["layers"]["bias"][0, 0] = base["layers"]["bias"][0, 0] = np.nan
    assert saved(params, "train head", base=base).exists()
    with pytest.raises(MismatchError, match="are not the base's"):
        saved(jax.tree.map(lambda x: x * 0.999, params), "train head", base=base)
