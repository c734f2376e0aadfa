"""Fold a scale or a shift per channel into the layer before it. Batch norms and biases go this way."""

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.values import attributes, constant_of, is_float, made_by, operands, optional_operand, origin, shape_of
from graphkiln.rewrite.driver import only_use, rule


def _split_constant(node: Node) -> tuple[Value, np.ndarray] | None:
    """The operands of a float op that has one constant. For a subtraction, that must be the second."""
    x, y = operands(node)
    if constant_of(x) is not None and node.op_type != "Sub":
        x, y = y, x
    array = constant_of(y)
    return None if array is None or not is_float(x) else (x, array)


def _per_channel(array: np.ndarray, x: Value, axis: int) -> np.ndarray | None:
    """`array` as a vector, if it varies along that axis of `x` alone."""
    shape = shape_of(x)
    if not shape or array.ndim > len(shape) or not isinstance(channels := shape[axis], int):
        return None
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    fits = array.size == sizes[axis] and array.size in (1, channels)
    return np.broadcast_to(array.reshape(-1), channels) if fits else None


def _scaled(weights: Value | None, scale: np.ndarray) -> np.ndarray | None:
    """Shared weights stay as they are, since each user would need a copy."""
    array = constant_of(weights)
    if array is None or not only_use(weights):
        return None
    with np.errstate(all="ignore"):
        product = array * scale
    return product if np.isfinite(product).all() else None


@rule("Mul")
def scale_into_convolution(op: Builder, node: Node) -> Value | None:
    x, array = _split_constant(node) or (None, None)
    if x is None or array is None or not (conv := made_by(x, "Conv")) or not only_use(x):
        return None
    source, weights, bias = conv.inputs[0], operands(conv)[1], optional_operand(conv, 2)
    scale = _per_channel(array, x, 1)
    if scale is None or (product := _scaled(weights, scale.reshape(-1, *[1] * (len(x.shape or ()) - 1)))) is None:
        return None
    op.origin = origin(conv)
    return op.Conv(source, product, bias and op.Mul(bias, scale), **attributes(conv))


@rule("Add", "Sub")
def shift_into_convolution(op: Builder, node: Node) -> Value | None:
    x, array = _split_constant(node) or (None, None)
    if x is None or array is None or not (conv := made_by(x, "Conv", "ConvTranspose")) or not only_use(x):
        return None
    if (shift := _per_channel(array, x, 1)) is None:
        return None
    shift, bias = -shift if node.op_type == "Sub" else shift.copy(), optional_operand(conv, 2)
    op.origin = origin(conv)
    return op.emit(conv.op_type, [*conv.inputs[:2], op.Add(bias, shift) if bias else shift], attributes(conv))[0]


@rule("Mul")
def scale_into_matmul(op: Builder, node: Node) -> Value | None:
    """Also through a bias, as in a dense layer with a batch norm."""
    x, array = _split_constant(node) or (None, None)
    if x is None or array is None or not only_use(x) or (scale := _per_channel(array, x, -1)) is None:
        return None
    product, bias = (_split_constant(add) or (x, None)) if (add := made_by(x, "Add")) else (x, None)
    if not (matmul := made_by(product, "MatMul")) or not only_use(product):
        return None
    source, weights = operands(matmul)
    if len(shape_of(weights) or ()) != 2 or shape_of(product) != shape_of(x):
        return None
    if (scaled := _scaled(weights, scale)) is None:
        return None
    op.origin = origin(matmul)
    result = op.MatMul(source, scaled)
    return result if bias is None else op.Add(result, bias * scale)


RULES = (scale_into_convolution, shift_into_convolution, scale_into_matmul)
