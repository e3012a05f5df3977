"""PyTorch's naming: `{"encoder.layers.1.weight": ...}`."""

from collections.abc import Collection

from unifreeze.backends.protocol import Framework


class Torch(Framework):
    name = "torch"
    layout = "out_in"

    def recognises(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        return "weight" in leaf_names or "in_proj_weight" in leaf_names
