"""Arrays that are large enough to be moved in parts, and who owns the memory of a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import unifreeze
from unifreeze.weights.values import tiles
from unifreeze.weights.values.devices import placed_like

LAYERS, NAME = 4, "layers.dense.kernel"
STACK = np.arange(LAYERS * 24 * 256, dtype=np.float32).reshape(LAYERS, 24, 256)


@pytest.fixture(params=[1, 2], ids=["one device", "sharded"])
def sharding(request, monkeypatch):
    monkeypatch.setattr(tiles, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(tiles, "LARGE_BYTES", 10_000)
    mesh = Mesh(jax.devices("cpu")[: request.param], "x")
    return NamedSharding(mesh, PartitionSpec(None, "x"))


def test_a_result_never_borrows_the_memory_of_numpy(sharding):
    memory = np.zeros(2 * STACK[0].size, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][: STACK[0].size].reshape(1, 24, 256)
    like = jax.ShapeDtypeStruct(aligned.shape, aligned.dtype, sharding=sharding)
    placed = placed_like(aligned, like)
    memory += 1
    assert placed.sharding == sharding and not placed.any()


def test_a_stack_goes_out_transposed_and_comes_back(sharding, tmp_path):
    params = {NAME: jax.device_put(STACK, sharding)}
    like = {f"layers.{k}.dense.weight": STACK[k].T for k in range(LAYERS)}
    unifreeze.export(file := tmp_path / "model.safetensors", params, like)
    np.testing.assert_equal(load_file(file), like)
    back, _ = unifreeze.transfer(file, jax.tree.map(jnp.zeros_like, params))
    np.testing.assert_array_equal(back[NAME], STACK)


@pytest.mark.parametrize("as_halves", [False, True])
@pytest.mark.parametrize(
    ("spec", "indexes"),
    [
        ("train layers[-1]", [np.s_[-1]]),
        ("train layers[[0, 2]]", [np.s_[::2]]),
        (f"train {NAME}[1:3, 3:20]", [np.s_[1:3, 3:20]]),
        (f"train {NAME}[:, :, ::2]", [np.s_[:, :, ::2]]),
        (f"train {NAME}[0], {NAME}[2:, 5:]", [np.s_[0], np.s_[2:, 5:]]),
    ],
)
def test_slices_are_saved_and_restored(sharding, spec, indexes, as_halves, tmp_path):
    tuned = STACK.copy()
    for index in indexes:
        tuned[index] *= -1

    def model(values):
        params = {NAME: jax.device_put(values, sharding)}
        return unifreeze.partition(params, spec) if as_halves else params

    unifreeze.save(file := tmp_path / "tuned.safetensors", model(tuned), spec, base=model(STACK))
    restored = unifreeze.restore(file, model(STACK))
    restored = unifreeze.combine(*restored) if as_halves else restored
    np.testing.assert_array_equal(restored[NAME], tuned)
