"""`graphkiln inspect`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from graphkiln.cli.options import AsJson, Model, Options, takes_model_options
from graphkiln.cli.outputs import printable
from graphkiln.errors import listing

if TYPE_CHECKING:
    from graphkiln.engine.inspection import Report, Step, Tensors

CANNOT_CONVERT = 1

_MOST_OPS = 6
_BODIES = {"then_branch": "If true", "else_branch": "If false", "advance": "To count its rounds"}


@takes_model_options
def inspect(model: Model, options: Options, as_json: AsJson = False) -> None:
    """Show what a model is, its signatures, and where each node runs and why."""
    from graphkiln.engine import inspection, pipeline

    pipeline.log.setLevel(logging.ERROR)  # the changes are in the report
    report = inspection.inspect(model, **options)
    print(json.dumps(asdict(report), indent=2) if as_json else "\n".join(map(printable, _lines(report))))
    if report.obstacles:
        raise typer.Exit(CANNOT_CONVERT)


def _lines(report: "Report") -> Iterator[str]:
    from rich.filesize import decimal

    versions = [report.tensorflow_version, report.graph_version and f"graph version {report.graph_version}"]
    yield f"Model       {report.path}"
    yield f"Form        {report.description}, {decimal(report.size)}"
    if report.form not in ("engine", "keras"):
        yield f"TensorFlow  {', '.join(map(str, filter(None, versions))) or 'version not recorded'}"
    if report.tag_sets:
        yield f"Tag sets    {listing(map(','.join, report.tag_sets))}"
    for name, tensors in report.signatures.items():
        yield from ("", f"Signature {name!r}", *_tensor_lines(tensors))
    if report.obstacles:
        yield from ("", "It cannot be converted", *(f"  {each}" for each in report.obstacles))
    if report.changes:
        yield from ("", "Changes", *(f"  {each}" for each in report.changes))
    if report.engine:
        yield from ("", f"Engine for {report.device} in {report.precision}", *_tensor_lines(report.engine), "", "Plan")
    if report.why_no_gpu:
        yield f"  Nothing is on a GPU: {report.why_no_gpu}."
    yield from _plan_lines(report.segments, "  ", report.why_no_gpu)


def _plan_lines(steps: "list[Step]", margin: str, said: str) -> Iterator[str]:
    for number, step in enumerate(steps, 1):
        ops = ", ".join([f"{count} {op}" for op, count in step.ops.items()][:_MOST_OPS]) or "no work"
        rest = sum(list(step.ops.values())[_MOST_OPS:])
        yield f"{margin}{number}. {step.where}: {ops}" + (f" and {rest} more" if rest else "")
        for reason in (each for each in step.reasons if each.why != said):
            yield f"{margin}   {listing(reason.nodes, 3)}: {reason.why}."
        for name, body in step.bodies.items():
            yield f"{margin}   {_BODIES.get(name, 'In each round')}:"
            yield from _plan_lines(body, margin + "     ", said)


def _tensor_lines(tensors: "Tensors") -> Iterator[str]:
    from graphkiln.signature import shape_text

    for role, side in (("input", tensors.inputs), ("output", tensors.outputs)):
        for name, tensor in side.items():
            yield f"  {role:7}{name}: {tensor.type or 'of no stated type'} {shape_text(tensor.shape)}"
