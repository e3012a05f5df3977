"""The commands that read shapes only."""

from argparse import Namespace
from typing import Any

from unifreeze.backends.flat import flatten
from unifreeze.cli import inputs
from unifreeze.cli.configs import read_setting
from unifreeze.cli.outcome import Result
from unifreeze.errors import warn
from unifreeze.importers.dialects import translate
from unifreeze.planning.plan import Plan, plan
from unifreeze.planning.rows import Row, other_rows, parameter_rows
from unifreeze.planning.summary import Summary
from unifreeze.porting.port import port
from unifreeze.spec.rules import Rules
from unifreeze.weights.files import saved_spec


def show(args: Namespace) -> Result:
    """list a checkpoint's layers, and what a spec trains in it"""
    rules = Rules() if args.spec is None else inputs.spec(args.spec)
    compiled = plan(inputs.checkpoint(args.checkpoint), rules, backend=args.backend)
    saved = saved_spec(args.checkpoint)
    lines = str(Summary(compiled)).split("\n")
    if saved is not None:
        lines += ["", "This file holds only what trained under:", *saved.split("\n")]
    rows = [_row(row, rules) for row in (*parameter_rows(compiled), *other_rows(compiled))]
    fields = {"saved_spec": saved, "rows": rows, "pieces": compiled.rows()}
    return Result(lines, _totals(compiled) | fields)


def check(args: Namespace) -> Result:
    """fail unless a spec fits a checkpoint"""
    rules = inputs.spec(args.spec)
    totals = _totals(plan(inputs.whole_model(args.checkpoint), rules, backend=args.backend))
    trainable, total = totals["trainable"], totals["trainable"] + totals["frozen"]
    if not trainable:
        warn("the spec trains nothing.")
    share = trainable / max(1, total)
    return Result([f"{trainable:,} of {total:,} parameters train ({share:.1%})"], totals)


def port_spec(args: Namespace) -> Result:
    """print the spec that trains the same parameters in another model"""
    rename = inputs.renames(args.rename)
    rules = inputs.spec(args.spec)
    source, target = inputs.whole_model(args.source), inputs.whole_model(args.target)
    backends = {"backend": args.backend, "source_backend": args.source_backend}
    ported = port(rules, source, target, rename=rename, layouts=dict(args.layout), **backends)
    return _made(plan(target, ported, backend=args.backend))


def import_config(args: Namespace) -> Result:
    """print another tool's freeze setting as a spec"""
    setting = read_setting(args.dialect, args.config)
    tree = inputs.whole_model(args.checkpoint)
    rules = translate(args.dialect, setting, flatten(tree, args.backend).view)
    return _made(plan(tree, rules, backend=args.backend))


def _made(compiled: Plan) -> Result:
    """Only the spec is printed, so that the output can be kept as a spec file."""
    return Result(compiled.rules.lines(), _totals(compiled))


def _totals(compiled: Plan) -> dict[str, Any]:
    summary = Summary(compiled)
    return {
        "spec": str(compiled.rules),
        "groups": list(compiled.groups),
        "trainable": summary.trainable,
        "frozen": summary.frozen,
        "trainable_bytes": summary.trainable_bytes,
        "frozen_bytes": summary.frozen_bytes,
    }


def _row(row: Row, rules: Rules) -> dict[str, Any]:
    return {
        "path": row.path,
        "group": row.group,
        "kind": row.kind or None,
        "size": row.size,
        "rule": None if row.rule is None else str(rules.rules[row.rule]),
        "rates": sorted(row.rates),
        "from": row.stage.start,
        **({"until": row.stage.stop} if row.stage.ends else {}),
    }
