"""Diagonals and bands of matrices."""

from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import rank_of
from graphkiln.ops.guards import guarded, reshaped_exactly, within
from graphkiln.ops.operands import count_of, int64_vector, known_ints, positions, size_along, vector, zero_of
from graphkiln.ops.registry import Op, lowers

Align = Literal["LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"]
"""Which end of its row a short diagonal is packed to: first for those above the main one, then for those below."""


class _Band:
    """The diagonals `k` of matrices of one size, and the rows that they are packed in, the highest first."""

    def __init__(self, op: Op, k: Value | None, rows: Value, columns: Value, align: Align) -> None:
        self.op, self.rows, self.columns = op, rows, columns
        self.low, self.high = _limits(k)
        # The ops from before V3 pack to the left.
        self._above, self._below = (align if op.node.op.endswith("V3") else "LEFT_LEFT").split("_")
        longest = op.Min(op.Add(rows, min(self.high, 0)), op.Sub(columns, max(self.low, 0)))
        fits = op.And(op.Greater(op.Max(rows, 1), -self.low), op.Greater(op.Max(columns, 1), self.high))
        self.longest = guarded(op, longest, fits, Fault.INDEX_OUT_OF_RANGE)
        self.count = self.high - self.low + 1
        self.packed_shape = vector(op, [self.count] if self.count > 1 else [], self.longest)

    def length(self, diagonal: Value) -> Value:
        op = self.op
        return op.Min(op.Add(self.rows, op.Min(diagonal, 0)), op.Sub(self.columns, op.Max(diagonal, 0)))

    def offset(self, diagonal: Value) -> Value:
        """Where in its row a diagonal starts."""
        op = self.op
        slack = op.Sub(self.longest, self.length(diagonal))
        above, below = (np.int64(side == "RIGHT") for side in (self._above, self._below))
        return op.Mul(slack, op.Where(op.Greater(diagonal, 0), above, below))

    def unpacked(self, packed: Value, batch: Value, elsewhere: Value | np.ndarray) -> Value:
        op = self.op
        row, column = _grid(op, self.rows, self.columns)
        diagonal = op.Sub(column, row)
        place = op.Add(op.Mul(op.Sub(self.high, diagonal), self.longest), op.Min(row, column))
        inside = within(op, diagonal, self.low, self.high + 1)
        packed = reshaped_exactly(op, packed, vector(op, batch, self.packed_shape))
        flat = op.reshape(packed, vector(op, batch, count_of(op, self.packed_shape)))
        picked = op.Gather(flat, op.Where(inside, op.Add(place, self.offset(diagonal)), 0), axis=-1)
        return op.Where(inside, picked, elsewhere)


def _limits(k: Value | None) -> tuple[int, int]:
    limits = [0] if k is None else known_ints(k, "k")
    if len(limits) not in (1, 2) or limits[0] > limits[-1]:
        raise ModelError(f"its k {limits} must be one diagonal, or the lowest and the highest")
    return limits[0], limits[-1]


def _grid(op: Op, rows: Value, columns: Value) -> tuple[Value, Value]:
    return op.Unsqueeze(positions(op, rows), [1]), positions(op, columns)


def _band_of(op: Op, x: Value, k: Value | None, align: Align) -> _Band:
    return _Band(op, k, size_along(op, x, -2), size_along(op, x, -1), align)


@lowers("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def from_diagonals(
    op: Op,
    packed: Value,
    k: Value | None = None,
    rows: Value | None = None,
    columns: Value | None = None,
    fill: Value | None = None,
    *,
    align: Align = "RIGHT_LEFT",
) -> Value:
    """A size of -1 is the least that holds the diagonals. If both are, the matrix is square."""
    (low, high), length = _limits(k), size_along(op, packed, -1)
    least = op.Sub(length, min(high, 0)), op.Add(length, max(low, 0))
    sizes = [length, length]
    if rows is not None and columns is not None:
        stated = int64_vector(op, rows), int64_vector(op, columns)
        square = op.Less(op.Max(*stated), 0)
        free = [op.Where(square, op.Max(*least), each) for each in least]
        sizes = [op.Where(op.Less(size, 0), other, size) for size, other in zip(stated, free, strict=True)]
    band, batch = _Band(op, k, sizes[0], sizes[1], align), op.Shape(packed, end=-1 if low == high else -2)
    return band.unpacked(packed, batch, zero_of(packed) if fill is None else fill)


@lowers("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def with_diagonals(op: Op, x: Value, packed: Value, k: Value | None = None, *, align: Align = "RIGHT_LEFT") -> Value:
    return _band_of(op, x, k, align).unpacked(packed, op.Shape(x, end=-2), x)


@lowers("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonals(
    op: Op, x: Value, k: Value | None = None, fill: Value | None = None, *, align: Align = "RIGHT_LEFT"
) -> Value:
    band = _band_of(op, x, k, align)
    diagonal = op.constant(np.arange(band.high, band.low - 1, -1).reshape((-1, 1) if band.count > 1 else 1), np.int64)
    step = op.Sub(positions(op, band.longest), band.offset(diagonal))
    row, column = op.Sub(step, op.Min(diagonal, 0)), op.Add(step, op.Max(diagonal, 0))
    inside = within(op, step, 0, band.length(diagonal))
    flat = op.reshape(x, vector(op, op.Shape(x, end=-2), op.Mul(band.rows, band.columns)))
    picked = op.Gather(flat, op.Where(inside, op.Add(op.Mul(row, band.columns), column), 0), axis=-1)
    return picked if band.count == 1 or fill is None else op.Where(inside, picked, fill)


@lowers("MatrixBandPart")
def band_part(op: Op, x: Value, below: Value, above: Value) -> Value:
    """A negative number keeps the whole of that side."""
    row, column = _grid(op, size_along(op, x, -2), size_along(op, x, -1))
    sides = (op.Sub(row, column), op.cast(below, np.int64)), (op.Sub(column, row), op.cast(above, np.int64))
    kept = op.And(*(op.Or(op.Less(limit, 0), op.LessOrEqual(distance, limit)) for distance, limit in sides))
    return op.Where(kept, x, zero_of(x))


@lowers("Diag")
def tensor_from_diagonal(op: Op, x: Value) -> Value:
    return op.reshape(from_diagonals(op, op.reshape(x, [-1])), vector(op, op.Shape(x), op.Shape(x)))


@lowers("DiagPart")
def tensor_diagonal(op: Op, x: Value) -> Value:
    half = op.Shape(x, end=rank_of(x) // 2)
    count, square = count_of(op, half), reshaped_exactly(op, x, vector(op, half, half))
    return op.reshape(diagonals(op, op.reshape(square, vector(op, count, count))), half)
