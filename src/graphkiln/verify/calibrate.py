"""Run samples through the FP32 graph on the CPU, and record the range of each tensor that may be held in 8 bits."""

from collections.abc import Iterable, Mapping

from onnx_ir import Value

from graphkiln.ir.lineage import name_of
from graphkiln.ir.values import is_float
from graphkiln.precision import Calibration
from graphkiln.precision.histogram import CALIBRATORS, Histogram
from graphkiln.precision.quantize import Range, tensors_to_calibrate
from graphkiln.samples import Batch
from graphkiln.verify.subject import Subject


def calibrate(subject: Subject, batches: Iterable[Batch], stated: Mapping[str, Range], digest: str) -> Calibration:
    """One batch is in memory at a time. A range that the model states is kept."""
    wanted = (tensors_to_calibrate(subject.graph) | set(map(name_of, subject.graph.inputs))) - stated.keys()
    values: dict[str, Value] = {}
    for value in (*subject.graph.inputs, *(value for node in subject.graph for value in node.outputs)):
        if name_of(value) in wanted and is_float(value):
            values.setdefault(name_of(value), value)
    histograms, count, tap = {name: Histogram() for name in values}, 0, None
    for batch in batches:
        tap = tap or subject.tap(list(values.values()))
        tensors = tap(batch.inputs)
        for name, value in values.items():
            histograms[name].add(tensors[value])
        count += len(batch.numbers)
    histograms = {name: each for name, each in histograms.items() if each.is_usable}
    ranges = {name: {by: _short(find(each)) for by, find in CALIBRATORS.items()} for name, each in histograms.items()}
    ranges |= {name: {"max": bounds} for name, bounds in stated.items()}
    return Calibration(digest, count, ranges, {name: each.sketch() for name, each in histograms.items()})


def _short(bounds: Range) -> Range:
    return float(f"{bounds[0]:.6g}"), float(f"{bounds[1]:.6g}")
