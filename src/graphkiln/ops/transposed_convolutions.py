"""Transposed convolutions, which TensorFlow writes as the gradients of convolutions."""

from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import assume_rank, dims_of
from graphkiln.ops.convolutions import as_grouped, as_weights, kernel_shape
from graphkiln.ops.extents import linear_in, shaped, stated_sizes
from graphkiln.ops.guards import guarded
from graphkiln.ops.operands import Layout
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.windows import Padding, Window, stated_pads


@lowers("Conv2DBackpropInput", "Conv2DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def conv2d_transpose(
    op: Op,
    sizes: Value,
    kernel: Value,
    x: Value,
    *,
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (1, 1, 1, 1),
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
) -> Value:
    layout, groups = Layout(data_format), None
    if op.node.op == "Conv2DBackpropInputV2":
        sizes = shaped(op.Shape(sizes), [4])
    elif op.node.op == "DepthwiseConv2dNativeBackpropInput":
        kernel, groups = as_grouped(op, kernel, layout)
    pads = stated_pads(padding, explicit_paddings, layout)
    return _transpose(op, sizes, kernel, x, layout, strides, dilations, pads, groups)


@lowers("Conv3DBackpropInputV2")
def conv3d_transpose(
    op: Op,
    sizes: Value,
    kernel: Value,
    x: Value,
    *,
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    dilations: tuple[int, ...] = (1, 1, 1, 1, 1),
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
) -> Value:
    layout = Layout(data_format)
    return _transpose(op, sizes, kernel, x, layout, strides, dilations, stated_pads(padding, (), layout))


def _transpose(
    op: Op,
    sizes: Value,
    kernel: Value,
    x: Value,
    layout: Layout,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: list[int] | None,
    groups: int | None = None,
) -> Value:
    """`sizes` is the shape of the result, or only its height and width."""
    *extent, per_group, filters = kernel_shape(kernel, layout)
    window = Window(extent, layout.spatial(strides, "strides"), layout.spatial(dilations, "dilations"))
    assume_rank(x, layout.rank)
    x, stated = layout.enter(op, x), stated_sizes(sizes, layout.rank)
    if len(stated) not in (layout.rank, len(extent)):
        raise ModelError(f"the shape of its result must have {layout.rank} sizes")
    places = layout.order[2:] if len(stated) == layout.rank else list(range(len(extent)))
    channels = stated[layout.order[1]] if len(stated) == layout.rank else None
    groups = groups or max((channels or 0) // per_group, 1)
    if channels not in (None, groups * per_group) or filters % groups:
        raise ModelError(f"its result has {channels} channels, but its kernel gives {groups * per_group}")

    def spread(crops: list[int]) -> Value:
        """A crop below zero, at the far end, stands for positions that no window reaches."""
        attrs = window.attributes(x, [max(crop, 0) for crop in crops]) or {}
        extra = [max(-crop, 0) for crop in crops[len(extent) :]]
        return op.ConvTranspose(x, as_weights(op, kernel), group=groups, output_padding=extra, **attrs)

    if (crops := _fixed_crops(window, x, sizes, places, pads)) is not None:
        result = spread(crops)
    else:
        wanted = op.Gather(op.cast(sizes, np.int64), np.array(places))
        totals = window.same_totals(op, wanted) if pads is None else np.reshape(pads, (2, -1)).sum(0)
        starts = op.Div(totals, 2) if pads is None else pads[: len(extent)]
        steps = op.Div(op.Add(op.Add(wanted, totals), np.subtract(window.strides, window.spans)), window.strides)
        wanted = guarded(op, wanted, op.Equal(steps, op.Shape(x, start=2)), Fault.SHAPE_MISMATCH)
        whole = spread([0] * len(extent) + [1 - stride for stride in window.strides])
        result = op.Slice(whole, starts, op.Add(wanted, starts), np.arange(2, layout.rank))
    return layout.leave(op, shaped(result, [dims_of(x)[0], groups * per_group, *(stated[at] for at in places)]))


def _fixed_crops(window: Window, x: Value, sizes: Value, places: list[int], pads: list[int] | None) -> list[int] | None:
    """What to cut from all that the windows cover, at the start of each axis and then at its end."""
    starts, ends = [], []
    for axis, (size, place, span, stride) in enumerate(
        zip(dims_of(x)[2:], places, window.spans, window.strides, strict=True)
    ):
        wanted = stated_sizes(sizes, max(places) + 1)[place]
        if isinstance(size, str) and (form := linear_in(sizes, place, size)) and form[0] == stride:
            size, wanted = span, span * stride + form[1]  # the crops are the same at every size, so any will do
        if wanted is None or not isinstance(size, int):
            return None
        total = sum(pads[axis :: len(places)]) if pads else max(span - (wanted - 1) % stride - 1, 0)
        if (wanted + total - span) // stride + 1 != size:
            raise ModelError(f"a result of size {wanted} does not fit its input of size {size}")
        starts.append(pads[axis] if pads else total // 2)
        ends.append((size - 1) * stride + span - starts[-1] - wanted)
    return starts + ends
