"""Joining and padding tensors."""

import numpy as np
from onnx_ir import Value

from graphkiln.ops.operands import known_ints
from graphkiln.ops.registry import Op, lowers


@lowers("ConcatV2")
def concat(op: Op, *operands: Value) -> Value:
    *parts, axis = operands
    return op.Concat(*parts, axis=known_ints(axis, "axis")[0])


@lowers("Concat")
def concat_with_axis_first(op: Op, axis: Value, *parts: Value) -> Value:
    return concat(op, *parts, axis)


@lowers("Pack")
def stack(op: Op, *parts: Value, axis: int = 0) -> Value:
    return op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis)


@lowers("Pad", "PadV2")
def pad(op: Op, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    return op.Pad(x, op.reshape(op.Transpose(op.cast(paddings, np.int64), perm=[1, 0]), [-1]), fill)
