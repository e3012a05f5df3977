"""`save`, `restore` and `diff` with adapters and 8 bits."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from lora.by_hand import assert_close, halves, noise
from lora.trees import assert_same, shapes_of
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unifreeze
from unifreeze import MismatchError, SpecError, SpecWarning
from unifreeze.cli.main import main

FIXTURE = Path(__file__).parent / "fixtures" / "format2-stack.safetensors"
STACK = "stacked layers axis 0; "
RULES = (
    "train head, embed.weight[-1]; "
    "train layers[1] lora 2 alpha 3; train layers[2] lora 1; train layers[3]"
)
SPEC = STACK + RULES


def model(seed=0):
    shapes = {"layers": {"up": {"kernel": (4, 6, 8)}}, "head": {"kernel": (8, 3)}}
    return noise(shapes | {"embed": {"embedding": (5, 6)}}, seed)


def listed(params):
    """With the names and layouts of PyTorch."""
    params = jax.device_get(params)
    stack = params["layers"]["up"]["kernel"]
    found = {f"layers.{i}.up.weight": layer.T for i, layer in enumerate(stack)}
    found |= {
        "head.weight": params["head"]["kernel"].T,
        "embed.weight": params["embed"]["embedding"],
    }
    return {name: np.ascontiguousarray(x) for name, x in found.items()}


def merged_by_hand(trainable):
    trainable, params = jax.tree.map(np.array, (trainable, model()))
    own, stack = trainable["layers"]["up"]["kernel"], params["layers"]["up"]["kernel"]
    stack[1] += 1.5 * own["lora_a"][0] @ own["lora_b"][0]
    stack[2] += own["lora_a_2"][0] @ own["lora_b_2"][0]
    stack[3] = own["slice"][0]
    params["embed"]["embedding"][-1:] = trainable["embed"]["embedding"]
    return params | {"head": trainable["head"]}


def fresh(params=None, spec=SPEC, **options):
    return unifreeze.partition(params or model(), spec, key=jax.random.key(1), **options)


def metadata(file):
    return safe_open(file, "numpy").metadata()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuned.safetensors"


@pytest.fixture
def tuned(file):
    unifreeze.save(file, pair := halves(model(), SPEC), SPEC)
    return pair


@pytest.mark.parametrize("bits", [None, 8])
def test_training_resumes_bit_for_bit(file, tuned, bits, in_tiles):
    empty = fresh(bits=bits)
    trainable, frozen = unifreeze.restore(file, empty)
    assert_same(trainable, tuned[0])
    assert jax.tree.structure(frozen) == jax.tree.structure(empty[1])
    assert not {*map(id, jax.tree.leaves(frozen))} & {*map(id, jax.tree.leaves(empty))}
    assert_same(unifreeze.combine(trainable, frozen), unifreeze.combine(trainable, empty[1]))


def test_halves_that_were_made_from_shapes_without_a_key_resume(file, tuned):
    loaded, _ = unifreeze.transfer(model(), unifreeze.partition(shapes_of(model()), SPEC, bits=8))
    assert_same(unifreeze.restore(file, loaded)[0], tuned[0])


def test_a_model_gets_the_adapters_merged(file, tuned, in_tiles):
    expected = merged_by_hand(tuned[0])
    assert_close(unifreeze.restore(file, model()), expected, 1e-6)
    assert_close(unifreeze.restore(file, listed(model())), listed(expected), 1e-6)


def test_a_merge_into_bfloat16_is_rounded_once_and_master_copies_stay_exact(file):
    params, spec = {"kernel": model()["head"]["kernel"].astype(jnp.bfloat16)}, "train ** lora 2"
    unifreeze.save(file, pair := halves(params, spec, master=jnp.float32), spec)
    own = jax.device_get(pair[0]["kernel"])
    exact = np.asarray(params["kernel"], np.float32) + own["lora_a"] @ own["lora_b"]
    assert_same(unifreeze.restore(file, params), {"kernel": exact.astype(jnp.bfloat16)})
    assert_same(unifreeze.restore(file, fresh(params, spec, master=jnp.float32)), pair)
    with pytest.warns(SpecWarning, match="saved more precisely"):
        unifreeze.restore(file, fresh(params, spec))


@pytest.mark.parametrize(
    ("name", "spec", "ours", "theirs"),
    [
        (
            "transformer",
            "train embed, @blocks[1:].attn lora 2",
            ("linen", True),
            ("equinox", False),
        ),
        ("transformer", "train embed, @blocks[1:].attn lora 2", ("equinox", False), ("nnx", True)),
        ("convnet", "train @blocks[-1].conv lora 2", ("linen", False), ("equinox", False)),
    ],
)
def test_factors_cross_between_frameworks(file, name, spec, ours, theirs):
    first, second = zoo.build(name, *ours), zoo.build(name, *theirs)
    unifreeze.save(file, pair := halves(first.params, spec), spec)
    expected = first.to_reference(unifreeze.combine(*pair))
    resumed = unifreeze.restore(file, fresh(second.params, spec))
    assert_close(second.to_reference(unifreeze.combine(*resumed)), expected, 1e-6)
    assert_close(second.to_reference(unifreeze.restore(file, second.params)), expected, 1e-6)
    unifreeze.save(file, unifreeze.restore(file, fresh(second.params, spec, bits=8)), spec)
    assert_same(unifreeze.restore(file, fresh(first.params, spec))[0], pair[0])


@pytest.mark.torch
def test_a_torch_module_gets_the_adapters_merged(file):
    torch = pytest.importorskip("torch")
    params, spec = noise({"0": {"kernel": (4, 6)}}), "train ** lora 2 alpha 4"
    unifreeze.save(file, pair := halves(params, spec, bits=8), spec)
    module = torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False))
    module = unifreeze.restore(file, unifreeze.transfer(params, module)[0])
    own = pair[0]["0"]["kernel"]
    expected = params["0"]["kernel"] + 2 * own["lora_a"] @ own["lora_b"]
    assert_close(module[0].weight.detach().numpy(), expected.T, 1e-6)


def test_a_fused_layer_is_split_by_rename_but_three_adapters_do_not_fuse(file):
    fused, spec = noise({"qk": {"kernel": (4, 6)}}), "train ** lora 2"
    split = {
        "q": {"kernel": fused["qk"]["kernel"][:, :2]},
        "k": {"kernel": fused["qk"]["kernel"][:, 2:]},
    }
    unifreeze.save(file, pair := halves(fused, spec), spec)
    found, _ = unifreeze.restore(file, fresh(split, spec), rename={"qk[:2]": "q", "qk[2:]": "k"})
    own = pair[0]["qk"]["kernel"]
    assert_same(found["k"]["kernel"], own | {"lora_b": own["lora_b"][:, 2:]})
    unifreeze.save(file, pair := halves(split, spec), spec)
    rename = {"q": "qk[:2]", "k": "qk[2:]"}
    expected = unifreeze.combine(*pair)["k"]["kernel"]
    assert_close(unifreeze.restore(file, fused, rename=rename)["qk"]["kernel"][:, 2:], expected)
    with pytest.raises(MismatchError, match="one matrix in the halves"):
        unifreeze.restore(file, fresh(fused, spec), rename=rename)


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        (
            "train layers[2] lora 2",
            r"'lora 1 alpha 1' in the file, and 'lora 2 alpha 2'.*\n.*\[2\]",
        ),
        ("train layers[1] lora 2", "'lora 2 alpha 3' in the file, and 'lora 2 alpha 2'"),
        ("train layers[0] lora 1", r"in the halves, and none in the file:\n.*\[0\]"),
        ("freeze layers[2]", r"in the file, and none in the halves:\n.*\[2\]"),
        ("train layers[1:]", "in the file, and none in the halves"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does nothing")
def test_other_adapters_are_refused(file, tuned, rule, problem):
    other = unifreeze.partition(shapes_of(model()), f"{SPEC}; {rule}")
    with pytest.raises(MismatchError, match=problem):
        unifreeze.restore(file, other)
    with pytest.raises(MismatchError, match="not made with this spec"):
        unifreeze.save(file, tuned, f"{SPEC}; {rule}")


def test_what_would_be_lost_is_refused(file, tuned):
    with pytest.raises(SpecError, match=r"Pass the tuple \(trainable, frozen\)"):
        unifreeze.save(file, model(), SPEC)
    with pytest.raises(MismatchError, match=r"not made with this spec.*\n  head.weight"):
        unifreeze.save(file, tuned, f"{SPEC}; freeze head")
    in_eight_bits = fresh(spec=f"{SPEC}; freeze head", bits=8)
    with pytest.raises(MismatchError, match="not made with this spec"):
        unifreeze.save(file, in_eight_bits, SPEC)
    with pytest.raises(MismatchError, match=r"frozen in 8 bits.*\n  head.weight"):
        unifreeze.restore(file, in_eight_bits)
    unifreeze.save(file, model(), "train head")
    with pytest.raises(MismatchError, match="in the halves, and none in the file"):
        unifreeze.restore(file, fresh())


def test_several_files_are_applied_together(tmp_path):
    specs = [STACK + f"train layers[{i}] lora 2" for i in (0, 3)]
    files, pairs = [tmp_path / "a", tmp_path / "b"], [halves(model(), spec) for spec in specs]
    for arguments in zip(files, pairs, specs, strict=True):
        unifreeze.save(*arguments)
    found, _ = unifreeze.restore(files, fresh(spec=STACK + "train layers[[0, 3]] lora 2", bits=8))
    assert_same(found, jax.tree.map(lambda *x: np.concatenate(x), pairs[0][0], pairs[1][0]))
    stack = unifreeze.restore(files, model())["layers"]["up"]["kernel"]
    for i, pair in zip((0, 3), pairs, strict=True):
        assert_close(stack[i], unifreeze.combine(*pair)["layers"]["up"]["kernel"][i], 1e-6)
    unifreeze.save(files[1], model(), STACK + "train layers[0]")
    with pytest.raises(MismatchError, match="both change"):
        unifreeze.restore(files, model())


@pytest.mark.parametrize("spec", [SPEC, STACK + "train layers[3], embed.weight[-1]"])
def test_eight_bits_leave_no_trace_in_a_file(tmp_path, spec):
    for bits in (None, 8):
        unifreeze.save(tmp_path / str(bits), halves(model(), spec, bits=bits), spec)
    assert metadata(tmp_path / "8") == metadata(tmp_path / "None")
    assert metadata(tmp_path / "8")["unifreeze.format"] == ("2" if "lora" in spec else "1")


@pytest.mark.parametrize("bits", [None, 8])
def test_another_base_is_refused(file, tuned, bits):
    other = jax.tree.map(np.array, model())
    other["layers"]["up"]["kernel"][1, 0, 0] *= 1.01
    with pytest.raises(MismatchError, match=r"another base.*\n  layers.up.weight\[1\]$"):
        unifreeze.restore(file, fresh(other, bits=bits))
    assert_same(
        unifreeze.restore(file, fresh(other, bits=bits), may_differ="layers[1]")[0], tuned[0]
    )
    pair = halves(model(), SPEC, bits=bits)
    for base in (model(), fresh(bits=8)):
        unifreeze.save(file, pair, SPEC, base=base)
    for base in (other, fresh(other, bits=8)):
        with pytest.raises(MismatchError, match="not the base's"):
            unifreeze.save(file, pair, SPEC, base=base)


def test_rounding_under_jit_leaves_the_base_unknown(file, tuned):
    pair = jax.jit(lambda params: fresh(params, bits=8))(model())
    assert jax.tree.structure(pair) == jax.tree.structure(fresh(model(seed=1), bits=8))
    with pytest.raises(MismatchError, match=r"cannot be checked.*under jit"):
        unifreeze.restore(file, pair)
    assert_same(unifreeze.restore(file, pair, may_differ="**")[0], tuned[0])
    with pytest.warns(SpecWarning, match=r"accept any base.*under jit"):
        unifreeze.save(file, pair, SPEC)
    unifreeze.restore(file, model())


def test_format_2_is_read_and_written_as_it_was(file):
    stored = load_file(FIXTURE)
    own = {x: stored[f"layers.up.kernel.{x}"] for x in ("lora_a", "lora_b", "lora_a_2", "lora_b_2")}
    trainable = {
        "embed": {"embedding": stored["embed.embedding"]},
        "head": {"kernel": stored["head.kernel"]},
        "layers": {"up": {"kernel": own | {"slice": stored["layers.up.kernel"]}}},
    }
    assert_close(unifreeze.restore(FIXTURE, model()), merged_by_hand(trainable), 1e-6)
    unifreeze.save(file, unifreeze.restore(FIXTURE, fresh()), SPEC)
    assert metadata(file) == metadata(FIXTURE)


def test_the_command_line_takes_adapters(file, tuned, tmp_path, capsys):
    base, out = str(tmp_path / "base.safetensors"), str(tmp_path / "out.safetensors")
    save_file(listed(model()), base)
    assert main(["export", base, str(file), out]) == 0
    assert_close(load_file(out), listed(merged_by_hand(tuned[0])), 1e-6)
    assert main(["diff", base, out, "--spec", RULES]) == 0
    assert main(["diff", base, out, "--spec", f"{RULES}; freeze layers[2]"]) != 0
    assert main(["check", base, RULES]) == main(["show", base, RULES]) == 0
    capsys.readouterr()
    assert main(["show", str(file)]) == 0
    assert "lora 2 alpha 3" in capsys.readouterr().out


@pytest.mark.parametrize("bits", [None, 8])
def test_diff_sees_through_adapters(bits):
    before, after = fresh(bits=bits), halves(model(), SPEC, bits=bits)
    after[0]["layers"]["up"]["kernel"]["lora_b_2"] = np.zeros((1, 1, 8), np.float32)
    for sides in ((before, after), (unifreeze.combine(*before), unifreeze.combine(*after))):
        report = unifreeze.diff(*sides, SPEC)
        assert (report.frozen_moved, report.unmoved) == ((), ("layers.up.weight[2]",))
    report = unifreeze.diff(before[0], after[0], unifreeze.plan(model(), SPEC))
    assert report.unmoved == ("layers.up.kernel.lora_b_2[2]",)


def test_diff_says_that_only_one_side_is_in_eight_bits():
    with pytest.warns(SpecWarning, match="rounding shows as movement"):
        report = unifreeze.diff(model(), halves(model(), SPEC, bits=8), SPEC)
    assert "rounding shows as movement" in str(report)
