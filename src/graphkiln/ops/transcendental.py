"""Roots, logarithms, trigonometry and special functions."""

import functools
import math

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.ir.values import dtype_of, is_float, shape_of
from graphkiln.ops.hosting import hosted, mapped
from graphkiln.ops.operands import broadcast_shape
from graphkiln.ops.registry import Op, lowers

ERFC_OF = "erfc of"
"""In the notes of an Erfc's result, its argument."""


@lowers("Cos", "Exp", "Log", "Sin", "Sqrt", "Tanh")
def same_name(op: Op, x: Value) -> Value:
    return op.emit(op.node.op, [x])[0]


@lowers("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh", "Tan")
def single_precision(op: Op, x: Value) -> Value:
    return _function(op, op.node.op, x)


def _function(op: Op, name: str, x: Value) -> Value:
    """ONNX Runtime has none of these for doubles."""
    return _on_host(op, name, x) if dtype_of(x) == np.float64 else op.emit(name, [x])[0]


@lowers("BesselI0", "BesselI0e", "Digamma", "Erfinv", "Lgamma", "Ndtri")
def special(op: Op, x: Value) -> Value:
    return _on_host(op, op.node.op, x)


def _on_host(op: Op, name: str, x: Value) -> Value:
    if not is_float(x):
        raise UnsupportedError(f"{dtype_of(x)} is not supported")
    return mapped(op, "RealFunction", [x], dtype_of(x), name=name)


@lowers("NextAfter")
def next_after(op: Op, x: Value, towards: Value) -> Value:
    return hosted(op, "NextAfter", [x, towards], dtype_of(x), broadcast_shape(shape_of(x), shape_of(towards)))


@lowers("Rsqrt")
def rsqrt(op: Op, x: Value) -> Value:
    return op.Reciprocal(op.Sqrt(x))


@lowers("Expm1")
def expm1(op: Op, x: Value) -> Value:
    """In a form that keeps its digits near 0."""
    return op.Mul(op.Tanh(op.Mul(x, 0.5)), op.Add(op.Exp(x), 1))


@lowers("Log1p")
def log1p(op: Op, x: Value) -> Value:
    """Scaled by what rounding did to `1 + x`."""
    rounded = op.Add(x, 1)
    kept, plain = op.Sub(rounded, 1), op.Log(rounded)
    return op.Where(op.Equal(kept, x), plain, op.Where(op.Equal(kept, 0), x, op.Mul(plain, op.Div(x, kept))))


@lowers("Xlogy")
def zero_or_log(op: Op, x: Value, y: Value) -> Value:
    return op.Where(op.Equal(x, 0), 0, op.Mul(x, op.Log(y)))


@lowers("Xlog1py")
def zero_or_log1p(op: Op, x: Value, y: Value) -> Value:
    return op.Where(op.Equal(x, 0), 0, op.Mul(x, log1p(op, y)))


@lowers("Atan2")
def atan2(op: Op, y: Value, x: Value) -> Value:
    def has_minus(value: Value) -> Value:
        return op.Or(op.Less(value, 0), op.Less(op.Reciprocal(value), 0))  # true of -0 too

    rise, run = op.Abs(y), op.Abs(x)
    # 0 over 0 and infinity over infinity have angles, though they have no quotients.
    angle = _function(op, "Atan", op.Where(op.Equal(rise, run), op.Sign(run), op.Div(rise, run)))
    angle = op.Where(has_minus(x), op.Sub(math.pi, angle), angle)
    return op.Where(has_minus(y), op.Neg(angle), angle)


@lowers("Erfc")
def erfc(op: Op, x: Value) -> Value:
    """`1 - erf(x)` would lose the tail, which is what this op is for."""
    if dtype_of(x) == np.float64:
        return _on_host(op, "Erfc", x)
    wide = op.cast(x, np.float32)
    t = op.Div(2, op.Add(op.Abs(wide), 2))
    correction = polynomial(op, t, *reversed(_erfc_correction()))
    tail = op.Mul(t, op.Exp(op.Sub(correction, op.Mul(wide, wide))))
    result = op.cast(op.Where(op.Less(wide, 0), op.Sub(2, tail), tail), dtype_of(x))
    result.meta[ERFC_OF] = x
    return result


def polynomial(op: Op, x: Value, first: float, *rest: float) -> Value:
    """The coefficients start at the highest power."""
    result = op.constant(first, dtype_of(x))
    for coefficient in rest:
        result = op.Add(op.Mul(result, x), coefficient)
    return result


@functools.cache
def _erfc_correction() -> list[float]:
    """The polynomial p for which erfc(x) = t exp(p(t) - x²), with t = 2 / (2 + x), until float32 underflows."""

    def exact(t: np.ndarray) -> np.ndarray:
        x = 2 / t - 2
        return np.log(np.vectorize(math.erfc)(x) / t) + x * x

    fitted = np.polynomial.Chebyshev.interpolate(exact, 9, domain=[0.16, 1])
    return fitted.convert(kind=np.polynomial.Polynomial).coef.astype(np.float64).tolist()
