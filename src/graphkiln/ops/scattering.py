"""Writing elements at given indices."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import dims_of, dtype_of, rank_of
from graphkiln.ops.gathering import Policy
from graphkiln.ops.guards import guarded, reshaped_exactly, within
from graphkiln.ops.operands import (
    count_of,
    int64_vector,
    left_aligned,
    part,
    positions,
    size_along,
    unwrapped,
    vector,
    zero_of,
)
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.slicing import strided_slice

_COMBINERS = {
    "ScatterNdNonAliasingAdd": "add",
    "TensorScatterAdd": "add",
    "TensorScatterMax": "max",
    "TensorScatterMin": "min",
    "TensorScatterSub": "add",
    "TensorScatterUpdate": "none",
}


def scatter_rows(op: Op, table: Value, rows: Value, updates: Value, combiner: str = "none") -> Value:
    """`rows` is a vector of int64. ScatterND would take it as it is, but its threads race where a row repeats."""
    places = op.Expand(left_aligned(op, rows, updates), op.Shape(updates))
    return op.ScatterElements(table, places, updates, reduction=combiner)


def as_rows(op: Op, data: Value, ids: Value) -> tuple[Value, Value]:
    """A vector of `ids`, and `data`, whose shape starts with theirs, with one row for each."""
    shape, rank = op.Shape(data), op.Shape(op.Shape(ids))
    fits = op.Equal(part(op, shape, 0, rank), op.Shape(ids))
    count = guarded(op, count_of(op, op.Shape(ids)), fits, Fault.SHAPE_MISMATCH)
    rows = op.reshape(data, vector(op, count, part(op, shape, rank)))  # for vectors, this only brings the check in
    return op.reshape(op.cast(ids, np.int64), count), rows


@lowers(*_COMBINERS)
def scatter_into(op: Op, table: Value, indices: Value, updates: Value, *, bad_indices_policy: Policy = "") -> Value:
    updates = op.Neg(updates) if op.node.op == "TensorScatterSub" else updates
    return _scatter(op, table, indices, updates, _COMBINERS[op.node.op], bad_indices_policy)


@lowers("ScatterNd")
def scatter(op: Op, indices: Value, updates: Value, shape: Value, *, bad_indices_policy: Policy = "") -> Value:
    zeros = op.Expand(zero_of(updates), int64_vector(op, shape))
    return _scatter(op, zeros, indices, updates, "add", bad_indices_policy)


def _scatter(op: Op, table: Value, indices: Value, updates: Value, combiner: str, policy: Policy) -> Value:
    indices = op.cast(indices, np.int64)
    if rank_of(indices) == 1:  # a list of rows, unlike in a gather
        indices = op.Unsqueeze(indices, [1])
    depth = rank_of(table) + rank_of(indices) - 1 - rank_of(updates)
    if not 0 <= depth <= rank_of(table) or (isinstance(stated := dims_of(indices)[-1], int) and stated != depth):
        raise ModelError(Fault.SHAPE_MISMATCH.value)
    outer, inner = op.Shape(table, end=depth), op.Shape(table, start=depth)
    indices = reshaped_exactly(op, indices, vector(op, op.Shape(indices, end=-1), depth))
    updates = reshaped_exactly(op, updates, vector(op, op.Shape(indices, end=-1), inner))
    strides = vector(op, *(count_of(op, op.Shape(table, start=axis + 1, end=depth)) for axis in range(depth)))
    rows = op.ReduceSum(op.Mul(indices, strides), [-1], keepdims=0)
    inside = op.ReduceMin(within(op, indices, 0, outer), [-1], keepdims=0)
    rows, updates = as_rows(op, updates, op.Where(inside, rows, Fault.INDEX_OUT_OF_RANGE.index))
    if policy == "IGNORE":
        kept = op.GreaterOrEqual(rows, 0)
        rows, updates = op.Compress(rows, kept, axis=0), op.Compress(updates, kept, axis=0)
    flat = op.reshape(table, vector(op, count_of(op, outer), inner))
    return op.reshape(scatter_rows(op, flat, rows, updates, combiner), op.Shape(table))


@lowers("InplaceAdd", "InplaceSub", "InplaceUpdate")
def change_rows(op: Op, table: Value, rows: Value, updates: Value) -> Value:
    """Rows wrap around."""
    rows = op.Mod(op.cast(rows, np.int64), size_along(op, table, 0))
    updates = reshaped_exactly(op, updates, vector(op, op.Shape(rows), op.Shape(table, start=1)))
    updates = op.Neg(updates) if op.node.op == "InplaceSub" else updates
    return scatter_rows(op, table, rows, updates, "none" if op.node.op == "InplaceUpdate" else "add")


@lowers("StridedSliceGrad", "TensorStridedSliceUpdate")
def update_slice(
    op: Op,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    update: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    masks = {
        "begin_mask": begin_mask,
        "end_mask": end_mask,
        "ellipsis_mask": ellipsis_mask,
        "new_axis_mask": new_axis_mask,
        "shrink_axis_mask": shrink_axis_mask,
    }
    if op.node.op == "StridedSliceGrad":
        x = op.Expand(zero_of(update), int64_vector(op, x))
    everywhere = op.reshape(positions(op, count_of(op, op.Shape(x))), op.Shape(x))
    places = strided_slice(op, everywhere, begin, end, strides, **masks)
    flat = (op.reshape(each, [-1]) for each in (x, places, op.Expand(update, op.Shape(places))))
    return op.reshape(op.ScatterElements(*flat), op.Shape(x))


@lowers("InvertPermutation")
def invert_permutation(op: Op, order: Value) -> Value:
    places = op.cast(positions(op, op.Shape(order)), dtype_of(order))
    inverse = scatter_rows(op, op.Expand(np.array(-1, dtype_of(order)), op.Shape(order)), unwrapped(op, order), places)
    return guarded(op, inverse, op.GreaterOrEqual(inverse, 0), Fault.NOT_A_PERMUTATION)


@lowers("DynamicPartition")
def partition(op: Op, data: Value, parts: Value, *, num_partitions: int) -> Sequence[Value]:
    parts, rows = as_rows(op, data, parts)
    parts = guarded(op, parts, within(op, parts, 0, num_partitions), Fault.INDEX_OUT_OF_RANGE)
    return [op.Gather(rows, op.Squeeze(op.NonZero(op.Equal(parts, each)), [0])) for each in range(num_partitions)]


@lowers("DynamicStitch", "ParallelDynamicStitch")
def stitch(op: Op, *inputs: Value) -> Value:
    count = len(inputs) // 2
    pairs = [as_rows(op, data, ids) for ids, data in zip(inputs[:count], inputs[count:], strict=True)]
    ids, rows = (op.Concat(*column, axis=0) for column in zip(*pairs, strict=True))
    zeros = op.Expand(zero_of(rows), vector(op, row_count(op, ids), op.Shape(rows, start=1)))
    return scatter_rows(op, zeros, unwrapped(op, ids), rows)


def row_count(op: Op, ids: Value) -> Value:
    """As many as it takes to hold the highest of `ids`."""
    return op.Add(op.Max(op.ReduceMax(ids), -1), 1)
