import jax
import pytest

from unifreeze.weights.values import tiles


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These tests compile hundreds of tiny programs, and run each of them once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def in_tiles(monkeypatch):
    """Small arrays move as large ones do, a layer or a few rows at a time."""
    monkeypatch.setattr(tiles, "CHUNK_BYTES", 256)
    monkeypatch.setattr(tiles, "LARGE_BYTES", 0)
