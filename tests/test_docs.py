"""Every example in the README and the docs runs, and prints what the page says it prints."""

import contextlib
import io
import re
import shlex
from pathlib import Path

import pytest

from unifreeze import Spec
from unifreeze.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def printed(action):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        action()
    return output.getvalue()


def run_commands(block):
    for line in block.splitlines():
        if line.startswith("$ "):
            program, *arguments = shlex.split(line[2:], comments=True)
            expected = re.search(r"# exits (\d+)$", line)
            assert program == "unifreeze", line
            assert main(arguments) == (int(expected[1]) if expected else 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, own_registry):
    if "import torch" in page.read_text(encoding="utf-8"):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    namespace, output = {"__name__": "__main__"}, ""
    for language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        assert language in ("python", "output", "console", "spec", "sh", "text", "yaml", "json")
        if language == "python":
            code = compile(block, page.name, "exec")
            output = printed(lambda code=code: exec(code, namespace))
        elif language == "output":
            assert block.strip() in output
        elif language == "console":
            run_commands(block)
        elif language == "spec":
            assert Spec.parse(block).statements


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
