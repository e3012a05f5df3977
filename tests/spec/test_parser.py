import copy
import pickle
import random

import pytest

from unifreeze import Spec, SpecError

SPECS = [
    "",
    "freeze encoder",
    "train @blocks[-2:], head; train @norm as slow",
    "freeze ** except @bias, **.lora_*",
    "train embed.weight[-16:], head.weight[:, 10:], blocks[::2], blocks[5:1:-2], blocks[-0:]",
    "train head; train @blocks[-4:] lr 0.1 decay 0.8 from 1000",
    'train {head,fc.{a,b}}?, "odd key".x, "a\\"b", "*", [0].w',
    r'train re"blocks\.\d+\..*" as "two words" lr 1e-07',
    "@stem = conv1, bn1 except @bias; stacked blocks axis 1; freeze @stem",
    "train train, as.lr except except as from",
]


@pytest.mark.parametrize("text", SPECS)
def test_a_spec_prints_as_text_that_parses_back(text):
    spec = Spec.parse(text)
    assert str(spec).replace("\n", "; ") == text
    assert Spec.parse(str(spec)) == spec == pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec)
    assert hash(Spec.parse(str(spec))) == hash(spec)


def test_different_specs_differ():
    assert len(set(map(Spec.parse, SPECS))) == len(SPECS)


@pytest.mark.parametrize(
    "text",
    [
        "\ufefftrain a, b.c[1:] as g lr 0.5\r\n\r\nfreeze d except e\r\n",
        "TRAIN a,b/c[ 1 : ] LR .5 As g;;Freeze\td EXCEPT e;",
        "# what trains\n\ttrain a,  #\n  b/~/c[1::1] as g lr 5e-1 from 0\rfreeze d except e # x",
        "train\u00a0a, b.c[1:] as 'g' lr 0.5\nfreeze d except e",
        ["train a, b.c[1:] as g lr 0.5 # a comment", "freeze d except e"],
    ],
)
def test_spelling_does_not_matter(text):
    assert Spec.parse(text) == Spec.parse("train a, b.c[1:] as g lr 0.5; freeze d except e")


def test_braces_inside_a_name_are_spelt_out():
    assert Spec.parse("train {q,v}_proj") == Spec.parse("train {q_proj,v_proj}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("head", "expected 'train' or 'freeze', found 'head' (line 1, column 1)"),
        ("train", "expected a selector, found the end of the line (line 1, column 6)"),
        ("train a\nfreeze b c", "expected the end of the rule, found 'c' (line 2, column 10)"),
        ("freeze a lr 0.1", "expected the end of the rule, found 'lr'"),
        ("train a,", "expected a selector"),
        ("train a[", "expected a number or a slice"),
        ("train a[1", "expected ']'"),
        ("train a[::0]", "step cannot be 0"),
        ("train {a,b", "expected ',' or '}'"),
        ('train "a', "never closed"),
        ('train re"("', "bad regular expression"),
        ("train a lr 0", "above 0"),
        ("train a lr 1e999", "finite"),
        ("train a lr=0.1", "expected a number"),
        ("train a lr 1 lr 2", "'lr' is given twice"),
        ("train a from 1.5", "whole number"),
        ("train a as frozen", "cannot name a group"),
        ("train **a", "whole segment"),
        ("train a?b", "can only end a selector"),
        ("train \u201ca\u201d", "left double quotation mark"),
        ("@head", "expected 'train' or 'freeze'"),
        ("@a = x; @a = y", "defined twice"),
        ("stacked blocks", "expected 'axis'"),
        ("train __import__('os')", "expected the end of the rule"),
        ({"a": "freeze"}, "the label 'frozen'"),
        ({"a": True}, "Spec.from_mask"),
        ({"train a": "train"}, "Only selectors go here"),
        ("train a[0-3]", "A range is a Python slice"),
        (None, "a spec is a string"),
        (b"train a", "a spec is a string"),
    ],
)
def test_bad_syntax_says_what_and_where(text, message):
    with pytest.raises(SpecError) as error:
        Spec.parse(text)
    assert message in str(error.value)


def test_the_caret_stands_under_the_fault():
    with pytest.raises(SpecError) as error:
        Spec.parse("train head\n\tfreeze blocks[1;2]")
    _, line, carets = str(error.value).splitlines()
    assert line[carets.index("^")] == ";"


def test_size_and_depth_have_limits():
    assert len(Spec.parse("train a\n" + "#" * (2**20 - 8)).statements) == 1
    with pytest.raises(SpecError, match="at most 1,048,576 bytes"):
        Spec.parse("train a\n" + "#" * (2**20 - 7))
    assert Spec.parse("train " + "{" * 32 + "a" + "}" * 32).statements
    with pytest.raises(SpecError, match="at most 32 deep"):
        Spec.parse("train " + "{" * 100_000 + "a" + "}" * 100_000)
    with pytest.raises(SpecError, match="too many names"):
        Spec.parse("train " + "{a,b}" * 40)


def test_load_reads_files_as_people_save_them(tmp_path):
    path = tmp_path / "recipe.spec"
    path.write_bytes("train t\u00eate\r\n\r\n\tfreeze b\r\n".encode("utf-8-sig"))
    assert Spec.load(path) == Spec.parse("train t\u00eate; freeze b")
    path.write_bytes("train a".encode("utf-16"))
    with pytest.raises(SpecError, match="not UTF-8"):
        Spec.load(path)
    path.write_text("train a\ntrian b")
    with pytest.raises(SpecError, match=r"recipe\.spec.*line 2"):
        Spec.load(path)


def test_at_freezes_what_has_not_started_and_keeps_the_default():
    spec = Spec.parse("train head; train blocks lr 0.1 from 10")
    assert spec.at(9) == Spec.parse("train head; freeze blocks")
    assert spec.at(10) == spec.at(99) == Spec.parse("train head; train blocks lr 0.1")
    assert Spec.parse("train a from 5; train b").at(0) == Spec.parse("freeze **; freeze a; train b")
    assert isinstance(spec.at(0), Spec)


TOKENS = [
    *("train ", "freeze ", " except ", " as ", " lr ", " decay ", " from ", "stacked ", " axis "),
    *"[]{}:,.;*?@=#'\"\\/~- \n\r\t\x00\ud800\u0661\u017f\u0130",
    *("**", 're"', "a", "blocks", "0", "-0", "1e9", "9" * 30, "0.5", "\\u00", "(?P<"),
]


def test_fuzzed_text_is_refused_with_our_error_or_round_trips():
    rng = random.Random(0)
    parsed = 0
    for _ in range(20_000):
        pieces = list(rng.choice(SPECS))
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(pieces))
            pieces[at : at + rng.randint(0, 3)] = [rng.choice(TOKENS)]
        try:
            spec = Spec.parse("".join(pieces))
        except SpecError:
            continue
        parsed += 1
        assert Spec.parse(str(spec)) == spec, "".join(pieces)
    assert parsed > 1000
