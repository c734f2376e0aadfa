"""Tensors made from a few numbers."""

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.faults import Fault
from graphkiln.ir.sizes import holds_only_sizes
from graphkiln.ir.values import constant_of, dtype_of, is_float
from graphkiln.ops.guards import guarded
from graphkiln.ops.operands import int64_vector, positions, scalar, zero_of
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import zero


@lowers("Fill")
def fill(op: Op, dims: Value, value: Value) -> Value:
    return op.Expand(scalar(op, value), int64_vector(op, dims))


@lowers("ZerosLike")
def zeros_like(op: Op, x: Value) -> Value:
    return op.Expand(zero_of(x), op.Shape(x))


@lowers("OnesLike")
def ones_like(op: Op, x: Value) -> Value:
    return op.Expand(np.ones((), dtype_of(x)), op.Shape(x))


@lowers("Empty")
def empty(op: Op, shape: Value, *, dtype: TfType, init: bool = False) -> Value:
    return fill(op, shape, op.constant(zero(dtype.numpy)))


@lowers("Range")
def arange(op: Op, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (scalar(op, each) for each in (start, limit, delta))
    if not (
        holds_only_sizes(limit) and constant_of(limit) is None and constant_of(start) == 0 and constant_of(delta) == 1
    ):
        onwards = op.Where(op.Greater(delta, 0), op.LessOrEqual(start, limit), op.GreaterOrEqual(start, limit))
        limit = guarded(op, limit, op.And(onwards, op.Not(op.Equal(delta, 0))), Fault.RANGE_BACKWARDS)
    if not is_float(start):
        return op.Range(start, limit, delta)
    # ONNX adds the steps up, and their rounding errors with them.
    return _progression(op, start, delta, op.Ceil(op.Div(op.Sub(limit, start), delta)))


@lowers("LinSpace")
def linspace(op: Op, start: Value, stop: Value, count: Value) -> Value:
    last = op.Max(op.Sub(op.cast(count, np.int64), 1), 1)
    values = _progression(op, start, op.Div(op.Sub(stop, start), op.cast(last, dtype_of(start))), count)
    return op.Where(op.Equal(positions(op, count), last), stop, values)


def _progression(op: Op, start: Value, step: Value, count: Value) -> Value:
    return op.Add(start, op.Mul(op.cast(positions(op, count), dtype_of(start)), step))
