"""Imports flow one way, only backends know a framework, and nothing private is imported."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "src" / "unifreeze"
PLAN = {"errors", "view", "spec", "backends", "plan"}
MAY_IMPORT = {
    "errors": set(),
    "view": {"errors"},
    "spec": {"errors"},
    "backends": {"errors", "view"},
    "plan": PLAN,
    "train": PLAN,
    "grad": PLAN,
    "weights": PLAN,
    "port": PLAN | {"weights"},
    "testing": PLAN | {"train", "grad"},
}
ON_TOP = {"cli", "__init__", "__main__"}
FRAMEWORKS = {"flax", "haiku", "equinox", "torch"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE))
)
def test_imports(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for name in imports(path):
        assert not any(part.startswith("_") and not part.endswith("__") for part in name), name
        assert name[0] not in FRAMEWORKS or layer == "backends", name
        if name[0] == "unifreeze" and layer not in ON_TOP:
            assert name[1] in MAY_IMPORT[layer] | {layer}, name
