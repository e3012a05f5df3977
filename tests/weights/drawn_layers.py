"""One layer drawn at random, as each framework holds and runs it. Nothing here uses unifreeze."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import numpy as np
from flax import nnx

HINTING_NAMES = ("deconv", "up1", "up")
OTHER_NAMES = ("layer", "dec", "conv", "c_proj", "emb", "query", "norm_proj")


class Layer(NamedTuple):
    name: str
    inputs: int
    outputs: int
    window: tuple[int, ...]
    transposed: bool
    groups: int
    bias: bool


class Form(NamedTuple):
    """A model of one layer. `run(model, x)` takes and gives channels last, with no batch axis."""

    backend: str
    is_dict: bool
    model: Any
    run: Callable[[Any, np.ndarray], np.ndarray]
    shapes: dict[str, tuple[int, ...]]
    """Of its arrays, by their own names."""
    word: str
    """What kind of convolution it is, for `layouts`."""


def draw(seed):
    """Most lengths are one and the same, so that many wrong layouts fit."""
    rng = random.Random(seed)
    sizes = [rng.choice([2, 3, 4])] * 4 + [1, 2, 5]
    window = tuple(rng.choice(sizes) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])))
    transposed = bool(window) and rng.random() < 0.55
    groups = rng.choice([1, 1, 1, 2, sizes[0]]) if window else 1
    inputs, outputs = (groups * rng.choice(sizes + [1] * 3 * (groups > 1)) for _ in range(2))
    names = HINTING_NAMES + OTHER_NAMES + ("conv_transpose",) * transposed
    return Layer(rng.choice(names), inputs, outputs, window, transposed, groups, rng.random() < 0.5)


def sample(layer):
    return _noise((*(n + 1 for n in layer.window), layer.inputs))


def _noise(shape, rng=np.random.default_rng(0)):  # noqa: B008
    return rng.normal(size=shape).astype(np.float32)


def _noisy(make):
    return jax.tree.map(lambda x: _noise(x.shape), jax.eval_shape(make))


def _shapes(arrays):
    return {name: tuple(array.shape) for name, array in arrays.items() if array is not None}


def _word(layer, flipped=False):
    return "conv" + "_transpose" * layer.transposed + "_kernel" * flipped


@functools.cache
def jax_forms(layer):
    """Only Equinox and PyTorch have transposed convolutions with groups."""
    if layer.transposed and layer.groups > 1:
        return _equinox(layer)
    flips = (False, True) if layer.transposed else (False,)
    return [_haiku(layer), *(x for flip in flips for x in _flax(layer, flip)), *_equinox(layer)]


def _haiku(layer):
    def forward(x):
        common = {"with_bias": layer.bias, "name": layer.name}
        sizes = len(layer.window), layer.outputs, layer.window
        if not layer.window:
            return hk.Linear(layer.outputs, **common)(x)
        if layer.transposed:
            return hk.ConvNDTranspose(*sizes, padding="VALID", **common)(x)
        return hk.ConvND(*sizes, padding="VALID", feature_group_count=layer.groups, **common)(x)

    net = hk.without_apply_rng(hk.transform(forward))
    params = _noisy(lambda: net.init(jax.random.key(0), sample(layer)))
    shapes = _shapes(params[layer.name])
    return Form("haiku", True, params, jax.jit(net.apply), shapes, _word(layer))


def _flax(layer, flip):
    kind, sizes, options = "Linear", (layer.outputs,), {"use_bias": layer.bias}
    if layer.window:
        kind, sizes = "ConvTranspose" if layer.transposed else "Conv", (*sizes, layer.window)
        own = {"transpose_kernel": flip}
        options |= own if layer.transposed else {"feature_group_count": layer.groups}
        options |= {"padding": "VALID"}
    linen = getattr(nn, kind.replace("Linear", "Dense"))(*sizes, **options)
    params = _noisy(lambda: linen.init(jax.random.key(0), sample(layer)))["params"]
    module = _noisy(lambda: getattr(nnx, kind)(layer.inputs, *sizes, **options, rngs=nnx.Rngs(0)))
    run_linen = jax.jit(lambda model, x: linen.apply({"params": model[layer.name]}, x))
    run_nnx = jax.jit(lambda model, x: model[layer.name](x))
    # The dict of an NNX layer is that of the linen one.
    return [
        Form("linen", True, {layer.name: params}, run_linen, _shapes(params), _word(layer, flip)),
        Form("nnx", False, {layer.name: module}, run_nnx, _shapes(params), _word(layer, flip)),
    ]


def _equinox(layer):
    def make():
        options = {"use_bias": layer.bias, "key": jax.random.key(0)}
        if not layer.window:
            return eqx.nn.Linear(layer.inputs, layer.outputs, **options)
        kind = eqx.nn.ConvTranspose if layer.transposed else eqx.nn.Conv
        sizes = len(layer.window), layer.inputs, layer.outputs, layer.window
        return kind(*sizes, groups=layer.groups, **options)

    module, other = _noisy(make), _noisy(make)
    shapes = _shapes({"weight": module.weight, "bias": module.bias})
    flat = {f"{layer.name}.{name}": getattr(other, name) for name in shapes}
    call = jax.jit(lambda module, x: module(x))

    def run(model, x):
        return np.moveaxis(np.asarray(call(model[layer.name], np.moveaxis(x, -1, 0))), 0, -1)

    def run_flat(model, x):
        arrays = [model[f"{layer.name}.{name}"] for name in shapes]
        return run({layer.name: jax.tree.structure(module).unflatten(arrays)}, x)

    return [
        Form("equinox", False, {layer.name: module}, run, shapes, _word(layer)),
        Form("equinox", True, flat, run_flat, shapes, _word(layer)),
    ]


def torch_forms(layer):
    import torch

    def make():
        sizes = layer.inputs, layer.outputs
        if layer.window:
            kind = getattr(torch.nn, f"Conv{'Transpose' * layer.transposed}{len(layer.window)}d")
            inner = kind(*sizes, layer.window, groups=layer.groups, bias=layer.bias)
        else:
            inner = torch.nn.Linear(*sizes, bias=layer.bias)
        module = torch.nn.ModuleDict({layer.name: inner})
        module.load_state_dict(
            {k: torch.tensor(_noise(x.shape)) for k, x in module.state_dict().items()}
        )
        return module

    def run(model, x):
        return model[layer.name](torch.tensor(x).movedim(-1, 0)).movedim(0, -1).detach().numpy()

    def run_state(state, x):
        holder.load_state_dict(state)
        return run(holder, x)

    holder = make()
    shapes = _shapes(holder[layer.name].state_dict())
    return [
        Form("torch", False, make(), run, shapes, _word(layer)),
        Form("torch", True, make().state_dict(), run_state, shapes, _word(layer)),
    ]


def looks_ordinary(layer, source, target):
    """Whether a transposed convolution's dict has the very names and shapes of a commoner case."""
    dicts = [form for form in (source, target) if form.is_dict]
    if not layer.transposed or not dicts:
        return False
    # A model and its own file, where the dict's names stand for the other side's framework.
    if source.shapes == target.shapes and ("equinox", False) not in (source[:2], target[:2]):
        return True
    # The state dict of the same layer in PyTorch.
    in_torch = {"weight": (layer.inputs, layer.outputs // layer.groups, *layer.window)}
    if any(form.backend == "equinox" and form.shapes == in_torch for form in dicts):
        return source.backend != target.backend
    if len(dicts) < 2:
        return False
    # Two dicts of an ordinary convolution, or of stacked linear layers, with no name to say more.
    is_unnamed = layer.name in OTHER_NAMES
    if is_unnamed and None is not _as_convolution(source) == _as_convolution(target):
        return True
    # No name tells Equinox's dict from PyTorch's, in which this would be no convolution.
    is_unnamed = is_unnamed or "equinox" in (source.backend, target.backend)
    return is_unnamed and None is not _as_stack(source) == _as_stack(target)


def _as_stack(form):
    """The layers, inputs and outputs of the linear layers with no bias that have these shapes."""
    [(name, shape), *bias] = form.shapes.items()
    if bias or len(shape) != 3:
        return None
    return (shape[0], shape[2], shape[1]) if name == "weight" else shape


def _as_convolution(form):
    """The window, inputs and outputs of the ordinary convolution that has these shapes, if any."""
    if "weight" in form.shapes:
        outputs, inputs, *window = form.shapes["weight"]
    else:
        *window, inputs, outputs = form.shapes.get("kernel") or form.shapes["w"]
    bias = form.shapes.get("bias") or form.shapes.get("b") or (outputs,)
    return (window, inputs, outputs) if math.prod(bias) == outputs else None
