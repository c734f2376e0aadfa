"""Resizing pictures.

Where a pixel is chosen by rounding its position, that position is worked out in float32 in TensorFlow's own order of
operations: ONNX's Resize divides where TensorFlow multiplies, and would now and then pick the neighbour.
"""

from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir import Builder
from graphkiln.ir.values import assume_rank, dims_of, dtype_of
from graphkiln.ops.extents import shaped, stated_sizes, whole_factor
from graphkiln.ops.operands import Layout
from graphkiln.ops.registry import Op, lowers

PICTURES = Layout("NHWC")


@dataclass
class Axis:
    """The height or the width of pictures that are being resized."""

    op: Builder
    index: int
    old: Value
    new: Value
    """Both are int64 scalars."""

    def scale(self, align_corners: bool) -> Value:
        """Old pixels for each new one."""
        op, old, new = self.op, self.old, self.new
        if align_corners:
            ends = op.cast(op.Greater(op.Min(old, new), 1), np.int64)
            old, new = op.Sub(old, ends), op.Sub(new, ends)
        return op.Div(op.cast(old, np.float32), op.cast(new, np.float32))

    def pixels(self) -> Value:
        return self.op.cast(self.op.Range(0, self.new, 1), np.float32)

    def inside(self, positions: Value) -> Value:
        return self.op.Clip(self.op.cast(positions, np.int64), 0, self.op.Sub(self.old, 1))


def axes_of(op: Op, x: Value, size: Value) -> list[Axis]:
    assume_rank(x, 4)
    if assume_rank(size, 1)[0] in (0, 1) or len(stated := stated_sizes(size, 2)) != 2:
        raise ModelError("its size must be a height and a width")
    if any(each is not None and each < 1 for each in stated):
        raise ModelError(f"its size {stated} must be positive")
    old, new = op.Shape(x), op.cast(size, np.int64)
    return [Axis(op, 1 + i, op.Gather(old, np.int64(1 + i)), op.Gather(new, np.int64(i))) for i in range(2)]


def check_alignment(align_corners: bool, half_pixel_centers: bool) -> None:
    if align_corners and half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers cannot both be set")


@lowers("ResizeNearestNeighbor")
def resize_nearest(
    op: Op, x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    check_alignment(align_corners, half_pixel_centers)
    axes = axes_of(op, x, size)
    has_kernel = dtype_of(x).itemsize <= 4 and dtype_of(x) != np.uint32  # in ONNX Runtime, or a wider one
    if (
        has_kernel
        and not align_corners
        and all(_repeats_pixels(x, size, index, half_pixel_centers) for index in range(2))
    ):
        return _resize(op, x, size, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    for axis in reversed(axes):  # rows last, since whole rows are the cheaper to copy
        pixels = op.Add(axis.pixels(), 0.5) if half_pixel_centers else axis.pixels()
        positions = op.Mul(pixels, axis.scale(align_corners))
        nearest = op.Add(op.cast(positions, np.float64), 0.5) if align_corners else positions
        x = op.Gather(x, axis.inside(nearest), axis=axis.index)
    return x


def _repeats_pixels(x: Value, size: Value, index: int, half_pixel_centers: bool) -> bool:
    """Whether each pixel becomes the same number of new ones, in spite of rounding."""
    old = dims_of(x)[1 + index]
    if (factor := whole_factor(size, index, old)) is None:
        return False
    if not isinstance(old, int):
        return factor.bit_count() == 1
    pixels = np.arange(old * factor)
    positions = (pixels + 0.5 * half_pixel_centers).astype(np.float32) * (np.float32(1) / np.float32(factor))
    return np.array_equal(np.floor(positions), pixels // factor)


@lowers("ResizeBilinear")
def resize_bilinear(
    op: Op, x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    check_alignment(align_corners, half_pixel_centers)
    axes_of(op, x, size)
    grid = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return _resize(op, op.cast(x, np.float32), size, mode="linear", coordinate_transformation_mode=grid)


def _resize(op: Op, x: Value, size: Value, **attrs: str) -> Value:
    batch, *old, channels = dims_of(x)
    factors = [whole_factor(size, index, old[index]) for index in range(2)]
    if factors == [1, 1]:
        return x
    x = PICTURES.enter(op, x)
    if all(factors):
        resized = op.Resize(x, None, np.array([1, 1, *factors], np.float32), **attrs)
    else:
        sizes = op.Concat(op.Shape(x, end=2), op.cast(size, np.int64), axis=0)
        resized = op.Resize(x, None, None, shaped(sizes, [4]), **attrs)
    return PICTURES.leave(op, shaped(resized, [batch, channels, *stated_sizes(size, 2)]))
