"""Matrix products."""

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import assume_rank, shape_of
from graphkiln.ops.guards import reshaped_exactly
from graphkiln.ops.operands import count_of, move_axis, size_along, vector
from graphkiln.ops.registry import Op, lowers


@lowers("MatMul")
def matmul(op: Op, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    assume_rank(a, 2), assume_rank(b, 2)
    return batch_matmul(op, a, b, adj_x=transpose_a, adj_y=transpose_b)


@lowers("BatchMatMul", "BatchMatMulV2")
def batch_matmul(op: Op, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False) -> Value:
    return op.MatMul(transposed(op, x) if adj_x else x, transposed(op, y) if adj_y else y)


@lowers("BatchMatMulV3")
def mixed_matmul(op: Op, x: Value, y: Value, *, Tout: TfType, adj_x: bool = False, adj_y: bool = False) -> Value:
    return batch_matmul(op, op.cast(x, Tout.numpy), op.cast(y, Tout.numpy), adj_x=adj_x, adj_y=adj_y)


@lowers("SparseMatMul")
def hinted_matmul(
    op: Op,
    a: Value,
    b: Value,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
) -> Value:
    """Both are dense. The hints say only that many of their elements are 0."""
    return matmul(op, op.cast(a, np.float32), op.cast(b, np.float32), transpose_a=transpose_a, transpose_b=transpose_b)


@lowers("Cross")
def cross(op: Op, a: Value, b: Value) -> Value:
    shape = vector(op, op.Shape(a, end=-1), 3)
    a, b = reshaped_exactly(op, a, shape), reshaped_exactly(op, b, shape)
    (a1, a2), (b1, b2) = ([op.Gather(x, np.roll(np.arange(3), -step), axis=-1) for step in (1, 2)] for x in (a, b))
    return op.Sub(op.Mul(a1, b2), op.Mul(a2, b1))


def transposed(op: Op, matrices: Value) -> Value:
    if shape_of(matrices) is not None:
        return move_axis(op, matrices, -1, -2)
    batch, rows, columns = op.Shape(matrices, end=-2), size_along(op, matrices, -2), size_along(op, matrices, -1)
    stack = op.reshape(matrices, vector(op, *(op.reshape(size, [1]) for size in (count_of(op, batch), rows, columns))))
    return op.reshape(op.Transpose(stack, perm=[0, 2, 1]), vector(op, batch, columns, rows))
