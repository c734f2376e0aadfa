"""To and from TensorFlow's quantised tensors: integers that travel with the floats that their two ends stand for.

Each formula keeps TensorFlow's order of operations, and its mix of float32 and float64.
"""

from typing import Literal, NamedTuple

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import dtype_of
from graphkiln.ops.fake_quantization import along, levels_per_unit
from graphkiln.ops.operands import FLOAT, scalar
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.rounding import round_half_away

Mode = Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"]

_LARGEST_FLOAT_IN_INT32 = 2**31 - 128
_ONE = 2**16  # in the fixed point of requantising


class Range(NamedTuple):
    low: Value
    high: Value

    @classmethod
    def of(cls, op: Op, low: Value, high: Value) -> "Range":
        return cls(scalar(op, low), scalar(op, high))

    def width(self, op: Op) -> Value:
        return op.cast(op.Sub(self.high, self.low), np.float64)


def ends(dtype: np.dtype) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def to_levels(op: Op, x: Value, span: Range, dtype: np.dtype) -> Value:
    first, last = ends(dtype)
    scale = op.cast(_over(op, last - first, span.width(op)), np.float32)
    offset = op.Sub(round_half_away(op, op.Mul(span.low, scale)), first)
    levels = op.Sub(round_half_away(op, op.Mul(x, scale)), offset)
    return op.cast(op.Clip(levels, first, min(last, _LARGEST_FLOAT_IN_INT32)), dtype)


def to_floats(op: Op, x: Value, span: Range) -> Value:
    first, _ = ends(dtype_of(x))
    step, start = _step_and_start(op, span, dtype_of(x))
    step = op.cast(step, np.float32)
    return op.Add(op.Mul(op.cast(x, np.float32), step), op.Sub(start, op.Mul(step, first)))


def exact_level(op: Op, x: Value | float, span: Range, dtype: np.dtype) -> Value:
    """In float64, and beyond the type's ends if `x` is beyond the range."""
    first, last = ends(dtype)
    scale = _over(op, last - first, span.width(op))
    x = op.cast(x, np.float64) if isinstance(x, Value) else op.constant(x, np.float64)
    level, start = (round_half_away(op, op.Mul(each, scale)) for each in (x, op.cast(span.low, np.float64)))
    return op.Add(op.Sub(level, start), first)


def exact_float(op: Op, x: Value, span: Range) -> Value:
    step, start = _step_and_start(op, span, dtype_of(x))
    above = op.Mul(op.Sub(op.cast(x, np.float64), ends(dtype_of(x))[0]), step)
    return op.cast(op.Add(above, op.cast(start, np.float64)), np.float32)


def _step_and_start(op: Op, span: Range, dtype: np.dtype) -> tuple[Value, Value]:
    """The first level is moved to a whole number of steps from zero."""
    first, last = ends(dtype)
    step = op.Div(span.width(op), last - first)
    short = op.cast(step, np.float32)
    return step, op.Where(op.Equal(*span), span.low, op.Mul(round_half_away(op, op.Div(span.low, short)), short))


def _over(op: Op, top: Value | float, width: Value) -> Value:
    return op.Where(op.Equal(width, 0), 0, op.Div(top, width))


@lowers("QuantizeV2")
def quantize(
    op: Op,
    x: Value,
    low: Value,
    high: Value,
    *,
    T: TfType,
    mode: Mode = "MIN_COMBINED",
    round_mode: Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"] = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> tuple[Value, ...]:
    if mode == "MIN_FIRST" and axis != -1:
        raise ModelError("MIN_FIRST has no form with an axis")
    first, last = ends(T.numpy)
    low, high = along(op, low, x, axis), along(op, high, x, axis)
    least_width = op.Mul(op.Max(op.Max(op.Abs(low), op.Abs(high)), 1), ensure_minimum_range)
    low = op.Min(low, 0)
    high = op.Max(op.Max(high, op.Add(low, least_width)), 0)
    if mode == "MIN_FIRST":
        levels = to_levels(op, x, Range(low, high), T.numpy)
    elif mode == "SCALED":
        first += narrow_range
        scale = op.Min(levels_per_unit(op, first, low), levels_per_unit(op, last, high))
        low, high = op.Div(first, scale), op.Div(last, scale)
        levels = op.Mul(op.Max(op.Min(x, high), low), scale)
        levels = op.Round(levels) if round_mode == "HALF_TO_EVEN" else round_half_away(op, levels)
    else:
        scale = op.cast(op.Div(last - first, Range(low, high).width(op)), np.float32)
        levels = op.Mul(op.Sub(op.Max(op.Min(x, high), low), low), scale)
        levels = round_half_away(op, op.Add(levels, first)) if first else op.Add(levels, 0.5)
    return op.cast(levels, T.numpy), *(each if axis == -1 else op.reshape(each, [-1]) for each in (low, high))


@lowers("Dequantize")
def dequantize(
    op: Op,
    x: Value,
    low: Value,
    high: Value,
    *,
    mode: Mode = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: TfType = FLOAT,
) -> Value:
    first, last = ends(dtype_of(x))
    low, high, levels = along(op, low, x, axis), along(op, high, x, axis), op.cast(x, np.float32)
    if mode == "MIN_FIRST":
        result = to_floats(op, x, Range(low, high))
    elif mode == "SCALED":
        step = op.Div(high, last)
        result = op.Mul(levels, op.Max(op.Div(low, first + narrow_range), step) if first else step)
    else:
        result = op.Add(op.Mul(op.Sub(levels, first), op.Div(op.Sub(high, low), last - first)), low)
    return op.cast(result, dtype.numpy)


@lowers("RequantizationRange")
def used_range(op: Op, x: Value, low: Value, high: Value) -> Range:
    span = Range.of(op, low, high)
    least, most = (exact_float(op, reduce(x, keepdims=0), span) for reduce in (op.ReduceMin, op.ReduceMax))
    return Range(op.Min(least, 0), most)


@lowers("QuantizeDownAndShrinkRange")
def shrink(op: Op, x: Value, low: Value, high: Value, *, out_type: TfType) -> tuple[Value, ...]:
    return requantize(op, x, low, high, *used_range(op, x, low, high), out_type=out_type)


@lowers("Requantize")
def requantize(
    op: Op, x: Value, low: Value, high: Value, new_low: Value, new_high: Value, *, out_type: TfType
) -> tuple[Value, ...]:
    if dtype_of(x) != np.int32 or out_type.numpy != np.uint8:
        raise UnsupportedError("only qint32 can be requantised, and only to quint8")
    old, new = Range.of(op, low, high), Range.of(op, new_low, new_high)
    width = new.width(op)
    per_unit = op.cast(_over(op, 255, width), np.float32)
    scale = _over(op, op.Mul(old.width(op), 255 * _ONE), width)
    middle = op.Mul(op.Mul(op.Div(op.Add(*old), 2), per_unit), _ONE)
    start = round_half_away(op, _over(op, op.Mul(op.cast(new.low, np.float64), 255 * _ONE), width))
    scale, middle, start = (op.cast(each, np.int64) for each in (scale, middle, start))
    product = op.Mul(op.cast(x, np.int64), scale)
    fixed = op.Add(op.Div(op.Sub(product, op.Mod(product, 2**32)), 2**32), op.Add(op.Sub(middle, start), _ONE // 2))
    return op.cast(op.Clip(op.Div(fixed, _ONE), 0, 255), np.uint8), *new
