"""The lightest set of nodes that separates two parts of a directed graph."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

Node = TypeVar("Node", bound=Hashable)


def minimum_cut(
    weights: Mapping[Node, int],
    edges: Iterable[tuple[Node, Node]],
    starts: Iterable[Node],
    ends: Iterable[Node],
) -> list[Node]:
    """Nodes of least total weight that meet every path from `starts` to `ends`.

    Among equals it is the one nearest to `starts`, and it keeps the order of `weights`.
    """
    unlimited = sum(weights.values()) + 1
    room: dict[Any, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
    for node, weight in weights.items():
        room[node, "in"][node, "out"] = weight
    for tail, head in edges:
        room[tail, "out"][head, "in"] = unlimited
    for node in starts:
        room["start"][node, "in"] = unlimited
    for node in ends:
        room[node, "out"]["end"] = unlimited

    # Edmonds and Karp's maximum flow: fill the shortest path with room left until there is none.
    while "end" in (reached := _search(room)):
        path, head = [], "end"
        while head != "start":
            path.append((reached[head], head))
            head = reached[head]
        flow = min(room[tail][head] for tail, head in path)
        for tail, head in path:
            room[tail][head] -= flow
            room[head][tail] += flow
    return [node for node in weights if (node, "in") in reached and (node, "out") not in reached]


def _search(room: Mapping[Any, Mapping[Any, int]]) -> dict[Any, Any]:
    """What can be reached from the start, each with the place it is reached from."""
    reached: dict[Any, Any] = {"start": None}
    queue = deque(["start"])
    while queue and "end" not in reached:
        tail = queue.popleft()
        for head, left in room[tail].items():
            if left and head not in reached:
                reached[head] = tail
                queue.append(head)
    return reached
