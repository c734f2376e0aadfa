"""XLA's slices at places that depend on the data, as in the cache of a text generator.

Their sizes do not depend on it, so they are gathers and a GPU needs no new kernel for a new place.
"""

import numpy as np
from onnx_ir import Value

from graphkiln.ir.faults import Fault
from graphkiln.ir.values import assume_rank, dims_of
from graphkiln.ops.guards import guarded, within
from graphkiln.ops.operands import entries, part, positions, size_along, vector
from graphkiln.ops.registry import Op, lowers


@lowers("XlaDynamicSlice")
def read(op: Op, x: Value, starts: Value, sizes: Value) -> Value:
    lengths = entries(op, sizes, "sizes")
    assume_rank(x, len(lengths))
    starts = _moved_inside(op, x, starts, vector(op, *lengths))
    for axis, length in enumerate(lengths):
        if length != dims_of(x)[axis]:
            x = op.Gather(x, op.Add(positions(op, vector(op, length)), part(op, starts, axis, axis + 1)), axis=axis)
    return x


@lowers("XlaDynamicUpdateSlice")
def write(op: Op, x: Value, update: Value, starts: Value) -> Value:
    dims, inside = dims_of(x), op.constant(True)
    starts = _moved_inside(op, x, starts, op.Shape(update))
    for axis, (whole, own) in enumerate(zip(dims, assume_rank(update, len(dims)), strict=True)):
        if whole == own:
            continue
        places = op.Sub(positions(op, size_along(op, x, axis)), part(op, starts, axis, axis + 1))
        is_new = within(op, places, 0, size_along(op, update, axis))
        update = op.Gather(update, op.Where(is_new, places, 0), axis=axis)
        inside = op.And(inside, op.reshape(is_new, [-1] + [1] * (len(dims) - 1 - axis)))
    return op.Where(inside, update, x)


def _moved_inside(op: Op, x: Value, starts: Value, sizes: Value) -> Value:
    """A slice that would reach outside `x` is moved, and not cut."""
    room = op.Sub(op.Shape(x), sizes)
    room = guarded(op, room, op.GreaterOrEqual(room, 0), Fault.SLICE_OUT_OF_RANGE)
    return op.Min(op.Max(op.cast(starts, np.int64), 0), room)
