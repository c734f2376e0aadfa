"""Ops that read or change a tensor's shape, and keep its elements."""

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import assume_rank, constant_of, dims_of, dtype_of, shape_of, static_shape
from graphkiln.ops.guards import guarded, reshaped_exactly
from graphkiln.ops.hosting import hosted, stacked
from graphkiln.ops.operands import INT32, count_of, int64_vector, known_ints, positive_axis, scalar, vector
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
    sizes = int64_vector(op, sizes)
    if (stated := constant_of(sizes)) is not None and 0 in stated and -1 in stated:
        # ONNX refuses this. TensorFlow finds the free size from those on each side that are not 0.
        free = op.Div(count_of(op, op.Max(op.Shape(x), 1)), int(stated[stated > 0].prod()))
        sizes = op.Where(op.Equal(sizes, -1), free, sizes)
    return op.reshape(x, sizes)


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


@lowers("DataFormatDimMap")
def axes_in_format(op: Op, axes: Value, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Value:
    return op.Gather(np.array([dst_format.index(letter) for letter in src_format], dtype_of(axes)), axes)


@lowers("DataFormatVecPermute")
def sizes_in_format(op: Op, sizes: Value, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Value:
    """`sizes` has a row for each axis, or for each spatial one."""
    absent = "NC" if dims_of(sizes)[0] == len(src_format) - 2 else ""
    source, target = ([letter for letter in each if letter not in absent] for each in (src_format, dst_format))
    return op.Gather(sizes, np.array(list(map(source.index, target))))
