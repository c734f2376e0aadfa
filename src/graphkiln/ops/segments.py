"""Reductions over the rows that share an id."""

import ml_dtypes
import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import assume_rank, dtype_of, is_float, shape_of
from graphkiln.ops.embeddings import before_filling, before_unique
from graphkiln.ops.guards import guarded
from graphkiln.ops.hosting import hosted, shape_in
from graphkiln.ops.operands import INT32, int64_vector, left_aligned, part, unwrapped, vector
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.scattering import as_rows, row_count, scatter_rows

_COMBINERS = {"Max": "max", "Min": "min", "Prod": "mul", "Sum": "add"}


def _combined(op: Op, kind: str, rows: Value, ids: Value, count: Value) -> Value:
    """A segment with no rows gets the value that changes nothing, or the furthest finite one."""
    dtype = dtype_of(rows)
    if dtype.kind == "c":
        raise UnsupportedError("complex numbers are not supported")
    if kind in ("Mean", "SqrtN"):
        wide = op.cast(rows, np.float32) if is_float(rows) and dtype.itemsize < 4 else rows
        totals, sizes = _combined(op, "Sum", wide, ids, count), _sizes(op, ids, count)
        divisors = op.cast(op.Max(left_aligned(op, sizes, totals), 1), dtype_of(wide))
        return op.cast(op.Div(totals, divisors if kind == "Mean" else op.Sqrt(divisors)), dtype)
    limits = ml_dtypes.finfo(dtype) if is_float(rows) else np.iinfo(dtype)
    start = np.array({"Max": limits.min, "Min": limits.max, "Prod": 1, "Sum": 0}[kind], dtype)
    return scatter_rows(op, op.Expand(start, vector(op, count, op.Shape(rows, start=1))), ids, rows, _COMBINERS[kind])


def _sizes(op: Op, ids: Value, count: Value) -> Value:
    return _combined(op, "Sum", op.Expand(np.int32(1), op.Shape(ids)), ids, count)


@lowers(*(name for kind in _COMBINERS for name in (f"UnsortedSegment{kind}", f"Segment{kind}V2")))
def unsorted(op: Op, data: Value, ids: Value, count: Value) -> Value:
    """Rows with a negative id are dropped: they go to an extra segment in front."""
    ids, rows = as_rows(op, data, ids)
    kind, shifted = op.node.op.partition("Segment")[2].removesuffix("V2"), op.Add(op.Max(ids, -1), 1)
    return part(op, _combined(op, kind, rows, shifted, op.Add(int64_vector(op, count), 1)), 1)


@lowers(*(f"Segment{kind}" for kind in (*_COMBINERS, "Mean")))
def in_order(op: Op, data: Value, ids: Value) -> Value:
    kind = op.node.op.removeprefix("Segment")
    ids, rows = _sorted_rows(op, data, ids)
    count = row_count(op, ids)
    if kind not in ("Max", "Min"):
        return _combined(op, kind, rows, ids, count)
    # Each segment starts from one of its own rows, and so an empty one stays 0.
    zeros = op.Expand(np.zeros((), dtype_of(rows)), vector(op, count, op.Shape(rows, start=1)))
    return scatter_rows(op, scatter_rows(op, zeros, ids, rows), ids, rows, _COMBINERS[kind])


@lowers(*(f"SparseSegment{kind}{sized}" for kind in ("Mean", "SqrtN", "Sum") for sized in ("", "WithNumSegments")))
def of_chosen_rows(
    op: Op, table: Value, indices: Value, ids: Value, count: Value | None = None, *, sparse_gradient: bool = False
) -> Value:
    kind = op.node.op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    assume_rank(indices, 1)
    table, indices = before_unique(table, indices)
    if count is None and (bags := before_filling(op, table, indices, ids)):
        ids, rows = as_rows(op, op.Gather(table, unwrapped(op, bags.ids)), bags.rows)
        totals = _combined(op, kind, rows, ids, bags.count)
        return op.Where(left_aligned(op, bags.empty(op), totals), op.Gather(table, bags.default), totals)
    ids, rows = _sorted_rows(op, op.Gather(table, unwrapped(op, indices)), ids)
    return _combined(op, kind, rows, ids, row_count(op, ids) if count is None else int64_vector(op, count))


def _sorted_rows(op: Op, data: Value, ids: Value) -> tuple[Value, Value]:
    assume_rank(ids, 1)
    ids, rows = as_rows(op, data, ids)
    return guarded(op, ids, op.GreaterOrEqual(ids, part(op, vector(op, 0, ids), 0, -1)), Fault.UNSORTED_SEGMENTS), rows


@lowers("Bincount")
def bincount(op: Op, values: Value, size: Value, weights: Value) -> Value:
    flat = (op.reshape(each, [-1]) for each in (values, weights))
    return dense_bincount(op, next(flat), size, next(flat))


@lowers("DenseBincount")
def dense_bincount(op: Op, values: Value, size: Value, weights: Value, *, binary_output: bool = False) -> Value:
    """Each row of a matrix is counted apart."""
    shape = shape_of(values)
    bins = None if shape is None else (*shape[:-1], *(shape_in(int64_vector(op, size)) or [None]))
    return hosted(op, "Bincount", [values, size, weights], dtype_of(weights), bins, binary=int(binary_output))


@lowers("HistogramFixedWidth")
def histogram(op: Op, values: Value, bounds: Value, bins: Value, *, dtype: TfType = INT32) -> Value:
    return hosted(op, "Histogram", [values, bounds, bins], dtype.numpy, shape_in(int64_vector(op, bins)))
