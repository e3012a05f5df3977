"""What the benchmarks share with examples/."""

import sys

import page

sys.path.append(str(page.ROOT / "examples"))

import llama_model

__all__ = ["llama_model"]
