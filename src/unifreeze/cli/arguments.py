"""The commands and their flags."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from unifreeze.backends.registry import BUILT_IN
from unifreeze.cli import commands
from unifreeze.cli.diff import diff
from unifreeze.cli.export import export
from unifreeze.cli.outcome import Exit, Failure, Result
from unifreeze.importers.dialects import DIALECTS
from unifreeze.weights.options import CONVOLUTIONS, LAYOUTS, Declared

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


def _layout(text: str) -> tuple[str, Declared]:
    selector, _, said = (part.strip() for part in text.rpartition("="))
    first, *second = (word.strip().lower() for word in said.split(",", 1))
    if not selector or not {first, *second} <= set(CONVOLUTIONS if second else LAYOUTS):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not SELECTOR=LAYOUT. The layouts are {', '.join(LAYOUTS)}, or the "
            "source's and the target's kind of convolution with a comma between"
        )
    return selector, (first, second[0]) if second else first


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="unifreeze",
        description="See, check, carry over and export what a spec trains, from checkpoint files.",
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
    _add_pairing_flags(ported, "the source", "the target")

    imported = command("import", commands.import_config)
    imported.add_argument("dialect", metavar="DIALECT", choices=DIALECTS, help=", ".join(DIALECTS))
    imported.add_argument("config", metavar="CONFIG", help="that tool's YAML or JSON file")
    imported.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT)

    compared = command("diff", diff)
    compared.add_argument("before", metavar="A", help=_CHECKPOINT)
    compared.add_argument("after", metavar="B", help="the later checkpoint")
    compared.add_argument("--spec", help=f"fail if what it freezes moved: {_SPEC}")

    merged = command("export", export)
    merged.add_argument("base", metavar="BASE", help=_CHECKPOINT)
    merged.add_argument("deltas", metavar="DELTA", nargs="+", help="a file that save wrote")
    merged.add_argument("out", metavar="OUT", help="a folder, or one file ending in .safetensors")
    _add_pairing_flags(merged, "the base", "the saved model")
    merged.add_argument(
        "--may-differ",
        metavar="SELECTORS",
        action="append",
        help="frozen weights of the base that need not be those it was saved with; '**' for all",
    )
    return top


def _add_pairing_flags(command: argparse.ArgumentParser, old: str, new: str) -> None:
    command.add_argument(
        "--rename",
        metavar="OLD=NEW",
        type=_renaming,
        action="append",
        default=[],
        help=f"a path in {old} and its path in {new}, with * and **; may be repeated",
    )
    command.add_argument(
        "--layout",
        "--layouts",
        metavar="SELECTOR=LAYOUT",
        type=_layout,
        action="append",
        default=[],
        help=f"how layers of {new} are stored: {', '.join(LAYOUTS)}; may be repeated",
    )
