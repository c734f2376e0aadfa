"""Arithmetic and activations, element by element."""

from typing import Literal

from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import is_float
from graphkiln.ops.registry import Op, lowers

_SAME_NAME = ("Abs", "Erf", "Exp", "Log", "Neg", "Relu", "Sigmoid", "Sqrt", "Tanh")
_BINARY = {"Add": "Add", "AddV2": "Add", "Maximum": "Max", "Minimum": "Min", "Mul": "Mul", "Sub": "Sub"}


@lowers(*_SAME_NAME)
def unary(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x])[0]


@lowers(*_BINARY)
def binary(op: Op, x: Value, y: Value) -> Value:
    return op.emit(_BINARY[op.node.op], [x, y])[0]


@lowers("RealDiv")
def divide(op: Op, x: Value, y: Value) -> Value:
    if not is_float(x):
        raise UnsupportedError("integers are not supported")
    return op.Div(x, y)


@lowers("Rsqrt")
def rsqrt(op: Op, x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(x))


@lowers("Square")
def square(op: Op, x: Value) -> Value:
    return op.Mul(x, x)


@lowers("SquaredDifference")
def squared_difference(op: Op, x: Value, y: Value) -> Value:
    return square(op, op.Sub(x, y))


@lowers("Relu6")
def relu6(op: Op, x: Value) -> Value:
    return op.Clip(x, 0, 6)


@lowers("LeakyRelu")
def leaky_relu(op: Op, x: Value, *, alpha: float = 0.2) -> Value:
    return op.LeakyRelu(x, alpha=alpha)


@lowers("Cast")
def cast(op: Op, x: Value, *, DstT: TfType, Truncate: Literal[False] = False) -> Value:
    return op.cast(x, DstT.numpy)
