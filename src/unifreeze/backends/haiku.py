"""Haiku: `{"net/~/linear_1": {"w": ...}}`, with state in a second dict of that form."""

from collections.abc import Collection

from unifreeze.backends.protocol import Framework


class Haiku(Framework):
    name = "haiku"
    layout = "in_out"
    bare_is_first = True

    def recognises(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        if "kernel" in leaf_names or "weight" in leaf_names:
            return False
        return any(name in leaf_names for name in ("w", "offset", "embeddings")) or any(
            "/" in key for key in layer_keys
        )
