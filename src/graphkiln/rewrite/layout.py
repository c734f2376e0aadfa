"""Remove the transposes between TensorFlow's channels-last layout and ONNX's.

Each convolution and pool is lowered between two transposes. These rules move the second one down the graph, past
every op that can work in either layout, until it meets the next first one and the two cancel.
"""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes, constant_of, inverse, made_by, operands, optional_operand, shape_of
from graphkiln.rewrite.driver import rule


def _to_channels_last(value: Value | None) -> list[int] | None:
    """The permutation, if `value` is a channels-first tensor turned channels-last."""
    transpose = made_by(value, "Transpose")
    order = list(attributes(transpose)["perm"]) if transpose else []
    return order if len(order) > 2 and order == [0, *range(2, len(order)), 1] else None


def _channels_first(op: Builder, value: Value, order: Sequence[int]) -> Value:
    if _to_channels_last(value) == order:
        return operands(value.producer())[0]  # type: ignore[arg-type]
    shape = shape_of(value)
    if not shape:
        return value
    padded = op.Unsqueeze(value, list(range(len(order) - len(shape)))) if len(shape) < len(order) else value
    return op.Transpose(padded, perm=inverse(order))


def _shared_order(values: Sequence[Value]) -> list[int] | None:
    order = next(filter(None, map(_to_channels_last, values)), None)
    shapes = [shape_of(value) for value in values]
    if order and order == inverse(order):
        # At rank 3, a transpose that is put on another operand would be sunk in its turn, without end.
        others = (value for value in values if _to_channels_last(value) != order and constant_of(value) is None)
        if any(map(shape_of, others)):
            return None
    return order if order and all(shape is not None and len(shape) <= len(order) for shape in shapes) else None


def _constant_axes(node: Node, index: int, order: Sequence[int]) -> list[int] | None:
    """The axes in an operand, as they are numbered before the transpose."""
    axes = constant_of(optional_operand(node, index))
    return None if axes is None or not axes.size else [order[axis] for axis in axes.tolist()]


@rule("Transpose")
def merge_transposes(op: Builder, node: Node) -> Value | None:
    if not (inner := made_by(node.inputs[0], "Transpose")):
        return None
    first = attributes(inner)["perm"]
    return op.Transpose(inner.inputs[0], perm=[first[axis] for axis in attributes(node)["perm"]])


@rule(*groups.ELEMENTWISE - {"Identity"})
def sink_past_elementwise(op: Builder, node: Node) -> Value | None:
    if not (order := _shared_order(operands(node))):
        return None
    inputs = [value and _channels_first(op, value, order) for value in node.inputs]
    return op.Transpose(op.emit(node.op_type, inputs, attributes(node))[0], perm=order)


@rule("Concat")
def sink_past_concat(op: Builder, node: Node) -> Value | None:
    if not (order := _shared_order(operands(node))):
        return None
    parts = [_channels_first(op, value, order) for value in operands(node)]
    return op.Transpose(op.Concat(*parts, axis=order[attributes(node)["axis"]]), perm=order)


@rule("Split")
def sink_past_split(op: Builder, node: Node) -> Sequence[Value] | None:
    x, *rest = operands(node)
    if not (order := _to_channels_last(x)):
        return None
    attrs = attributes(node) | {"axis": order[attributes(node).get("axis", 0)]}
    parts = op.emit("Split", [_channels_first(op, x, order), *rest], attrs, outputs=len(node.outputs))
    return [op.Transpose(part, perm=order) for part in parts]


@rule("Slice")
def sink_past_slice(op: Builder, node: Node) -> Value | None:
    x, starts, ends = operands(node)[:3]
    if not (order := _to_channels_last(x)) or (axes := _constant_axes(node, 3, order)) is None:
        return None
    steps = optional_operand(node, 4)
    return op.Transpose(op.Slice(_channels_first(op, x, order), starts, ends, np.array(axes), steps), perm=order)


@rule("Pad")
def sink_past_pad(op: Builder, node: Node) -> Value | None:
    x, pads = operands(node)[:2]
    if not (order := _to_channels_last(x)) or optional_operand(node, 3):
        return None
    back = inverse(order)
    pads = op.Gather(pads, np.array(back + [len(order) + axis for axis in back]))
    padded = op.Pad(_channels_first(op, x, order), pads, optional_operand(node, 2), **attributes(node))
    return op.Transpose(padded, perm=order)


@rule(*groups.REDUCTIONS)
def sink_past_reduction(op: Builder, node: Node) -> Value | None:
    x = operands(node)[0]
    if not (order := _to_channels_last(x)) or (axes := _constant_axes(node, 1, order)) is None:
        return None
    reduced = op.emit(node.op_type, [_channels_first(op, x, order), axes], attributes(node))[0]
    kept = order if attributes(node).get("keepdims", 1) else [axis for axis in order if axis not in axes]
    return op.Transpose(reduced, perm=[sorted(kept).index(axis) for axis in kept]) if kept else reduced


@rule("Shape")
def read_shape_before_transpose(op: Builder, node: Node) -> Value | None:
    if not (transpose := made_by(node.inputs[0], "Transpose")):
        return None
    attrs = attributes(node)
    order = attributes(transpose)["perm"][attrs.get("start") : attrs.get("end")]
    return op.Gather(op.Shape(transpose.inputs[0]), np.array(order, np.int64))


RULES = (
    merge_transposes,
    sink_past_elementwise,
    sink_past_concat,
    sink_past_split,
    sink_past_slice,
    sink_past_pad,
    sink_past_reduction,
    read_shape_before_transpose,
)
