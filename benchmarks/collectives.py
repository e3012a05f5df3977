"""Reads what a compiled program communicates from its HLO text."""

import math
import re
from collections import Counter

KINDS = "all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute"


def count(hlo):
    """How often a step makes each `(kind, dtype, shape)`, with every turn of a loop counted."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))
    found = Counter()

    def visit(name, times):
        for line in bodies[name].splitlines():
            if made := re.search(rf" = (.*?) ({KINDS})(?:-start)?\(", line):
                for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", made[1]):
                    found[made[2], dtype, tuple(map(int, re.findall(r"\d+", shape)))] += times
            if loop := re.search(r"body=%([\w.-]+)", line):
                visit(loop[1], times * int(re.search(r"known_trip_count\W+n\W+(\d+)", line)[1]))
            elif call := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                visit(call[1], times)

    visit(re.search(r"^ENTRY %(\S+)", hlo, re.M)[1], 1)
    return found


def summed_elements(found, devices):
    """How many numbers are summed over the devices, as gradients are."""
    factors = {"all-reduce": 1, "reduce-scatter": devices}
    return sum(factors.get(kind, 0) * math.prod(shape) * n for (kind, _, shape), n in found.items())
