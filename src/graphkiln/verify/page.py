"""A build's report as one HTML page, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

from graphkiln.errors import counted
from graphkiln.ir.lineage import name_of
from graphkiln.ir.values import origin
from graphkiln.precision import Calibration
from graphkiln.precision.scheme import layer_precisions
from graphkiln.runtime.executor import Executor
from graphkiln.samples import Arrays
from graphkiln.verify.divergence import tensor_errors
from graphkiln.verify.measures import percent
from graphkiln.verify.report import Report
from graphkiln.verify.subject import Subject
from graphkiln.verify.timing import node_ms

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>graphkiln build report</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #8884; vertical-align: top; }
td:first-child { overflow-wrap: anywhere; }
meter { width: 8rem; }
svg { width: 16rem; height: 2.5rem; fill: #37b; }
svg .kept { fill: #8883; }
</style>
"""


class _Markup(str):
    """Text that is HTML already. Any other is escaped."""


def report_page(
    report: Report,
    engine: Subject,
    executor: Executor,
    reference: Subject,
    inputs: Arrays | None,
    calibration: Calibration | None,
) -> str:
    parts = [_HEAD, "<h1>Build report</h1>", _table((), report.rows())]
    parts += ["<h2>Segments</h2>", _table(("From", "To", "Runs on", "Size", "Why"), _segments(executor))]
    if inputs is not None:
        times = node_ms(executor, engine.model.signature.arrange(inputs))
        rows = _layers(engine, times, tensor_errors(engine, reference, inputs))
        about = "<p>On one call. The error is against the FP32 graph, and includes that of the layers before.</p>"
        parts += ["<h2>Layers</h2>", about, _table(("Node", "Op", "Precision", "Time", "Error"), rows)]
    if calibration and report.calibrator:
        rows = _histograms(calibration, report.calibrator)
        about = (
            "<p>The values that each tensor had, zeros aside, with counts on a log scale. The range kept is shaded.</p>"
        )
        parts += ["<h2>Calibration</h2>", about, _table(("Tensor", "Seen", "Kept", "Histogram"), rows)]
    return "\n".join(parts)


def _segments(executor: Executor) -> Iterator[Sequence[str]]:
    for plan, segment in executor.plan.all_segments():
        names = list(dict.fromkeys(filter(None, map(origin, segment.nodes)))) or [""]
        reasons = dict.fromkeys(filter(None, (plan.placements[node].why for node in segment.nodes)))
        yield names[0], names[-1], segment.where, counted(names, "node"), "; ".join(reasons)


def _layers(engine: Subject, times: Mapping[str, float], errors: Mapping[str, float]) -> Iterator[Sequence[str]]:
    """Every heavy layer, and any other node that takes a hundredth of the time."""
    precisions, total = layer_precisions(engine.graph), sum(times.values())
    nodes = {origin(node): node for node in engine.graph.all_nodes() if times.get(origin(node), 0) > total / 100}
    nodes |= {origin(node): node for node in precisions}
    for node in engine.graph.all_nodes():
        if nodes.get(name := origin(node)) is node:
            ms, error = times.get(name, 0), errors.get(name_of(node.outputs[0]))
            time = _Markup(f'<meter max="{max(times.values(), default=1)}" value="{ms}"></meter> {ms:.3f} ms')
            yield name, node.op_type, precisions.get(node, ""), time, "" if error is None else percent(error)


def _histograms(calibration: Calibration, calibrator: str) -> Iterator[Sequence[str]]:
    for name, kept in calibration.by(calibrator).items():
        (low, high), counts = calibration.ranges[name]["max"], calibration.histograms.get(name, ())
        heights = [count.bit_length() for count in counts]
        left, right = (len(counts) * (end - low) / (high - low or 1) for end in kept)
        top = max(heights, default=1)
        bars = "".join(f'<rect x="{x}" y="{top - y}" width=".9" height="{y}"/>' for x, y in enumerate(heights))
        shade = f'<rect class="kept" x="{left:.2f}" width="{right - left:.2f}" height="{top}"/>'
        chart = f'<svg role="img" viewBox="0 0 {len(counts)} {top}" preserveAspectRatio="none">{shade}{bars}</svg>'
        yield name, f"{low:.4g} to {high:.4g}", f"{kept[0]:.4g} to {kept[1]:.4g}", _Markup(chart if counts else "")


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        texts = (cell if isinstance(cell, _Markup) else escape(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    return "\n".join(["<table>", *[line("th", titles)] * bool(titles), *(line("td", row) for row in rows), "</table>"])
