"""The command that merges what `save` wrote into its base."""

from argparse import Namespace

from unifreeze.cli import inputs
from unifreeze.cli.outcome import Exit, Failure, Result
from unifreeze.weights.export import export_deltas


def export(args: Namespace) -> Result:
    """write a base with saved fine-tunings put in, as one checkpoint"""
    for path in (args.base, *args.deltas):
        inputs.require_file(path)
    rename, layouts = inputs.renames(args.rename), dict(args.layout)
    try:
        changed, count = export_deltas(
            args.out, args.base, args.deltas, rename, layouts, args.may_differ, args.backend
        )
    except OSError as error:
        raise Failure(
            Exit.FILE, f"{args.out}: cannot write it: {error.strerror or error}"
        ) from None
    line = f"wrote {args.out}: {len(changed):,} of {count:,} arrays have tuned values"
    return Result([line], {"out": args.out, "arrays": count, "tuned": changed})
