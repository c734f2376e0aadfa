"""Ops that read or change a tensor's shape, and keep its elements."""

from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import static_shape
from graphkiln.ops.operands import INT32, int64_vector, known_ints, scalar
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
    return op.Expand(x, int64_vector(op, sizes))


@lowers("Reshape")
def reshape(op: Op, x: Value, sizes: Value) -> Value:
    return op.reshape(x, int64_vector(op, sizes))


@lowers("ExpandDims")
def expand_dims(op: Op, x: Value, axis: Value) -> Value:
    return op.Unsqueeze(x, int64_vector(op, axis))


@lowers("Squeeze")
def squeeze(op: Op, x: Value, *, squeeze_dims: tuple[int, ...] = ()) -> Value:
    if not squeeze_dims and static_shape(x) is None:
        raise UnsupportedError("it names no axes, and its input has a free size")
    return op.Squeeze(x, list(squeeze_dims) or None)


@lowers("Transpose")
def transpose(op: Op, x: Value, permutation: Value) -> Value:
    order = known_ints(permutation, "permutation")
    return op.Transpose(x, perm=[axis + len(order) if axis < 0 else axis for axis in order])
