"""Convolutions."""

from typing import Literal, cast

from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.values import assume_rank, rank_of, static_shape
from graphkiln.ops.operands import Layout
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
    height, width, channels, multiplier = kernel_shape(kernel, layout)
    grouped = op.reshape(kernel, [height, width, 1, channels * multiplier])
    pads = stated_pads(padding, explicit_paddings, layout)
    return _convolve(op, x, grouped, layout, strides, dilations, pads, groups=channels)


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
    if (attrs := window.attributes(x, pads)) is None:
        x, attrs = window.pad_same(op, x), window.unpadded(x)
    return layout.leave(op, op.Conv(x, as_weights(op, kernel), group=groups or 1, **attrs))


def as_weights(op: Op, kernel: Value) -> Value:
    """A kernel with its axes in ONNX's order."""
    *spatial, channels, filters = range(rank_of(kernel))
    return op.Transpose(kernel, perm=[filters, channels, *spatial])


def kernel_shape(kernel: Value, layout: Layout) -> tuple[int, ...]:
    shape = assume_rank(kernel, layout.rank)
    if static_shape(kernel) is None or 0 in shape:
        raise UnsupportedError("the shape of its kernel must be fixed, and not empty")
    return cast(tuple[int, ...], shape)
