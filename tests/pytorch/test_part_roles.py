"""The parts of a block in PyTorch modules, against the classes of the modules that hold them."""

import pytest

import unifreeze

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn
pytestmark = pytest.mark.torch

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 40}


def chosen(module, selector):
    return {name for name, trains in unifreeze.mask(module, f"train {selector}").items() if trains}


def held_by(module, *endings):
    """The parameters in modules whose classes have names with these endings."""
    holders = [(n, x) for n, x in module.named_modules() if type(x).__name__.endswith(endings)]
    found = {f"{name}.{own}" for name, holder in holders for own, _ in holder.named_parameters()}
    assert found
    return found


def built(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, **SIZES, **settings)
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


def test_the_transformer_of_torch():
    module = nn.Transformer(8, 2, 2, 2, 8, batch_first=True, device="meta")
    for form in (module, module.state_dict()):
        assert chosen(form, "@attention") == held_by(module, "MultiheadAttention")
        assert chosen(form, "decoder.@mlp") == chosen(form, "decoder.**.{linear1,linear2}")


def test_a_class_speaks_under_a_plain_name():
    class TinyMLP(nn.Sequential): ...

    def block():
        mlp = TinyMLP(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
        return nn.ModuleDict({"mixer": nn.MultiheadAttention(8, 2), "net": mlp})

    module = nn.ModuleList([block(), block()])
    assert chosen(module, "@attention") == held_by(module, "MultiheadAttention")
    assert chosen(module, "@mlp") == held_by(module, "TinyMLP")


def test_bert_keeps_its_norms_apart():
    module = built("bert")
    norms = held_by(module, "LayerNorm")
    assert chosen(module, "@attention") == held_by(module, "BertAttention") - norms
    assert chosen(module, "@mlp") == held_by(module, "BertIntermediate", "BertOutput") - norms


def test_a_mixture_with_a_shared_expert():
    module = built("qwen2_moe", num_experts=4, num_key_value_heads=2, mlp_only_layers=[0])
    assert chosen(module, "@mlp") == held_by(module, "MLP", "SparseMoeBlock")
    assert chosen(module, "@experts") == held_by(module, "Experts")
    assert chosen(module, "@router") == held_by(module, "Router")
    experts = sum(module.get_parameter(name).numel() for name in held_by(module, "Experts"))
    rows = unifreeze.plan(module, "train @experts[1:]").rows()
    assert sum(row["size"] for row in rows if row["group"] == "train") == experts * 3 // 4
