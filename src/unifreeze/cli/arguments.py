"""The commands and their flags."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from unifreeze.backends.registry import BUILT_IN
from unifreeze.cli import commands
from unifreeze.cli.diff import diff
from unifreeze.cli.outcome import Exit, Failure, Result
from unifreeze.importers.dialects import DIALECTS

_CHECKPOINT = "safetensors (a file, an index or a folder), Orbax, Flax msgpack or .npz"
_SPEC = "rules in quotes, such as 'train @head', or the path of a file that holds them"
_EXITS = (
    "exit codes: 0 fine, 1 something frozen moved, 2 bad command line, 3 bad spec, 4 bad file, "
    "5 something frozen could not be compared, 6 a warning under --strict"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Failure(Exit.USAGE, f"{message} (see '{self.prog} --help')")


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.partition("="))
    if not (old and new):
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW")
    return old, new


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="unifreeze",
        description="See, check and carry over what a spec trains, from checkpoint files.",
        epilog=_EXITS,
        allow_abbrev=False,
    )
    subparsers = top.add_subparsers(metavar="COMMAND", required=True)
    backends = sorted(backend.name for backend in BUILT_IN)

    def command(
        name: str, run: Callable[[argparse.Namespace], Result], *backend_flags: str
    ) -> argparse.ArgumentParser:
        made = subparsers.add_parser(
            name, help=run.__doc__, description=run.__doc__, epilog=_EXITS, allow_abbrev=False
        )
        made.set_defaults(run=run)
        made.add_argument("--json", action="store_true", help="print one JSON object")
        made.add_argument("--strict", action="store_true", help="fail on a warning")
        for flag in backend_flags or ["--backend"]:
            made.add_argument(flag, choices=backends, help="the framework, in place of a guess")
        return made

    show = command("show", commands.show)
    show.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT)
    show.add_argument("spec", metavar="SPEC", nargs="?", help=_SPEC)

    check = command("check", commands.check)
    check.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT)
    check.add_argument("spec", metavar="SPEC", help=_SPEC)

    ported = command("port", commands.port_spec, "--backend", "--source-backend")
    ported.add_argument("spec", metavar="SPEC", help=_SPEC)
    ported.add_argument("source", metavar="SOURCE", help="the checkpoint that it was written for")
    ported.add_argument("target", metavar="TARGET", help=_CHECKPOINT)
    ported.add_argument(
        "--rename",
        metavar="OLD=NEW",
        type=_renaming,
        action="append",
        default=[],
        help="a source path and its target path, with * and **; may be repeated",
    )

    imported = command("import", commands.import_config)
    imported.add_argument("dialect", metavar="DIALECT", choices=DIALECTS, help=", ".join(DIALECTS))
    imported.add_argument("config", metavar="CONFIG", help="that tool's YAML or JSON file")
    imported.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT)

    compared = command("diff", diff)
    compared.add_argument("before", metavar="A", help=_CHECKPOINT)
    compared.add_argument("after", metavar="B", help="the later checkpoint")
    compared.add_argument("--spec", help=f"fail if what it freezes moved: {_SPEC}")
    return top
