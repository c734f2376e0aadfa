"""Biases and batch normalisation."""

from typing import Literal

from onnx_ir import Value

from graphkiln.ir.values import dtype_of, rank_of
from graphkiln.ops.registry import Op, lowers


@lowers("BiasAdd")
def bias_add(op: Op, x: Value, bias: Value, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Value:
    return op.Add(x, _per_channel(op, bias, x, data_format))


@lowers("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    op: Op,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC",
    is_training: bool = True,
) -> Value:
    wide = op.cast(x, dtype_of(scale))
    if is_training:
        axes = [axis for axis, letter in enumerate(data_format) if letter != "C"]
        wide = op.Sub(wide, op.ReduceMean(wide, axes))
        variance = op.ReduceMean(op.Mul(wide, wide), axes, keepdims=0)
    factor = op.Div(scale, op.Sqrt(op.Add(variance, epsilon)))
    shift = offset if is_training else op.Sub(offset, op.Mul(mean, factor))
    factor, shift = (_per_channel(op, vector, x, data_format) for vector in (factor, shift))
    return op.cast(op.Add(op.Mul(wide, factor), shift), dtype_of(x))


def _per_channel(op: Op, vector: Value, x: Value, data_format: str) -> Value:
    """`vector` in the shape that broadcasts over the channels of `x`."""
    return vector if data_format.endswith("C") else op.reshape(vector, [-1] + [1] * (rank_of(x) - 2))
