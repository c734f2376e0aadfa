"""Judge each output by the measures that suit it."""

from collections.abc import Collection
from enum import Enum, auto

import numpy as np
from onnx_ir import Value

from graphkiln.ir import Model, groups
from graphkiln.ir.lineage import downstream, source_of, upstream, with_bodies
from graphkiln.ir.values import dtype_of, is_float, made_by, operands
from graphkiln.precision import EIGHT_BIT
from graphkiln.samples import Arrays
from graphkiln.signature import shape_text
from graphkiln.verify.detections import Detections
from graphkiln.verify.measures import ERROR_LIMITS, Accuracy, Classes, Errors, Measure, Share, Thresholds

_MOVES = ("Identity", *groups.RESHAPES)
_LENIENCE = 10  # for scores: softmax magnifies an error, and what counts is which class wins


class Kind(Enum):
    NUMBERS = auto()
    PERHAPS_LOGITS = auto()
    """A dense layer's rows, which may as well be embeddings."""
    LOGITS = auto()
    PROBABILITIES = auto()
    CHOICES = auto()
    """Integers or strings that follow from floats, as a top class does."""
    EXACT = auto()
    DETECTIONS = auto()


def output_kinds(model: Model) -> dict[str, Kind]:
    graph, outputs = model.graph, dict(zip(model.signature.outputs, model.graph.outputs, strict=True))
    suppressing = (node for node in graph if any("NonMaxSuppression" in each.op_type for each in with_bodies(node)))
    detected = downstream(graph, (value for node in suppressing for value in node.outputs), through_shapes=True)
    detected &= set(graph.outputs) if _boxes(model, [name for name in outputs if outputs[name] in detected]) else set()
    return {
        name: Kind.DETECTIONS if value in detected else _kind(model, name, value) for name, value in outputs.items()
    }


def _kind(model: Model, name: str, output: Value) -> Kind:
    value, shape = source_of(output, _MOVES), model.signature.outputs[name].shape
    if not is_float(value) and dtype_of(value).kind != "c":
        if (cast := made_by(value, "Cast")) and is_float(operands(cast)[0]) and dtype_of(value).kind != "b":
            return Kind.NUMBERS
        floats = (each for node in upstream(model.graph, [value]) for each in operands(node) if is_float(each))
        return Kind.CHOICES if any(floats) else Kind.EXACT
    if made_by(value, "Softmax"):
        return Kind.PROBABILITIES
    is_scored = any(use.node.op_type in ("ArgMax", "Softmax") for use in value.uses())
    if (shape or ())[-1:] != (1,) and (is_scored or made_by(value, "LogSoftmax") or "logit" in name.lower()):
        return Kind.LOGITS
    is_dense = len(shape or ()) == 2 and made_by(source_of(value, ("Add",)), *groups.HEAVY)
    return Kind.PERHAPS_LOGITS if is_dense else Kind.NUMBERS


def _boxes(model: Model, names: Collection[str]) -> str | None:
    """The output whose rows start with four corners."""
    specs = {name: spec for name in names if len((spec := model.signature.outputs[name]).shape or ()) > 1}
    widths = {name: (spec.shape or ())[-1] for name, spec in specs.items() if spec.dtype.kind == "f"}
    return next((name for width in (4, 5, 6) for name in widths if widths[name] == width), None)


class Comparison:
    def __init__(self, model: Model, kinds: dict[str, Kind]) -> None:
        self._kinds = {name: kind for name, kind in kinds.items() if kind != Kind.DETECTIONS}
        detected = [name for name in kinds if name not in self._kinds]
        boxes = _boxes(model, detected)
        self._detections = Detections(boxes, detected) if boxes else None
        self._errors = {name: Errors() for name in kinds}
        self._equal = {name: Share() for name in kinds}
        self._accuracy = {name: Accuracy() for name in kinds}
        self._classes = {name: Classes(are_probabilities=kind == Kind.PROBABILITIES) for name, kind in kinds.items()}
        self._misfits: dict[str, Measure] = {}

    def add(self, got: Arrays, want: Arrays, rows: int, labels: np.ndarray | None = None) -> None:
        if self._detections:
            self._detections.add(got, want)
        for name, kind in self._kinds.items():
            ours, theirs = got[name], want[name]
            if ours.shape != theirs.shape and kind == Kind.CHOICES:
                self._equal[name].add(np.zeros(max(ours.size, theirs.size), bool))
            elif ours.shape != theirs.shape:
                fault = f"its shape is {shape_text(ours.shape)}, and the reference's is {shape_text(theirs.shape)}"
                self._misfits[name] = Measure(name, fault, None, 0)
                continue
            elif kind in (Kind.CHOICES, Kind.EXACT):
                self._equal[name].add(np.asarray(ours == theirs))
            else:
                self._errors[name].add(ours, theirs, rows)
                if kind != Kind.NUMBERS:
                    self._classes[name].add(ours, theirs)
            has_classes = kind not in (Kind.EXACT, Kind.NUMBERS) and ours.dtype.kind != "O"
            if labels is not None and has_classes and ours.shape == theirs.shape:
                self._accuracy[name].add(ours, theirs, labels)

    def measures(self, thresholds: Thresholds, precision: str, *, on_probes: bool, are_few: bool) -> list[Measure]:
        """A network has no firm answer for a probe, so near-ties among those do not count.

        Where the samples `are_few`, agreement may be luck, so 8-bit scores are held to the limit of any other number.
        """
        is_exact = precision == "fp32"
        limit = ERROR_LIMITS[precision] if thresholds.max_error is None else thresholds.max_error
        is_strict = is_exact or thresholds.max_error is not None or (are_few and precision in EIGHT_BIT)
        lenient = limit if is_strict else _LENIENCE * limit
        confident, agreement = thresholds.min_confident_agreement, thresholds.min_agreement
        has_scores = not {Kind.LOGITS, Kind.PROBABILITIES}.isdisjoint(self._kinds.values())
        found = list(self._misfits.values())
        if self._detections:
            found += self._detections.measures(confident if is_exact else agreement, lenient)
        for name, kind in self._kinds.items():
            accuracy = self._accuracy[name].measures(name, thresholds.max_accuracy_loss)
            is_classifier = kind in (Kind.LOGITS, Kind.PROBABILITIES) or (kind == Kind.PERHAPS_LOGITS and accuracy)
            if kind == Kind.EXACT:
                found += self._equal[name].measures(name, "equal values", 1)
            elif kind == Kind.CHOICES and not (on_probes and has_scores and not is_exact):
                least = agreement if has_scores or (on_probes and not is_exact) else confident
                found += self._equal[name].measures(name, "equal values", least)
            elif kind != Kind.CHOICES:
                by_error = not is_classifier or is_exact
                found += self._errors[name].measures(name, limit if by_error else lenient, each_sample=by_error)
                if is_classifier or precision in EIGHT_BIT:
                    classes = self._classes[name]
                    found += classes.confident.measures(name, "top-1 agreement where confident", confident)
                    found += [] if on_probes else classes.all.measures(name, "top-1 agreement", agreement)
            found += accuracy
        return found
