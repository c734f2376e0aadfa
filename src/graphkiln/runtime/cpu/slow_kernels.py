"""Where ONNX Runtime has a slow kernel for work that is common on pictures, write the op another way."""

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.values import attributes, constant_of, dims_of, dtype_of, inverse, made_by, operands, shape_of
from graphkiln.rewrite.driver import apply_rules, rule
from graphkiln.rewrite.layout import merge_transposes
from graphkiln.runtime.cpu import parametric_relus
from graphkiln.runtime.cpu.narrow_convolutions import fill_lanes
from graphkiln.runtime.cpu.photographs import resize_by_lines

_SHORTEST_FAST_ROW = 16  # elements


def with_fast_kernels(graph: Graph) -> Graph:
    own = [_without_filling, _whole_rows, _softmax_across_planes]
    apply_rules(graph, [*own, *parametric_relus.RULES, fill_lanes, resize_by_lines, merge_transposes])
    return graph


@rule("Add", "Max", "Min", "Mul", "Sub", "Where")
def _without_filling(op: Builder, node: Node) -> Value | None:
    """Beside `x`, a scalar does for `zeros_like(x)`, which takes three nodes or more to make."""
    inputs = operands(node)
    for index, value in enumerate(inputs):
        number = constant_of(fill.inputs[0]) if (fill := made_by(value, "Expand")) else None
        shapes = [shape_of(other) for other in inputs if other is not value]
        if number is not None and not number.ndim and shape_of(value) is not None and shape_of(value) in shapes:
            return op.emit(node.op_type, [*inputs[:index], number, *inputs[index + 1 :]], attributes(node))[0]
    return None


def _has_short_rows(value: Value) -> bool:
    """Whether it is like a picture: many pixels, each of a few channels."""
    *outer, width, channels = (None, None, *(shape_of(value) or ()))
    is_narrow = isinstance(width, int) and width < _SHORTEST_FAST_ROW
    return len(outer) > 2 and not is_narrow and isinstance(channels, int) and 1 < channels < _SHORTEST_FAST_ROW


@rule("Add", "Div", "Mul", "Sub", "Where")
def _whole_rows(op: Builder, node: Node) -> Value | None:
    """A mean for each of three colours, or a weight for each column, would be broadcast three elements at a time.

    A whole row of them is not.
    """
    inputs = operands(node)
    pictures = next(filter(_has_short_rows, inputs), None)
    if pictures is None or made_by(pictures, "MatMul") or not any(map(_is_small_part, inputs)):
        return None

    def widened(value: Value) -> Value:
        if not _is_small_part(value):
            return value
        if both := made_by(value, "And"):
            return op.And(*map(widened, operands(both)))
        return op.Expand(value, op.Shape(pictures, start=-2))

    return op.emit(node.op_type, list(map(widened, inputs)))[0]


def _is_small_part(value: Value) -> bool:
    """Whether it is the same for each row of a picture, and varies by column or by channel, but not by both."""
    if both := made_by(value, "And"):
        return any(map(_is_small_part, operands(both)))
    shape = shape_of(value)
    height, width, channels = (1, 1, 1, *(shape or ()))[-3:]
    return shape is not None and height == 1 and (width == 1) != (channels == 1)


@rule("Softmax")
def _softmax_across_planes(op: Builder, node: Node) -> Value | None:
    """A few classes for each pixel would be taken one pixel at a time. With channels first, whole planes are."""
    x = node.inputs[0]
    if x is None or dtype_of(x) != np.float32 or attributes(node).get("axis", -1) != -1:
        return None
    pictures = operands(flat)[0] if (flat := made_by(x, "Reshape")) else x  # TensorFlow 1 lists the pixels first
    shape = shape_of(x) or ()
    if not _has_short_rows(x) and not (
        len(shape) == 2 and _has_short_rows(pictures) and shape[1] == dims_of(pictures)[-1]
    ):
        return None
    axis, order = int(len(shape) > 2), list(range(len(shape) - 1))
    order.insert(axis, len(order))
    attrs = {"axis": axis, "num_outputs": shape[-1]}
    planes = op.emit("Split", [op.Transpose(x, perm=order)], attrs, outputs=int(shape[-1]))
    highest = op.Max(*planes)
    powers = [op.Exp(op.Sub(plane, highest)) for plane in planes]
    total = op.Sum(*powers)
    return op.Transpose(op.Concat(*(op.Div(each, total) for each in powers), axis=axis), perm=inverse(order))
