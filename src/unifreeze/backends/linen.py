"""Flax linen: nested dicts or `FrozenDict`s, whose arrays may be in boxes."""

from collections.abc import Collection, Sequence
from typing import Any

from unifreeze.backends.protocol import Contents, Entry, Framework, read_children


class Linen(Framework):
    name = "linen"
    module = "flax.core.meta"
    layout = "in_out"

    def types(self) -> tuple[type, ...]:
        from flax.core.meta import AxisMetadata

        return (AxisMetadata,)

    def read(self, node: Any) -> Contents:
        box = read_children(node)
        if len(box.entries) != 1:
            return box
        return Contents([Entry((), box.entries[0].value)], box.rebuild)

    def recognises(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        return "kernel" in leaf_names or (
            "weight" not in leaf_names and ("embedding" in leaf_names or "scale" in leaf_names)
        )

    def axis_names(self, node: Any) -> Sequence[Any] | None:
        return getattr(node, "names", None)

    def with_axis_names(self, node: Any, names: tuple[Any, ...]) -> Any:
        return node.replace(names=names)
