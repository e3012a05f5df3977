"""Modules, state dicts and tensors in the functions that read shapes."""

import jax.numpy as jnp
import optax
import pytest
import zoo

import unifreeze
from unifreeze import Spec, SpecError
from unifreeze.testing import check_backend

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.torch
in_torch = pytest.importorskip("zoo.in_torch")

FORMS = {
    "module": lambda module: module,
    "state dict": lambda module: module.state_dict(),
    "parameters": lambda module: dict(module.named_parameters()),
    "meta": lambda module: module.to("meta"),
    "meta state dict": lambda module: module.to("meta").state_dict(),
    "bfloat16": lambda module: module.bfloat16(),
    "float8": lambda module: module.to(torch.float8_e4m3fn),
    "float64": lambda module: module.double(),
}
SPEC = "train @blocks[-2:], @head"


def tied():
    module = nn.ModuleDict({"embed": nn.Embedding(5, 3), "body": nn.Linear(3, 3)})
    module["head"] = nn.Linear(3, 5, bias=False)
    module.head.weight = module.embed.weight
    return module


@pytest.mark.parametrize("model", zoo.MODELS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_the_same_parameters(model, form):
    module = in_torch.build(model)
    sizes = {name: parameter.numel() for name, parameter in module.named_parameters()}
    chosen = {name for name in sizes if name.startswith(("blocks.2", "blocks.3", "head"))}
    params = FORMS[form](module)
    assert set(sizes) <= set(unifreeze.paths(params)) <= set(module.state_dict())
    summary = unifreeze.summary(params, SPEC)
    assert summary.trainable == sum(sizes[name] for name in chosen)
    assert summary.trainable + summary.frozen == sum(sizes.values())
    assert summary.trainable_bytes == summary.trainable * module.head.weight.element_size()
    mask, labels = unifreeze.mask(params, SPEC), unifreeze.labels(params, SPEC)
    assert {name for name, flag in mask.items() if flag} == chosen
    assert {name for name, label in labels.items() if label == "train"} == chosen
    assert unifreeze.mask(params, Spec.from_mask(params, mask)) == mask


def test_a_module_says_what_names_do_not():
    module = nn.ModuleDict({"norm": nn.Linear(3, 3, bias=False), "table": nn.LayerNorm(3)})
    module["proj"] = nn.Embedding(3, 3)
    module.register_buffer("weight", torch.ones(3, 3))
    module.register_parameter("running_total", nn.Parameter(torch.ones(3)))

    def trained(spec):
        return {name for name, flag in unifreeze.mask(module, spec).items() if flag}

    assert trained("train @linear") == {"norm.weight"}
    assert trained("train @norm") == {"table.weight", "table.bias"}
    assert trained("train @embedding") == {"proj.weight"}
    assert trained("") == {name for name, _ in module.named_parameters()}


@pytest.mark.parametrize("form", ["module", "state dict", "meta", "bfloat16"])
def test_tied_tensors_are_one_parameter(form):
    with torch.device("meta" if form == "meta" else "cpu"):  # Moving it there would untie it.
        params = FORMS[form](tied()) if form != "meta" else tied()
    assert unifreeze.summary(params, "").trainable == 15 + 12
    assert unifreeze.mask(params, "train head") == unifreeze.mask(params, "train embed")
    with pytest.raises(SpecError, match="are tied"):
        unifreeze.plan(params, "train head; freeze embed")


def test_only_the_same_view_of_real_storage_is_a_tie():
    whole, meta = torch.ones(4, 4), torch.ones(2, 4, device="meta")
    tensors = {"a": whole[:2], "b": whole[2:], "c": whole[:2].T, "d": meta, "e": meta.detach()}
    assert unifreeze.summary(tensors, "").trainable == 5 * 8
    assert unifreeze.summary(tensors | {"f": whole[:2]}, "").trainable == 5 * 8


@pytest.mark.parametrize("form", ["module", "state dict", "bfloat16"])
def test_the_backend_conforms(form):
    module = tied()
    module["up"], module["norm"] = nn.ConvTranspose2d(2, 4, 3, groups=2), nn.BatchNorm2d(4)
    parameters = [name for name, _ in module.named_parameters()]
    check_backend(FORMS[form](module), parameters=parameters, backend="torch")


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_a_spec_is_ported_both_ways(framework):
    module, twin = in_torch.build("transformer"), zoo.build("transformer", framework, True).params
    spec = 'train re"blocks\\.[13]\\.mlp\\.up\\..*"; train head.weight[:2]'
    ported = unifreeze.port(spec, module, twin)
    assert unifreeze.summary(twin, ported).trainable == 2 * (8 * 12 + 12) + 2 * 8
    back = unifreeze.port(ported, twin, module)
    assert unifreeze.plan(module, back).trained == unifreeze.plan(module, spec).trained


def test_a_dialect_counts_rows_as_pytorch_does():
    module = in_torch.build("transformer")
    spec = Spec.from_dialect("axolotl", ["^blocks.3.", "^head.weight$[1:]"], module)
    block = sum(parameter.numel() for parameter in module.blocks[3].parameters())
    assert unifreeze.summary(module, spec).trainable == block + module.head.weight[1:].numel()


def test_a_mask_function_is_given_the_tensors():
    module = tied()
    module.body.weight.requires_grad_(False)
    flags = {name: p.requires_grad for name, p in module.named_parameters(remove_duplicate=False)}
    tests = dict.fromkeys(flags, lambda tensor: tensor.requires_grad)
    assert unifreeze.mask(module, Spec.from_mask(module, tests)) == flags


@pytest.mark.parametrize("form", ["module", "state dict"])
@pytest.mark.parametrize(
    "call",
    [
        lambda model: unifreeze.optimizer(model, "", optax.sgd(1.0)),
        lambda model: unifreeze.partition(model, ""),
        lambda model: unifreeze.stop_gradient(model, ""),
        lambda model: unifreeze.cast_frozen(model, ""),
        lambda model: unifreeze.grad(lambda _: jnp.ones(()), "")(model),
        lambda model: unifreeze.hold_norms(lambda _: 0, "")(model),
        lambda model: unifreeze.dense_arrays(lambda _: 0.0, model, ""),
        lambda model: unifreeze.precompute(lambda _: 0.0, model, ""),
        lambda model: unifreeze.apply_updates(model, model),
        lambda model: unifreeze.state_shardings(optax.sgd(1.0), model),
        lambda model: unifreeze.carry_state((), (), model, None, None),
    ],
)
def test_functions_for_jax_say_so(call, form):
    with pytest.raises(SpecError, match=r"for JAX models only.*param_groups"):
        call(FORMS[form](tied()))


def test_a_lazy_layer_is_refused():
    with pytest.raises(SpecError, match="Run the module once"):
        unifreeze.paths(nn.LazyLinear(3))


def test_an_iterator_is_refused():
    with pytest.raises(SpecError, match=r"dict\(module.named_parameters"):
        unifreeze.paths(nn.Linear(2, 2).named_parameters())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("role", ["@embedding", "@linear"])
def test_each_place_of_a_tie_has_its_own_kind(order, role):
    parts = {"emb": nn.Linear(2, 5, bias=False), "vocab": nn.Embedding(5, 2)}
    parts["emb"].weight = parts["vocab"].weight
    module = nn.ModuleDict(list(parts.items())[::order])
    assert unifreeze.summary(module, f"train {role}").trainable == 10


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.spectral_norm,
    ],
)
def test_a_parametrised_weight_has_its_layers_kind(wrap):
    module = nn.ModuleDict({"a": wrap(nn.Linear(2, 3)), "b": wrap(nn.Conv1d(2, 3, 3, bias=False))})
    for role, layer in (("@linear", module.a), ("@conv", module.b)):
        [group] = unifreeze.param_groups(module, f"train {role}", {})
        assert set(group["params"]) == set(layer.parameters())
