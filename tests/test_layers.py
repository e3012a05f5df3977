"""Imports flow one way, only a backend's file knows its framework, and nothing private is used."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import unifreeze

PACKAGE = Path(__file__).parent.parent / "src" / "unifreeze"
FILES = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
BASE = {"text", "errors"}
PLANNING = BASE | {"regions", "view", "spec", "backends", "planning"}
MAY_IMPORT = {
    "text": set(),
    "errors": BASE,
    "regions": BASE,
    "spec": BASE,
    "view": BASE | {"regions"},
    "backends": BASE | {"view"},
    "planning": PLANNING,
    "train": PLANNING | {"weights"},
    "autodiff": PLANNING,
    "weights": PLANNING,
    "spec_writer": PLANNING,
    "importers": PLANNING | {"spec_writer"},
    "porting": PLANNING | {"spec_writer", "importers", "weights"},
    "diagnosis": PLANNING | {"train", "autodiff", "weights"},
    "testing": PLANNING | {"train", "autodiff", "weights"},
}
ON_TOP = {"cli", "old_pickles", "__init__", "__main__"}

OWN_FILES = {
    "haiku": {"backends/haiku.py"},
    "linen": {"backends/linen.py", "backends/nnx.py"},  # NNX stores weights as linen does.
    "nnx": {"backends/nnx.py"},
    "flax": {"backends/linen.py", "backends/nnx.py"},
    "equinox": {"backends/equinox.py"},
    "torch": {"backends/torch.py"},
    "keras": set(),
}
SHORT_NAMES = {"hk": "haiku", "eqx": "equinox", "pytorch": "torch"}
IMPORTERS = ("importers/", "cli/configs.py")
ONLY_LIST_THEM = {"backends/registry.py", "__init__.py"}


def parsed(name):
    return ast.parse(FILES[name].read_text(encoding="utf-8"))


def imports(name):
    for node in ast.walk(parsed(name)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def frameworks_in(tree):
    """Those that the code names. Sentences are for people: docstrings, help and messages."""
    words = []
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "arg", "module", "value"):
            if isinstance(text := getattr(node, field, None), str) and " " not in text:
                words += re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)
    return {SHORT_NAMES.get(word.lower(), word.lower()) for word in words} & set(OWN_FILES)


@pytest.mark.parametrize("name", FILES)
def test_imports_follow_the_layers(name):
    layer = name.split("/")[0].removesuffix(".py")
    for module in imports(name):
        assert not any(part.startswith("_") and not part.endswith("__") for part in module), module
        assert module[0] not in OWN_FILES or name in OWN_FILES[module[0]], module
        if module[0] == "unifreeze" and layer not in ON_TOP:
            assert module[1] in MAY_IMPORT[layer] | {layer}, module


def test_no_files_import_each_other():
    def files(module):
        return {"/".join(module[1:n]) + ".py" for n in (len(module) - 1, len(module))} & set(FILES)

    graph = {name: {f for module in imports(name) for f in files(module)} for name in FILES}
    assert "autodiff/replay.py" in graph["autodiff/scan.py"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("name", [name for name in FILES if not name.startswith(IMPORTERS)])
def test_only_its_own_file_names_a_framework(name):
    tree = parsed(name)
    if name in ONLY_LIST_THEM:
        tree.body = [x for x in tree.body if not isinstance(x, (ast.ImportFrom, ast.Assign))]
    assert {found for found in frameworks_in(tree) if name not in OWN_FILES[found]} == set()


@pytest.mark.parametrize(
    "code", ["family == 'torch'", "isinstance(x, Haiku)", "is_nnx = 1", "x.eqx", "load('flax.nn')"]
)
def test_the_search_for_names_finds_them(code):
    assert frameworks_in(ast.parse(code))


def test_no_folder_is_hidden_by_a_function():
    assert {path.stem for path in PACKAGE.iterdir()}.isdisjoint(unifreeze.__all__)


def test_the_garbage_collector_is_left_alone():
    assert [name for name in FILES if ["gc"] in (module[:1] for module in imports(name))] == []
