"""Findings that show in a model's answers: they never change, or are not numbers."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import groups
from graphkiln.ir.lineage import downstream, result_of, source_of, upstream, with_bodies
from graphkiln.ir.values import HOST, constant_of, dtype_of, is_float, operands, origin
from graphkiln.samples import Arrays
from graphkiln.samples.probes import RARE_SPANS, USUAL_SPANS
from graphkiln.samples.stream import row_inputs
from graphkiln.verify.findings import Finding
from graphkiln.verify.subject import Subject, answered, are_alike, as_floats

# A healthy model may come to the same decision for every probe: one class, or no detections.
_DECISIONS = frozenset(
    "ArgMax ArgMin Ceil Clip Equal Floor Greater GreaterOrEqual HardSigmoid If IsInf IsNaN Less LessOrEqual Loop Max "
    "Min NonMaxSuppression Relu Round Sign TopK".split()
)
_DECODERS = frozenset("AudioSpectrogram Complex ComplexParts DecodeImage DecodeWav Fourier Mfcc ParseExample".split())
_SQUASHING = ("Reciprocal", "Sigmoid", "Softmax", "Tanh")
_FEWEST_PROBES = 3


class _Watch:
    """What a run of calls has shown of one output."""

    def __init__(self) -> None:
        self.first: np.ndarray | None = None
        self.varies = self.was_finite = self.was_number = False

    def see(self, array: np.ndarray) -> None:
        self.first = array if self.first is None else self.first
        self.varies |= not are_alike(array, self.first)
        self.was_finite |= _is_finite(array)
        self.was_number |= _is_finite(array) or not np.isnan(as_floats(array)).all()


def probed_findings(subject: Subject) -> list[Finding]:
    """Stops as soon as each output has varied and been finite, which for a healthy model takes two probes."""
    if subject.is_stateful:  # its inputs may show only in later calls
        return []
    graph, outputs = subject.graph, subject.outputs
    if graph.inputs and outputs and downstream(graph, graph.inputs, through_shapes=True).isdisjoint(graph.outputs):
        name, value = next(iter(outputs.items()))
        evidence = f"No path leads from the inputs to {name!r} or to any other output."
        mend = "Export the model again with its real input in the signature, or name the right nodes with --inputs."
        return [Finding("constant", origin_of(value) or name, evidence, mend, certain=True)]

    undecided = _undecided(subject)
    watches, calls = {name: _Watch() for name in outputs}, []
    # A picture's range is one of a few. A table's columns may be in any units.
    is_picture = any(len(spec.shape or ()) == 4 for spec in subject.specs.values())
    spans = (*USUAL_SPANS, *USUAL_SPANS[:3], *(() if is_picture else RARE_SPANS))
    for call, answers in answered(subject.run, subject.probes(spans)):
        calls.append(call)
        for name, watch in watches.items():
            watch.see(answers[name])
        if all(each.was_finite and (each.varies or outputs[name] not in undecided) for name, each in watches.items()):
            return []
    if len(calls) < _FEWEST_PROBES or _needs_more_rows(subject, calls):
        return []
    where = f"all {len(calls)} probes, which span several ranges"
    if never := [name for name, watch in watches.items() if not watch.was_finite]:
        floats = (watch for name, watch in watches.items() if is_float(outputs[name]))
        return [non_finite(subject, never[0], calls[1], where, certain=not any(each.was_number for each in floats))]
    name = next(name for name, watch in watches.items() if not watch.varies and outputs[name] in undecided)
    return [constant(subject, name, calls[:2], where, certain=not any(each.varies for each in watches.values()))]


def _needs_more_rows(subject: Subject, calls: Sequence[Arrays]) -> bool:
    """A model that compares the rows of a batch, as by their mean, has nothing to say of one alone."""
    rows = row_inputs(subject.specs, calls[0])
    orders = (calls[:3], [*calls[1:3], calls[0]])
    batches = (calls[0] | {key: np.concatenate([call[key] for call in order]) for key in rows} for order in orders)
    given = [answers.values() for _, answers in answered(subject.run, batches)]
    return len(given) == 2 and all(_is_finite(a) and not are_alike(a, b) for a, b in zip(*given, strict=True))


def sampled_findings(subject: Subject, calls: Sequence[Arrays], answers: Sequence[Arrays]) -> list[Finding]:
    """`calls` are single samples that differ."""
    for (call, given), name in itertools.product(zip(calls, answers, strict=True), subject.outputs):
        if not _is_finite(given[name]):
            return [non_finite(subject, name, call, "a sample", certain=False)]
    undecided = _undecided(subject)
    for name, value in subject.outputs.items():
        first, *others = (given[name] for given in answers)
        if len(calls) < _FEWEST_PROBES or not is_float(value) or not all(are_alike(each, first) for each in others):
            continue
        if value in undecided or (value in subject.data and not first.any() and _should_show_something(calls)):
            return [constant(subject, name, calls[:2], f"all {len(calls)} samples that were tried", certain=False)]
    return []


def non_finite(subject: Subject, name: str, call: Arrays, where: str, *, certain: bool) -> Finding:
    output = subject.outputs[name]
    if bad := [key for key, array in call.items() if not _is_finite(array)]:
        return Finding("non-finite", bad[0], f"Input {bad[0]!r} holds NaN or infinity in {where}.", "Mend the samples.")
    tensors = subject.tap([*subject.numbers_behind([output]), output])(call)
    # A mask of infinities is sound until it turns into NaN.
    has_nan = np.isnan(as_floats(tensors[output])).any()
    spoilt = (value for value, array in tensors.items() if not _is_finite(array, allows_infinity=bool(has_nan)))
    value = next(spoilt, output)
    node = value.producer()
    weights = (array for each in (operands(node) if node else ()) if (array := constant_of(each)) is not None)
    if all(map(_is_finite, weights)):
        cause, mend = "It starts in this node.", "Look there for a division by zero, an overflow, or a negative root."
    else:
        cause, mend = "This node's weights hold it.", "Training diverged, so export an earlier checkpoint."
    evidence = f"Output {name!r} holds {'NaN' if has_nan else 'infinity'} for {where}. {cause}"
    return Finding("non-finite", origin_of(value) or name, evidence, mend, certain)


def constant(subject: Subject, name: str, calls: Sequence[Arrays], where: str, *, certain: bool) -> Finding:
    output = subject.outputs[name]
    first, second = map(subject.tap([*subject.graph.inputs, *subject.numbers_behind([output])]), calls)
    varying = {value for value in first if not are_alike(first[value], second[value])}
    nodes = upstream(subject.graph, [output])
    last = next((node for node in reversed(nodes) if not varying.isdisjoint(node.inputs)), nodes[0])
    same = f"Output {name!r} is the same for {where}."
    if last.op_type in _SQUASHING:
        return saturated(nodes, first, last, same, certain=certain)
    mend = "See that the weights were restored before the export, and that the inputs are scaled as in training."
    if first[output].any():
        return Finding("constant", origin(last), f"{same} The inputs make no difference from here on.", mend, certain)
    evidence = f"Output {name!r} is zero for {where}. The inputs make no difference from here on."
    return Finding("all-zero", origin(last), evidence, mend, certain)


def saturated(
    nodes: Iterable[Node], tensors: dict[Value, np.ndarray], last: Node, shown: str, certain: bool
) -> Finding:
    """Names the first node that magnifies its input about as much as any does."""
    sizes = {value: np.sqrt(np.mean(as_floats(array) ** 2)) for value, array in tensors.items() if array.size}
    gains = {}
    for node in nodes:
        if (before := max(sizes.get(value, 0) for value in operands(node))) and node.outputs[0] in sizes:
            gains[node] = max(sizes[node.outputs[0]] / before, 1)
    node = next((node for node, gain in gains.items() if gain**2 >= max(gains.values())), last)
    reached = max(sizes.get(value, 0) for value in operands(last))
    evidence = (
        f"{shown} Values grow {gains.get(node, 1):,.0f}-fold in this node, and are about {reached:,.0f} when they "
        f"reach {origin(last)!r}, which they saturate."
    )
    mend = "See that batch norm's moving statistics were saved, and that the inputs are scaled as in training."
    return Finding("saturated", result_of(node.outputs[0]), evidence, mend, certain)


def origin_of(value: Value) -> str:
    return result_of(source_of(value))


def _undecided(subject: Subject) -> set[Value]:
    """The values that any change of the inputs should change."""
    decided: set[Value] = set()
    unknown_words: set[Value] = set()  # a table has one answer for all that it lacks
    for node in subject.graph:
        if subject.data.isdisjoint(node.inputs):
            continue
        if not unknown_words.isdisjoint(node.inputs) or any(map(_looks_up, with_bodies(node))):
            unknown_words.update(node.outputs)
        elif node.op_type not in groups.HEAVY and (_decides(node) or not decided.isdisjoint(node.inputs)):
            decided.update(node.outputs)
    return subject.data - decided - unknown_words


def _looks_up(node: Node) -> bool:
    return node.domain == HOST and node.op_type not in _DECODERS and not node.op_type.startswith(("Assert", "List"))


def _decides(node: Node) -> bool:
    rounds = node.op_type == "Cast" and dtype_of(node.outputs[0]).kind in "biu"
    return rounds or node.op_type in _DECISIONS


def _should_show_something(calls: Sequence[Arrays]) -> bool:
    """Whether they are enough pictures, and no white noise, that a detector ought to find something in one."""
    pictures = [array.astype(np.float32) for call in calls for array in call.values() if array.ndim == 4]
    smooth = [each for each in pictures if min(each.shape[1:3]) > 8 and np.diff(each, axis=2).var() < each.var()]
    return len(smooth) >= 16


def _is_finite(array: np.ndarray, *, allows_infinity: bool = False) -> bool:
    if array.dtype.kind in "biuO":
        return True
    return not np.isnan(as_floats(array)).any() if allows_infinity else bool(np.isfinite(as_floats(array)).all())
