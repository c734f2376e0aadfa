"""Findings of a model that still behaves as in training: live dropout, and rows that depend on each other."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.errors import InputError, counted
from graphkiln.ir import groups
from graphkiln.ir.lineage import result_of, upstream
from graphkiln.ir.values import operands, origin
from graphkiln.samples import Arrays
from graphkiln.verify.findings import Finding
from graphkiln.verify.subject import Subject, as_floats

EXPORT_FOR_INFERENCE = "Export the model with training=False, or give graphkiln its checkpoint, which it converts."

_THRESHOLDS = ("Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CARRYING = ("Add", "Cast", "Div", "Expand", "Mul", "Reshape", "Sub", "Transpose")
_ROUNDING = 1e-3  # of the largest element


def dropout_findings(subject: Subject, call: Arrays | None) -> list[Finding]:
    """A rate that comes from an input is the caller's to set, and other random nodes are there to sample."""
    noise = (node.outputs[0] for node in subject.graph if node.op_type in ("PhiloxUniform", "RandomUniform"))
    masks = {
        threshold.outputs[0]: product
        for value in noise
        for threshold in _readers(subject, value)
        if threshold.op_type in _THRESHOLDS and threshold.outputs[0] not in subject.data
        for product in _readers(subject, threshold.outputs[0])
        if product.op_type in ("Mul", "Where") and product.outputs[0] in subject.data
    }
    if masks and call is not None:
        masks = {mask: masks[mask] for mask, kept in subject.tap(list(masks))(call).items() if not kept.all()}
    if not masks:
        return []
    evidence = f"Dropout is live in {counted(masks, 'place')}, so the same input gets a different answer each time."
    return [Finding("dropout", origin(next(iter(masks.values()))), evidence, EXPORT_FOR_INFERENCE)]


def _readers(subject: Subject, value: Value) -> Iterator[Node]:
    """Past arithmetic that does not involve the inputs."""
    for node in dict.fromkeys(use.node for use in value.uses()):
        if node.op_type in _CARRYING and subject.data.isdisjoint(operands(node)):
            yield from _readers(subject, node.outputs[0])
        else:
            yield node


def row_findings(subject: Subject, first: Arrays, second: Arrays) -> list[Finding]:
    """Two batches of one size, which have only their first row in common."""
    size = max((len(array) for array in first.values() if array.ndim), default=0)
    try:
        before, after = map(subject.run, (first, second))
    except InputError:
        return []
    steady = [name for name in before if subject.outputs[name] not in subject.random]
    changes = {name: change for name in steady if (change := _moved(before[name], after[name], size))}
    if not changes:
        return []
    name, change = next(iter(changes.items()))
    values: Sequence[Value] = subject.numbers_behind([subject.outputs[name]])
    one, other = map(subject.tap(values), (first, second))
    value = next((value for value in values if _moved(one[value], other[value], size)), subject.outputs[name])
    # What spoils a row is often a statistic of the whole batch, and that is the node to name.
    earlier = (node.outputs[0] for node in upstream(subject.graph, [value]) if node.op_type in groups.REDUCTIONS)
    value = next((each for each in earlier if each in one and one[each].shape[:1] != (size,)), value)
    evidence = (
        f"A row of {name!r} moves by {change:.1%} of its largest value when only the other rows of the batch change. "
        "The change starts in this node."
    )
    mend = f"It is usually batch norm in training mode. {EXPORT_FOR_INFERENCE}"
    return [Finding("row-mixing", result_of(value), evidence, mend)]


def _moved(before: np.ndarray, after: np.ndarray, size: int) -> float:
    """By how much the first row did, where that is more than rounding."""
    if before.shape != after.shape or before.shape[:1] != (size,) or not before.size or before.dtype.kind in "biuO":
        return 0
    old, new = as_floats(before[0]), as_floats(after[0])
    with np.errstate(all="ignore"):
        change = float(np.abs(new - old).max() / np.abs([old, new]).max())
    return change if change > max(_ROUNDING, 20 * np.spacing(np.ones((), before.dtype)).item()) else 0
