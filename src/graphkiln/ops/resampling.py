"""Resizing with filters wider than two pixels. Each new pixel is a weighted sum of old ones, one axis at a time."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ops.guards import guarded
from graphkiln.ops.operands import positions
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.resizing import Axis, axes_of, check_alignment
from graphkiln.ops.transcendental import polynomial

_CUBIC_STEPS = 1024  # TensorFlow looks its bicubic weights up in a table
_LEAST_TOTAL = 1000 * float(np.finfo(np.float32).tiny)


@lowers("ResizeBicubic")
def resize_bicubic(
    op: Op, x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    check_alignment(align_corners, half_pixel_centers)
    shift, offsets = 0.5 * half_pixel_centers, np.arange(-1, 3, dtype=np.float32)
    for axis in axes_of(op, x, size):
        centres = op.Sub(op.Mul(op.Add(_column(axis), shift), axis.scale(align_corners)), shift)
        fractions = op.Div(op.Round(op.Mul(op.Sub(centres, op.Floor(centres)), _CUBIC_STEPS)), _CUBIC_STEPS)
        taps = op.Add(op.Floor(centres), offsets)
        weights = _cubic(op, op.Abs(op.Sub(offsets, fractions)), -0.5 if half_pixel_centers else -0.75)
        x = _resample(axis, x, taps, _normalised_inside(axis, taps, weights) if half_pixel_centers else weights)
    return x


@lowers("ResizeArea")
def resize_area(op: Op, x: Value, size: Value, *, align_corners: bool = False) -> Value:
    for axis in axes_of(op, x, size):
        scale = axis.scale(align_corners)
        starts, ends = op.Mul(_column(axis), scale), op.Mul(op.Add(_column(axis), 1), scale)
        taps = _run_from(op, op.Floor(starts), op.Add(op.Ceil(scale), 1))
        overlaps = op.Relu(op.Sub(op.Min(op.Add(taps, 1), ends), op.Max(taps, starts)))
        x = _resample(axis, x, op.Min(taps, op.Sub(op.Ceil(ends), 1)), op.Div(overlaps, scale))
    return x


@lowers("ScaleAndTranslate")
def scale_and_translate(
    op: Op,
    x: Value,
    size: Value,
    scales: Value,
    translations: Value,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Value:
    if kernel_type.lower() not in _FILTERS:
        raise ModelError(f"there is no filter {kernel_type!r}")
    radius, weigh = _FILTERS[kernel_type.lower()]
    scales = guarded(op, scales, op.Greater(scales, 0), Fault.NOT_POSITIVE)
    for axis in axes_of(op, x, size):
        scale, translation = (op.Gather(pair, np.int64(axis.index - 1)) for pair in (scales, translations))
        step = op.Reciprocal(scale)
        stretch = op.Max(step, 1) if antialias else op.constant(1, np.float32)
        reach = op.Mul(stretch, radius)
        centres = op.Sub(op.Mul(op.Add(_column(axis), 0.5), step), op.Mul(step, translation))
        first, last = op.Ceil(op.Sub(op.Sub(centres, reach), 0.5)), op.Floor(op.Sub(op.Add(centres, reach), 0.5))
        old = op.cast(axis.old, np.float32)
        taps = _run_from(op, op.Relu(first), op.Min(op.Add(op.Mul(op.Ceil(reach), 2), 1), old))
        weights = weigh(op, op.Abs(op.Mul(op.Sub(op.Add(taps, 0.5), centres), op.Reciprocal(stretch))))
        weights = op.Where(op.Or(op.Less(centres, 0), op.Greater(centres, old)), 0, weights)
        x = _resample(axis, x, op.Min(taps, last), _normalised_inside(axis, taps, weights))
    return x


def _column(axis: Axis) -> Value:
    return axis.op.Unsqueeze(axis.pixels(), [1])


def _run_from(op: Op, starts: Value, length: Value) -> Value:
    return op.Add(starts, op.cast(positions(op, length), np.float32))


def _normalised_inside(axis: Axis, taps: Value, weights: Value) -> Value:
    """Pixels beyond the picture's edge give their share to the others."""
    op = axis.op
    weights = op.Where(op.Equal(op.cast(axis.inside(taps), np.float32), taps), weights, 0)
    totals = op.ReduceSum(weights, [1])
    return op.Where(op.Less(op.Abs(totals), _LEAST_TOTAL), 0, op.Div(weights, totals))


def _resample(axis: Axis, x: Value, taps: Value, weights: Value) -> Value:
    """`taps` and `weights` have a row for each new pixel."""
    op = axis.op
    sources = op.Gather(op.cast(x, np.float32), axis.inside(taps), axis=axis.index)
    weighted = op.Mul(sources, op.Unsqueeze(weights, list(range(2, 5 - axis.index))))
    return op.ReduceSum(weighted, [axis.index + 1], keepdims=0)


def _spline(op: Op, distance: Value, near: tuple[float, ...], far: tuple[float, ...]) -> Value:
    beyond_one = op.Where(op.Less(distance, 2), polynomial(op, distance, *far), 0)
    return op.Where(op.Less(distance, 1), polynomial(op, distance, *near), beyond_one)


def _cubic(op: Op, distance: Value, a: float) -> Value:
    return _spline(op, distance, (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a))


def _lanczos(op: Op, distance: Value, radius: int) -> Value:
    angle = op.Mul(distance, math.pi)
    lobes = op.Div(op.Mul(op.Mul(op.Sin(angle), op.Sin(op.Div(angle, radius))), radius), op.Mul(angle, angle))
    return op.Where(op.Greater(distance, radius), 0, op.Where(op.Greater(distance, 1e-3), lobes, 1))


_FILTERS: dict[str, tuple[float, Callable[[Op, Value], Value]]] = {
    **{f"lanczos{radius}": (radius, partial(_lanczos, radius=radius)) for radius in (1, 3, 5)},
    "box": (1, lambda op, distance: op.Mul(op.Add(op.Sign(op.Sub(0.5, distance)), 1), 0.5)),
    "gaussian": (
        1.5,
        lambda op, distance: op.Where(op.Less(distance, 1.5), op.Exp(polynomial(op, distance, -2, 0, 0)), 0),
    ),
    "keyscubic": (2, partial(_cubic, a=-0.5)),
    "mitchellcubic": (2, partial(_spline, near=(7 / 6, -2, 0, 8 / 9), far=(-7 / 18, 2, -10 / 3, 16 / 9))),
    "triangle": (1, lambda op, distance: op.Relu(op.Sub(1, distance))),
}
"""Each one's radius, and its weight for a pixel at a distance."""
