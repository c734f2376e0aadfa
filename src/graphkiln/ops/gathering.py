"""Reading elements by their indices."""

from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import dims_of, dtype_of, inverse, rank_of, shape_of
from graphkiln.ops.guards import guarded, reshaped_exactly, within
from graphkiln.ops.operands import (
    entries,
    known_int,
    known_ints,
    left_aligned,
    move_axis,
    part,
    positions,
    positive_axis,
    size_along,
    unwrapped,
    vector,
    zero_of,
)
from graphkiln.ops.registry import Op, lowers

Policy = Literal["", "DEFAULT", "ERROR", "IGNORE"]
"""What becomes of an index that is out of range. On a CPU, the default is an error."""


@lowers("Gather")
def gather_rows(op: Op, table: Value, indices: Value, *, validate_indices: bool = True) -> Value:
    """TensorFlow checks the indices whatever `validate_indices` says."""
    return _gather(op, table, indices, 0, 0)


@lowers("ResourceGather")
def gather_from_variable(
    op: Op, table: Value, indices: Value, *, batch_dims: int = 0, validate_indices: bool = True
) -> Value:
    batch_dims += rank_of(indices) if batch_dims < 0 else 0
    return _gather(op, table, indices, batch_dims, batch_dims)


@lowers("GatherV2")
def gather(op: Op, table: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    batch_dims += rank_of(indices) if batch_dims < 0 else 0
    return _gather(op, table, indices, known_int(axis, "axis"), batch_dims)


def _gather(op: Op, table: Value, indices: Value, axis: int, batch_dims: int) -> Value:
    indices = unwrapped(op, indices)
    if not batch_dims:
        return op.Gather(table, indices, axis=axis)
    axis = positive_axis(axis, table)
    if not 0 < batch_dims <= min(axis, rank_of(indices)):
        raise ModelError(f"batch_dims={batch_dims} does not fit axis {axis} and indices of rank {rank_of(indices)}")
    batch = vector(op, op.Shape(table, end=batch_dims), op.Shape(indices, start=batch_dims))
    indices = reshaped_exactly(op, indices, batch)
    result = op.GatherND(move_axis(op, table, axis, batch_dims), op.Unsqueeze(indices, [-1]), batch_dims=batch_dims)
    # The axes that lay between the batch and `axis` go back in front of those of the indices.
    picked, skipped = range(batch_dims, rank_of(indices)), range(rank_of(indices), rank_of(indices) + axis - batch_dims)
    return op.Transpose(result, perm=[*range(batch_dims), *skipped, *picked, *range(skipped.stop, rank_of(result))])


@lowers("GatherNd", "ResourceGatherNd")
def gather_points(op: Op, table: Value, indices: Value, *, bad_indices_policy: Policy = "") -> Value:
    depth = dims_of(indices)[-1] if shape_of(indices) else None
    if depth == 0:
        return op.Expand(table, vector(op, op.Shape(indices, end=-1), op.Shape(table)))
    if bad_indices_policy != "IGNORE":
        return op.GatherND(table, unwrapped(op, indices))
    indices = op.cast(indices, np.int64)
    inside = within(op, indices, 0, part(op, op.Shape(table), 0, size_along(op, indices, -1)))
    picked = op.GatherND(table, op.Where(inside, indices, 0))
    return op.Where(left_aligned(op, op.ReduceMin(inside, [-1], keepdims=0), picked), picked, zero_of(table))


@lowers("Roll")
def roll(op: Op, x: Value, shifts: Value, axes: Value) -> Value:
    steps, along = entries(op, shifts, "shift", [axes]), known_ints(axes, "axis")
    if len(steps) != len(along):
        raise ModelError("its shift and axis must be equally long")
    for step, axis in zip(steps, along, strict=True):
        size = size_along(op, x, axis)
        x = op.Gather(x, op.Mod(op.Sub(positions(op, size), step), op.Max(size, 1)), axis=axis)
    return x


@lowers("ReverseSequence")
def reverse_sequences(op: Op, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Value:
    """ONNX takes the batch and the time as its first two axes only."""
    first = [positive_axis(batch_dim, x), positive_axis(seq_dim, x)]
    order = first + [axis for axis in range(rank_of(x)) if axis not in first]
    turned = op.ReverseSequence(op.Transpose(x, perm=order), op.cast(lengths, np.int64), batch_axis=0, time_axis=1)
    return op.Transpose(turned, perm=inverse(order))


@lowers("Where")
def where(op: Op, condition: Value) -> Value:
    if shape_of(condition) == ():
        raise ModelError("its input must not be a scalar")
    return op.Transpose(op.NonZero(op.cast(condition, np.bool_)), perm=[1, 0])


@lowers("OneHot")
def one_hot(op: Op, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    """An index that is out of range, negative ones included, lights nothing."""
    wide = np.int64 if dtype_of(indices) == np.int64 else np.int32
    classes = op.cast(positions(op, guarded(op, depth, op.GreaterOrEqual(depth, 0), Fault.NEGATIVE_SIZE)), wide)
    if axis != -1 and (trailing := len(dims_of(indices)) - axis):
        classes = op.Unsqueeze(classes, list(range(1, trailing + 1)))
    return op.Where(op.Equal(op.Unsqueeze(op.cast(indices, wide), [axis]), classes), on, off)
