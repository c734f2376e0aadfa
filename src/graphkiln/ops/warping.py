"""Reading pictures at positions that depend on the data: crops of boxes, and projective transforms."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.ir.values import assume_rank, dims_of, dtype_of
from graphkiln.ops.extents import shaped, stated_sizes
from graphkiln.ops.hosting import hosted
from graphkiln.ops.operands import count_of, int64_vector, positions, size_along, sizes_in, unwrapped, vector, zero_of
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.resizing import Axis, axes_of
from graphkiln.ops.rounding import round_half_away

Reader = Callable[[Value, Value], Value]
"""Gives the pixels at whole rows and columns."""

FillMode = Literal["CONSTANT", "NEAREST", "REFLECT", "WRAP"]


@lowers("CropAndResize")
def crop_and_resize(
    op: Op,
    x: Value,
    boxes: Value,
    pictures: Value,
    size: Value,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    axes, count = axes_of(op, x, size), assume_rank(boxes, 2)[0]
    rows, columns = (op.Unsqueeze(_across_boxes(axis, boxes), [3 - axis.index]) for axis in axes)
    pictures = op.Gather(positions(op, size_along(op, x, 0)), unwrapped(op, pictures))  # fails for one that is absent
    read = _reader(op, x, pictures, axes)
    if method == "nearest":
        crops = op.cast(read(round_half_away(op, rows), round_half_away(op, columns)), np.float32)
    else:
        crops = _bilinear(op, read, rows, columns, op.Ceil)
    crops = op.Where(_within(axes, rows, columns), crops, extrapolation_value)
    return shaped(crops, [count, *stated_sizes(size, 2), dims_of(x)[3]])


def _across_boxes(axis: Axis, boxes: Value) -> Value:
    """In TensorFlow's order of operations, which decides whether a box that ends on the edge stays inside."""
    op = axis.op
    start, end = (op.Gather(boxes, np.array([axis.index + side]), axis=1) for side in (-1, 1))
    last, gaps = _last(axis), op.cast(op.Sub(axis.new, 1), np.float32)
    step = op.Div(op.Mul(op.Sub(end, start), last), op.Max(gaps, 1))
    spread = op.Add(op.Mul(start, last), op.Mul(axis.pixels(), step))
    return op.Where(op.Greater(gaps, 0), spread, op.Mul(op.Mul(op.Add(start, end), 0.5), last))


@lowers("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def project(
    op: Op,
    x: Value,
    transforms: Value,
    size: Value,
    fill: Value | None = None,
    *,
    interpolation: Literal["BILINEAR", "NEAREST"],
    fill_mode: FillMode = "CONSTANT",
) -> Value:
    axes, blank = axes_of(op, x, size), op.cast(op.constant(0) if fill is None else fill, dtype_of(x))
    down, across = op.Unsqueeze(axes[0].pixels(), [1]), axes[1].pixels()
    terms = op.emit("Split", [op.Unsqueeze(transforms, [2]), [1] * 8], {"axis": 1}, outputs=8)
    columns, rows, depth = (
        op.Add(op.Add(op.Mul(a, across), op.Mul(b, down)), c) for a, b, c in (terms[:3], terms[3:6], (*terms[6:], 1))
    )
    rows, columns = (
        _folded(axis, op.Div(at, depth), fill_mode) for axis, at in zip(axes, (rows, columns), strict=True)
    )
    read = _bordered_reader(op, x, axes, blank)
    if interpolation == "NEAREST":
        result = read(round_half_away(op, rows), round_half_away(op, columns))
    else:
        result = op.cast(_bilinear(op, read, rows, columns, lambda at: op.Add(op.Floor(at), 1)), dtype_of(x))
    result = op.Where(op.Unsqueeze(op.Equal(depth, 0), [3]), blank, result)
    return shaped(result, [dims_of(x)[0], *stated_sizes(size, 2), dims_of(x)[3]])


@lowers("ImageProjectiveTransform")
def project_to_same_size(
    op: Op, x: Value, transforms: Value, *, interpolation: Literal["BILINEAR", "NEAREST"]
) -> Value:
    """The op of `tf.contrib`."""
    assume_rank(x, 4)
    return project(op, x, transforms, op.Shape(x, start=1, end=3), interpolation=interpolation)


@lowers("Addons>Resampler", "Resampler")
def resample(op: Op, x: Value, points: Value) -> Value:
    """The op of `tf.contrib`. A point is a column and a row, and there are zeros all around the picture."""
    axes = axes_of(op, x, op.constant([1, 1]))
    listed = op.reshape(points, vector(op, size_along(op, x, 0), count_of(op, op.Shape(points, start=1, end=-1)), 2))
    columns, rows = op.emit("Split", [listed, [1, 1]], {"axis": 2}, outputs=2)
    values = _bilinear(op, _bordered_reader(op, x, axes, zero_of(x)), rows, columns, op.Ceil)
    return op.reshape(op.cast(values, dtype_of(x)), vector(op, op.Shape(points, end=-1), size_along(op, x, 3)))


@lowers("ExtractGlimpse", "ExtractGlimpseV2")
def glimpse(
    op: Op,
    x: Value,
    size: Value,
    offsets: Value,
    *,
    centered: bool = True,
    normalized: bool = True,
    uniform_noise: bool = True,
    noise: Literal["uniform", "zero"] = "uniform",
) -> Value:
    """Beyond a picture's edge are zeros, or random numbers from its least value to its greatest."""
    axes, places = axes_of(op, x, size), []
    by_middle = op.node.op == "ExtractGlimpse" or (centered and normalized)  # or else by the top left corner
    for axis in axes:
        at, old = op.Gather(offsets, np.array([axis.index - 1]), axis=1), op.cast(axis.old, np.float32)
        at = op.Mul(at, old) if normalized else at
        at = op.Add(op.Mul(at, 0.5 if by_middle else 1), op.Mul(old, 0.5)) if centered else at
        at = op.Sub(at, op.Mul(op.cast(axis.new, np.float32), 0.5)) if by_middle else at
        whole = op.cast(op.cast(at, np.int32), np.float32)
        places.append(op.Unsqueeze(op.Add(whole, axis.pixels()), [3 - axis.index]))
    blank = op.constant(0, np.float32)
    if noise == "uniform":
        shape = vector(op, size_along(op, x, 0), int64_vector(op, size), size_along(op, x, 3))
        low, high = op.ReduceMin(x, [1, 2, 3]), op.ReduceMax(x, [1, 2, 3])
        shares = hosted(op, "RandomUniform", [shape], np.float32, sizes_in(shape), dtype_name="float32")
        blank = op.Add(low, op.Mul(shares, op.Sub(high, low)))
    return shaped(_bordered_reader(op, x, axes, blank)(*places), [dims_of(x)[0], *stated_sizes(size, 2), dims_of(x)[3]])


def _folded(axis: Axis, at: Value, mode: FillMode) -> Value:
    """Positions beyond the edge, brought back into the picture."""
    if mode == "CONSTANT":
        return at
    op, last = axis.op, _last(axis)
    size, before = op.Add(last, 1), op.Less(at, 0)
    if mode == "REFLECT":
        period = op.Mul(size, 2)
        turns = op.Mod(at, period, fmod=1)
        from_before = op.Where(op.Less(turns, op.Neg(size)), op.Add(turns, period), op.Sub(op.Neg(turns), 1))
        from_after = op.Where(op.Less(turns, size), turns, op.Sub(op.Sub(period, turns), 1))
        at = op.Where(before, from_before, from_after)
    elif mode == "WRAP":
        laps = op.Floor(op.Div(op.Abs(at), op.Max(last, 1)))
        from_after = op.Where(op.Greater(at, last), op.Sub(at, op.Mul(size, laps)), at)
        at = op.Where(before, op.Add(at, op.Mul(size, op.Add(laps, 1))), from_after)
    return op.Clip(at, 0, last)


def _last(axis: Axis) -> Value:
    return axis.op.cast(axis.op.Sub(axis.old, 1), np.float32)


def _within(axes: list[Axis], *places: Value) -> Value:
    op = axes[0].op
    tests = (
        op.And(op.GreaterOrEqual(at, 0), op.LessOrEqual(at, _last(axis))) for axis, at in zip(axes, places, strict=True)
    )
    return op.And(*(op.Unsqueeze(test, [3]) for test in tests))


def _reader(op: Op, x: Value, pictures: Value, axes: list[Axis]) -> Reader:
    pixels = op.reshape(x, vector(op, count_of(op, op.Shape(x, end=3)), size_along(op, x, 3)))
    (down, across), pictures = axes, op.Unsqueeze(pictures, [1, 2])

    def read(rows: Value, columns: Value) -> Value:
        lines = op.Add(op.Mul(pictures, down.old), down.inside(rows))
        return op.Gather(pixels, op.Add(op.Mul(lines, across.old), across.inside(columns)))

    return read


def _bordered_reader(op: Op, x: Value, axes: list[Axis], blank: Value | np.ndarray) -> Reader:
    """Each picture is read at its own positions, and gives `blank` beyond its edge."""
    read = _reader(op, x, positions(op, size_along(op, x, 0)), axes)
    return lambda rows, columns: op.Where(_within(axes, rows, columns), read(rows, columns), blank)


def _bilinear(op: Op, read: Reader, rows: Value, columns: Value, following: Callable[[Value], Value]) -> Value:
    def between(at: Value, values: Callable[[Value], Value]) -> Value:
        first, second = (op.cast(values(place), np.float32) for place in (op.Floor(at), following(at)))
        return op.Add(first, op.Mul(op.Sub(second, first), op.Unsqueeze(op.Sub(at, op.Floor(at)), [3])))

    return between(rows, lambda row: between(columns, lambda column: read(row, column)))
