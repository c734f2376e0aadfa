"""Arithmetic, element by element."""

import functools

import numpy as np
from onnx_ir import DataType, Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import constant_of, dtype_of, is_float, shape_of
from graphkiln.ops.activations import gelu_in
from graphkiln.ops.hosting import hosted
from graphkiln.ops.operands import broadcast_shape
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.strings import join
from graphkiln.signature import Shape

_BINARY = {"Add": "Add", "AddV2": "Add", "Maximum": "Max", "Minimum": "Min", "Sub": "Sub"}
_ROUNDINGS = {"Ceil": "Ceil", "Floor": "Floor", "Rint": "Round", "Round": "Round"}


@lowers("Abs", "Neg", "Sign")
def unary(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x])[0]


@lowers(*_ROUNDINGS)
def rounded(op: Op, x: Value) -> Value:
    return op.emit(_ROUNDINGS[op.node.op], [x])[0] if is_float(x) else x


@lowers(*_BINARY)
def binary(op: Op, x: Value, y: Value) -> Value:
    if op.node.op in ("Add", "AddV2") and x.dtype == DataType.STRING:
        return join(op, x, y)
    return op.emit(_BINARY[op.node.op], [x, y])[0]


@lowers("Mul")
def multiply(op: Op, x: Value, y: Value) -> Value:
    return gelu_in(op, x, y) or op.Mul(x, y)


@lowers("AccumulateNV2")
def accumulate(op: Op, first: Value, *rest: Value, shape: Shape | None) -> Value:
    return add_all(op, first, *rest)


@lowers("AddN")
def add_all(op: Op, first: Value, *rest: Value) -> Value:
    return functools.reduce(op.Add, rest, first)


@lowers("Square")
def square(op: Op, x: Value) -> Value:
    return op.Mul(x, x)


@lowers("SquaredDifference")
def squared_difference(op: Op, x: Value, y: Value) -> Value:
    return square(op, op.Sub(x, y))


@lowers("Div", "RealDiv")
def divide(op: Op, x: Value, y: Value) -> Value:
    return op.Div(x, y)


@lowers("Inv", "Reciprocal")
def reciprocal(op: Op, x: Value) -> Value:
    return op.Reciprocal(x)


@lowers("TruncateDiv")
def divide_towards_zero(op: Op, x: Value, y: Value) -> Value:
    quotient = op.Div(x, y)
    return op.Where(op.Less(quotient, 0), op.Ceil(quotient), op.Floor(quotient)) if is_float(x) else quotient


@lowers("FloorDiv")
def divide_down(op: Op, x: Value, y: Value) -> Value:
    quotient = op.Div(x, y)
    if is_float(x):
        return op.Floor(quotient)
    return op.Sub(quotient, op.cast(_signs_differ(op, remainder(op, x, y), y), dtype_of(x)))


@lowers("Mod", "TruncateMod")
def remainder(op: Op, x: Value, y: Value) -> Value:
    """With the sign of `x`."""
    return op.Mod(x, y, fmod=1) if is_float(x) else op.Sub(x, op.Mul(op.Div(x, y), y))


@lowers("FloorMod")
def modulo(op: Op, x: Value, y: Value) -> Value:
    """With the sign of `y`."""
    left = remainder(op, x, y)
    return op.Where(_signs_differ(op, left, y), op.Add(left, y), left)


def _signs_differ(op: Op, left: Value, divisor: Value) -> Value:
    return op.Where(op.Less(divisor, 0), op.Greater(left, 0), op.Less(left, 0))


@lowers("DivNoNan")
def divide_or_zero(op: Op, x: Value, y: Value) -> Value:
    return op.Where(op.Equal(y, 0), 0, op.Div(x, y))


@lowers("MulNoNan")
def multiply_or_zero(op: Op, x: Value, y: Value) -> Value:
    return op.Where(op.Equal(y, 0), 0, op.Mul(x, y))


@lowers("Xdivy")
def zero_or_divide(op: Op, x: Value, y: Value) -> Value:
    return op.Where(op.Equal(x, 0), 0, op.Div(x, y))


@lowers("Pow")
def power(op: Op, x: Value, y: Value) -> Value:
    exponent = constant_of(y)
    if exponent is not None and not exponent.ndim and exponent in (1, 2, 3):
        return functools.reduce(op.Mul, [x] * int(exponent))
    if is_float(x):
        return op.Pow(x, y)
    # ONNX Runtime would go by way of doubles.
    return hosted(op, "IntegerPower", [x, y], dtype_of(x), broadcast_shape(shape_of(x), shape_of(y)))


@lowers("ClipByValue")
def clip(op: Op, x: Value, low: Value, high: Value) -> Value:
    return op.Max(op.Min(x, high), low)


@lowers("Cast")
def cast(op: Op, x: Value, *, DstT: TfType, Truncate: bool = False) -> Value:
    if Truncate and is_float(x) and DstT.numpy.kind not in "biu" and DstT.numpy.itemsize <= dtype_of(x).itemsize:
        raise UnsupportedError("Truncate=True is not supported")
    if is_float(x) and DstT.numpy.kind in "iu" and DstT.numpy.itemsize < 4:
        # TensorFlow's vector code saturates, so that a pixel a little over 255 stays white.
        limits = np.iinfo(DstT.numpy)
        x = op.Clip(x if dtype_of(x).itemsize > 2 else op.cast(x, np.float32), limits.min, limits.max)
    return op.cast(x, DstT.numpy)
