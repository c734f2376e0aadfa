"""Matrix products."""

from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import assume_rank
from graphkiln.ops.operands import move_axis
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


def transposed(op: Op, matrices: Value) -> Value:
    return move_axis(op, matrices, -1, -2)
