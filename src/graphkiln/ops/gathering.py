"""Reading elements by their indices."""

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.values import dims_of, dtype_of, rank_of, shape_of
from graphkiln.ops.operands import known_int, move_axis, positions, positive_axis, unwrapped, vector
from graphkiln.ops.registry import Op, lowers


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
    result = op.GatherND(move_axis(op, table, axis, batch_dims), op.Unsqueeze(indices, [-1]), batch_dims=batch_dims)
    # The axes that lay between the batch and `axis` go back in front of those of the indices.
    picked, skipped = range(batch_dims, rank_of(indices)), range(rank_of(indices), rank_of(indices) + axis - batch_dims)
    return op.Transpose(result, perm=[*range(batch_dims), *skipped, *picked, *range(skipped.stop, rank_of(result))])


@lowers("GatherNd", "ResourceGatherNd")
def gather_points(op: Op, table: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    if bad_indices_policy not in ("", "DEFAULT", "ERROR"):
        raise UnsupportedError(f"bad_indices_policy={bad_indices_policy!r} is not supported")
    if (shape_of(indices) or ())[-1:] == (0,):
        return op.Expand(table, vector(op, op.Shape(indices, end=-1), op.Shape(table)))
    return op.GatherND(table, unwrapped(op, indices))


@lowers("Where")
def where(op: Op, condition: Value) -> Value:
    if shape_of(condition) == ():
        raise ModelError("its input must not be a scalar")
    return op.Transpose(op.NonZero(op.cast(condition, np.bool_)), perm=[1, 0])


@lowers("OneHot")
def one_hot(op: Op, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    """An index that is out of range, negative ones included, lights nothing."""
    wide = np.int64 if dtype_of(indices) == np.int64 else np.int32
    classes = op.cast(positions(op, depth), wide)
    if axis != -1 and (trailing := len(dims_of(indices)) - axis):
        classes = op.Unsqueeze(classes, list(range(1, trailing + 1)))
    return op.Where(op.Equal(op.Unsqueeze(op.cast(indices, wide), [axis]), classes), on, off)
