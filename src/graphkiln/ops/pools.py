"""Pooling over windows."""

from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.ir.values import assume_rank, dtype_of
from graphkiln.ops.operands import Layout
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.windows import Padding, Window, stated_pads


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
    x, window = _enter(op, x, layout, ksize, strides)
    if (attrs := window.attributes(x, stated_pads(padding, explicit_paddings, layout))) is None:
        x, attrs = window.pad_same(op, x, -np.inf), window.unpadded(x)
    return layout.leave(op, op.MaxPool(x, **attrs))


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
    x, window = _enter(op, x, layout, ksize, strides)
    if (attrs := window.attributes(x, stated_pads(padding, (), layout))) is not None:
        return layout.leave(op, op.AveragePool(x, **attrs))
    # Padding does not count towards an average.
    ones = op.Expand(np.ones((), dtype_of(x)), op.Concat([1, 1], op.Shape(x, start=2), axis=0))
    total, count = (op.AveragePool(window.pad_same(op, each), **window.unpadded(x)) for each in (x, ones))
    return layout.leave(op, op.Div(total, count))


def _enter(op: Op, x: Value, layout: Layout, ksize: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Value, Window]:
    assume_rank(x, layout.rank)
    sizes = layout.spatial(ksize, "windows")
    return layout.enter(op, x), Window(sizes, layout.spatial(strides, "strides"), [1] * len(sizes))
