"""The public names and signatures are a promise: a line here may be added to, never changed."""

import importlib.metadata
import inspect
from pathlib import Path

import numpy as np
import optax

import unifreeze
import unifreeze.testing

PINNED = Path(__file__).with_name("public_api.txt")
METHODS = {
    unifreeze.Spec: ["parse", "load", "at", "from_mask", "from_dialect"],
    unifreeze.Plan: ["at", "rows"],
    unifreeze.Backend: [n for n, x in vars(unifreeze.Backend).items() if inspect.isfunction(x)],
    unifreeze.ForeignArray: ["read", "like", "copy"],
    unifreeze.NormLayers: ["held", "has_parameters"],
}


def signature(name, value):
    parameters = inspect.signature(value).parameters.values()
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}"


def surface():
    yield signature("testing.check_backend", unifreeze.testing.check_backend)
    for name in unifreeze.__all__:
        value = getattr(unifreeze, name)
        if value in METHODS:
            yield from (signature(f"{name}.{m}", getattr(value, m)) for m in METHODS[value])
        elif name.endswith(("Error", "Warning", "Report", "Summary", "Diagnosis", "SpecLike")):
            yield name  # These are for annotations and `except`; users do not call them.
        else:
            yield signature(name, value)


def test_names_and_signatures():
    assert sorted(surface()) == PINNED.read_text(encoding="utf-8").splitlines()
    assert unifreeze.testing.__all__ == ["check_backend"]
    assert issubclass(unifreeze.SpecError, ValueError)


def test_the_version_is_the_installed_one():
    assert unifreeze.__version__ == importlib.metadata.version("unifreeze")


def test_documented_attributes():
    params = {"head": {"kernel": np.ones((2, 2), "f")}}
    state = optax.sgd(0.1).init(params)
    for value, names in [
        (unifreeze.summary(params, ""), "trainable frozen trainable_bytes frozen_bytes"),
        (unifreeze.plan(params, ""), "groups"),
        (unifreeze.transfer(params, params)[1], "copied reset grown unused"),
        (unifreeze.carry_state(state, state, params, None, None)[1], "kept dropped new notes"),
        (
            unifreeze.diff(params, {"head": {"kernel": np.zeros((2, 2), "f")}}, ""),
            "moved frozen_moved unmoved unmatched",
        ),
        (
            unifreeze.diagnose(lambda p: p["head"]["kernel"].sum(), params, ""),
            "problems peak_bytes frozen_bytes trained_bytes optimizer_bytes temporary_bytes",
        ),
        (unifreeze.Backend, "module layout bare_is_first"),
    ]:
        assert [name for name in names.split() if not hasattr(value, name)] == []


def test_the_api_page_has_every_name():
    page = (PINNED.parent.parent / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in unifreeze.__all__ if f".{name}\n" not in page] == []
