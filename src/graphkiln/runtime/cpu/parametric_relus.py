"""Write each spelling of a parametric ReLU in the ops that ONNX Runtime does best.

Its Where and its PRelu test one element at a time. Between convolutions, any op but Relu, Add and a Mul by channel
also costs two changes of layout.
"""

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.values import constant_of, dtype_of, made_by, operands, shape_of
from graphkiln.rewrite.driver import only_use, rule


@rule("Where")
def as_a_choice(op: Builder, node: Node) -> Value | None:
    """`where(x > 0, x, x * slope)`"""
    condition, x, negative = operands(node)
    test, product = made_by(condition, "Greater"), made_by(negative, "Mul")
    if test is None or product is None or test.inputs[0] is not x or x not in product.inputs:
        return None
    factor = operands(product)[product.inputs[0] is x]
    row = made_by(factor, "Expand")  # as the rule for short rows leaves it
    zero, slope = constant_of(test.inputs[1]), constant_of(row.inputs[0] if row else factor)
    if dtype_of(x) != np.float32 or zero is None or zero.any() or slope is None or not np.isfinite(slope).all():
        return None
    blocked = _by_channel(op, x, slope) if shape_of(node.outputs[0]) == shape_of(x) else None
    return blocked or op.Add(op.Relu(x), op.Mul(op.Min(x, zero), factor))


@rule("Add")
def as_a_sum(op: Builder, node: Node) -> Value | None:
    """`relu(x) + slope * (x - abs(x)) * 0.5`, or Keras's `relu(x) + -slope * relu(-x)`

    The first gives infinity for infinity here, as the second does. In TensorFlow, its difference makes a NaN of it.
    """
    positive, rest = operands(node)
    if not (relu := made_by(positive, "Relu")) or dtype_of(x := operands(relu)[0]) != np.float32:
        return None
    slope = np.ones((), np.float32)
    while only_use(rest) and (product := made_by(rest, "Mul")):
        rest, factor = sorted(operands(product), key=lambda value: constant_of(value) is not None)
        if (known := constant_of(factor)) is None:
            return None
        slope = slope * known
    if _applied(rest, "Sub", 0) is x and _applied(_applied(rest, "Sub", 1), "Abs") is x:
        return _by_channel(op, x, 2 * slope)
    return _by_channel(op, x, -slope) if _applied(_applied(rest, "Relu"), "Neg") is x else None


def _applied(value: Value | None, op_type: str, index: int = 0) -> Value | None:
    """What that op made `value` from, if it did."""
    return node.inputs[index] if (node := made_by(value, op_type)) else None


def _by_channel(op: Builder, x: Value, slope: np.ndarray) -> Value | None:
    shape = shape_of(x) or ()
    if (
        len(shape) != 4
        or slope.shape[-3:] != (shape[1], 1, 1)
        or slope.size != shape[1]
        or not np.isfinite(slope).all()
    ):
        return None
    return op.Add(op.Relu(x), op.Mul(op.Relu(op.Mul(x, -np.ones_like(slope))), -slope))


RULES = (as_a_choice, as_a_sum)
