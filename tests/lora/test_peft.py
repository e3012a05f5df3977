"""PEFT's folders and settings, without PyTorch."""

import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

import unifreeze
from unifreeze import CheckpointError, MismatchError, Spec, SpecError, SpecWarning
from unifreeze.cli.main import main

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
SPEC = "train layers[1:].qkv lora 2 alpha 3; train head"
RENAME = {"h": "layers", "final_norm": "norm"}


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def base():
    sizes = {"embed.weight": (10, 4), "final_norm.weight": (4,)}
    sizes |= {"head.weight": (5, 4), "head.bias": (5,)}
    for i in range(3):
        sizes |= {f"h.{i}.qkv.weight": (12, 4), f"h.{i}.qkv.bias": (12,), f"h.{i}.ln.weight": (4,)}
    return {name: random(*size, seed=i) for i, (name, size) in enumerate(sizes.items())}


def model():
    layers = {"qkv": {"kernel": random(3, 4, 12), "bias": random(3, 12)}}
    params = {"embed": {"embedding": random(10, 4)}, "norm": {"scale": random(4)}}
    params |= {"head": {"kernel": random(4, 5), "bias": random(5)}}
    params |= {"layers": layers | {"ln": {"scale": random(3, 4)}}}
    return unifreeze.transfer(base(), params, rename=RENAME)[0]


def halves_of(params, spec, seed=0, **options):
    """With random values in all that trains."""

    def split(params):
        return unifreeze.partition(params, spec, key=jax.random.key(0), **options)

    shapes, _ = jax.eval_shape(split, params)
    trainable = jax.tree.map(lambda x: random(*x.shape, seed=seed).astype(x.dtype), shapes)
    return trainable, jax.jit(lambda params: split(params)[1])(params)


def assert_same(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, second)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    unifreeze.export_peft(folder, halves_of(model(), SPEC), base(), rename=RENAME)
    return folder


def test_the_folder_holds_each_layers_update(folder):
    tensors = {
        k.removeprefix("base_model.model."): x for k, x in load_file(folder / WEIGHTS).items()
    }
    merged = unifreeze.combine(*halves_of(model(), SPEC))
    for i in (1, 2):
        a, b = (tensors.pop(f"h.{i}.qkv.lora_{name}.weight") for name in "AB")
        theirs = base()[f"h.{i}.qkv.weight"] + 1.5 * b @ a
        np.testing.assert_allclose(theirs.T, merged["layers"]["qkv"]["kernel"][i], atol=1e-5)
    assert_same(tensors, {"head.weight": random(4, 5).T, "head.bias": random(5)})
    spec = Spec.from_dialect("peft", folder, base())
    assert unifreeze.port(spec, base(), model(), rename=RENAME) == Spec(
        "train layers[1:].qkv.weight lora 2 alpha 3; train head"
    )


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("train layers[0].qkv lora 1; train layers[2].qkv lora 3; train layers[1]", {"bits": 8}),
        ("train head lora 2; train head.bias, layers[-1].qkv.kernel[:, 4:]", {"master": "float32"}),
    ],
)
def test_a_round_trip_keeps_every_bit(tmp_path, spec, options):
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model())
    tuned, fresh = (halves_of(params, spec, seed, **options) for seed in (0, 1))
    unifreeze.export_peft(tmp_path, tuned, base(), rename=RENAME)
    assert_same(unifreeze.import_peft(tmp_path, fresh, rename=RENAME), tuned)


class Net(nnx.Module):
    def __init__(self):
        self.head = nnx.Linear(4, 5, kernel_init=lambda *_: random(4, 5), rngs=nnx.Rngs(0))
        self.activation = jnp.tanh


@pytest.mark.parametrize(
    "make", [Net, lambda: {"head": eqx.nn.Linear(4, 5, key=jax.random.key(0))}]
)
def test_modules_cross_as_dicts_do(tmp_path, make):
    spec, like = (
        "train head lora 2; train head.bias",
        {"head.weight": random(5, 4), "head.bias": random(5)},
    )
    unifreeze.export_peft(tmp_path, tuned := halves_of({"head": model()["head"]}, spec), like)
    halves = unifreeze.import_peft(
        tmp_path, unifreeze.partition(make(), spec, key=jax.random.key(0))
    )
    assert_same(
        *(sorted(map(np.asarray, jax.tree.leaves(x[0])), key=np.size) for x in (halves, tuned))
    )
    unifreeze.combine(*halves)


def test_shardings_are_kept(folder):
    sharding = NamedSharding(Mesh(jax.devices()[:2], "x"), PartitionSpec(None, None, "x"))
    trainable, frozen = halves_of(model(), SPEC, seed=1)
    factors = trainable["layers"]["qkv"]["kernel"]
    factors["lora_b"] = jax.device_put(factors["lora_b"], sharding)
    back, _ = unifreeze.import_peft(folder, (trainable, frozen), rename=RENAME)
    assert back["layers"]["qkv"]["kernel"]["lora_b"].sharding == sharding


def test_separate_layers_fill_a_fused_one(tmp_path):
    like = {"q.weight": random(3, 4), "k.weight": random(3, 4), "v.weight": random(3, 4)}
    rename = {"q": "qkv[::3]", "k": "qkv[1::3]", "v": "qkv[2::3]"}
    apart = halves_of(like, "train q lora 1; train v lora 2")
    unifreeze.export_peft(tmp_path, apart, like)
    params, _ = unifreeze.transfer(like, {"qkv": {"kernel": random(4, 9)}}, rename=rename)
    with pytest.raises(MismatchError, match="have 'lora 2', and PEFT's factors need 'lora 3'"):
        unifreeze.import_peft(tmp_path, halves_of(params, "train qkv lora 2"), rename=rename)
    fused = unifreeze.import_peft(tmp_path, halves_of(params, "train qkv lora 3"), rename=rename)
    expected, _ = unifreeze.transfer(unifreeze.combine(*apart), params, rename=rename)
    np.testing.assert_allclose(
        unifreeze.combine(*fused)["qkv"]["kernel"], expected["qkv"]["kernel"], atol=1e-5
    )
    unifreeze.export_peft(tmp_path, fused, like, rename=rename)
    again = unifreeze.import_peft(tmp_path, halves_of(params, "train qkv lora 3"), rename=rename)
    assert_same(again, fused)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("train layers[1:].qkv lora 2; train head", "need 'lora 2 alpha 3'"),
        ("train layers[1:].qkv lora 4 alpha 6; train head", "have 'lora 4 alpha 6'"),
        ("train layers.qkv lora 2 alpha 3; train head", "none for them:\n  layers.qkv.weight[0]"),
        ("train layers[2].qkv lora 2 alpha 3; train head", "no adapter there:\n  h.1.qkv"),
        (f"{SPEC}; train norm", "the folder lacks them:\n  norm.weight"),
        (f"{SPEC}; freeze head.bias[0]", "other values for what is frozen in these:\n  head.bias"),
        ("train head", "have no adapters"),
    ],
)
def test_halves_that_differ_from_the_folder_are_an_error(folder, spec, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        unifreeze.import_peft(folder, halves_of(model(), spec), rename=RENAME)


def test_no_tensor_is_left_unused(folder, tmp_path):
    halves, extra = halves_of(model(), SPEC), "base_model.model.h.1.qkv.lora_magnitude_vector"
    with pytest.raises(MismatchError, match=r"no place for these of the adapter:\n  h\.1\.qkv"):
        unifreeze.import_peft(folder, halves)
    with pytest.raises(MismatchError, match="belongs to another layer"):
        unifreeze.import_peft(folder, halves, rename=RENAME | {"h.0": "layers.1"})
    with pytest.raises(CheckpointError, match="not a local folder"):
        unifreeze.import_peft(tmp_path, halves, rename=RENAME)
    (tmp_path / CONFIG).write_bytes((folder / CONFIG).read_bytes())
    save_file(load_file(folder / WEIGHTS) | {extra: random(12)}, tmp_path / WEIGHTS)
    with pytest.raises(MismatchError, match="lora_magnitude_vector"):
        unifreeze.import_peft(tmp_path, halves, rename=RENAME)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("train embed lora 2", "does not show whether other layers use this table"),
        ("train head lora 2 inputs [1]", "do not take the same axes"),
        ("train head lora 2; train new", "no place for these, which train:\n  new.weight"),
        ("train head lora 2; train gain", "PEFT saves only what is inside some module"),
        ("train head lora 2; train head.gain", "PEFT would save all of 'head'"),
    ],
)
def test_what_peft_cannot_hold_is_refused(tmp_path, spec, message):
    params = model() | {"new": {"kernel": random(2, 3)}, "gain": random(4)}
    params["head"]["gain"] = random(5)
    like = base() | {"gain": random(4), "head.gain": random(5)}
    with pytest.raises(MismatchError, match=rf"(?s){re.escape(message)}.*export"):
        unifreeze.export_peft(tmp_path / "out", halves_of(params, spec), like, rename=RENAME)
    assert list(tmp_path.iterdir()) == []


def test_a_whole_model_is_not_written_into(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="a folder of its own"):
        unifreeze.export_peft(tmp_path, halves_of(model(), SPEC), base(), rename=RENAME)


@pytest.mark.parametrize(
    ("other", "config"), [("layers.0.up", {}), ("project", {"tie_word_embeddings": True})]
)
def test_a_matrix_of_the_tables_shape_is_not_taken_for_the_head(tmp_path, other, config):
    like = {f"model.{name}.weight": random(6, 4) for name in ("embed_tokens", other)}
    save_file(like, file := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["AForCausalLM"]}))
    unifreeze.export_peft(tmp_path / "out", halves_of(like, "train **.embed_tokens lora 2"), file)
    assert "base_model.model.lm_head.lora_A.weight" in load_file(tmp_path / "out" / WEIGHTS)


def test_a_head_of_our_own_is_not_tied_to_the_table(tmp_path):
    save_file({"embed_tokens.weight": random(6, 4)}, file := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["AForCausalLM"]}))
    params = {"embed_tokens": {"embedding": random(6, 4)}, "head": {"kernel": random(6, 4).T}}
    halves = halves_of(params, "train embed_tokens lora 2")
    with pytest.raises(MismatchError, match="send the table to both"):
        unifreeze.export_peft(tmp_path / "out", halves, file)
    both = {"embed_tokens": ["embed_tokens", "head"]}
    unifreeze.export_peft(tmp_path / "out", halves, file, rename=both)
    assert json.loads((tmp_path / "out" / CONFIG).read_text())["target_modules"] == ["embed_tokens"]


@pytest.mark.parametrize(("seed", "saved"), [(0, ["embed_tokens"]), (1, None)])
def test_rows_go_out_alone_only_if_peft_would_not_share_them(tmp_path, seed, saved):
    like = {"embed_tokens.weight": random(6, 4), "lm_head.weight": random(6, 4, seed=seed)}
    like["fc.weight"] = random(4, 4)
    halves = halves_of(like, "train fc lora 2; train embed_tokens.weight[:2]")
    unifreeze.export_peft(tmp_path, halves, like)
    assert json.loads((tmp_path / CONFIG).read_text())["modules_to_save"] == saved


def test_a_name_that_ends_another_is_targeted_alone(tmp_path):
    like = {"fc.weight": random(3, 4), "inner.fc.weight": random(3, 4)}
    halves = halves_of(like, "train fc lora 2")
    unifreeze.export_peft(tmp_path, halves, like)
    assert json.loads((tmp_path / CONFIG).read_text())["target_modules"] == "fc"


def test_a_layer_is_not_targeted_by_its_bare_number(tmp_path):
    like = {"body.0.weight": random(3, 4), "head.1.weight": random(2, 3)}
    unifreeze.export_peft(tmp_path, halves_of(like, "train head lora 2"), like)
    assert json.loads((tmp_path / CONFIG).read_text())["target_modules"] == ["head.1"]


SETTING = {"r": 4, "lora_alpha": 3, "use_rslora": True, "target_modules": ["qkv"]}
SETTING |= {"layers_to_transform": [1, 2], "use_dora": False, "of_a_later_release": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_setting_reads_the_same_in_every_form(tmp_path, encoding, capsys):
    (tmp_path / CONFIG).write_text(json.dumps(SETTING, indent=2), encoding, newline="\r\n")
    for setting in (SETTING, tmp_path, str(tmp_path / CONFIG)):
        spec = Spec.from_dialect("peft", setting, model())
        assert spec == Spec("train layers[1:].qkv.weight lora 4 alpha 6")
    save_file(base(), tmp_path / "base.safetensors")
    assert main(["import", "peft", str(tmp_path), str(tmp_path / "base.safetensors")]) == 0
    assert capsys.readouterr().out == "train h[1:].qkv.weight lora 4 alpha 6\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_parameters": ["qkv.weight"]}, "target_parameters"),
        ({"of_a_later_release": 2}, "of_a_later_release=2"),
        ({"r": "4"}, "r cannot be '4'"),
        ({"r": 0}, "the rank 0"),
        ({"bias": "some"}, "not 'some'"),
        ({"target_modules": None}, "no target_modules"),
        ({"target_modules": ["q_proj"]}, "leaves no module to adapt"),
        ({"target_modules": ["ln"]}, "only a linear layer"),
        ({"target_modules": "(", "layers_to_transform": None}, "as a regular expression"),
        ({"trainable_token_indices": {"embed": [10]}}, "rows of one table"),
    ],
)
def test_an_option_that_we_lack_is_named(change, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        Spec.from_dialect("peft", SETTING | change, model())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_dropout": 0.05}, "training here goes without it"),
        ({"init_lora_weights": "gaussian"}, "start in the default way"),
        ({"target_modules": ["qkv", "fc"]}, "is called 'fc'"),
    ],
)
def test_what_matters_only_for_training_is_a_warning(change, message):
    with pytest.warns(SpecWarning, match=message):
        spec = Spec.from_dialect("peft", SETTING | change, model())
    assert spec == Spec.from_dialect("peft", SETTING, model())


def test_port_carries_adapters():
    spec = "train layers.qkv lora 2 lr 0.5; train layers[0].qkv lora 3 alpha 1 as first; train norm"
    ported = unifreeze.port(spec, model(), base(), rename={"layers": "h", "norm": "final_norm"})
    meant = (
        "train h[1:].qkv lora 2 lr 0.5; train h[0].qkv lora 3 alpha 1 as first; train final_norm"
    )
    rows = [[x | {"rule": ""} for x in unifreeze.plan(base(), y).rows()] for y in (ported, meant)]
    assert rows[0] == rows[1]
    assert unifreeze.port("train head lora 2", model(), base()) == Spec("train head lora 2")
    assert "inputs" not in str(unifreeze.port("train head lora 2 inputs [0]", model(), base()))


def test_port_keeps_inputs_that_overrule_the_usual_ones():
    params = {"fc": {"kernel": random(4, 4)}}
    ported = unifreeze.port(
        "train fc lora 2 inputs [1]", params, {"mix": params["fc"]}, rename={"fc": "mix"}
    )
    assert str(ported).endswith(" lora 2 inputs [1]")


def test_port_keeps_the_decay_of_adapters():
    ported = unifreeze.port(
        "train layers lora 2 decay 0.5", model(), base(), rename={"layers": "h"}
    )
    assert str(ported).endswith(" lora 2 decay 0.5") and len(ported.rules) == 1


def test_a_tied_head_does_not_hide_the_prefix_of_the_other_names(tmp_path):
    table, setting = random(10, 4), {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}
    a, b = random(2, 10), random(4, 2)
    tensors = {"model.embed_tokens.lora_embedding_A": a, "model.embed_tokens.lora_embedding_B": b}
    tensors |= {"lm_head.lora_A.weight": b.T.copy(), "lm_head.lora_B.weight": a.T.copy()}
    save_file({f"base_model.model.{k}": x for k, x in tensors.items()}, tmp_path / WEIGHTS)
    (tmp_path / CONFIG).write_text(json.dumps(setting))
    halves = halves_of({"embed_tokens": {"embedding": table}}, "train ** lora 2 alpha 8")
    factors = unifreeze.import_peft(tmp_path, halves)[0]["embed_tokens"]["embedding"]
    assert_same(factors, {"lora_a": a.T, "lora_b": b.T})


def test_port_does_not_adapt_a_part_of_a_fused_layer():
    apart = {"q.weight": random(3, 4), "k.weight": random(3, 4)}
    fused, rename = {"qk": {"kernel": random(4, 6)}}, {"q": "qk[:3]", "k": "qk[3:]"}
    with pytest.raises(SpecError, match="'lora' adapts whole matrices"):
        unifreeze.port("train q lora 2", apart, fused, rename=rename)


def test_a_matrix_in_a_block_is_no_head_even_with_the_shape_of_the_table():
    square = jax.ShapeDtypeStruct((8, 8), np.float32)
    params = {"embed_tokens": {"embedding": square}, "layers": [{"q": {"kernel": square}}]}
    setting = {"r": 2, "target_modules": ["embed_tokens"], "task_type": "CAUSAL_LM"}
    with pytest.raises(unifreeze.MismatchError, match="in one of its uses"):
        unifreeze.Spec.from_dialect("peft", setting, params)
