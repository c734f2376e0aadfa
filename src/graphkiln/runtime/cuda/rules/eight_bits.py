"""Turn Q/DQ pairs into layers that multiply in 8 bits, and tensors that stay in 8 bits between them."""

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes, constant_of, dtype_of, made_by, operands, optional_operand
from graphkiln.rewrite.driver import only_use, rule
from graphkiln.runtime.cuda.geometry import fixed_shape, symmetric_scale
from graphkiln.runtime.cuda.kernels.types import is_floating, is_narrow_float
from graphkiln.runtime.cuda.rules.convolutions import with_bias


@rule("Conv", "MatMul")
def multiply_levels(op: Builder, node: Node) -> Value | None:
    first, second = (made_by(value, "DequantizeLinear") for value in node.inputs[:2])
    if not first or not second or (scale := symmetric_scale(first)) is None or symmetric_scale(second) is None:
        return None
    (x, *_), (weights, weight_scale, *_) = operands(first), operands(second)
    rank, shape = len(fixed_shape(weights)), fixed_shape(node.outputs[0])
    channels = 0 if node.op_type == "Conv" else rank - 1
    per_channel = not fixed_shape(weight_scale) or attributes(second).get("axis", 1) % rank == channels
    if scale.ndim or not per_channel or dtype_of(x) != dtype_of(weights) or min(rank, len(fixed_shape(x))) < 2:
        return None
    [total] = op.emit(node.op_type, [x, weights], attributes(node), types=[(np.dtype(np.float32), shape)])
    factor = op.reshape(op.Mul(weight_scale, scale), [-1] + [1] * (rank - 2 if node.op_type == "Conv" else 0))
    return with_bias(op, op.Mul(total, factor), optional_operand(node, 2))


@rule("QuantizeLinear")
def quantize_early(op: Builder, node: Node) -> Value | None:
    """Before whatever only moves or picks elements, so that the kernel that makes them stores 8 bits."""
    x, *scale_and_zero = operands(node)
    if (scale := symmetric_scale(node)) is None or scale.ndim or not (source := x.producer()) or source.domain:
        return None
    dtype, (first, *others) = dtype_of(node.outputs[0]), operands(source)

    def quantized(value: Value) -> Value:
        return op.emit("QuantizeLinear", [value, *scale_and_zero], types=[(dtype, fixed_shape(value))])[0]

    if source.op_type == "DequantizeLinear":
        return first if dtype_of(first) == dtype and np.array_equal(symmetric_scale(source), scale) else None  # type: ignore[arg-type]
    if not only_use(x) or any(
        constant_of(each) is not None for each in (first, *others * (source.op_type == "Concat"))
    ):
        return None
    if source.op_type == "Cast":
        return quantized(first) if is_narrow_float(dtype_of(first)) else None
    if source.op_type == "Concat":
        inputs = list(map(quantized, operands(source)))
    elif source.op_type in (*groups.RESHAPES, "MaxPool", "Transpose"):
        inputs = [quantized(first), *others]
    else:
        return None
    return op.emit(source.op_type, inputs, attributes(source), types=[(dtype, fixed_shape(x))])[0]


@rule("QuantizeLinear")
def quantize(op: Builder, node: Node) -> Value | None:
    """What is left of a symmetric one has the scale 1, so that siblings can share it."""
    x, dtype = op.cast(operands(node)[0], np.float32), dtype_of(node.outputs[0])
    if (scale := symmetric_scale(node)) is not None:
        if not scale.ndim and scale == 1:
            return None
        factor = op.Reciprocal(_along_axis(op, node, 1))
        if not scale.ndim and _absorbs_a_factor(x):
            return op.QuantizeLinear(_scaled(op, x, factor), np.float32(1), np.zeros((), dtype))
        # With an axis, it is loaded and not written into the source. Layers of one shape then share their kernels.
        factor = op.reshape(factor, [1]) if fixed_shape(x) and not scale.ndim else factor
        return op.QuantizeLinear(op.Mul(x, factor), np.float32(1), np.zeros((), dtype))
    levels = op.Div(x, _along_axis(op, node, 1))
    if is_floating(dtype):
        return op.QuantizeLinear(levels, np.float32(1), np.zeros((), dtype))
    levels = op.Add(op.Round(levels), _along_axis(op, node, 2))
    return op.cast(op.Clip(levels, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _absorbs_a_factor(x: Value) -> bool:
    """Whether its constants can take a positive one. In 8 bits, a layer's tail can cost as much as its sums."""
    if constant_of(x) is not None:
        return True
    if node := made_by(x, "DequantizeLinear"):
        return (scale := symmetric_scale(node)) is not None and not scale.ndim
    if not (node := made_by(x, "Add", "LeakyRelu", "Mul", "Relu")) or not only_use(x):
        return False
    if node.op_type == "Mul":
        return constant_of(node.inputs[1]) is not None
    return all(map(_absorbs_a_factor, operands(node)))


def _scaled(op: Builder, x: Value, factor: Value) -> Value:
    if constant_of(x) is not None or not (node := x.producer()):
        return op.Mul(x, factor)
    taking = [1] if node.op_type in ("DequantizeLinear", "Mul") else [0, 1]
    inputs = [_scaled(op, each, factor) if index in taking else each for index, each in enumerate(operands(node))]
    return op.emit(node.op_type, inputs, attributes(node), types=[(dtype_of(x), fixed_shape(x))])[0]


@rule("DequantizeLinear")
def dequantize(op: Builder, node: Node) -> Value | None:
    """A symmetric one stays, for the kernels that read its result to do as they load."""
    x, scale = operands(node)[0], symmetric_scale(node)
    if scale is not None and not scale.ndim and constant_of(x) is None:
        return None
    levels = op.Sub(op.cast(x, np.float32), _along_axis(op, node, 2))
    return op.cast(op.Mul(levels, _along_axis(op, node, 1)), dtype_of(node.outputs[0]))


def _along_axis(op: Builder, node: Node, index: int) -> Value:
    """The scale or the zero point, as floats that broadcast."""
    value = op.cast(optional_operand(node, index) or op.constant(0), np.float32)
    if not fixed_shape(value):
        return value
    rank = len(fixed_shape(node.outputs[0]))
    return op.reshape(value, [-1] + [1] * (rank - 1 - attributes(node).get("axis", 1) % rank))


RULES = (multiply_levels, quantize_early)
EXPANSIONS = (quantize, dequantize)
