"""Expected values are written out by hand from each tool's rule, or counted in real models."""

import fnmatch
import random
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import real_trees
import zoo

import unifreeze
from unifreeze import Spec, SpecError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def nested(names, separator="/", shape=(4, 3)):
    tree = {}
    for name in names:
        *parents, last = name.split(separator)
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = jax.ShapeDtypeStruct(shape[:1] if last == "bias" else shape, jnp.float32)
    return tree


def labelled(tree, spec):
    pairs = jax.tree_util.tree_leaves_with_path(unifreeze.labels(tree, spec))
    return {"/".join(key.key for key in path): label for path, label in pairs}


def trained(dialect, setting, tree):
    spec = Spec.from_dialect(dialect, setting, tree)
    assert type(spec) is Spec
    assert Spec.parse(str(spec)) == spec
    return {name for name, label in labelled(tree, spec).items() if label != "frozen"}


def trained_elements(tree, spec):
    """The tree with ones where it trains."""
    ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), tree)

    def total(params):
        return sum(x.sum() for x in jax.tree.leaves(unifreeze.stop_gradient(params, spec)))

    return jax.jit(jax.grad(total))(ones)


DENSE = {f"img/dense_{i}/{leaf}" for i in range(12) for leaf in ("kernel", "bias")}
HEAD = {"img/head/kernel", "img/head/bias"}
TEXT = {"txt/Embed_0/embedding", "txt/pre_head/kernel"}
ALL = DENSE | HEAD | TEXT
LINEN = nested(ALL)


def dense(*numbers):
    return {f"img/dense_{i}/{leaf}" for i in numbers for leaf in ("kernel", "bias")}


def llama(depth=12, parts=("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"), more=()):
    names = [f"model.layers.{i}.{part}.weight" for i in range(depth) for part in parts]
    names += ["model.embed_tokens.weight", "lm_head.weight", *more]
    return {name: jax.ShapeDtypeStruct((20, 3), jnp.float32) for name in names}


LLAMA = llama()
EMBED = "model.embed_tokens.weight"


def layers(*numbers, part="", tree=LLAMA):
    return {x for x in tree for i in numbers if x.startswith(f"model.layers.{i}.{part}")}


@pytest.mark.parametrize(
    ("dialect", "setting", "expected"),
    [
        ("big_vision", [("img/.*", None), (".*", {})], TEXT),
        ("big_vision", [["img/head/.*", {"mult": 2}], ["img/.*", None], [".*", None]], HEAD),
        ("big_vision", [(".*/kernel", None), (".*", {})], {x for x in ALL if "kernel" not in x}),
        ("big_vision", [(r"img/dense_\d+/.*", None), (".*", {})], HEAD | TEXT),
        ("big_vision", {"decay_type": "cosine"}, ALL),
        ("octo", ("img.*",), TEXT),
        ("octo", ["*dense_1?.*", "txt.*.embedding"], ALL - dense(10, 11) - {min(TEXT)}),
        ("octo", ["img.dense_[0-3].*"], ALL - dense(0, 1, 2, 3)),
        ("octo", None, ALL),
        ("maxtext", ["/head", "Embed"], HEAD | {"txt/Embed_0/embedding"}),
        ("maxtext", ["dense_1[01]"], dense(10, 11)),
        ("maxtext", [r"dense_\d+"], DENSE),
        ("maxtext", "^txt", TEXT),
        ("maxtext", "['^txt', 'img/head']", TEXT | HEAD),
        ("maxtext", [], ALL),
        ("apax", ["dense_1/", "params/txt"], ALL - dense(1) - TEXT),
        ("apax", ["dense"], HEAD | TEXT),
        ("apax", [], ALL),
    ],
)
def test_jax_tools(dialect, setting, expected):
    assert trained(dialect, setting, LINEN) == expected


@pytest.mark.parametrize(
    ("dialect", "setting", "expected", "warning"),
    [
        ("apax", ["dense_1"], ALL - dense(1, 10, 11), "also catches 'params/img/dense_10/bias'"),
        ("apax", ["head"], DENSE | {"txt/Embed_0/embedding"}, "also catches '[^']*pre_head"),
        ("apax", ["1/bias"], ALL - {"img/dense_1/bias", "img/dense_11/bias"}, "dense_11"),
        ("apax", ["img.head"], ALL, "matches nothing.*params/img/head"),
        ("octo", ["*dense_1*"], ALL - dense(1, 10, 11), "also catches 'img.dense_10.bias'"),
        ("octo", ["head"], ALL, "matches nothing"),
        ("octo", ["img.head.weight"], ALL, "matches nothing. Paths look like 'img.head"),
        ("octo", ["*"], set(), "trains nothing"),
        ("maxtext", ["dense_[1-2]"], dense(1, 2, 10, 11), "and 1 more"),
        ("big_vision", [("img", None), (".*", {})], ALL, "matches nothing"),
        ("big_vision", [(".*_1.*", {}), (".*", None)], dense(1, 10, 11), "dense_10"),
        ("big_vision", [(".*", {}), ("img/.*", None)], ALL, "decides nothing"),
        ("big_vision", None, set(), "trains nothing"),
    ],
)
def test_jax_tools_quirks_are_kept_and_warned_of(dialect, setting, expected, warning):
    with pytest.warns(UserWarning, match=warning) as caught:
        assert trained(dialect, setting, LINEN) == expected
    assert [w.filename for w in caught] == [__file__]


@pytest.mark.parametrize(
    "tree",
    [
        {"params": LINEN},
        {"model": {"params": {"params": LINEN}, "step": np.int32(0)}},
        {f"params/{name}": nested([name.split("/")[-1]]).popitem()[1] for name in ALL},
    ],
    ids=["variables", "train state", "flat"],
)
@pytest.mark.parametrize(
    ("dialect", "setting"),
    [
        ("big_vision", [("img/.*", None), (".*", {})]),
        ("octo", ["img.*"]),
        ("maxtext", ["^params/txt"]),
        ("apax", ["params/img"]),
    ],
)
def test_wrappers_do_not_change_the_spelling(tree, dialect, setting):
    assert unifreeze.summary(tree, Spec.from_dialect(dialect, setting, tree)).trainable == 24


def test_big_vision_has_a_group_for_each_schedule():
    fast, slow = {"mult": 10}, {"mult": 1}
    schedule = [("img/head/.*", fast), ("img/.*", None), ("txt/pre.*", dict(fast)), (".*", slow)]
    assert labelled(LINEN, Spec.from_dialect("big_vision", schedule, LINEN)) == {
        **dict.fromkeys(DENSE, "frozen"),
        **dict.fromkeys(HEAD | {"txt/pre_head/kernel"}, "schedule_0"),
        "txt/Embed_0/embedding": "schedule_3",
    }
    spec = Spec.from_dialect("big_vision", [("img/.*", None), (".*", slow)], LINEN)
    assert unifreeze.plan(LINEN, spec).groups == ("train",)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_patterns_on_a_real_model():
    tree, rng = real_trees.tree("gpt2_linen")["params"], random.Random(0)
    names = set(labelled(tree, ""))
    for _ in range(8):
        parts = [x[rng.randrange(12) : rng.randrange(15, 25)] for x in rng.sample(sorted(names), 2)]
        hit = {name for name in names if any(part in name for part in parts)}
        assert trained("apax", parts, tree) == names - hit
        assert trained("maxtext", list(map(re.escape, parts)), tree) == hit
        globs = [f"*{part.replace('/', '.')}*" for part in parts]
        dotted = {name.replace("/", "."): name for name in names}
        hit = {dotted[name] for glob in globs for name in fnmatch.filter(dotted, glob)}
        assert trained("octo", globs, tree) == names - hit


@pytest.mark.parametrize(
    ("setting", "expected", "warning"),
    [
        (["^lm_head.weight$", "model.layers.1[01]+.mlp"], None, None),
        ("model.layers.1.", layers(1), None),
        (["model.layers.[2-3].*"], layers(2, 3), None),
        ([".+q_proj"], layers(*range(12), part="self_attn"), None),
        (None, set(LLAMA), None),
        ([], set(LLAMA), None),
        (["model.layers.1"], layers(1, 10, 11), "also catches 'model.layers.10"),
        (["model.layers.1.*"], layers(1, 10, 11), "also catches 'model.layers.10"),
        (["lm_head", "embed_tokens"], {"lm_head.weight"}, "from the start"),
        (["lm_head", "model.*.q_proj"], {"lm_head.weight"}, r"write '\.\+'"),
        (["lm_head", r"model\.layers"], {"lm_head.weight"}, "backslashes"),
    ],
)
def test_axolotl(setting, expected, warning):
    expected = expected or {"lm_head.weight"} | layers(10, 11, part="mlp")
    with pytest.warns(match=warning) if warning else warnings.catch_warnings():
        assert trained("axolotl", setting, LLAMA) == expected


@pytest.mark.parametrize(
    ("ranges", "rows"),
    [
        (["[:5]"], range(5)),
        (["[18:]"], [18, 19]),
        (["[12]"], [12]),
        (["[1:3]", "[2:4]", "[7]"], [1, 2, 3, 7]),
        (["[:]"], range(20)),
    ],
)
def test_axolotl_rows(ranges, rows):
    tree = llama(2)
    found = trained_elements(
        tree, Spec.from_dialect("axolotl", [f"^{EMBED}${x}" for x in ranges], tree)
    )
    assert np.flatnonzero(found[EMBED].all(axis=1)).tolist() == list(rows)
    assert sum(x.sum() for x in found.values()) == 3 * len(rows)


def test_axolotl_rows_beat_a_pattern_for_the_whole_array():
    with pytest.warns(UserWarning, match="only the rows"):
        spec = Spec.from_dialect("axolotl", [f"{EMBED}[:2]", "model.embed_tokens"], LLAMA)
    assert unifreeze.summary(LLAMA, spec).trainable == 2 * 3


def test_axolotl_reads_a_last_character_class_as_a_row():
    with pytest.warns(UserWarning, match="do not pick layers"):
        spec = Spec.from_dialect("axolotl", ["model.layers.[12]"], LLAMA)
    assert unifreeze.summary(LLAMA, spec).trainable == 12 * 3 * 3


def test_axolotl_rows_are_a_flax_kernels_columns():
    tree = nested(["embed/embedding", "head/kernel"])
    spec = Spec.from_dialect("axolotl", ["head.weight[:2]", "embed.weight[3]"], tree)
    found = trained_elements(tree, spec)
    assert found["head"]["kernel"].tolist() == [[1, 1, 0]] * 4
    assert found["embed"]["embedding"].tolist() == [[0, 0, 0]] * 3 + [[1, 1, 1]]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (2, layers(10, 11)),
        (-2, layers(0, 1)),
        (12, layers(*range(12))),
        ({"freeze_trainable_modules": "mlp"}, layers(10, 11, part="mlp")),
        ({"freeze_trainable_modules": "mlp, self_attn"}, layers(10, 11)),
        ({"freeze_trainable_layers": 3, "use_llama_pro": True}, layers(3, 7, 11)),
        (
            {"freeze_trainable_layers": 0, "freeze_extra_modules": "embed_tokens,lm_head"},
            {EMBED, "lm_head.weight"},
        ),
    ],
)
def test_llama_factory(setting, expected):
    assert trained("llama_factory", setting, LLAMA) == expected


def test_llama_factory_counts_past_the_end_and_to_zero():
    for count in (99, -99):
        with pytest.warns(UserWarning, match="only 12 blocks"):
            assert trained("llama_factory", count, LLAMA) == layers(*range(12))
    with pytest.warns(UserWarning, match="trains nothing"):
        assert trained("llama_factory", 0, LLAMA) == set()


def test_llama_factory_catches_experts_with_a_layers_number():
    tree = llama(4, ("self_attn.q_proj", "moe.experts.0.w1", "moe.experts.1.w1"))
    with pytest.warns(UserWarning, match="also catches 'model.layers.1.moe.experts.0.w1.weight'"):
        found = trained("llama_factory", -1, tree)
    assert found == layers(0, tree=tree) | layers(1, 2, 3, part="moe.experts.0", tree=tree)


def test_llama_factory_leaves_a_vision_tower_frozen():
    tower = [f"visual.blocks.{i}.{part}.weight" for i in range(6) for part in ("attn", "mlp")]
    tree = llama(4, more=tower)
    with pytest.warns(UserWarning, match="stay frozen"):
        assert trained("llama_factory", 1, tree) == layers(3)
    setting = {"freeze_trainable_layers": 1, "freeze_vision_tower": False}
    with pytest.warns(UserWarning, match="also catches 'visual.blocks.3"):
        assert trained("llama_factory", setting, tree) == layers(3) | set(tower[6:8])


@pytest.mark.parametrize(
    ("name", "count"),
    [("gpt2_linen", 14_175_744), ("vit_nnx", 14_175_744), ("bert_minilm_equinox", 3_548_928)],
)
def test_llama_factory_on_real_models_gives_a_short_spec(name, count):
    tree = real_trees.tree(name)
    spec = Spec.from_dialect("llama_factory", 2, tree)
    assert unifreeze.summary(tree, spec).trainable == count
    assert len(str(spec)) < 30


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_pytorch_tools_in_every_framework(framework, stacked):
    params = zoo.build("mlp", framework, stacked).params
    expected = unifreeze.plan(params, "train @blocks[-2:]").trained
    assert unifreeze.plan(params, Spec.from_dialect("llama_factory", 2, params)).trained == expected
    spec = Spec.from_dialect("axolotl", [".+[23].linear"], params)
    assert unifreeze.plan(params, spec).trained == expected


@pytest.mark.parametrize(
    ("dialect", "setting", "message"),
    [
        ("torchtune", [], "There are: big_vision, octo"),
        ("big_vision", [("model/.*", {})], "must cover every parameter.*'lm_head/weight'"),
        ("big_vision", [("/model", None)], "never start with '/'"),
        ("big_vision", [(".*", "None")], "write None in Python and null"),
        ("big_vision", {"model/.*": None}, "list of .regex, value. pairs"),
        ("big_vision", ["model/.*"], "pairs, not 'model/.*'"),
        ("big_vision", "model/.*", "pairs, not"),
        ("octo", "model.*", "list of strings"),
        ("apax", [0], "Put it in quotes"),
        ("maxtext", ["*mlp*"], "regular expressions, not globs"),
        ("axolotl", [f"{EMBED}[:21]"], "rows 0:21 .* has 0:20"),
        ("axolotl", [f"{EMBED}[3:3]"], "rows 3:3"),
        ("axolotl", [f"{EMBED}[:0]"], "rows 0:0"),
        ("llama_factory", True, "whole number"),
        ("llama_factory", {"layers": 2}, "none of freeze_trainable_layers"),
        ("llama_factory", {"freeze_trainable_modules": "ffn"}, "There are: all, mlp, self_attn"),
        ("llama_factory", {"freeze_extra_modules": "head"}, "There are: embed_tokens, lm_head"),
        ("llama_factory", {"freeze_trainable_layers": 5, "use_llama_pro": True}, "divisor"),
    ],
)
def test_bad_settings(dialect, setting, message):
    with pytest.raises(SpecError, match=message):
        Spec.from_dialect(dialect, setting, LLAMA)


def test_models_that_a_setting_cannot_be_read_against():
    with pytest.raises(SpecError, match="name, setting, params"):
        Spec.from_dialect("octo", LINEN, ["img.*"])
    with pytest.raises(SpecError, match="no run"):
        Spec.from_dialect("llama_factory", 1, nested(["head/kernel"]))
    decoder = [f"decoder.layers.{i}.{part}.weight" for i in range(6) for part in ("attn", "mlp")]
    with pytest.raises(SpecError, match="could count the blocks of"):
        Spec.from_dialect("llama_factory", 1, llama(4, more=decoder))
    with pytest.raises(SpecError, match="no one axis"):
        Spec.from_dialect(
            "axolotl", ["attn.query[:1]"], nested(["attn/query/kernel"], shape=(2, 3, 4))
        )


TOWERS = {"vision_encoder/Gemma3VisionEncoderLayer_0/kernel", "audio_encoder/Whisper_0/kernel"}
BESIDE_TOWERS = {
    "decoder/mlp/kernel",
    "vision_encoder/VisionEmbedder_0/kernel",
    "audio_encoder/Qwen3OmniAudioProjector_0/kernel",
}


def test_maxtext_freezes_its_encoders_up_to_their_projectors():
    tree, (audio, vision) = nested(TOWERS | BESIDE_TOWERS), sorted(TOWERS)
    assert trained("maxtext", [], tree) == trained("maxtext", {}, tree) == BESIDE_TOWERS
    for key, tower in ("vision", vision), ("audio", audio):
        setting = {f"freeze_{key}_encoder_params": False}
        assert trained("maxtext", setting, tree) == BESIDE_TOWERS | {tower}
    assert trained("maxtext", ["vision_encoder"], tree) == {
        "vision_encoder/VisionEmbedder_0/kernel"
    }
    with pytest.warns(UserWarning, match="freeze_audio_encoder_params is true"):
        assert trained("maxtext", ["Whisper_0", "mlp"], tree) == {"decoder/mlp/kernel"}
    for bad in {"freeze_vision_encoder": True}, {"freeze_vision_encoder_params": "false"}:
        with pytest.raises(SpecError, match="freeze_vision_encoder_params"):
            Spec.from_dialect("maxtext", bad, tree)


@pytest.mark.torch
@pytest.mark.parametrize("family", ["Mixtral", "Gemma3"])
def test_axolotl_is_exact_on_a_module_and_warns_on_its_checkpoint(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    from safetensors.numpy import load_file

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    text = {"vocab_size": 8, "num_hidden_layers": 1, "num_key_value_heads": 1, **sizes}
    if family == "Mixtral":
        module = transformers.MixtralForCausalLM(transformers.MixtralConfig(**text))
        prefix = "model.layers.0.mlp.experts"
    else:
        vision = {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4, **sizes}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4
        )
        module, prefix = transformers.Gemma3ForConditionalGeneration(config), "model.language_model"
    parameters = dict(module.named_parameters())
    for form in module, parameters:
        flags = unifreeze.mask(form, Spec.from_dialect("axolotl", [prefix], form))
        assert [x for x in parameters if flags[x]] == [x for x in parameters if prefix in x] != []

    module.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="transformers 5"):
        Spec.from_dialect("axolotl", [".+"], load_file(tmp_path / "model.safetensors"))
