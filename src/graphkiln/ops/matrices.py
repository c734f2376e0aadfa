"""Matrix products."""

from onnx_ir import Value

from graphkiln.ir.values import assume_rank
from graphkiln.ops.registry import Op, lowers


@lowers("MatMul")
def matmul(op: Op, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    assume_rank(a, 2), assume_rank(b, 2)
    return op.MatMul(
        op.Transpose(a, perm=[1, 0]) if transpose_a else a, op.Transpose(b, perm=[1, 0]) if transpose_b else b
    )
