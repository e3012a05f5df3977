"""The minimum cut, against trying every set of nodes."""

import random
from itertools import combinations

from unifreeze.autodiff.mincut import minimum_cut


def reach(edges, starts, cut):
    reached = set(starts) - set(cut)
    for tail, head in sorted(edges):
        if tail in reached and head not in cut:
            reached.add(head)
    return reached


def test_random_graphs_with_weights_past_64_bits():
    rng = random.Random(0)
    for _ in range(150):
        weights = {node: rng.randint(1, 4) * 2**70 for node in range(8)}
        edges = [pair for pair in combinations(weights, 2) if rng.random() < 0.35]
        starts, ends = rng.sample(range(4), 2), rng.sample(range(3, 8), 2)
        subsets = (cut for size in range(9) for cut in combinations(weights, size))
        cuts = [cut for cut in subsets if reach(edges, starts, cut).isdisjoint(ends)]
        best = min(cuts, key=lambda c: (sum(map(weights.get, c)), len(reach(edges, starts, c))))
        assert tuple(minimum_cut(weights, edges, starts, ends)) == best
