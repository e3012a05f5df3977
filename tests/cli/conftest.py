import json
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from unifreeze.cli.main import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def run(capsys):
    def run(*argv):
        return Ran(main(argv), *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def weights(tmp_path, monkeypatch):
    """`a.safetensors` in the working directory: 30 + 4 * (12 + 12) + 6 = 132 parameters."""
    monkeypatch.chdir(tmp_path)
    shapes = {"embed.weight": (10, 3), "head.weight": (2, 3)}
    for i in range(4):
        for part in ("attn", "mlp"):
            shapes |= {f"layers.{i}.{part}.weight": (3, 3), f"layers.{i}.{part}.bias": (3,)}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(arrays, "a.safetensors")
    return arrays
