import pytest

from unifreeze.weights import windows


@pytest.fixture(params=["whole", "in windows"])
def either_way(request, monkeypatch):
    """Small arrays move at once. This also moves them as large ones do, a few rows at a time."""
    if request.param == "in windows":
        monkeypatch.setattr(windows, "CHUNK_BYTES", 48)
        monkeypatch.setattr(windows, "LARGE_BYTES", 0)
