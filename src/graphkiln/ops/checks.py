"""Ops that stop a run whose data is wrong, and those that only print."""

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.effects import require
from graphkiln.ir.values import dtype_of, may_agree, shape_of
from graphkiln.ops.hosting import hosted
from graphkiln.ops.operands import part, vector
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import STRING, Shape, shape_text


@lowers("Assert")
def assertion(op: Op, condition: Value, *data: Value, summarize: int = 3) -> None:
    require(op, condition, *data, summarize=summarize)


@lowers("CheckNumerics", "CheckNumericsV2")
def check_numerics(op: Op, x: Value, *, message: str) -> Value:
    # x - x is 0 where x is finite, and NaN elsewhere.
    total = op.ReduceSum(op.Sub(x, x), keepdims=0)
    require(op, op.Not(op.IsNaN(total)), f"{message}: the tensor has NaN or Inf values")
    return x


@lowers("EnsureShape")
def ensure_shape(op: Op, x: Value, *, shape: Shape | None) -> Value:
    """The sizes that are checked here are known from here on."""
    dims, sizes = shape_of(x), op.Shape(x)
    if shape is None:
        return x
    if dims is not None and not may_agree(dims, shape):
        raise ModelError(f"its input of shape {shape_text(dims)} must have the shape {shape_text(shape)}")
    if dims is not None and all(size in (None, dim) for size, dim in zip(shape, dims, strict=True)):
        return x
    # Whatever the rank turns out to be, this has one entry more than `shape`, and only that one should be -1.
    found = part(op, vector(op, sizes, [-1] * (len(shape) + 1)), 0, len(shape) + 1) if dims is None else sizes
    wanted = [part(op, found, axis, axis + 1) if size is None else size for axis, size in enumerate(shape)]
    expected = vector(op, op.Max(vector(op, *wanted), 0), -1) if dims is None else vector(op, *wanted)
    require(op, op.Equal(found, expected), f"its input must have the shape {shape_text(shape)}, and has", sizes)
    return op.reshape(x, vector(op, *wanted))


@lowers("Print")
def print_and_pass(op: Op, x: Value, *data: Value, message: str = "", first_n: int = -1, summarize: int = 3) -> Value:
    """An engine does not write its callers' data to a log."""
    return x


@lowers("PrintV2")
def print_text(op: Op, text: Value, *, output_stream: str = "stderr", end: str = "\n") -> None:
    pass


@lowers("ToBool")
def truth(op: Op, x: Value) -> Value:
    """A scalar is true unless it is zero or empty. Any other tensor is true if it has elements."""
    dims = shape_of(x)
    if dims is None and dtype_of(x) == np.bool_:  # a predicate whose rank was lost is no reason to leave the engine
        rank, size = op.Size(op.Shape(x)), op.Size(x)
        first = op.Gather(op.Concat(op.reshape(x, [-1]), [False], axis=0), np.int64(0))
        return op.Or(first, op.Greater(op.Mul(rank, size), 0))
    if dims == () and dtype_of(x) != STRING:
        return op.cast(x, bool)
    return op.Greater(op.Size(x), 0) if dims else hosted(op, "ToBool", [x], bool, ())
