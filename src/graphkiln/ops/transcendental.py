"""Roots, logarithms, trigonometry and special functions."""

from onnx_ir import Value

from graphkiln.ops.registry import Op, lowers


@lowers("Cos", "Erf", "Exp", "Log", "Sin", "Sqrt", "Tanh")
def same_name(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x])[0]


@lowers("Rsqrt")
def rsqrt(op: Op, x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(x))
