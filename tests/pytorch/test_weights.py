"""Modules and tensors as the source, target and base of `transfer`, `save` and `restore`."""

import copy

import chex
import equinox as eqx
import jax
import numpy as np
import pytest
import zoo
from flax import nnx

import unifreeze
from unifreeze import MismatchError, SpecError, SpecWarning

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.torch
in_torch = pytest.importorskip("zoo.in_torch")


def assert_same_tensors(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def memory(state):
    return {tensor.data_ptr() for tensor in state.values()}


@pytest.mark.parametrize("case", zoo.CASES, ids=str)
def test_weights_cross_to_each_framework_and_back(case):
    module, twin = in_torch.build(case[0]), zoo.build(*case, seed=1)
    params, report = unifreeze.transfer(module, twin.params)
    assert report.unused == ()
    chex.assert_trees_all_equal(twin.to_reference(params), zoo.weights(case[0]))
    back, _ = unifreeze.transfer(twin.params, module)
    assert type(back) is type(module) and not back.training
    chex.assert_trees_all_equal(in_torch.to_reference(back), zoo.weights(case[0], 1))
    chex.assert_trees_all_equal(in_torch.to_reference(module), zoo.weights(case[0]))
    logits = twin.logits(twin.params, twin.batch[0])
    np.testing.assert_allclose(back(twin.batch[0]).detach(), logits, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "float8_e5m2"])
def test_tensors_come_back_in_the_targets_dtype_and_share_nothing(dtype):
    source = in_torch.build("mlp").state_dict()
    target = in_torch.build("mlp", 1).to(getattr(torch, dtype)).state_dict()
    result, _ = unifreeze.transfer(source, target, reset="head")
    expected = {
        name: x if "head" in name else source[name].to(x.dtype) for name, x in target.items()
    }
    assert type(result) is type(target)
    assert_same_tensors(result, expected)
    assert memory(result).isdisjoint(memory(source) | memory(target))


def test_a_meta_module_is_filled_with_its_flags_and_ties():
    def make():
        module = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5)})
        module.head.weight = module.embed.weight
        module.head.bias.requires_grad_(False)
        return module

    source = make()
    with torch.device("meta"):
        target = make()
    result, _ = unifreeze.transfer(source, target)
    assert_same_tensors(result.state_dict(), source.state_dict())
    assert result.head.weight is result.embed.weight
    assert [p.requires_grad for p in result.parameters()] == [True, False]
    with pytest.raises(SpecError, match="a shape without values"):
        unifreeze.transfer(target, source)


@pytest.mark.parametrize("channels", [(3, 3), (2, 4)])
@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_transposed_convolution_gives_the_same_output(channels, transpose_kernel):
    module = nn.ModuleDict({"a": nn.ConvTranspose2d(*channels, (3, 2), 2)})
    options = {"padding": "VALID", "transpose_kernel": transpose_kernel, "rngs": nnx.Rngs(0)}
    twin = nnx.Dict(a=nnx.ConvTranspose(*channels, (3, 2), (2, 2), **options))
    x = torch.randn(1, channels[0], 4, 4, generator=torch.Generator().manual_seed(0))
    for ours, theirs in [
        (module, unifreeze.transfer(module, twin)[0]),
        (unifreeze.transfer(twin, module)[0], twin),
    ]:
        expected = ours.a(x).detach().permute(0, 2, 3, 1)
        np.testing.assert_allclose(theirs.a(x.permute(0, 2, 3, 1).numpy()), expected, atol=1e-5)


def test_a_buffer_that_torch_does_not_store_is_not_asked_for():
    module = nn.Linear(2, 3)
    module.register_buffer("positions", torch.arange(3.0), persistent=False)
    result, _ = unifreeze.transfer(
        {"kernel": np.ones((2, 3), "f"), "bias": np.ones(3, "f")}, module
    )
    assert result.positions.tolist() == [0, 1, 2] and result.weight.eq(1).all()


@pytest.mark.parametrize("model", zoo.MODELS)
def test_what_trained_is_saved_and_restored_in_any_framework(model, tmp_path):
    base, file = in_torch.build(model), tmp_path / "tuned.safetensors"
    tuned = copy.deepcopy(base).train()
    spec = "train @blocks[-1], @head"
    optimizer = torch.optim.SGD(unifreeze.param_groups(tuned, spec, {"lr": 0.1}))
    tuned.loss(zoo.batch(model)).backward()
    optimizer.step()
    unifreeze.save(file, tuned, spec)
    assert_same_tensors(unifreeze.restore(file, base).state_dict(), tuned.state_dict())
    assert_same_tensors(unifreeze.restore(file, base.state_dict()), tuned.state_dict())
    for framework in zoo.FRAMEWORKS:
        twin = zoo.build(model, framework)
        restored = twin.to_reference(unifreeze.restore(file, twin.params))
        chex.assert_trees_all_close(restored, in_torch.to_reference(tuned), rtol=1e-6)
    with pytest.raises(unifreeze.MismatchError, match="another base"):
        unifreeze.restore(file, in_torch.build(model, 1))


def test_slices_trained_in_jax_are_restored_into_a_module(tmp_path):
    twin, file = zoo.build("mlp", "linen", True), tmp_path / "tuned.safetensors"
    spec = "train @blocks[1:3], head.weight[:2]"
    trainable, frozen = unifreeze.partition(twin.params, spec)
    tuned = unifreeze.combine(jax.tree.map(lambda x: x + 1, trainable), frozen)
    unifreeze.save(file, tuned, spec)
    restored = unifreeze.restore(file, in_torch.build("mlp"))
    chex.assert_trees_all_equal(in_torch.to_reference(restored), twin.to_reference(tuned))


def test_a_sparse_tensor_has_a_shape_but_is_not_moved():
    tensors = {"a.weight": torch.eye(3).to_sparse()}
    assert unifreeze.summary(tensors, "").trainable == 9
    with pytest.raises(SpecError, match="ordinary tensor"):
        unifreeze.transfer(tensors, {"a.weight": torch.eye(3)})


@pytest.mark.parametrize("order", [1, -1])
def test_a_convolution_tied_to_a_transposed_one(order, tmp_path):
    def make():
        parts = {"enc": nn.Conv2d(4, 4, 3), "dec": nn.ConvTranspose2d(4, 4, 3)}
        parts["dec"].weight = parts["enc"].weight
        return nn.ModuleDict(list(parts.items())[::order])

    module, rngs = make(), nnx.Rngs(0)
    untied = nn.ModuleDict({"enc": nn.Conv2d(4, 4, 3), "dec": nn.ConvTranspose2d(4, 4, 3)})
    for target in (make(), untied):
        assert_same_tensors(unifreeze.transfer(module, target)[0].state_dict(), module.state_dict())
    options = {"padding": "VALID", "rngs": rngs}
    blank = nnx.Dict(
        enc=nnx.Conv(4, 4, (3, 3), **options), dec=nnx.ConvTranspose(4, 4, (3, 3), **options)
    )
    unifreeze.save(tmp_path / "all", module, "")
    x = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))
    for twin in (unifreeze.transfer(module, blank)[0], unifreeze.restore(tmp_path / "all", blank)):
        for name in ("enc", "dec"):
            expected = module[name](x).detach().movedim(0, -1)
            np.testing.assert_allclose(twin[name](x.movedim(0, -1).numpy()), expected, atol=1e-5)
        assert_same_tensors(unifreeze.transfer(twin, make())[0].state_dict(), module.state_dict())
    with pytest.raises(SpecError, match="is tied in the target"):
        unifreeze.transfer(blank, module)
    with pytest.raises(MismatchError, match="tied between layers"):
        unifreeze.transfer(module, nnx.to_pure_dict(nnx.state(blank)))


def test_a_bilinear_layer():
    module, x, y = nn.Bilinear(3, 3, 3, bias=False), torch.rand(3), torch.rand(3)
    twin = nnx.LinearGeneral((3, 3), 3, axis=(0, 1), use_bias=False, rngs=nnx.Rngs(0))
    found = unifreeze.transfer(module, twin)[0](np.outer(x, y))
    np.testing.assert_allclose(found, module(x, y).detach(), atol=1e-5)


def test_a_grouped_transposed_convolution_is_restored_and_ported(tmp_path):
    module = nn.ModuleDict({"a": nn.ConvTranspose1d(4, 4, 2, groups=2, bias=False)})
    twin = {"a": eqx.nn.ConvTranspose1d(4, 4, 2, groups=2, use_bias=False, key=jax.random.key(0))}
    base, spec = unifreeze.transfer(module, twin)[0], "train a.weight[1:3, 0, 0]"
    with torch.no_grad():
        module.a.weight[1:3, 0, 0] += 1
    unifreeze.save(tmp_path / "tuned", module, spec)
    tuned, x = unifreeze.restore(tmp_path / "tuned", base), torch.rand(4, 3)
    np.testing.assert_allclose(tuned["a"](x.numpy()), module.a(x).detach(), atol=1e-5)
    trainable, frozen = unifreeze.partition(base, unifreeze.port(spec, module, twin))
    stepped = unifreeze.combine(jax.tree.map(lambda x: x + 1, trainable), frozen)
    np.testing.assert_array_equal(stepped["a"].weight, tuned["a"].weight)


def test_buffers_named_like_a_random_stream_are_moved():
    def make(count):
        module = nn.Linear(2, 2)
        module.register_buffer("count", torch.tensor(count))
        module.register_buffer("key", torch.ones(2))
        return module

    assert unifreeze.transfer(make(7), make(0))[0].count == 7


def test_a_meta_base_that_the_file_cannot_fill_is_refused(tmp_path):
    module = nn.Linear(2, 3)
    module.register_buffer("positions", torch.arange(3.0), persistent=False)
    unifreeze.save(tmp_path / "all", module, "")
    with pytest.raises(MismatchError, match=r"only their shapes.*\n.*positions"):
        unifreeze.restore(tmp_path / "all", module.to("meta"))


def test_state_outside_parameters_and_buffers_gets_a_warning():
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"scale": 2}

    with pytest.warns(SpecWarning, match="'_extra_state' outside its parameters"):
        unifreeze.transfer(Scaled(2, 2), Scaled(2, 2))


@pytest.mark.parametrize(
    "bind",
    [
        lambda module: setattr(module, "call", lambda x: module[0](x)),
        lambda module: setattr(module, "forward", torch.compile(module.forward, backend="eager")),
        lambda module: module.register_forward_hook(lambda _, x, y: module[0](y)),
    ],
)
def test_a_function_that_still_runs_the_old_module_gets_a_warning(bind):
    source, target = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    bind(target)
    with pytest.warns(SpecWarning, match="still runs the layers of the old one"):
        target.load_state_dict(unifreeze.transfer(source, target)[0].state_dict())
    assert_same_tensors(target.state_dict(), source.state_dict())


@pytest.mark.filterwarnings("error::unifreeze.SpecWarning")
def test_a_compiled_module_runs_its_new_weights():
    source, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    target = torch.compile(nn.Sequential(nn.Linear(2, 2)), backend="eager")
    assert torch.equal(unifreeze.transfer(source, target)[0](x), source(x))
