"""Lists of positions and `set` lines, held against arrays that are filled in by hand."""

import pickle
import random
import warnings

import numpy as np
import pytest
from flax import nnx

import unifreeze
from unifreeze import SelectorError, Spec, SpecError, SpecSyntaxError, SpecWarning

DEPTH = 5


def dense(*shape):
    return {"kernel": np.ones(shape, "f"), "bias": np.ones((*shape[:-2], shape[-1]), "f")}


def block(*stack):
    return {"norm": {"scale": np.ones((*stack, 3), "f")}, "mlp": dense(*stack, 3, 3)}


def model(stacked=False):
    blocks = block(DEPTH) if stacked else [block() for _ in range(DEPTH)]
    backbone = {"embed": {"embedding": np.ones((20, 3), "f")}, "blocks": blocks}
    return {"backbone": backbone, "head": dense(3, 2)}


def spread(params, spec):
    """`(group, rate)` for each element, by path. A stack's layers get the paths of listed ones."""
    plan, found = unifreeze.plan(params, spec), {}
    for i, pieces in enumerate(plan.pieces):
        shape, path = plan.view.leaves[i].shape, plan.view.path(i)
        cells = np.full(shape, "", object)
        for piece in pieces:
            inside = piece.region.put_on_host(np.zeros(shape), np.ones(piece.region.joined_shape))
            cells[inside > 0] += f"{piece.label} {piece.rate:.6g}"
        if "blocks" in path and not path.split(".")[2].isdigit():
            found |= {path.replace("blocks", f"blocks.{n}"): cells[n] for n in range(DEPTH)}
        else:
            found[path] = cells
    return {path: cells.tolist() for path, cells in found.items()}


def trains(params, spec, path):
    return np.char.startswith(spread(params, spec)[path], "train")


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", ["backbone.blocks", "@blocks"])
def test_a_list_of_blocks_is_a_selector_for_each(stacked, name):
    listed = spread(model(stacked), f"train {name}[[3, -5, 0, -1]].mlp")
    assert listed == spread(model(), "train backbone.blocks.{0,3,4}.mlp")


def test_lists_on_two_axes_give_their_product():
    expected = np.zeros((20, 3), bool)
    expected[np.ix_([2, 9, 19], [0, 2])] = True
    spec = "train **.embed.weight[[9, 2, -1, 2], [-1, 0]]"
    assert (trains(model(), spec, "backbone.embed.weight") == expected).all()
    spec = "train **.embed except **.embed.weight[[2, 9, 19], ::2]"
    assert (trains(model(), spec, "backbone.embed.weight") == ~expected).all()


def test_decay_counts_the_distance_between_listed_blocks():
    found = spread(model(), "train @blocks[[0, 3]] decay 0.5")
    assert [found[f"backbone.blocks.{n}.mlp.bias"][0] for n in (0, 1, 3)] == [
        "train 0.125",
        "frozen 1",
        "train 1",
    ]


def test_a_list_is_a_set_and_may_be_written_as_python_prints_it():
    assert Spec("train a[[ 9, 2,\n  2, -1,  # last\n]]") == Spec("train a[[2, 9, -1]]")
    assert str(Spec("train a[ [9,2] , 1:]")) == "train a[[2, 9], 1:]"
    plan = unifreeze.plan(model(), f"train head; train **.embed.weight[{[]}] as new")
    assert plan.groups == ("train", "new")
    assert unifreeze.summary(model(), plan).trainable == 8


def test_ten_thousand_ids_stay_exact_and_messages_stay_short():
    ids = random.Random(0).sample(range(50_000), 10_000)
    params = {"embed": {"embedding": np.ones((50_000, 2), "f")}, "head": dense(2, 2)}
    params["embed"]["embedding"][:, 0] = np.arange(50_000)
    spec = f"train embed.weight[{ids}]"
    rows = unifreeze.partition(params, spec)[0]["embed"]["embedding"][:, 0]
    assert rows.tolist() == sorted(ids)
    assert len(str(unifreeze.summary(params, spec))) < 1000
    with pytest.raises(SelectorError, match=r"50000 in \[\[.*\.\.\..* is out of range") as caught:
        unifreeze.plan(params, f"train embed.weight[{[*ids, 50_000]}]")
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ("train a[[1:3]]", SpecSyntaxError, "whole numbers with commas"),
        (f"train a[{np.arange(3)}]", SpecSyntaxError, r"tolist\(\)"),
        ("train a[[1, [2]]]", SpecSyntaxError, "list of positions"),
        ("train @blocks[[1, 5]]", SelectorError, r"5 in \[\[1, 5\]\] is out of range"),
        ("train @blocks[1, 3]", SelectorError, r"write a list"),
        ("train head.weight[[0, 1]][0]", SelectorError, "cannot be followed"),
        ("set head", SpecSyntaxError, "'set' takes"),
        ("set head lr 2 from 3", SpecSyntaxError, "'set' takes"),
        ("set head as frozen", SpecSyntaxError, "bad name for a group"),
        ("train ** decay 0.5 layerwise 0.5", SpecSyntaxError, "cannot have both"),
        ("train head from 5 until 5", SpecSyntaxError, "would never run"),
        ("train head until 2 until 3", SpecSyntaxError, "given twice"),
        ("train head; set backbone lr 0.1", SelectorError, "reaches nothing that trains"),
        ("set head lr 2; train head", SelectorError, "reaches nothing that trains"),
        ("train @blocks[3:]; set @blocks[:3] lr 2", SelectorError, "reaches nothing that trains"),
        ("train head; set? haed lr 2", SelectorError, "Did you mean 'head'"),
        ("train head until 5; train head lr 2 from 5", SpecError, "would never run"),
        ("train @blocks[1] until 5; train @blocks[:3] from 5", SpecError, "would never run"),
    ],
)
@pytest.mark.parametrize("stacked", [False, True])
def test_errors(spec, error, message, stacked):
    with pytest.raises(error, match=message):
        unifreeze.plan(model(stacked), spec)


def test_a_list_that_might_count_a_bare_first_member_is_an_error():
    params = {name: dense(2, 2) for name in ("dense", "dense_1", "dense_2")}
    with pytest.raises(SelectorError, match="unclear"):
        unifreeze.plan(params, "train dense[[0, 2]]")
    assert unifreeze.summary(params, "train dense[[1, 2]]").trainable == 12


def test_the_warning_for_two_numbers_offers_the_list():
    with pytest.warns(SpecWarning, match=r"write 'head.weight\[\[0, 1\]\]'"):
        unifreeze.plan(model(), "train head.weight[0, 1]")


SELECTORS = {
    "**": lambda path: True,
    "backbone": lambda path: path.startswith("backbone"),
    "head": lambda path: path.startswith("head"),
    "@norm, @bias": lambda path: "norm" in path or path.endswith("bias"),
    "@blocks[[0, 3]]": lambda path: ".0." in path or ".3." in path,
    "@blocks[2:] except @norm": lambda path: any(f".{n}.mlp" in path for n in (2, 3, 4)),
}


def by_hand(lines, paths):
    """Runs the lines in order. Gives `None` if a `set` meets nothing that trains."""
    first = next((verb for verb, *_ in lines if verb != "set"), "freeze")
    state = {path: ["frozen" if first == "train" else "train", 1, 1] for path in paths}
    for verb, selector, group, lr, decay in lines:
        chosen = list(filter(SELECTORS[selector], paths))
        if verb == "set" and all(state[path][0] == "frozen" for path in chosen):
            return None
        for path in chosen:
            if verb == "train":
                last = 3 if "[[" in selector else 4
                depth = last - int(path.split(".")[2]) if decay else 0
                state[path] = [group or "train", lr or 1, 0.5**depth]
            elif verb == "freeze":
                state[path] = ["frozen", 1, 1]
            elif state[path][0] != "frozen":
                state[path][:2] = group or state[path][0], lr or state[path][1]
    return {path: {f"{group} {lr * factor:.6g}"} for path, (group, lr, factor) in state.items()}


def drawn_line(rng):
    verb, selector = rng.choice(["train", "freeze", "set", "set"]), rng.choice(list(SELECTORS))
    if verb == "freeze":
        return verb, selector, None, None, False
    group, lr = rng.choice([("a", None), (None, 0.1), ("b", 3)])
    return verb, selector, group, lr, verb == "train" and selector.startswith("@blocks")


def text(verb, selector, group, lr, decay):
    return f"{verb} {selector}{f' as {group}' * bool(group)}{f' lr {lr}' * bool(lr)}" + (
        " decay 0.5" * decay
    )


@pytest.mark.filterwarnings("ignore::unifreeze.SpecWarning")
@pytest.mark.parametrize("stacked", [False, True])
def test_drawn_specs_do_what_running_their_lines_in_order_does(stacked):
    rng, paths, refused = random.Random(0), unifreeze.paths(model()), 0
    for _ in range(120):
        lines = [drawn_line(rng) for _ in range(rng.randint(1, 5))]
        spec = Spec([text(*line) for line in lines])
        assert Spec(str(spec)) == spec == pickle.loads(pickle.dumps(spec))
        if (expected := by_hand(lines, paths)) is None:
            refused += 1
            with pytest.raises(SelectorError, match="reaches nothing"):
                unifreeze.plan(model(stacked), spec)
            continue
        found = spread(model(stacked), spec)
        assert {path: set(np.ravel(cells)) for path, cells in found.items()} == expected, spec
    assert 5 < refused < 60


def test_a_set_that_later_rules_undo_gets_a_warning():
    with pytest.warns(SpecWarning, match=r"'set head lr 2\.0' does nothing"):
        unifreeze.plan(model(), "train **; set head lr 2; train head as late")


def test_a_set_of_an_empty_or_optional_selection_is_no_error():
    spec = "train head; set @blocks[:0] lr 2; set pooler? lr 2"
    assert spread(model(), spec) == spread(model(), "train head")


def test_at_keeps_a_set_that_waits_for_its_rule():
    spec = Spec("train head; train backbone from 5 until 9; set backbone.@norm as plain lr 2")
    later = spread(model(), "train **; train backbone.@norm as plain lr 2")
    for step in (0, 5, 8, 9):
        now = spec.at(step)
        assert Spec(str(now)) == now
        expected = later if 5 <= step < 9 else spread(model(), "train head")
        assert spread(model(), str(now)) == expected
        assert spread(model(), unifreeze.plan(model(), spec).at(step)) == expected


def test_a_set_for_either_path_of_a_tie_changes_the_one_parameter():
    tied = nnx.Dict(embed=nnx.Embed(4, 4, rngs=nnx.Rngs(0)), out=nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    tied.out.kernel = tied.embed.embedding
    for spec in ("train **; set out.weight lr 2 as x", "train embed; set out lr 2; set embed as x"):
        assert spread(tied, spec)["embed.weight"][0][0] == "x 2"
    with pytest.raises(SpecError, match="are tied"):
        unifreeze.plan(tied, "train **; set embed lr 2; set out lr 3")


def test_layers_may_be_named_like_the_new_words():
    params = {name: dense(2, 2) for name in ("set", "until", "layerwise", "stem", "mlp")}
    with warnings.catch_warnings(action="error"):
        labels = unifreeze.labels(
            params, "@mlp = stem\ntrain until,\nset as until\ntrain layerwise as set; train @mlp"
        )
    assert {name: layer["bias"] for name, layer in labels.items()} == {
        "set": "until",
        "until": "until",
        "layerwise": "set",
        "stem": "train",
        "mlp": "frozen",
    }


def test_a_list_of_specs_may_hold_specs():
    parts = [Spec({"**": "frozen", "head": "fast"}), "train backbone", Spec("set @norm lr 2")]
    expected = "train head as fast; train backbone; train @norm lr 2"
    assert spread(model(), parts) == spread(model(), expected)
