"""The gradient ops that saliency maps, force fields and the like leave in inference graphs."""

from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.ir.values import dtype_of, rank_of
from graphkiln.ops.activations import SELU_FLOOR, SELU_SCALE
from graphkiln.ops.operands import known_int, size_along
from graphkiln.ops.registry import Op, lowers


@lowers("ReluGrad")
def relu(op: Op, gradient: Value, x: Value) -> Value:
    return op.Mul(gradient, op.cast(op.Greater(x, 0), dtype_of(x)))


@lowers("Relu6Grad")
def relu6(op: Op, gradient: Value, x: Value) -> Value:
    return op.Mul(gradient, op.cast(op.And(op.Greater(x, 0), op.Less(x, 6)), dtype_of(x)))


@lowers("LeakyReluGrad")
def leaky_relu(op: Op, gradient: Value, x: Value, *, alpha: float = 0.2) -> Value:
    return op.Where(op.Greater(x, 0), gradient, op.Mul(gradient, alpha))


@lowers("EluGrad")
def elu(op: Op, gradient: Value, y: Value) -> Value:
    return op.Where(op.Less(y, 0), op.Mul(op.Add(y, 1), gradient), gradient)


@lowers("SeluGrad")
def selu(op: Op, gradient: Value, y: Value) -> Value:
    return op.Mul(gradient, op.Where(op.Less(y, 0), op.Add(y, SELU_FLOOR), SELU_SCALE))


@lowers("SoftplusGrad")
def softplus(op: Op, gradient: Value, x: Value) -> Value:
    return op.Div(gradient, op.Add(op.Exp(op.Neg(x)), 1))


@lowers("SoftsignGrad")
def softsign(op: Op, gradient: Value, x: Value) -> Value:
    root = op.Add(op.Abs(x), 1)
    return op.Div(gradient, op.Mul(root, root))


@lowers("SigmoidGrad")
def sigmoid(op: Op, y: Value, gradient: Value) -> Value:
    return op.Mul(op.Mul(gradient, y), op.Sub(1, y))


@lowers("TanhGrad")
def tanh(op: Op, y: Value, gradient: Value) -> Value:
    return op.Mul(gradient, op.Sub(1, op.Mul(y, y)))


@lowers("SqrtGrad")
def sqrt(op: Op, y: Value, gradient: Value) -> Value:
    return op.Div(op.Mul(gradient, 0.5), y)


@lowers("RsqrtGrad")
def rsqrt(op: Op, y: Value, gradient: Value) -> Value:
    return op.Mul(op.Mul(op.Mul(gradient, y), op.Mul(y, y)), -0.5)


@lowers("InvGrad", "ReciprocalGrad")
def reciprocal(op: Op, y: Value, gradient: Value) -> Value:
    return op.Mul(op.Neg(gradient), op.Mul(y, y))


@lowers("BiasAddGrad")
def bias(op: Op, gradient: Value, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Value:
    channels = rank_of(gradient) - 1 if data_format == "NHWC" else 1
    return op.ReduceSum(gradient, [axis for axis in range(rank_of(gradient)) if axis != channels], keepdims=0)


@lowers("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm(
    op: Op,
    gradient: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    *unused: Value,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC"] = "NHWC",
    is_training: bool = True,
) -> list[Value]:
    """With respect to `x`, the scale and the offset."""
    if is_training:
        raise UnsupportedError("is_training=True is not supported")
    wide, spread = op.cast(gradient, np.float32), op.Sqrt(op.Add(variance, epsilon))
    standard = op.Div(op.Sub(op.cast(x, np.float32), mean), spread)
    return [op.cast(op.Mul(wide, op.Div(scale, spread)), dtype_of(x)), bias(op, op.Mul(wide, standard)), bias(op, wide)]


@lowers("BroadcastGradientArgs")
def broadcast_axes(op: Op, first: Value, second: Value) -> list[Value]:
    return list(op.host("BroadcastAxes", [first, second], [(dtype_of(first), (None,))] * 2))


@lowers("ConcatOffset")
def concat_offsets(op: Op, axis: Value, *shapes: Value) -> list[Value]:
    places = op.Range(0, op.Squeeze(size_along(op, shapes[0], 0)), 1)
    along = op.cast(op.Equal(places, op.Gather(places, np.int64(known_int(axis, "axis")))), dtype_of(shapes[0]))
    offsets = [op.Mul(along, 0)]
    for shape in shapes[:-1]:
        offsets.append(op.Add(offsets[-1], op.Mul(shape, along)))
    return offsets
