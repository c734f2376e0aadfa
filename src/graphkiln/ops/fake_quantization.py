"""Floats that are rounded as if they had been quantised.

Each formula keeps TensorFlow's order of operations, since a last bit decides which of two levels a tie goes to.
"""

from typing import Literal

import numpy as np
from ml_dtypes import finfo
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import dtype_of, rank_of
from graphkiln.ops.guards import guarded
from graphkiln.ops.operands import known_int, positive_axis
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.rounding import round_half_away, round_half_up


@lowers("FakeQuantWithMinMaxArgs")
def fake_quant_by_attributes(
    op: Op, x: Value, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    if min >= max:
        raise ModelError(f"its range from {min:g} to {max:g} is empty")
    low, high = (op.constant(each, np.float32) for each in (min, max))
    return fake_quant(op, x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@lowers("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(op: Op, x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False) -> Value:
    if not 2 <= num_bits <= 16:
        raise ModelError(f"its num_bits must be from 2 to 16, not {num_bits}")
    first, last = int(narrow_range), 2**num_bits - 1
    # A range from 0 to 0 has not been trained yet, and gives zeros.
    untrained = op.And(op.Equal(low, 0), op.Equal(high, 0))
    width = op.Where(untrained, 1, op.Sub(high, low))
    step, per_unit = op.Div(width, last - first), op.Div(last - first, width)
    zero = round_half_away(op, op.Clip(op.Sub(first, op.Div(low, step)), first, last))
    low, high = (op.Mul(op.Sub(end, zero), step) for end in (first, last))
    shifted = op.Sub(op.Max(op.Min(x, high), low), low)
    levels = op.Div(shifted, step) if op.node.op == "FakeQuantWithMinMaxVars" else op.Mul(shifted, per_unit)
    below_zero = op.Floor(op.Sub(0.5, op.Mul(low, per_unit)))
    return op.Mul(op.Floor(op.Add(op.Sub(levels, below_zero), 0.5)), op.Where(untrained, 0, step))


@lowers("QuantizeAndDequantize")
def round_trip_by_attributes(
    op: Op,
    x: Value,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    input_min: float = 0.0,
    input_max: float = 0.0,
) -> Value:
    low, high = (op.constant(each, dtype_of(x)) for each in (input_min, input_max))
    return round_trip(op, x, low, high, signed_input=signed_input, num_bits=num_bits, range_given=range_given)


@lowers("QuantizeAndDequantizeV3")
def round_trip_by_operands(
    op: Op,
    x: Value,
    low: Value,
    high: Value,
    bits: Value,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    return round_trip(
        op,
        x,
        low,
        high,
        signed_input=signed_input,
        num_bits=known_int(bits, "number of bits"),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@lowers("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def round_trip(
    op: Op,
    x: Value,
    low: Value,
    high: Value,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    if not 0 < num_bits < 63 - signed_input:
        raise ModelError(f"its num_bits of {num_bits} is out of range")
    if range_given:
        low = guarded(op, low, op.LessOrEqual(low, high), Fault.BAD_RANGE)
        low, high = along(op, low, x, axis), along(op, high, x, axis)
    elif axis == -1:
        low, high = op.ReduceMin(x, keepdims=0), op.ReduceMax(x, keepdims=0)
    else:
        others = [each for each in range(rank_of(x)) if each != positive_axis(axis, x)]
        low, high = (reduce(x, others, noop_with_empty_axes=1) for reduce in (op.ReduceMin, op.ReduceMax))
    first = narrow_range - 2 ** (num_bits - 1) if signed_input else 0
    last = 2 ** (num_bits - signed_input) - 1
    by_low, by_high = levels_per_unit(op, first, low), levels_per_unit(op, last, high)
    low_decides = op.Less(by_low, by_high)
    step = op.Where(low_decides, op.Div(low, first or 1), op.Div(high, last))
    if range_given:
        low, high = op.Where(low_decides, low, op.Mul(step, first)), op.Where(low_decides, op.Mul(step, last), high)
        x = op.Max(op.Min(x, high), low)
    levels = op.Mul(x, op.Min(by_low, by_high))
    return op.Mul(round_half_up(op, levels) if round_mode == "HALF_UP" else op.Round(levels), step)


def levels_per_unit(op: Op, level: int, limit: Value) -> Value:
    """The scale that takes `limit` to `level`. Where their signs differ, this end of the range sets no bound."""
    return op.Where(op.Greater(op.Mul(limit, level), 0), op.Div(level, limit), float(finfo(dtype_of(limit)).max))


def along(op: Op, limits: Value, x: Value, axis: int) -> Value:
    """One limit for each slice of `x` along `axis`, or one for all if that is -1."""
    return op.reshape(
        limits, np.array([] if axis == -1 else [-1] + [1] * (rank_of(x) - 1 - positive_axis(axis, x)), np.int64)
    )
