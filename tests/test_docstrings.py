"""Every public function says when to use it, has an example that runs, and names its arguments."""

import doctest
import inspect
import re

import pytest

import unifreeze
from unifreeze import Plan, Spec
from unifreeze.testing import check_backend

FUNCTIONS = [
    *filter(inspect.isfunction, (getattr(unifreeze, name) for name in unifreeze.__all__)),
    *(getattr(Spec, name) for name in vars(Spec) if not name.startswith("_")),
    Plan.at,
    Plan.rows,
    check_backend,
]
each = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)


@each
def test_the_example_runs(function, own_registry):
    if "import torch" in function.__doc__:
        pytest.importorskip("torch")
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(function), {}, "example", None, 0)
    results = doctest.DocTestRunner(verbose=False).run(test)
    assert results.attempted > 1 and results.failed == 0


@each
def test_the_sections_fit_the_signature(function):
    text, signature = inspect.getdoc(function), inspect.signature(function)
    introduction, rest = text.split("\n\nExamples:\n")
    assert "\n\n" in introduction
    rest, has_returns, _ = rest.partition("\n\nReturns:\n")
    arguments = rest.partition("\n\nArgs:\n")[2]
    documented = re.findall(r"^    \**(\w+):", arguments, re.MULTILINE)
    assert documented == [name for name in signature.parameters if name != "self"]
    assert bool(has_returns) == (signature.return_annotation is not None)
