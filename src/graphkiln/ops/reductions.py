"""Reductions and running totals along axes."""

import functools

import numpy as np
from onnx_ir import Value

from graphkiln.ir.sizes import holds_only_sizes
from graphkiln.ir.values import constant_of, dtype_of, is_float, shape_of, static_shape
from graphkiln.ops.hosting import hosted, mapped
from graphkiln.ops.operands import int64_vector, sizes_in
from graphkiln.ops.registry import Op, lowers

_REDUCTIONS = {
    "All": "ReduceMin",
    "Any": "ReduceMax",
    "Max": "ReduceMax",
    "Mean": "ReduceMean",
    "Min": "ReduceMin",
    "Sum": "ReduceSum",
}
_LONGEST_CHAIN = 8


@lowers(*_REDUCTIONS)
def reduce(op: Op, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return _reduce(op, _REDUCTIONS[op.node.op], x, axes, keep_dims)


def _reduce(op: Op, op_type: str, x: Value, axes: Value, keep_dims: bool) -> Value:
    return op.emit(op_type, [x, int64_vector(op, axes)], {"keepdims": int(keep_dims), "noop_with_empty_axes": 1})[0]


@lowers("Prod")
def product(op: Op, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    """ONNX Runtime multiplies integers as doubles, which is exact enough for sizes alone."""
    result = _reduce(op, "ReduceProd", x, axes, keep_dims)
    sizes = sizes_in(x)
    if is_float(x) or constant_of(result) is not None:
        return result
    if holds_only_sizes(x) and len(sizes or ()) != 1:  # a lone size is picked out below, and so stays known
        return result
    if sizes and len(sizes) <= _LONGEST_CHAIN and static_shape(result) in ((), (1,)):
        factors = (op.Gather(x, np.int64(place)) for place in range(len(sizes)))
        return op.reshape(functools.reduce(op.Mul, factors), op.Shape(result))
    inputs = [x, int64_vector(op, axes)]
    return hosted(op, "IntegerProduct", inputs, dtype_of(x), shape_of(result), keepdims=int(keep_dims))


@lowers("EuclideanNorm")
def norm(op: Op, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    squares = _reduce(op, "ReduceSum", op.Mul(x, x), axes, keep_dims)
    return op.cast(op.Sqrt(squares if is_float(x) else op.cast(squares, np.float64)), dtype_of(x))


@lowers("L2Loss")
def half_of_squares(op: Op, x: Value) -> Value:
    return op.ReduceSum(op.Mul(op.Mul(x, x), 0.5), keepdims=0)


@lowers("Cumsum")
def running_sum(op: Op, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return op.CumSum(x, op.cast(axis, np.int64), exclusive=int(exclusive), reverse=int(reverse))


@lowers("Cumprod", "CumulativeLogsumexp")
def running(op: Op, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    function = "product" if op.node.op == "Cumprod" else "log of sum"
    return mapped(
        op, "Accumulate", [x, axis], dtype_of(x), function=function, exclusive=int(exclusive), reverse=int(reverse)
    )
