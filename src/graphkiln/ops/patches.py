"""The elements under each position of a window, and the ops that are made of them."""

import math
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.ir.values import assume_rank, dims_of, dtype_of
from graphkiln.ops.extents import shaped
from graphkiln.ops.operands import Layout, count_of, positions, size_along, vector
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.windows import Window, stated_pads


def patches(op: Op, x: Value, window: Window, pads: list[int] | None, fill: float = 0) -> Value:
    """From [batch, *space, channels] to [batch, *positions, elements of the window, channels]."""
    count, (batch, *_, channels) = len(window.sizes), dims_of(x)
    if pads is None:
        total = window.same_totals(op, vector(op, *(size_along(op, x, 1 + axis) for axis in range(count))))
        before = op.Div(total, 2)
        x = op.Pad(x, vector(op, 0, before, 0, 0, op.Sub(total, before), 0), fill)
    elif any(pads):
        x = op.Pad(x, [0, *pads[:count], 0, 0, *pads[count:], 0], fill)
    for axis in reversed(range(count)):
        stride, offsets = window.strides[axis], np.arange(window.sizes[axis]) * window.dilations[axis]
        steps = op.Div(op.Add(size_along(op, x, 1 + axis), stride - window.spans[axis]), stride)
        x = op.Gather(x, op.Add(op.Unsqueeze(op.Mul(positions(op, steps), stride), [1]), offsets), axis=1 + axis)
    x = op.Transpose(x, perm=[0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2), 2 * count + 1])
    x = op.reshape(x, vector(op, op.Shape(x, end=1 + count), math.prod(window.sizes), size_along(op, x, -1)))
    return shaped(x, [batch, *[None] * (count + 1), channels])


def least_of(x: Value) -> float:
    """Padding that never wins a maximum."""
    return np.iinfo(dtype_of(x)).min if dtype_of(x).kind in "iu" else -np.inf


@lowers("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(
    op: Op,
    x: Value,
    *,
    ksizes: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    rates: tuple[int, ...] = (1, 1, 1, 1, 1),
) -> Value:
    layout = Layout("NHWC" if op.node.op == "ExtractImagePatches" else "NDHWC")
    assume_rank(x, layout.rank)
    window = Window(layout.spatial(ksizes, "sizes"), layout.spatial(strides, "strides"), layout.spatial(rates, "rates"))
    x = patches(op, x, window, stated_pads(padding, (), layout))
    return op.reshape(x, vector(op, op.Shape(x, end=-2), count_of(op, op.Shape(x, start=-2))))
