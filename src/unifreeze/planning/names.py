"""Matching one segment."""

from unifreeze.spec.syntax import Name
from unifreeze.view.node import Node


def answers(node: Node, name: Name) -> bool:
    if name.is_glob:
        return matches_glob(name.text, node.name) or matches_glob(name.text, node.own)
    return name.text in (node.name, node.own)


def matches_glob(pattern: str, text: str) -> bool:
    """Taking each fixed part at its first place is always right, so nothing is tried twice."""
    first, *middle, last = pattern.split("*")
    at, end = len(first), len(text) - len(last)
    if at > end or not text.startswith(first) or not text.endswith(last):
        return False
    for part in middle:
        at = text.find(part, at, end)
        if at < 0:
            return False
        at += len(part)
    return True
