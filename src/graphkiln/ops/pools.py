"""Pooling over windows."""

from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import assume_rank, dtype_of
from graphkiln.ops.operands import (
    INT64,
    Layout,
    count_of,
    known_ints,
    positions,
    size_along,
    unwrapped,
    vector,
    zero_of,
)
from graphkiln.ops.patches import least_of, patches
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.scattering import as_rows, scatter_rows
from graphkiln.ops.windows import Padding, Window, stated_pads

_NOWHERE = 2**62


@lowers("MaxPool")
def max_pool(
    op: Op,
    x: Value,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Padding,
    explicit_paddings: tuple[int, ...] = (),
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
) -> Value:
    layout = Layout(data_format)
    if data_format == "NHWC" and len(ksize) == 4 and ksize[3] > 1 and ksize == strides == (1, 1, 1, ksize[3]):
        assume_rank(x, 4)
        grouped = vector(op, op.Shape(x, end=3), op.Div(size_along(op, x, 3), ksize[3]), ksize[3])
        return op.ReduceMax(op.reshape(x, grouped), [4], keepdims=0)
    return _largest(op, x, layout, ksize, strides, stated_pads(padding, explicit_paddings, layout))


@lowers("MaxPoolV2")
def max_pool_by_operands(
    op: Op,
    x: Value,
    ksize: Value,
    strides: Value,
    *,
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
) -> Value:
    sizes, steps = tuple(known_ints(ksize, "window")), tuple(known_ints(strides, "strides"))
    return max_pool(op, x, ksize=sizes, strides=steps, padding=padding, data_format=data_format)


@lowers("MaxPoolWithArgmax")
def max_pool_with_places(
    op: Op,
    x: Value,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    Targmax: TfType = INT64,
    include_batch_in_index: bool = False,
) -> tuple[Value, Value]:
    layout = Layout("NHWC")
    window, pads = _window(x, layout, ksize, strides), stated_pads(padding, (), layout)
    shape = op.Shape(x) if include_batch_in_index else vector(op, 1, op.Shape(x, start=1))
    places = patches(op, op.reshape(positions(op, count_of(op, shape)), shape), window, pads, _NOWHERE)
    largest = _largest(op, x, layout, ksize, strides, pads)
    rivals = patches(op, x, window, pads, least_of(x))
    beaten = op.Less(rivals, op.ReduceMax(rivals, [3]))
    return largest, op.cast(op.ReduceMin(op.Where(beaten, _NOWHERE, places), [3], keepdims=0), Targmax.numpy)


@lowers("MaxPoolGrad")
def unpool(
    op: Op,
    x: Value,
    pooled: Value,
    gradient: Value,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    explicit_paddings: tuple[int, ...] = (),
    data_format: Literal["NHWC"] = "NHWC",
) -> Value:
    """Decoders use this to put each value back where its maximum was."""
    places = max_pool_with_places(op, x, ksize=ksize, strides=strides, padding=padding, include_batch_in_index=True)[1]
    return _scattered_like(op, x, places, gradient)


@lowers("MaxPoolGradWithArgmax")
def unpool_to_places(
    op: Op,
    x: Value,
    gradient: Value,
    places: Value,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    Targmax: TfType,
    include_batch_in_index: bool = False,
) -> Value:
    places = op.cast(places, np.int64)
    if not include_batch_in_index:
        starts = op.Mul(positions(op, size_along(op, x, 0)), count_of(op, op.Shape(x, start=1)))
        places = op.Add(places, op.Unsqueeze(starts, [1, 2, 3]))
    return _scattered_like(op, x, places, gradient)


def _scattered_like(op: Op, x: Value, places: Value, values: Value) -> Value:
    zeros = op.Expand(zero_of(x), count_of(op, op.Shape(x)))
    return op.reshape(scatter_rows(op, zeros, *as_rows(op, values, unwrapped(op, places)), "add"), op.Shape(x))


@lowers("MaxPool3D", "AvgPool3D")
def pool3d(
    op: Op,
    x: Value,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
) -> Value:
    layout, pool = Layout(data_format), _largest if op.node.op == "MaxPool3D" else _average
    return pool(op, x, layout, ksize, strides, stated_pads(padding, (), layout))


@lowers("AvgPool")
def average_pool(
    op: Op,
    x: Value,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
) -> Value:
    layout = Layout(data_format)
    return _average(op, x, layout, ksize, strides, stated_pads(padding, (), layout))


def _largest(
    op: Op, x: Value, layout: Layout, ksize: tuple[int, ...], strides: tuple[int, ...], pads: list[int] | None
) -> Value:
    window = _window(x, layout, ksize, strides)
    if dtype_of(x) == np.int64 and layout.order[1] != 1:  # ONNX pools no type that holds these
        return op.ReduceMax(patches(op, x, window, pads, least_of(x)), [-2], keepdims=0)
    x = layout.enter(op, x)
    if (attrs := window.attributes(x, pads)) is None:
        x, attrs = window.pad_same(op, x, least_of(x)), window.unpadded(x)
    return layout.leave(op, op.MaxPool(x, **attrs))


def _average(
    op: Op, x: Value, layout: Layout, ksize: tuple[int, ...], strides: tuple[int, ...], pads: list[int] | None
) -> Value:
    window = _window(x, layout, ksize, strides)
    if dtype_of(x) == np.float64 and layout.order[1] != 1:  # ONNX Runtime has no kernel
        ones = op.Expand(np.ones(()), vector(op, 1, op.Shape(x, start=1, end=-1), 1))
        return op.Div(*(op.ReduceSum(patches(op, each, window, pads), [-2], keepdims=0) for each in (x, ones)))
    x = layout.enter(op, x)
    if (attrs := window.attributes(x, pads)) is not None:
        return layout.leave(op, op.AveragePool(x, **attrs))
    # Padding does not count towards an average.
    ones = op.Expand(np.ones((), dtype_of(x)), op.Concat([1, 1], op.Shape(x, start=2), axis=0))
    total, count = (op.AveragePool(window.pad_same(op, each), **window.unpadded(x)) for each in (x, ones))
    return layout.leave(op, op.Div(total, count))


def _window(x: Value, layout: Layout, ksize: tuple[int, ...], strides: tuple[int, ...]) -> Window:
    assume_rank(x, layout.rank)
    sizes = layout.spatial(ksize, "windows")
    return Window(sizes, layout.spatial(strides, "strides"), [1] * len(sizes))
