"""Ranking, searching and telling elements apart."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import assume_rank, dtype_of, fresh_name, is_float, shape_of
from graphkiln.ops.guards import within
from graphkiln.ops.hosting import hosted
from graphkiln.ops.logic import is_finite
from graphkiln.ops.operands import INT32, INT64, int64_vector, known_int, known_ints, positive_axis, size_along
from graphkiln.ops.registry import Op, lowers

_MOST_COMPARED = 64  # boundaries; beyond this, a search is cheaper than a comparison with each


@lowers("ArgMax", "ArgMin")
def arg_extreme(op: Op, x: Value, axis: Value, *, output_type: TfType = INT64) -> Value:
    attrs = {"axis": known_int(axis, "axis"), "keepdims": 0}
    return op.cast(op.emit(op.node.op, [x], attrs)[0], output_type.numpy)


@lowers("TopKV2")
def top(op: Op, x: Value, k: Value, *, sorted: bool = True, index_type: TfType = INT32) -> tuple[Value, Value]:
    """They are always sorted, which is one of the orders that `sorted=False` allows."""
    values, indices = op.emit("TopK", [x, int64_vector(op, k)], outputs=2)
    return values, op.cast(indices, index_type.numpy)


@lowers("TopK")
def top_stated(op: Op, x: Value, *, k: int, sorted: bool = True) -> tuple[Value, Value]:
    return top(op, x, op.constant(k))


@lowers("ApproxTopK")
def approximate_top(
    op: Op,
    x: Value,
    *,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    is_max_k: bool = True,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: Literal[True] = True,
) -> tuple[Value, Value]:
    """Exact, as TensorFlow's is anywhere but on a TPU."""
    values, indices = op.emit("TopK", [x, [k]], {"axis": reduction_dimension, "largest": int(is_max_k)}, outputs=2)
    return values, op.cast(indices, np.int32)


@lowers("NthElement")
def nth(op: Op, x: Value, n: Value, *, reverse: bool = False) -> Value:
    values = op.emit("TopK", [x, op.Add(int64_vector(op, n), 1)], {"largest": int(reverse)}, outputs=2)[0]
    return op.Gather(values, np.int64(-1), axis=-1)


@lowers("InTopK")
def in_top_stated(op: Op, scores: Value, targets: Value, *, k: int) -> Value:
    return in_top(op, scores, targets, op.constant(k, np.int64))


@lowers("InTopKV2")
def in_top(op: Op, scores: Value, targets: Value, k: Value) -> Value:
    """False for a target that is out of range, and for a row with any score that is not finite."""
    assume_rank(scores, 2), assume_rank(targets, 1)
    targets = op.cast(targets, np.int64)
    valid = within(op, targets, 0, size_along(op, scores, 1))
    own = op.GatherElements(scores, op.Unsqueeze(op.Where(valid, targets, 0), [1]), axis=1)
    better = op.ReduceSum(op.cast(op.Greater(scores, own), np.int32), [1], keepdims=0)
    sound = op.And(valid, op.ReduceMin(is_finite(op, scores), [1], keepdims=0))
    return op.And(sound, op.Less(op.cast(better, np.int64), op.cast(k, np.int64)))


@lowers("LowerBound", "UpperBound")
def search(op: Op, ordered: Value, values: Value, *, out_type: TfType = INT32) -> Value:
    side = "left" if op.node.op == "LowerBound" else "right"
    return hosted(op, "SearchSorted", [ordered, values], out_type.numpy, assume_rank(values, 2), side=side)


@lowers("Bucketize")
def bucketize(op: Op, x: Value, *, boundaries: tuple[float, ...]) -> Value:
    """NaN is in the last bucket. Integers are compared as floats, as TensorFlow does."""
    x = x if dtype_of(x) == np.float64 else op.cast(x, np.float32)
    edges = op.constant(boundaries, dtype_of(x))
    if len(boundaries) > _MOST_COMPARED:
        row, flat = op.Unsqueeze(edges, [0]), op.reshape(x, [1, -1])
        return op.reshape(hosted(op, "SearchSorted", [row, flat], np.int32, shape_of(flat), side="right"), op.Shape(x))
    return op.ReduceSum(op.cast(op.Not(op.Less(op.Unsqueeze(x, [-1]), edges)), np.int32), [-1], keepdims=0)


@lowers("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def unique(op: Op, x: Value, axis: Value | None = None, *, out_idx: TfType = INT32) -> Sequence[Value]:
    """In order of first appearance. No NaN equals another, which ONNX Runtime gets wrong."""
    axes = [] if axis is None else known_ints(axis, "axis")
    along = positive_axis(axes[0], x) if axes else 0
    shape = shape_of(x) if axes else assume_rank(x, 1)
    assert shape is not None
    if is_float(x) or len(shape) > 1:
        count, index = fresh_name("n"), np.dtype(np.int64)
        types = [(index, (count,)), (index, (shape[along],)), (index, (count,))]
        firsts, places, counts = op.host("Unique", [x], types, axis=along)
        values = op.Gather(x, firsts, axis=along)
    else:
        values, _, places, counts = op.emit("Unique", [x], {"sorted": 0}, outputs=4)
        places = op.reshape(places, op.Shape(x))
    results = [values, op.cast(places, out_idx.numpy), op.cast(counts, out_idx.numpy)]
    return results if "Counts" in op.node.op else results[:2]


@lowers("ListDiff")
def difference(op: Op, x: Value, y: Value, *, out_idx: TfType = INT32) -> tuple[Value, Value]:
    assume_rank(x, 1), assume_rank(y, 1)
    places = hosted(op, "PlacesNotIn", [x, y], out_idx.numpy, (None,))
    return op.Gather(x, places), places
