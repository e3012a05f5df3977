"""What unifreeze prints as a path or offers as a selector can be pasted into a spec."""

import random
import re
import warnings

import jax
import numpy as np
import pytest

import unifreeze
from unifreeze import Spec, SpecError, SpecWarning
from unifreeze.planning.rows import parameter_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PIECES = [
    *"$*?@#;,:=|[]{}()\"'\\ \t\n-_aé名",
    "\x7f",
    "\xa0",
    "\u2028",
    "\U000e0001",
    "😀",
    "\ud800",
]
PIECES += ["re", "except", "as", "**", "nn", "1", "07"]


def odd_tree(rng):
    """Each array has a power of two for its size, so a count tells which of them train."""
    sizes = (2**n for n in range(1, 10))

    def level(depth):
        if depth == 0:
            return np.ones(next(sizes), "float32")
        keys = ("".join(rng.choices(PIECES, k=rng.randint(0, 3))) for _ in range(3))
        return {key: level(rng.randrange(depth)) for key in dict.fromkeys(keys)}

    return level(2)


@pytest.mark.parametrize("seed", range(60))
def test_every_printed_path_selects_its_leaf(seed):
    params = odd_tree(random.Random(seed))
    paths = unifreeze.paths(params)
    sizes = [unifreeze.summary(params, f"train {path}").trainable for path in paths]
    assert sorted(sizes) == sorted(leaf.size for leaf in jax.tree.leaves(params))

    for path in paths:
        assert str(Spec(f"train {path}")) == f"train {path}"
        with pytest.raises(SpecError, match="cuts the array") as caught:
            unifreeze.mask(params, f"train {{{path}.**}}[0]")
        assert f"'{path}'" in str(caught.value)

    lines = str(unifreeze.summary(params, "")).split("\n")
    width = lines[0].index("group")
    for line in lines[1 : lines.index("")]:
        size = int(re.search(r"([\d,]+)  \(default\)$", line)[1].replace(",", ""))
        assert unifreeze.summary(params, f"train {line[:width]}").trainable == size


@pytest.mark.parametrize("members", [(0, 1, 2), (1, 4), (0, 2, 4), (0, 1, 4)])
@pytest.mark.parametrize("stem", ["", "block_", "nn$"])
def test_a_folded_row_is_a_selector(members, stem):
    params = {f"{stem}{i}": {"w": np.ones(2**i)} for i in range(6)}
    spec = "train " + ", ".join(f'"{stem}{i}"' for i in members)
    [row] = [row for row in parameter_rows(unifreeze.plan(params, spec)) if row.group == "train"]
    assert unifreeze.mask(params, f"train {row.path}") == unifreeze.mask(params, spec)


def test_a_bare_array_has_a_path():
    [path] = unifreeze.paths(np.ones(3))
    assert unifreeze.summary(np.ones(3), f"train {path}").trainable == 3


PARAMS = {
    "embed": {"weight": np.ones((10, 8), "float32")},
    "experts": {"up": np.ones((6, 7, 3), "float32"), "down": np.ones((6, 7, 3), "float32")},
}


@pytest.mark.parametrize(
    ("selector", "now", "as_list"),
    [
        ("embed.weight[3,7]", 1, 2 * 8),
        ("embed.weight[-2,-1]", 1, 2 * 8),
        ("experts.*[2,5]", 2 * 3, 2 * 2 * 21),
        ("experts.{up[0,1,2]}", 1, 3 * 21),
    ],
)
def test_numbers_that_look_like_a_list_get_both_spellings(selector, now, as_list):
    with pytest.warns(SpecWarning, match="no list") as caught:
        halves = unifreeze.partition(PARAMS, f"train {selector}")
    assert sum(x.size for x in jax.tree.leaves(halves[0])) == now
    listed, kept = re.findall(r"write '(.*?)'", str(caught[0].message))
    assert unifreeze.summary(PARAMS, f"train {listed}").trainable == as_list
    assert jax.tree.structure(unifreeze.partition(PARAMS, f"train {kept}")) == jax.tree.structure(
        halves
    )


@pytest.mark.parametrize(
    "spec", ["freeze ** except embed.weight[3,7]", "@new = embed.weight[3,7]; train @new"]
)
def test_the_warning_reaches_every_selector(spec):
    with pytest.warns(SpecWarning, match=re.escape("'embed.weight[[3, 7]]'")):
        unifreeze.plan(PARAMS, spec)


def test_a_list_that_would_not_work_is_not_offered():
    with pytest.warns(SpecWarning, match=r"no list\. To keep"):
        unifreeze.plan(PARAMS, "train experts.up[2,6]")


def test_written_specs_do_not_look_like_lists():
    factors = jax.tree.map(np.zeros_like, PARAMS)
    factors["embed"]["weight"][3, 7] = factors["experts"]["up"][2, 5] = 1
    spec = str(Spec.from_mask(PARAMS, factors))
    assert unifreeze.summary(PARAMS, spec).trainable == 1 + 3

    source, target = {"fc": {"kernel": np.ones((4, 6))}}, {"fc.weight": np.ones((6, 4))}
    with warnings.catch_warnings(action="ignore"):
        ported = str(unifreeze.port("train fc.kernel[1, 2]", source, target))
    target["fc.weight"][2, 1] = 5
    assert unifreeze.partition(target, ported)[0]["fc.weight"].item() == 5
