"""PyTorch: modules, tensors, and dicts with its names, `{"encoder.layers.1.weight": ...}`.

Nothing here imports torch before the user has.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from unifreeze.backends.protocol import (
    SETTLED,
    Backend,
    Contents,
    Entry,
    ForeignArray,
    parts_info,
)
from unifreeze.errors import SpecError, warn
from unifreeze.text import quoted
from unifreeze.view.leaf import Axis, EntryInfo, Kind, Statistic

_CONVOLUTIONS = (
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
)
_NORMS = (
    *("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm", "GroupNorm", "LayerNorm"),
    *("InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d", "RMSNorm"),
)
# What weight norm, spectral norm, pruning and other parametrisations compute a weight from.
_ORIGINAL = re.compile(
    r"(?:^|\.)(?:parametrizations\.(?:weight|bias)\.original\d*|(?:weight|bias)_(?:orig|g|v))$"
)
_STATISTIC = re.compile(
    r"running_\w*(?:mean|var|std|avg|average|cov|min|max|sum|count|norm|mu|sigma|moment|rms|sq)\w*"
    r"|num_batches_tracked\w*"
)


class Torch(Backend):
    name = "torch"
    module = "torch"
    layout = "out_in"
    weight_name = "weight"
    transposed_axes = {"conv_transpose": ("in", "out", "flipped")}
    transposed_groups = True
    reversed_layers = ("c_attn", "c_proj", "c_fc", "q_attn")  # The `Conv1D` layers of GPT-2.
    running_statistics = (
        Statistic(("running_mean",), "mean"),
        Statistic(("running_var",), "var"),
        Statistic(("num_batches_tracked",), "mean", usable=False, constant=SETTLED),
    )

    def types(self) -> tuple[type, ...]:
        return (_torch().nn.Module, _torch().Tensor)

    def read(self, node: Any) -> Contents:
        if not isinstance(node, _torch().Tensor):
            return _read_module(node)
        info = EntryInfo(trains=True if isinstance(node, _torch().nn.Parameter) else None)
        return Contents([Entry((), Tensor(node))], _unwrap, info={(): info})

    def recognises_dict(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        return "weight" in leaf_names or "in_proj_weight" in leaf_names

    def recognises_layer(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        return "bias" in shapes

    def guess_state(self, layer: str, leaf_names: Collection[str]) -> Collection[str]:
        return [name for name in leaf_names if _STATISTIC.fullmatch(name)]


class Tensor(ForeignArray):
    def __init__(self, tensor: Any) -> None:
        if _torch().nn.parameter.is_lazy(tensor):
            raise SpecError("a lazy layer has no shapes yet. Run the module once on a batch first.")
        self.original, self.shape = tensor, tuple(tensor.shape)
        self.dtype, self._is_readable = _numpy_dtype(tensor.dtype)
        self.identity, self.has_values = _identity(tensor), not tensor.is_meta

    def read(self) -> np.ndarray:
        self._require_plain()
        tensor = self.original.detach()
        if self.dtype.isbuiltin == 1:
            return tensor.numpy(force=True)
        # torch gives NumPy no bfloat16 or 8-bit floats, so they cross as integers of their size.
        bits = getattr(_torch(), f"int{8 * self.dtype.itemsize}")
        return tensor.view(bits).numpy(force=True).view(self.dtype)

    def like(self, values: np.ndarray) -> "Tensor":
        self._require_plain()
        old = self.original
        bits = values if self.dtype.isbuiltin == 1 else values.view(f"i{self.dtype.itemsize}")
        new = _torch().from_numpy(bits).view(old.dtype)
        return self._holding(new if old.is_meta else new.to(old.device))

    def copy(self) -> "Tensor":
        return self._holding(self.original.detach().clone())

    def _holding(self, data: Any) -> "Tensor":
        """`data` as a parameter or a plain tensor, with the flag and attributes of this one."""
        old, parameter = self.original, _torch().nn.Parameter
        new = parameter(data, False) if isinstance(old, parameter) else data
        vars(new).update(vars(old))
        return Tensor(new.requires_grad_(old.requires_grad))

    def _require_plain(self) -> None:
        torch, tensor = _torch(), self.original
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not (self._is_readable and is_plain and tensor.layout == torch.strided):
            raise SpecError(
                f"the values of a {type(tensor).__name__} of {tensor.dtype} {list(self.shape)} "
                "cannot be moved. Make it an ordinary tensor first: dense, whole and dequantised."
            )


def _torch() -> Any:
    return importlib.import_module("torch")


def _unwrap(values: list[Any]) -> Any:
    return values[0].original if isinstance(values[0], Tensor) else values[0]


@functools.cache
def _numpy_dtype(dtype: Any) -> tuple[np.dtype, bool]:
    """The same dtype in NumPy and `True`, or a stand-in of the same sort and `False`."""
    name = str(dtype).removeprefix("torch.")
    if hasattr(jnp, name):
        return jnp.dtype(getattr(jnp, name)), True
    if dtype.is_complex or dtype.is_floating_point:
        return jnp.dtype(jnp.complex64 if dtype.is_complex else jnp.float8_e4m3fn), False
    return np.dtype(f"u{dtype.itemsize}"), False


def _identity(tensor: Any) -> Hashable:
    """Parameters are tied by being one object, and other tensors by being one view of memory."""
    torch = _torch()
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _read_module(module: Any) -> Contents:
    layers = dict(module.named_modules(remove_duplicate=False))
    tensors = _named_tensors(module)
    buffers = dict(module.named_buffers(remove_duplicate=False))
    stored = module.state_dict(keep_vars=True) if buffers else {}
    stored_objects = set(map(id, stored.values()))
    entries = []
    info = parts_info((tuple(name.split(".")) if name else (), x) for name, x in layers.items())
    for name, tensor in tensors.items():
        keys, (layer, _, own) = tuple(name.split(".")), name.rpartition(".")
        if name in buffers:
            entries.append(Entry(keys, tensor, state=True))
            info[keys] = EntryInfo(
                transient=name not in stored and id(tensor) not in stored_objects
            )
            continue
        if original := _ORIGINAL.search(name):
            layer = name[: original.start()]
        kind, weight = _layer(layers.get(layer))
        is_attention = isinstance(layers.get(layer), _torch().nn.MultiheadAttention)
        is_typed = original or own in ("weight", "bias") or (is_attention and "proj_" in own)
        entries.append(Entry(keys, tensor, kind if is_typed else None))
        info[keys] = weight if own == "weight" else EntryInfo(transposed=weight.transposed)
    return Contents(entries, functools.partial(_rebuild, module, tensors), info=info)


def _named_tensors(module: Any) -> dict[str, Any]:
    named = (module.named_parameters, module.named_buffers)
    return {name: tensor for found in named for name, tensor in found(remove_duplicate=False)}


def _layer(layer: Any) -> tuple[Kind | None, EntryInfo]:
    """Its kind, and how it stores its weight."""
    nn = _torch().nn
    if isinstance(layer, nn.Linear):
        # Some LoRA libraries' subclasses keep the matrix the other way round.
        is_reversed = getattr(layer, "fan_in_fan_out", False)
        return "linear", EntryInfo(("in", "out") if is_reversed else ("out", "in"))
    if any(cls.__name__ == "Conv1D" for cls in type(layer).__mro__) and hasattr(layer, "nf"):
        return "linear", EntryInfo(("in", "out"))  # The linear layer of transformers' GPT-2.
    if isinstance(layer, nn.Bilinear):
        return "linear", EntryInfo(("out", "in", "in"))
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        return "embedding", EntryInfo(("out", "in"))
    if isinstance(layer, tuple(getattr(nn, name) for name in _CONVOLUTIONS)):
        axes: tuple[Axis, ...] = (
            ("in", "out", "flipped") if layer.transposed else ("out", "in", "window")
        )
        axes = axes[:2] + axes[2:] * len(layer.kernel_size)
        return "conv", EntryInfo(axes, layer.transposed, groups=layer.groups)
    if isinstance(layer, tuple(getattr(nn, name, ()) for name in _NORMS)):
        return "norm", EntryInfo()
    return "linear" if isinstance(layer, nn.MultiheadAttention) else None, EntryInfo()


def _rebuild(module: Any, tensors: Mapping[str, Any], values: list[Any]) -> Any:
    """A copy of `module` that holds `values`. Labels and the like make a dict by name instead."""
    torch, by_name = _torch(), dict(zip(tensors, values, strict=True))
    if not all(isinstance(value, torch.Tensor) for value in values):
        return by_name
    # `deepcopy` takes what its memo has for an object, so the old weights are never copied. It
    # refuses computed tensors, such as the weight that `weight_norm` makes anew in each call.
    attributes = (x for layer in module.modules() for x in vars(layer).values())
    memo = {
        id(x): x.detach().clone() for x in attributes if getattr(x, "grad_fn", None) is not None
    }
    new = copy.deepcopy(module, memo | {id(tensors[name]): by_name[name] for name in tensors})
    with torch.no_grad():
        for name, tensor in _named_tensors(new).items():
            if tensor is not by_name[name]:  # A scripted module copies itself in its own way.
                tensor.copy_(by_name[name])
    _warn_of_what_stays(module, tensors, new)
    return new


def _warn_of_what_stays(module: Any, tensors: Mapping[str, Any], new: Any) -> None:
    """Warn of each way in which the copy `new` still computes with what `module` had."""
    old = set(map(id, (*module.modules(), *tensors.values())))
    stored = module.state_dict(keep_vars=True).items()
    if others := [k for k, x in stored if k not in tensors and id(x) not in old and x is not None]:
        warn(
            f"the module stores {quoted(others)} outside its parameters and buffers, as quantised "
            "layers and get_extra_state do. That is not moved or compared, and stays as it was."
        )
    bound = [
        f"{place}.{name}".lstrip(".")
        for place, layer in new.named_modules()
        for name, value in vars(layer).items()
        if not old.isdisjoint(map(id, _captured(value)))
    ]
    if bound:
        warn(
            f"{quoted(bound)} of the new module still runs the layers of the old one, since "
            "functions are not copied. Keep yours: module.load_state_dict(new.state_dict())."
        )


def _captured(value: Any) -> list[Any]:
    """What a function, or each one in a dict of hooks, keeps from where it was made."""
    candidates, held = value.values() if isinstance(value, dict) else [value], []
    for function in filter(inspect.isfunction, candidates):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that was never given a value.
                held.append(cell.cell_contents)
        held.append(inspect.unwrap(function))
    return [x.__self__ if inspect.ismethod(x) else x for x in held]
