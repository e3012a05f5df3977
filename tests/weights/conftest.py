import pytest

from unifreeze.weights.values import tiles


@pytest.fixture(params=["whole", "in tiles"])
def either_way(request, monkeypatch):
    """Small arrays move at once. This also moves them as large ones do, a few rows at a time."""
    if request.param == "in tiles":
        monkeypatch.setattr(tiles, "CHUNK_BYTES", 48)
        monkeypatch.setattr(tiles, "LARGE_BYTES", 0)
