"""Reductions along axes."""

from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ops.operands import INT64, int64_vector, known_int
from graphkiln.ops.registry import Op, lowers

_REDUCTIONS = {
    "All": "ReduceMin",
    "Any": "ReduceMax",
    "Max": "ReduceMax",
    "Mean": "ReduceMean",
    "Min": "ReduceMin",
    "Prod": "ReduceProd",
    "Sum": "ReduceSum",
}


@lowers(*_REDUCTIONS)
def reduce(op: Op, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    attrs = {"keepdims": int(keep_dims), "noop_with_empty_axes": 1}
    return op.emit(_REDUCTIONS[op.node.op], [x, int64_vector(op, axes)], attrs)[0]


@lowers("ArgMax", "ArgMin")
def arg_extreme(op: Op, x: Value, axis: Value, *, output_type: TfType = INT64) -> Value:
    attrs = {"axis": known_int(axis, "axis"), "keepdims": 0}
    return op.cast(op.emit(op.node.op, [x], attrs)[0], output_type.numpy)
