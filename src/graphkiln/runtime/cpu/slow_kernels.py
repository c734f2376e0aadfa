"""Where ONNX Runtime has a slow kernel for work that is common on pictures, write the op another way."""

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.values import constant_of, dtype_of, made_by, operands, shape_of
from graphkiln.rewrite.driver import apply_rules, rule

_SHORTEST_FAST_ROW = 16  # elements


def with_fast_kernels(graph: Graph) -> Graph:
    apply_rules(graph, [_whole_rows, _parametric_relu])
    return graph


@rule("Add", "Div", "Mul", "Sub")
def _whole_rows(op: Builder, node: Node) -> Value | None:
    """A mean for each of three colours would be broadcast three elements at a time. A whole row of them is not."""
    pictures, colours = operands(node)[0], constant_of(operands(node)[1])
    *outer, width, channels = (None, None, *(shape_of(pictures) or ()))
    if colours is None or len(outer) < 3 or not isinstance(width, int) or made_by(pictures, "MatMul"):
        return None
    if colours.shape[-1:] != (channels,) or not 1 < colours.size == channels < _SHORTEST_FAST_ROW <= width:
        return None
    return op.emit(node.op_type, [pictures, np.tile(colours, (width, 1))])[0]


@rule("Where")
def _parametric_relu(op: Builder, node: Node) -> Value | None:
    """`where(x > 0, x, x * slope)`. Where, like PRelu, tests one element at a time."""
    condition, x, negative = operands(node)
    test, product = made_by(condition, "Greater"), made_by(negative, "Mul")
    if test is None or product is None or test.inputs[0] is not x or x not in product.inputs:
        return None
    zero, slope = constant_of(test.inputs[1]), constant_of(product.inputs[product.inputs[0] is x])
    if dtype_of(x) != np.float32 or zero is None or zero.any() or slope is None or not np.isfinite(slope).all():
        return None
    return op.Add(op.Relu(x), op.Mul(op.Min(x, zero), slope))
