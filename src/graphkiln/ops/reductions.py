"""Reductions, and the normalisations made of them."""

from onnx_ir import Value

from graphkiln.ops.operands import int64_vector
from graphkiln.ops.registry import Op, lowers

_REDUCTIONS = {"Max": "ReduceMax", "Mean": "ReduceMean", "Min": "ReduceMin", "Prod": "ReduceProd", "Sum": "ReduceSum"}


@lowers(*_REDUCTIONS)
def reduce(op: Op, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    attrs = {"keepdims": int(keep_dims), "noop_with_empty_axes": 1}
    return op.emit(_REDUCTIONS[op.node.op], [x, int64_vector(op, axes)], attrs)[0]


@lowers("Softmax")
def softmax(op: Op, x: Value) -> Value:
    return op.Softmax(x, axis=-1)
