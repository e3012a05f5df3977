import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

A = "a.safetensors"

AXOLOTL = """\
---
base_model: example/tiny   # a comment
load_in_8bit: no
adapter:
learning_rate: 2e-4
defaults: &defaults {type: alpaca}
datasets:
  - <<: *defaults
    path: data.json
unfrozen_parameters:
#  - layers.0.
  - ^head.weight$
  - ^embed.weight$[:4]
  - layers.[2-3].mlp
"""
DUMPED = """\
!!python/object:ml_collections.ConfigDict
optimizer:
  optax: !!python/name:optax.adamw ''
  frozen_keys: !!python/tuple
  - layers.*
"""
FREEZE = "### method\nstage: sft\nfinetuning_type: freeze\n"


def imported(run, dialect, text, *flags, name="config.yaml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return run("import", dialect, name, A, *flags)


@pytest.mark.parametrize(
    ("dialect", "text", "count"),
    [
        ("axolotl", AXOLOTL, 6 + 12 + 24),
        ("axolotl", "\ufeff" + AXOLOTL.replace("\n", " \r\n"), 42),
        ("axolotl", "unfrozen_parameters:\n# - head\nbf16: auto\n", 132),
        ("octo", DUMPED, 36),
        ("octo", "frozen_keys: ['*.bias']\noptimizer: {lr: 1}", 108),
        ("maxtext", "base_config: base.yml\ntrainable_parameters_mask: ['.*mlp.*']", 48),
        ("apax", "n_epochs: 2\ntransfer_learning:\n  freeze_layers: [embed]", 102),
        ("big_vision", "schedule:\n- [head/.*, {warmup_steps: 10}]\n- [.*, ~]", 6),
        ("llama_factory", FREEZE, 48),
        ("llama_factory", FREEZE + "freeze_trainable_layers: -1\nuse_llama_pro: no", 24),
        ("llama_factory", FREEZE + "freeze_trainable_modules: mlp\nfreeze_extra_modules: head", 30),
        ("llama_factory", "peft_config:\n  name: freeze\n  freeze_trainable_layers: 3", 72),
    ],
)
def test_yaml_gives_a_spec_that_can_be_kept_as_a_file(run, dialect, text, count):
    code, out, err = imported(run, dialect, text)
    assert (code, err) == (0, "")
    Path("kept.txt").write_text(out)
    assert run("check", A, "kept.txt", "--json").json["trainable"] == count


def test_yes_is_true(run):
    spec = imported(run, "llama_factory", FREEZE + "use_llama_pro: Yes").out
    rows = run("show", A, spec, "--json").json["rows"]
    assert {row["path"] for row in rows if row["group"] == "train"} == {
        "layers[1:4:2].attn.{weight,bias}",
        "layers[1:4:2].mlp.{weight,bias}",
    }


def test_json(run):
    config = {"seed": 0, "optimizer": {"frozen_keys": ["*.bias"], "clip": float("inf")}}
    ran = imported(run, "octo", "\ufeff" + json.dumps(config, indent="\t"), "--json", name="c.json")
    assert (ran.json["trainable"], ran.json["warnings"]) == (108, [])


@pytest.mark.parametrize(
    ("dialect", "text", "warning"),
    [
        ("axolotl", "unfrozen_parameters: [head]\nadapter: qlora", "'adapter' also decides"),
        ("axolotl", "unfrozen_parameters: [head, mlp]", "'mlp' matches nothing"),
        ("big_vision", "schedule: {}\nlr_mults: [[.*, 2]]", "'lr_mults' also decides"),
        ("octo", "optimizer: {frozen_keys: null}", "pretrained model's list"),
        ("apax", "freeze_layers: []\noptimizer: {emb_lr: 1e-8, nn_lr: 1e-3}", "emb_lr"),
        ("llama_factory", "freeze_trainable_layers: 1", "without 'finetuning_type: freeze'"),
        ("llama_factory", FREEZE + "freeze_language_model: yes", "freeze_language_model"),
    ],
)
def test_warnings(run, dialect, text, warning):
    code, _, err = imported(run, dialect, text, "--strict")
    assert (code, err.count("\n")) == (6, 1)
    assert warning in err


@pytest.mark.parametrize(
    ("dialect", "text", "message"),
    [
        ("octo", "frozen_keys:\n  - **.bias", "Put the pattern in quotes"),
        ("octo", "frozen_keys: [*mlp*]", "Put the pattern in quotes"),
        ("axolotl", "unfrozen_parameters: [embed.weight[:4]]", "Put the pattern in quotes"),
        ("octo", "frozen_keys: []\nfrozen_keys: [a]", "line 2: .* duplicate key"),
        ("octo", "frozen_keys: []\noptimizer: {frozen_keys: [a]}", "both at the top"),
        ("octo", "frozen_keys: []\n---\nfrozen_keys: [a]", "single document"),
        ("octo", "optimizer:\n\tfrozen_keys: []", "line 2.*not tabs"),
        ("octo", "```yaml\nfrozen_keys: []\n```", "code fence"),
        ("octo", "seed:\xa01\nfrozen_keys: []", "no-break space"),
        ("apax", "checkpoints:\n  freeze_layers: [a]", "mean 'checkpoints.freeze_layers'"),
        ("axolotl", "unfrozen_params: [a]", "mean 'unfrozen_params'"),
        ("maxtext", "base_config: base.yml", "pass that file"),
        ("llama_factory", "finetuning_type: lora\nfreeze_trainable_layers: 2", "not 'freeze'"),
        ("llama_factory", FREEZE + "freeze_trainable_layer: 3", "mean 'freeze_trainable_layers'"),
        ("llama_factory", "stage: sft", "no 'freeze_trainable_layers'"),
        ("octo", "", "no keys"),
        ("octo", "a: \0", "not YAML"),
        ("octo", "a: 2024-13-45", "cannot read"),
        ("octo", "frozen_keys: []".encode("utf-16"), "UTF-8"),
        pytest.param("octo", "- " * 2000, "too deeply", id="deep"),
    ],
)
def test_a_bad_configuration_gets_one_line(run, dialect, text, message):
    code, out, err = imported(run, dialect, text)
    assert (code, out, err.count("\n")) == (4, "", 1)
    assert re.search(message, err)


def test_other_bad_files(run):
    assert "never run" in imported(run, "octo", "raise SystemExit", name="config.py").err
    assert "duplicate key 'a'" in imported(run, "octo", '{"a": 1, "a": 2}', name="c.json").err
    assert "line 1 column 9" in imported(run, "octo", '{"a": 1 "b": 2}', name="c.json").err
    assert run("import", "octo", "none.yaml", A).code == 4
    assert imported(run, "maxtext", "trainable_parameters_mask: ['(']").code == 3


def test_a_tag_is_never_run(run):
    text = "x: !!python/object/apply:os.mkdir [made]\nfrozen_keys: []"
    assert imported(run, "octo", text).code == 0
    assert not Path("made").exists()


def write_checkpoint(*names):
    save_file({name: np.ones((2, 2), "float32") for name in names}, A)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("trainable_parameters_mask: []", 8),
        ("base_config: base.yml\nfreeze_vision_encoder_params: true", 8),
        ("freeze_vision_encoder_params: no", 12),
        ("freeze_vision_encoder_params: false\ntrainable_parameters_mask: [vision_encoder]", 8),
    ],
)
def test_maxtext_freezes_a_vision_encoder_unless_told_not_to(run, text, count):
    parts = ("decoder", "vision_encoder/Llama4VisionModel_0", "vision_encoder/Llama4Projector_0")
    write_checkpoint(*(f"params/{part}/kernel" for part in parts))
    ran = imported(run, "maxtext", text, "--json")
    assert (ran.json["trainable"], ran.json["warnings"]) == (count, [])


def test_maxtext_defaults_do_not_pass_unseen(run):
    text = "freeze_vision_encoder_params: true\n"
    assert "sft.yml sets" in imported(run, "maxtext", text + "base_config: sft.yml").err
    misspelt = imported(run, "maxtext", text + "trainable_parameter_mask: [mlp]")
    assert (misspelt.code, "mean 'trainable_parameters_mask'" in misspelt.err) == (4, True)


@pytest.mark.parametrize(
    "name",
    ["language_model.model.layers.0.weight", "model.layers.0.mlp.experts.3.up_proj.weight"],
)
def test_axolotl_on_a_checkpoint_that_is_renamed_on_load(run, name):
    write_checkpoint(name, "lm_head.weight")
    code, _, err = imported(run, "axolotl", "unfrozen_parameters: [lm_head]", "--strict")
    assert code == 6
    assert re.search(f"{name}.*transformers 5.*Spec.from_dialect", err)


def test_octo_points_from_the_pretraining_to_the_fine_tuning(run):
    text = json.dumps({"optimizer": {"frozen_keys": ["embed.*"]}})
    assert imported(run, "octo", text, name="config.json").err == ""
    assert imported(run, "octo", text, name="finetune_config.json").err == ""
    assert "finetune_config.json: pass" in imported(run, "octo", text, name="config.json").err


def test_odd_keys_are_printed_as_selectors(run):
    write_checkpoint("nn$params.w", "other.w")
    path = run("show", A, "--json").json["rows"][0]["path"]
    assert run("check", A, f"train {path}", "--json").json["trainable"] == 4
    save_file({"nn$params.w": np.zeros((2, 2), "float32")}, "b.safetensors")
    assert run("diff", A, "b.safetensors", "--json").json["changes"][0]["path"] == path
