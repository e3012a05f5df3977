"""Each checkpoint format's own writer, and the ways to load it onto the device with its library."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import jax
import numpy as np


class Format(NamedTuple):
    needs: tuple[str, ...]
    write: Callable
    """It takes a path and a flat dict of NumPy arrays."""
    loaders: dict[str, Callable]
    """Each takes a path and the shapes."""

    @property
    def missing(self):
        return [name for name in self.needs if not find_spec(name)]


def _write_safetensors(path, arrays):
    from safetensors.numpy import save_file

    save_file(arrays, path)


def _safetensors_at_once(path, shapes):
    from safetensors.numpy import load_file

    return jax.device_put(load_file(path))


def _safetensors_in_turn(path, shapes):
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return {name: jax.device_put(file.get_tensor(name)) for name in shapes}


def _write_orbax(path, arrays):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, arrays)


def _orbax(path, shapes):
    import orbax.checkpoint as ocp

    # To NumPy and then to the device, which is faster than a restore with shardings.
    like = {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in shapes.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        return jax.device_put(checkpointer.restore(path, like))


def _write_npz(path, arrays):
    with path.open("wb") as stream:
        np.savez(stream, **arrays)


def _npz_at_once(path, shapes):
    with np.load(path) as file:
        return jax.device_put(dict(file))


def _npz_in_turn(path, shapes):
    with np.load(path) as file:
        return {name: jax.device_put(file[name]) for name in shapes}


def _write_msgpack(path, arrays):
    from flax.serialization import msgpack_serialize

    path.write_bytes(msgpack_serialize(arrays))


def _msgpack(path, shapes):
    from flax.serialization import msgpack_restore

    return jax.device_put(msgpack_restore(path.read_bytes()))


FORMATS = {
    "safetensors": Format(
        ("safetensors",),
        _write_safetensors,
        {"load_file": _safetensors_at_once, "safe_open": _safetensors_in_turn},
    ),
    "Orbax": Format(("orbax", "tensorstore"), _write_orbax, {"restore": _orbax}),
    ".npz": Format((), _write_npz, {"np.load": _npz_at_once, "np.load, in turn": _npz_in_turn}),
    "msgpack": Format(("flax",), _write_msgpack, {"msgpack_restore": _msgpack}),
}
