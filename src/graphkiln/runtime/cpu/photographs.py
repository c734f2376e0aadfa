"""Resize a picture of bytes without first turning all of it into floats.

Only the rows that are needed are read, and each axis is blended in whole lines. ONNX Runtime goes pixel by pixel.
"""

import math

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import attributes, dtype_of, made_by, operands, optional_operand, shape_of
from graphkiln.ops.guards import guarded
from graphkiln.ops.resizing import Axis
from graphkiln.rewrite.driver import rule

_FEWEST_PIXELS = 2**13  # of the result; below, the added nodes cost more than they save


@rule("Resize")
def resize_by_lines(op: Builder, node: Node) -> Value | None:
    turn, sizes, attrs = made_by(node.inputs[0], "Transpose"), optional_operand(node, 3), attributes(node)
    if turn is None or sizes is None or attrs["mode"] != "linear" or list(attributes(turn)["perm"]) != [0, 3, 1, 2]:
        return None
    cast, plane = made_by(turn.inputs[0], "Cast"), (shape_of(node.outputs[0]) or ())[2:]
    if cast is None or dtype_of(x := operands(cast)[0]) != np.uint8 or dtype_of(node.outputs[0]) != np.float32:
        return None
    if math.prod(size if isinstance(size, int) else _FEWEST_PIXELS for size in plane) < _FEWEST_PIXELS:
        return None
    new = op.Slice(sizes, [2], [4])
    new = guarded(op, new, op.Greater(new, 0), Fault.NOT_POSITIVE)
    for index in range(2):
        axis = Axis(op, 1, op.Gather(op.Shape(x), np.int64(1)), op.Gather(new, np.int64(index)))
        # Twice over, this leads from channels last to channels first.
        x = op.Transpose(_blended(x, axis, attrs["coordinate_transformation_mode"]), perm=[0, 2, 3, 1])
    return x


def blend(axis: Axis, grid: str) -> tuple[Value, Value, Value]:
    """For each new line of a bilinear resize: the old ones on either side of it, and the share of the second."""
    op, scale = axis.op, axis.scale(grid == "align_corners")
    if grid == "half_pixel":
        at = op.Sub(op.Mul(op.Add(axis.pixels(), 0.5), scale), 0.5)
    else:
        at = op.Mul(axis.pixels(), scale)
    inside = op.Clip(at, 0, op.cast(op.Sub(axis.old, 1), np.float32))  # as floats, for which Clip is sound
    return op.cast(op.Floor(inside), np.int64), op.cast(op.Ceil(inside), np.int64), op.Sub(at, op.Floor(at))


def _blended(x: Value, axis: Axis, grid: str) -> Value:
    op, (*ends, shares) = axis.op, blend(axis, grid)
    first, second = (op.cast(op.Gather(x, end, axis=1), np.float32) for end in ends)
    return op.Add(first, op.Mul(op.Sub(second, first), op.Unsqueeze(shares, [1, 2])))
