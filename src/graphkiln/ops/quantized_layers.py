"""Layers that compute on quantised tensors. Each gives integers and the range that they stand for."""

import math
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import assume_rank, dtype_of, static_shape
from graphkiln.ops.convolutions import as_weights, kernel_shape
from graphkiln.ops.guards import guarded
from graphkiln.ops.joining import concat
from graphkiln.ops.matrices import transposed
from graphkiln.ops.operands import Layout
from graphkiln.ops.pools import average_pool, max_pool
from graphkiln.ops.quantization import Range, ends, exact_float, exact_level, to_floats, to_levels
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.resizing import Axis, axes_of
from graphkiln.ops.shapes import reshape
from graphkiln.ops.windows import Window, stated_pads

Quantized = tuple[Value, Value, Value]

QINT32, QUINT8 = TfType("qint32"), TfType("quint8")

_WIDE = np.dtype(np.int32)
_WHOLE_PIXEL = 2**7


@lowers("QuantizedConv2D")
def conv2d(
    op: Op,
    x: Value,
    kernel: Value,
    *limits: Value,
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    dilations: tuple[int, ...] = (1, 1, 1, 1),
    out_type: TfType = QINT32,
) -> Quantized:
    layout, spans = Layout("NHWC"), _ranges(op, [x, kernel], limits, out_type)
    sizes = kernel_shape(kernel, layout)[:2]
    window = Window(sizes, layout.spatial(strides, "strides"), layout.spatial(dilations, "dilations"))
    zeros = [_zero_level(op, span) for span in spans]
    assume_rank(x, 4)
    x = layout.enter(op, x)
    if (attrs := window.attributes(x, stated_pads(padding, (), layout))) is None:
        x, attrs = window.pad_same(op, x, zeros[0]), window.unpadded(x)
    return layout.leave(op, op.ConvInteger(x, as_weights(op, kernel), *zeros, **attrs)), *_of_product(op, *spans)


@lowers("QuantizedMatMul")
def matmul(
    op: Op,
    a: Value,
    b: Value,
    *limits: Value,
    transpose_a: bool = False,
    transpose_b: bool = False,
    Toutput: TfType = QINT32,
    Tactivation: TfType = QUINT8,
) -> Quantized:
    spans = _ranges(op, [a, b], limits, Toutput)
    assume_rank(a, 2), assume_rank(b, 2)
    a, b = transposed(op, a) if transpose_a else a, transposed(op, b) if transpose_b else b
    return op.MatMulInteger(a, b, *(_zero_level(op, span) for span in spans)), *_of_product(op, *spans)


@lowers("QuantizedMul")
def multiply(op: Op, x: Value, y: Value, *limits: Value, Toutput: TfType = QINT32) -> Quantized:
    spans = _ranges(op, [x, y], limits, Toutput)
    x, y = (
        op.Sub(op.cast(each, _WIDE), op.cast(exact_level(op, 0, span, dtype_of(each)), _WIDE))
        for each, span in zip((x, y), spans, strict=True)
    )
    return op.Mul(x, y), *_of_product(op, *spans)


@lowers("QuantizedAdd")
def add(op: Op, x: Value, y: Value, *limits: Value, Toutput: TfType = QINT32) -> Quantized:
    spans = _ranges(op, [x, y], limits, Toutput)
    total = _of_sum(op, spans, headroom=14)

    def widened(levels: Value, span: Range) -> Value:
        def exactly(each: Value) -> Value:
            return op.cast(exact_level(op, exact_float(op, each, span), total, _WIDE), _WIDE)

        if (shape := static_shape(levels)) is not None and math.prod(shape) == 1:
            return exactly(levels)
        first, second = (exactly(op.constant(level, np.uint8)) for level in range(2))
        return op.Add(op.Mul(op.cast(levels, _WIDE), op.Sub(second, first)), first)

    return op.Add(widened(x, spans[0]), widened(y, spans[1])), *total


@lowers("QuantizedBiasAdd")
def bias_add(op: Op, x: Value, bias: Value, *limits: Value, out_type: TfType) -> Quantized:
    spans = _ranges(op, [x, bias], limits, out_type, narrow=(np.uint8, np.int8))
    total = _of_sum(op, spans, headroom=17)
    x, bias = (to_levels(op, to_floats(op, *pair), total, _WIDE) for pair in zip((x, bias), spans, strict=True))
    return op.Add(x, op.Add(bias, op.cast(exact_level(op, 0, total, _WIDE), _WIDE))), *total


@lowers("QuantizedBatchNormWithGlobalNormalization")
def batch_norm(
    op: Op, *operands: Value, out_type: TfType, variance_epsilon: float, scale_after_normalization: bool
) -> Quantized:
    """In fixed point, over a range that is always the same."""
    if out_type != QINT32 or dtype_of(operands[0]) != np.uint8:
        raise UnsupportedError("it must make qint32 from quint8")
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    x, mean, variance, beta, gamma = (exact_float(op, levels, Range.of(op, *limits)) for levels, *limits in triples)
    total = Range(*(op.constant(end * 2**20, np.float32) for end in (-1, 1)))
    scale = op.Reciprocal(op.Sqrt(op.Add(variance, variance_epsilon)))
    scale = op.Mul(scale, gamma) if scale_after_normalization else scale
    x, scale, offset, one = (
        op.cast(op.Clip(exact_level(op, each, total, _WIDE), *ends(_WIDE)), _WIDE)
        for each in (x, scale, op.Sub(beta, op.Mul(mean, scale)), 1)
    )
    return op.Add(op.Div(op.Mul(x, scale), one), offset), *total


@lowers("QuantizedRelu", "QuantizedRelu6")
def relu(op: Op, x: Value, low: Value, high: Value, *, out_type: TfType = QUINT8) -> Quantized:
    if out_type.numpy != (dtype := dtype_of(x)):
        raise UnsupportedError("its result must have the type of its input")
    span = Range.of(op, low, high)
    zero, six = (op.cast(op.Clip(exact_level(op, each, span, dtype), *ends(dtype)), dtype) for each in (0, 6))
    return op.Clip(x, zero, six if op.node.op == "QuantizedRelu6" else None), *span


@lowers("QuantizedAvgPool", "QuantizedMaxPool")
def pool(
    op: Op,
    x: Value,
    low: Value,
    high: Value,
    *,
    ksize: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
) -> Quantized:
    if op.node.op == "QuantizedMaxPool":
        return max_pool(op, x, ksize=ksize, strides=strides, padding=padding), *Range.of(op, low, high)
    means = average_pool(op, op.cast(x, np.float64), ksize=ksize, strides=strides, padding=padding)
    return op.cast(means, dtype_of(x)), *Range.of(op, low, high)


@lowers("QuantizedResizeBilinear")
def resize(
    op: Op,
    x: Value,
    size: Value,
    low: Value,
    high: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Quantized:
    """In fixed point. Each division drops its remainder."""
    if dtype_of(x) != np.uint8:
        raise UnsupportedError("only quint8 can be resized")
    shift, (rows, columns) = 0.5 * half_pixel_centers, axes_of(op, x, size)

    def neighbours(axis: Axis, levels: Value) -> tuple[Value, Value, Value]:
        """The pixel before each new one, the step from it to the next, and the share of that step to take."""
        at = op.Sub(op.Mul(op.Add(axis.pixels(), shift), axis.scale(align_corners)), shift)
        before, after = (op.Gather(levels, axis.inside(end(at)), axis=axis.index) for end in (op.Floor, op.Ceil))
        share = op.cast(op.Mul(op.Sub(at, op.Floor(at)), _WHOLE_PIXEL), _WIDE)
        return before, op.Sub(after, before), op.Unsqueeze(share, list(range(1, 4 - axis.index)))

    left, step, share = neighbours(columns, op.cast(x, _WIDE))
    top, step, share = neighbours(rows, op.Add(op.Mul(left, _WHOLE_PIXEL), op.Mul(step, share)))
    fixed = op.Add(top, op.Mul(op.Div(step, _WHOLE_PIXEL), share))
    return op.cast(op.Div(op.Add(fixed, _WHOLE_PIXEL // 2), _WHOLE_PIXEL), np.uint8), *Range.of(op, low, high)


@lowers("QuantizedReshape")
def reshaped(op: Op, x: Value, shape: Value, low: Value, high: Value) -> Quantized:
    return reshape(op, x, shape), *Range.of(op, low, high)


@lowers("QuantizedConcat")
def concatenate(op: Op, axis: Value, *operands: Value) -> Quantized:
    count, dtype = len(operands) // 3, dtype_of(operands[0])
    spans = [Range.of(op, *pair) for pair in zip(operands[count : 2 * count], operands[2 * count :], strict=True)]
    total = Range(op.Min(*(span.low for span in spans), 0), op.Max(*(span.high for span in spans)))
    if ends(dtype)[0]:
        total = _of_sum(op, [total], headroom=0)
    parts = []
    for x, span in zip(operands, spans, strict=False):
        unchanged = op.And(*map(op.Equal, span, total))
        parts.append(op.Where(unchanged, x, to_levels(op, to_floats(op, x, span), total, dtype)))
    return concat(op, *parts, axis), *total


def _ranges(
    op: Op, pair: list[Value], limits: tuple[Value, ...], result: TfType, narrow: tuple[type, ...] = (np.uint8,)
) -> list[Range]:
    if len(limits) != 4 or result != QINT32 or any(dtype_of(each) not in narrow for each in pair):
        raise UnsupportedError("it must make qint32 from two tensors of quint8 and their ranges")
    return [Range.of(op, *limits[:2]), Range.of(op, *limits[2:])]


def _zero_level(op: Op, span: Range) -> Value:
    level = exact_level(op, 0, span, np.dtype(np.uint8))
    return guarded(op, op.cast(level, np.uint8), op.Equal(op.Clip(level, 0, 255), level), Fault.RANGE_WITHOUT_ZERO)


def _of_product(op: Op, *spans: Range) -> Range:
    step = op.Mul(*(op.Div(op.Sub(span.high, span.low), 255) for span in spans))
    return Range(*(op.Mul(step, end) for end in ends(_WIDE)))


def _of_sum(op: Op, spans: list[Range], headroom: int) -> Range:
    """With `headroom` bits to spare, and zero in the middle."""
    high = op.Mul(op.Max(*(each for span in spans for each in (op.Neg(span.low), span.high))), 2**headroom)
    return Range(op.Neg(high), high)
