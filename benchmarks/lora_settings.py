"""What all contenders of the LoRA benchmark share. It imports no framework."""

import zlib

import numpy as np

RANK, ALPHA = 8, 16
RULE = f"lora {RANK} alpha {ALPHA}"
OURS, EIGHT_BITS = "unifreeze", "unifreeze, 8 bits"


def factor(name, shape):
    """A factor's first values. Neither of a pair is zero, so the first loss depends on both."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return rng.standard_normal(shape, np.float32) * np.float32(0.02)
