"""Convolutions."""

from typing import Literal, cast

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.values import assume_rank, dims_of, dtype_of, is_float, rank_of, static_shape
from graphkiln.ops.operands import Layout, count_of, size_along, vector
from graphkiln.ops.patches import least_of, patches
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.windows import Padding, Window, stated_pads


@lowers("Conv2D")
def conv2d(
    op: Op,
    x: Value,
    kernel: Value,
    *,
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (1, 1, 1, 1),
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
) -> Value:
    layout = Layout(data_format)
    return _convolve(op, x, kernel, layout, strides, dilations, stated_pads(padding, explicit_paddings, layout))


@lowers("DepthwiseConv2dNative")
def depthwise_conv2d(
    op: Op,
    x: Value,
    kernel: Value,
    *,
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (1, 1, 1, 1),
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
) -> Value:
    layout = Layout(data_format)
    kernel, groups = as_grouped(op, kernel, layout)
    pads = stated_pads(padding, explicit_paddings, layout)
    return _convolve(op, x, kernel, layout, strides, dilations, pads, groups)


@lowers("Conv3D")
def conv3d(
    op: Op,
    x: Value,
    kernel: Value,
    *,
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    dilations: tuple[int, ...] = (1, 1, 1, 1, 1),
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
) -> Value:
    layout = Layout(data_format)
    return _convolve(op, x, kernel, layout, strides, dilations, stated_pads(padding, (), layout))


@lowers("Conv")
def conv(
    op: Op,
    x: Value,
    kernel: Value,
    *,
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (),
    data_format: Literal["CHANNELS_FIRST", "CHANNELS_LAST"] = "CHANNELS_LAST",
    batch_dims: int = 1,
    groups: int = 1,
) -> Value:
    space = "S" * (rank_of(kernel) - 2)
    layout = Layout(f"NC{space}" if data_format == "CHANNELS_FIRST" else f"N{space}C")
    assume_rank(x, batch_dims + layout.rank - 1)
    batch, pads = op.Shape(x, end=batch_dims), stated_pads(padding, explicit_paddings, layout)
    x = op.reshape(x, vector(op, count_of(op, batch), op.Shape(x, start=batch_dims)))
    x = _convolve(op, x, kernel, layout, strides, dilations or (1,) * layout.rank, pads, groups)
    return op.reshape(x, vector(op, batch, op.Shape(x, start=1)))


@lowers("Dilation2D")
def morphological_dilation(
    op: Op,
    x: Value,
    kernel: Value,
    *,
    strides: tuple[int, ...],
    rates: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
) -> Value:
    layout, shape = Layout("NHWC"), static_shape(kernel)
    if shape is None or len(shape) != 3:
        raise UnsupportedError("its kernel must have three fixed sizes")
    assume_rank(x, 4)
    window = Window(shape[:2], layout.spatial(strides, "strides"), layout.spatial(rates, "rates"))
    pads, heights = stated_pads(padding, (), layout), op.reshape(kernel, [-1, shape[2]])
    sums = op.Add(patches(op, x, window, pads, least_of(x)), heights)
    if not is_float(x):  # whose least value does not stay so in a sum
        ones = op.Expand(np.ones((), np.float32), vector(op, 1, op.Shape(x, start=1, end=3), 1))
        sums = op.Where(op.cast(patches(op, ones, window, pads), bool), sums, least_of(x))
    return op.ReduceMax(sums, [3], keepdims=0)


def _convolve(
    op: Op,
    x: Value,
    kernel: Value,
    layout: Layout,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: list[int] | None,
    groups: int | None = None,
) -> Value:
    *sizes, per_group, filters = kernel_shape(kernel, layout)
    channels = assume_rank(x, layout.rank)[layout.order[1]]
    if isinstance(channels, int):
        # TensorFlow has no attribute for groups: they follow from a kernel that is narrower than its input.
        groups = groups or max(channels // per_group, 1)
        if channels != groups * per_group or filters % groups:
            raise ModelError(f"its input has {channels} channels, but its kernel takes {groups * per_group}")
    window = Window(sizes, layout.spatial(strides, "strides"), layout.spatial(dilations, "dilations"))
    x = layout.enter(op, x)
    if dtype_of(x) in (np.float64, np.int32):  # no back end convolves these
        last = Layout("N" + "S" * len(sizes) + "C")
        x = _multiply_patches(op, patches(op, last.leave(op, x), window, pads), kernel, groups or 1)
        return layout.leave(op, last.enter(op, x))
    if (attrs := window.attributes(x, pads)) is None:
        x, attrs = window.pad_same(op, x), window.unpadded(x)
    return layout.leave(op, op.Conv(x, as_weights(op, kernel), group=groups or 1, **attrs))


def _multiply_patches(op: Op, x: Value, kernel: Value, groups: int) -> Value:
    *_, per_group, filters = cast(tuple[int, ...], dims_of(kernel))
    places = op.Shape(x, end=-2)
    x = op.reshape(x, vector(op, count_of(op, places), size_along(op, x, -2), groups, per_group))
    rows = op.reshape(
        op.Transpose(x, perm=[2, 0, 1, 3]), vector(op, groups, -1, count_of(op, op.Shape(kernel, end=-1)))
    )
    columns = op.Transpose(op.reshape(kernel, [-1, groups, filters // groups]), perm=[1, 0, 2])
    return op.reshape(op.Transpose(op.MatMul(rows, columns), perm=[1, 0, 2]), vector(op, places, filters))


def as_grouped(op: Op, kernel: Value, layout: Layout) -> tuple[Value, int]:
    """A depthwise kernel as that of a grouped convolution, and the number of groups."""
    height, width, channels, multiplier = kernel_shape(kernel, layout)
    return op.reshape(kernel, [height, width, 1, channels * multiplier]), channels


def as_weights(op: Op, kernel: Value) -> Value:
    """A kernel with its axes in ONNX's order."""
    *spatial, channels, filters = range(rank_of(kernel))
    return op.Transpose(kernel, perm=[filters, channels, *spatial])


def kernel_shape(kernel: Value, layout: Layout) -> tuple[int, ...]:
    shape = assume_rank(kernel, layout.rank)
    if static_shape(kernel) is None or 0 in shape:
        raise UnsupportedError("its kernel's shape must be fixed and not empty; state the input shapes with --shape")
    return cast(tuple[int, ...], shape)
