"""Running one command, and turning however it ends into output and an exit code."""

import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import TextIO

from unifreeze.cli.arguments import parser
from unifreeze.cli.outcome import Exit, Failure, Result, exit_code
from unifreeze.errors import SpecError, SpecWarning
from unifreeze.text import printable

_QUOTED = re.compile(r"\n(    .*\n +\^+)$\n*", re.MULTILINE)
_LINE_BREAK = re.compile(r"\n\s*")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    try:
        code = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, which would fail aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.CLOSED_PIPE
    except Exception:
        # Python's own code for this is 1, which here says that something frozen moved.
        traceback.print_exc()
        return Exit.BUG
    return code


def _run(argv: list[str]) -> int:
    as_json, strict, error = "--json" in argv, False, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SpecWarning)
        try:
            args = parser().parse_args(argv)
            as_json, strict = args.json, args.strict
            result = args.run(args)
        except SystemExit:  # --help
            return Exit.OK
        except (Failure, SpecError) as failure:
            error = str(failure)
            result = Result([], {}, exit_code(failure))
    notes = list(dict.fromkeys(str(w.message) for w in caught if w.category is SpecWarning))
    code = result.code or (Exit.WARNED if strict and notes else Exit.OK)
    _write(sys.stderr, (f"unifreeze: warning: {_LINE_BREAK.sub(' ', note)}" for note in notes))
    if error is not None:
        _write(sys.stderr, _error_lines(f"unifreeze: error: {error}"))
    if as_json:
        fields = {"status": code.name.lower(), "error": error, "warnings": notes, **result.fields}
        print(json.dumps(fields, indent=2, allow_nan=False))
    else:
        _write(sys.stdout, result.lines)
    return code


def _error_lines(message: str) -> list[str]:
    """One line, but for the quoted lines of a spec. Other line breaks may come from a file."""
    parts, lines = _QUOTED.split(message), []
    for i, part in enumerate(parts):
        if i % 2:
            lines += part.split("\n")
        elif part:
            # After a quotation come its advice, a blank line and the next complaint.
            lines += [_LINE_BREAK.sub(" ", text) for text in part.split("\n\n", min(i, 1))]
    return lines


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)
