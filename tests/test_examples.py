"""Every example runs, and does what it says."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import chex
import equinox as eqx
import freeze_and_resume
import gradual_unfreezing
import jax
import matplotlib.image
import new_tokens
import numpy as np
import optax
import pretrained
import pytest
import quickstart
import reset_layers
import resnet
import stylegan2
import two_optimizers
from flax.core import FrozenDict
from flax.traverse_util import flatten_dict

import unifreeze


def differing(first, second):
    """The paths at which two nested dicts differ in any bit."""
    first, second = flatten_dict(first), flatten_dict(second)
    assert first.keys() == second.keys()
    return {
        path
        for path in first
        if np.asarray(first[path]).tobytes() != np.asarray(second[path]).tobytes()
    }


def under(tree, *names):
    return {path for path in flatten_dict(tree) if set(path) & set(names)}


def test_quickstart(capsys):
    quickstart.main(["--steps", "150"])
    output, progress = capsys.readouterr()
    rows = re.findall(r"^(.+?) +([\d.]+)% +([\d.]+)% +(\w+)$", output, re.MULTILINE)
    assert [row[0] for row in rows] == ["Haiku", "Flax linen", "Flax NNX", "Equinox"]
    for _, before, after, frozen in rows:
        assert float(before) < 60 and float(after) > 85 and frozen == "unchanged"
    assert float(re.search(r"logits: (\S+)", output)[1]) < 1e-2
    assert f"{2 * (64 * 64 + 3 * 64) + 64 * 10 + 10:,}" in output
    assert progress.count("150/150") >= 5


def test_freeze_and_resume_matches_optimizer_state_carried_by_hand():
    example = freeze_and_resume
    grad = jax.jit(jax.grad(example.loss_fn))

    def train(params, state):
        own = {name: params[name] for name in state[0].mu}
        for _ in range(example.STEPS):
            grads = grad(params | own)
            updates, state = example.ADAM.update({name: grads[name] for name in own}, state)
            own = optax.apply_updates(own, updates)
        return params | own, state

    params = example.net.init(jax.random.key(0), example.X)
    fresh, empty = example.ADAM.init(params)
    params, (adam, _) = train(params, (fresh, empty))
    adam = adam._replace(mu={"head": adam.mu["head"]}, nu={"head": adam.nu["head"]})
    params, (adam, _) = train(params, (adam, empty))
    expected = train(params, (fresh._replace(mu=fresh.mu | adam.mu, nu=fresh.nu | adam.nu), empty))
    chex.assert_trees_all_close(example.main(), expected, rtol=1e-3, atol=1e-4)


def test_new_tokens(capsys):
    old, start, tuned = new_tokens.main()
    assert differing(old, start) == differing(start, tuned) == {("params", "embed", "embedding")}
    old_rows, first, last = (
        np.asarray(x["params"]["embed"]["embedding"]) for x in (old, start, tuned)
    )
    assert (len(old_rows), len(last)) == (57_529, 57_545)
    assert last[:-16].tobytes() == old_rows.tobytes()
    assert np.all(last[-16:] != first[-16:])
    assert tuned["params"]["relative_position_index"].dtype == np.int32
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"Loss: (\S+) before, (\S+) after", output).groups())
    assert after < before / 10
    assert f"Optimizer state: {2 * 16 * 8 * 4 + 4:,} bytes" in output


def test_stylegan2(caplog):
    with caplog.at_level(logging.INFO, "stylegan2"):
        tuned = stylegan2.main([])
    frozen = [
        ["mapping", "mapping_out", "SynthesisBlock_0", "SynthesisBlock_1"],
        ["DiscriminatorBlock_9", "DiscriminatorBlock_10", "DiscriminatorBlock_11"],
    ]
    for start, end, names in zip(stylegan2.make_networks(), tuned, frozen, strict=True):
        assert isinstance(end, FrozenDict)
        assert differing(start, end) == under(start, "params") - under(start, *names)
    assert f"generator: {10 * 72 + 8} parameters train, {4 * 72} are frozen" in caplog.messages


def test_stylegan2_specs_from_nothing_to_past_the_end():
    g, d = jax.eval_shape(stylegan2.make_networks)
    for n in range(13):
        mapping = ["mapping", "mapping_out"] if n else []
        for params, spec, names in [
            (g, stylegan2.generator_spec(n), mapping + [f"SynthesisBlock_{i}" for i in range(n)]),
            (
                d,
                stylegan2.discriminator_spec(n),
                [f"DiscriminatorBlock_{11 - i}" for i in range(n)],
            ),
        ]:
            mask = flatten_dict(unifreeze.mask(params, spec))
            assert {path for path, trains in mask.items() if not trains} == under(params, *names)
    for params, spec in [(g, stylegan2.generator_spec(13)), (d, stylegan2.discriminator_spec(13))]:
        with pytest.raises(unifreeze.SpecError, match="12"):
            unifreeze.plan(params, spec)


def test_reset_layers(capsys):
    base, state = reset_layers.main()
    fresh = reset_layers.make_state(seed=1)
    reset = under(fresh.params, "dense_2", "scale_shift")
    assert type(state) is type(fresh) and isinstance(state.params, FrozenDict)
    assert differing(state.params, base.params) == reset
    assert differing(state.params, fresh.params) == under(fresh.params, "params") - reset
    chex.assert_trees_all_equal((state.step, state.opt_state), (fresh.step, fresh.opt_state))
    assert "6 copied" in capsys.readouterr().out


def test_two_optimizers(capsys):
    two_optimizers.main()
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"Loss: (\S+) before, (\S+) after", output).groups())
    assert after < before / 10

    mlp = two_optimizers.make_mlp()
    arrays, grads = eqx.filter(mlp, eqx.is_array), eqx.filter_grad(two_optimizers.loss_fn)(mlp)
    adam = optax.adam(1e-2)
    expected = eqx.tree_at(
        lambda tree: tree.layers[-1].weight,
        adam.update(grads, adam.init(arrays))[0],
        -0.1 * grads.layers[-1].weight,
    )
    for params in (mlp, arrays):
        tx = unifreeze.optimizer(params, two_optimizers.SPEC, two_optimizers.OPTIMIZERS)
        chex.assert_trees_all_close(tx.update(grads, tx.init(params), params)[0], expected)


@pytest.mark.pretrained
def test_pretrained(capsys):
    start, tuned = pretrained.main(["--steps", "20", "--size", "16"])
    assert differing(start, tuned) == under(start, "layer4_0", "layer4_1", "fc")
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", output).groups())
    assert before < 15 and after > 40
    assert f"Frozen weights that moved: 0 of {11_689_512 - 8_906_728:,}" in output


@pytest.mark.pretrained
def test_gradual_unfreezing(tmp_path):
    plot = tmp_path / "plot.png"
    start, tuned, losses, shares = gradual_unfreezing.main(
        ["--steps", "9", "--size", "16", "--plot", str(plot)]
    )
    stages = [["fc"], ["fc", "layer4_1"], ["fc", "layer4_1", "layer4_0", "layer3_1", "layer3_0"]]
    assert differing(start, tuned) == under(start, *stages[-1]) - under(start, "batch_stats")
    sizes = {path: array.size for path, array in flatten_dict(start["params"]).items()}
    trained = [sum(sizes[path] for path in under(start["params"], *names)) for names in stages]
    np.testing.assert_allclose(shares, np.repeat(trained, 3) / sum(sizes.values()))
    assert losses[0] == pytest.approx(np.log(10)) and losses[-1] < losses[0]
    assert matplotlib.image.imread(plot).std() > 0


def test_stochastic_reconfiguration():
    """In a process of its own, since NetKet changes JAX's settings for good."""
    script = Path(quickstart.__file__).with_name("stochastic_reconfiguration.py")
    output = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True)
    found = {name: float(x) for name, x in re.findall(r"(?m)^(\w+) +(\S+)$", output.stdout)}
    assert found["parameters"] == 8 + 4 * 2
    assert 0 <= found["after"] - found["exact"] < (found["before"] - found["exact"]) / 2


def problems(fn, params, spec, *args, **options):
    return unifreeze.diagnose(fn, params, spec, *args, **options).problems


def test_diagnose_finds_nothing_in_the_small_examples():
    key, x = jax.random.key(0), np.zeros((2, 8), np.float32)
    params = jax.eval_shape(freeze_and_resume.net.init, key, x)
    assert problems(freeze_and_resume.loss_fn, params, freeze_and_resume.SPEC) == []

    example, mlp = two_optimizers, eqx.filter_eval_shape(two_optimizers.make_mlp)
    assert problems(example.loss_fn, mlp, example.SPEC, transforms=example.OPTIMIZERS) == []

    g, d = jax.eval_shape(stylegan2.make_networks)
    assert problems(stylegan2.generator_loss, g, stylegan2.generator_spec(2), d, x) == []
    assert problems(stylegan2.discriminator_loss, d, stylegan2.discriminator_spec(3), g, x, x) == []

    documents = new_tokens.DocumentModel(new_tokens.OLD_TOKENS + new_tokens.NEW_TOKENS)
    models = [
        (documents, np.zeros((2, new_tokens.LENGTH), np.int32), new_tokens.SPEC),
        (reset_layers.Potential(), x, "train **"),
    ]
    cases = [(net.apply, jax.eval_shape(net.init, key, x), x, spec) for net, x, spec in models]
    images = np.zeros((2, quickstart.PIXELS), np.float32)
    cases += [(*model, images, quickstart.SPEC) for model in quickstart.empty_models().values()]
    for apply, params, inputs, spec in cases:
        assert problems(lambda *args, f=apply: f(*args).sum(), params, spec, inputs) == []


def test_diagnose_finds_nothing_in_the_resnet_examples():
    params, apply = eqx.filter_eval_shape(resnet.build, "linen", 10)
    images = np.zeros((2, 16, 16, 3), np.float32)

    def loss(params, images, train):
        logits, params = apply(params, images, train)
        return logits.sum(), params

    held = unifreeze.hold_norms(loss, pretrained.SPEC)
    assert problems(held, params, pretrained.SPEC, images, True, has_aux=True) == []
    staged = gradual_unfreezing.SPEC.format(first=3, second=6)
    assert problems(loss, params, staged, images, False, has_aux=True) == []
