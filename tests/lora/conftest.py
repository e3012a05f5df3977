import pytest

from unifreeze.weights.values import tiles


@pytest.fixture
def in_tiles(monkeypatch):
    """Small arrays move as large ones do, a layer or a few rows at a time."""
    monkeypatch.setattr(tiles, "CHUNK_BYTES", 256)
    monkeypatch.setattr(tiles, "LARGE_BYTES", 0)
