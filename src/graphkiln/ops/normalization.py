"""Biases, and batch and local response normalisation."""

import functools
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.ir.values import assume_rank, dtype_of, rank_of, shape_of
from graphkiln.ops.operands import part, size_along
from graphkiln.ops.registry import Op, lowers

_WIDEST_RADIUS = 1024


@lowers("BiasAdd", "BiasAddV1")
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
) -> tuple[Value, ...]:
    """Gives the result, the new moving mean and variance, the statistics that it used, and an unused scalar."""
    if shape_of(x) is None:
        assume_rank(x, len(data_format))
    wide, moving = op.cast(x, dtype_of(scale)), [mean, variance]
    if is_training:
        axes = [axis for axis, letter in enumerate(data_format) if letter != "C"]
        mean = op.ReduceMean(wide, axes)
        wide = op.Sub(wide, mean)
        mean, variance = op.reshape(mean, [-1]), op.ReduceMean(op.Mul(wide, wide), axes, keepdims=0)
        count = op.cast(op.ReduceProd(op.Gather(op.Shape(x), np.array(axes))), dtype_of(scale))
        fresh = [mean, op.Mul(variance, op.Div(count, op.Max(op.Sub(count, 1), 1)))]
        moving = [_blended(op, old, new, exponential_avg_factor) for old, new in zip(moving, fresh, strict=True)]
    factor = op.Div(scale, op.Sqrt(op.Add(variance, epsilon)))
    shift = offset if is_training else op.Sub(offset, op.Mul(mean, factor))
    factor, shift = (_per_channel(op, vector, x, data_format) for vector in (factor, shift))
    result = op.cast(op.Add(op.Mul(wide, factor), shift), dtype_of(x))
    return result, *moving, mean, variance, op.constant(0, dtype_of(scale))


def _blended(op: Op, old: Value, new: Value, share: float) -> Value:
    return new if share == 1 else op.Add(op.Mul(old, 1 - share), op.Mul(new, share))


@lowers("BatchNormWithGlobalNormalization")
def oldest_batch_norm(
    op: Op,
    x: Value,
    mean: Value,
    variance: Value,
    beta: Value,
    gamma: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    scale = gamma if scale_after_normalization else op.constant(1, dtype_of(x))
    return fused_batch_norm(op, x, scale, beta, mean, variance, epsilon=variance_epsilon, is_training=False)[0]


@lowers("LRN")
def local_response(
    op: Op, x: Value, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Value:
    """Not ONNX Runtime's LRN, whose running sum over the channels loses small ones that follow a large one."""
    if not 0 <= depth_radius <= _WIDEST_RADIUS:
        raise UnsupportedError(f"its depth_radius must be from 0 to {_WIDEST_RADIUS}")
    assume_rank(x, 4)
    wide = op.cast(x, np.float32)
    squares, channels = op.Pad(op.Mul(wide, wide), [0, 0, 0, depth_radius] * 2), size_along(op, x, 3)
    neighbours = [part(op, squares, start, op.Add(channels, start), axis=3) for start in range(2 * depth_radius + 1)]
    base = op.Add(op.Mul(functools.reduce(op.Add, neighbours), alpha), bias)
    return op.cast(op.Mul(wide, op.Exp(op.Mul(op.Log(base), -beta))), dtype_of(x))


def _per_channel(op: Op, vector: Value, x: Value, data_format: str) -> Value:
    """`vector` in the shape that broadcasts over the channels of `x`."""
    return vector if data_format.endswith("C") else op.reshape(vector, [-1] + [1] * (rank_of(x) - 2))
