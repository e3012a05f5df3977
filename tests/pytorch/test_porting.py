"""`port` and `infer_rename` on real modules of transformers and PEFT."""

import pytest

import unifreeze
from unifreeze import MismatchError, SpecWarning, infer_rename, port, transfer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.torch


def assert_means(model, found, expected):
    assert unifreeze.plan(model, found).trained == unifreeze.plan(model, expected).trained, found


def in_linen(module):
    """The tree that transformers' Flax class has, with each tied array once."""
    tree = {}
    for name, value in module.named_parameters():
        *path, own = name.split(".")
        layer, value, node = module.get_submodule(".".join(path)), value.detach().numpy(), tree
        if own == "weight" and isinstance(layer, torch.nn.Linear):
            own, value = "kernel", value.T
        elif isinstance(layer, torch.nn.Embedding):
            own = "embedding"
        for key in path:
            node = node.setdefault(key, {})
        node[own] = value
    return tree


@pytest.fixture(scope="module")
def t5():
    sizes = {"d_model": 8, "d_ff": 16, "d_kv": 4, "num_heads": 2, "num_layers": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=99, **sizes))


@pytest.mark.parametrize("form", [lambda module: module, lambda module: module.state_dict()])
def test_a_tied_t5(t5, form):
    source, target = form(t5), in_linen(t5)
    expected = "train shared.weight[-2:], decoder.block[1].**.q.weight[:, :4]"
    spec = "train lm_head.weight[-2:], decoder.block[1].**.q.weight[:4]"
    assert_means(target, port(spec, source, target), expected)
    assert_means(source, port(expected, target, source), spec)
    assert infer_rename(source, target) == infer_rename(target, source) == {}


def test_a_t5_with_copies(t5):
    copies = {name: value.clone() for name, value in t5.state_dict().items()}
    each = "train shared, **.embed_tokens, lm_head"
    for tied in (t5, in_linen(t5)):
        with pytest.warns(SpecWarning, match="taken for copies"):
            assert_means(copies, port("train shared", tied, copies), each)
        with pytest.warns(SpecWarning, match="taken for copies"):
            assert_means(tied, port(each, copies, tied), "train shared")
        with pytest.raises(MismatchError, match="does not treat those alike"):
            port("train lm_head", copies, tied)


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, num_labels=3, **sizes)
    return transformers.BertForSequenceClassification(config).eval()


@pytest.fixture(scope="module")
def tuned():
    config = peft.LoraConfig(r=2, target_modules=["query"], modules_to_save=["classifier"])
    model = peft.get_peft_model(bert(), config).eval()
    torch.nn.init.normal_(model.classifier.modules_to_save.default.weight)
    return model


def test_a_spec_leaves_a_peft_model(tuned):
    target = in_linen(bert())
    spec = "train **.modules_to_save, **.layer[1].**.query.base_layer"
    with pytest.warns(SpecWarning, match="lora_A.* no counterpart"):
        ported = port(f"{spec}, **.lora_A", tuned, target)
    assert_means(target, ported, "train classifier, **.layer[1].**.query")
    with pytest.warns(SpecWarning) as caught:
        assert port(ported, target, tuned) == ported
    assert "the spec trains that too" in str(caught[0].message)
    with pytest.warns(SpecWarning, match="only the target has .* leaves that frozen"):
        ported = port("train classifier.kernel[:, 0]", target, tuned)
    assert_means(tuned, ported, "train **.modules_to_save.default.weight[0]")


def test_the_saved_copy_is_what_fills_a_plain_model(tuned):
    rename = infer_rename(tuned, bert())
    with pytest.warns(SpecWarning, match="has adapters"):
        loaded, _ = transfer(tuned, bert(), rename=rename)
    tokens = torch.arange(6)[None]
    torch.testing.assert_close(loaded(tokens).logits, tuned(tokens).logits)


def test_multihead_attention_into_separate_layers():
    source = torch.nn.ModuleDict({"attn": torch.nn.MultiheadAttention(4, 2)})
    layers = {name: torch.nn.Linear(4, 4) for name in ("query", "key", "value", "out")}
    target = in_linen(torch.nn.ModuleDict({"mha": torch.nn.ModuleDict(layers)}))
    with pytest.raises(MismatchError, match=r"'\*\*\.in_proj_\*\[4:8\]': '\*\*\.key\.\*'"):
        infer_rename(source, target)
    hints = {"in_proj_*[:4]": "query.*", "in_proj_*[4:8]": "key.*", "in_proj_*[8:]": "value.*"}
    rename = infer_rename(source, target, rename=hints)
    loaded, _ = transfer(source, target, rename=rename)
    assert (
        loaded["mha"]["key"]["kernel"] == source.attn.in_proj_weight[4:8].T.detach().numpy()
    ).all()
    ported = port("train attn.in_proj_weight[8:10]", source, target, rename=rename)
    assert_means(target, ported, "train value.kernel[:, :2]")


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_language_models_head_fills_no_classifier(family):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, num_hidden_layers=2, **sizes)
    tasks = "MaskedLM", "SequenceClassification"
    source, target = (getattr(transformers, f"{family}For{task}")(config) for task in tasks)
    assert infer_rename(source, target) == infer_rename(target, source) == {}
