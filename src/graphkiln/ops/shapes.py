"""Ops that read or change a tensor's shape, and keep its elements."""

from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import assume_rank, dtype_of, shape_of, static_shape
from graphkiln.ops.guards import guarded, reshaped_exactly
from graphkiln.ops.hosting import hosted, stacked
from graphkiln.ops.operands import INT32, int64_vector, known_ints, positive_axis, scalar, vector
from graphkiln.ops.registry import Op, lowers


@lowers("Shape")
def shape(op: Op, x: Value, *, out_type: TfType = INT32) -> Value:
    return op.cast(op.Shape(x), out_type.numpy)


@lowers("ShapeN")
def shapes(op: Op, *values: Value, out_type: TfType = INT32) -> list[Value]:
    return [shape(op, x, out_type=out_type) for x in values]


@lowers("Size")
def size(op: Op, x: Value, *, out_type: TfType = INT32) -> Value:
    return op.cast(op.ReduceProd(op.Shape(x), keepdims=0), out_type.numpy)


@lowers("Rank")
def rank(op: Op, x: Value) -> Value:
    return scalar(op, shape(op, op.Shape(x)))


@lowers("BroadcastTo")
def broadcast_to(op: Op, x: Value, sizes: Value) -> Value:
    """ONNX would also stretch `sizes` to meet `x`."""
    return reshaped_exactly(op, op.Expand(x, int64_vector(op, sizes)), int64_vector(op, sizes))


@lowers("BroadcastArgs")
def broadcast_shapes(op: Op, first: Value, second: Value) -> Value:
    longest = op.Max(op.Shape(first), op.Shape(second))
    a, b = (op.Pad(each, vector(op, op.Sub(longest, op.Shape(each)), 0), 1) for each in (first, second))
    sizes = op.Where(op.Equal(a, 1), b, a)
    return guarded(op, sizes, op.Or(op.Equal(b, 1), op.Equal(b, sizes)), Fault.SHAPE_MISMATCH)


@lowers("UnravelIndex")
def unravel(op: Op, indices: Value, sizes: Value) -> Value:
    return hosted(
        op, "UnravelIndex", [indices, sizes], dtype_of(indices), stacked(assume_rank(sizes, 1), shape_of(indices))
    )


@lowers("Reshape")
def reshape(op: Op, x: Value, sizes: Value) -> Value:
    return op.reshape(x, int64_vector(op, sizes))


@lowers("ExpandDims")
def expand_dims(op: Op, x: Value, axis: Value) -> Value:
    return op.Unsqueeze(x, int64_vector(op, axis))


@lowers("Squeeze")
def squeeze(op: Op, x: Value, *, squeeze_dims: tuple[int, ...] = ()) -> Value:
    if squeeze_dims:
        return op.Squeeze(x, sorted(set(squeeze_dims)))
    if static_shape(x) is not None:
        return op.Squeeze(x)
    # The rank is then known only at run time, since a free size may turn out to be 1.
    return op.reshape(x, op.Compress(op.Shape(x), op.Not(op.Equal(op.Shape(x), 1)), axis=0))


@lowers("Transpose")
def transpose(op: Op, x: Value, permutation: Value) -> Value:
    order = known_ints(permutation, "permutation")
    assume_rank(x, len(order))
    order = [positive_axis(axis, x) for axis in order]
    if len(set(order)) < len(order):
        raise ModelError(f"{order} is not a permutation")
    return op.Transpose(x, perm=order) if order else x
