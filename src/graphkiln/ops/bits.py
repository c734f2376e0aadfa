"""Integers, and other elements, as bits."""

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import dtype_of, shape_of
from graphkiln.ops.hosting import extended, hosted, mapped
from graphkiln.ops.registry import Op, lowers


@lowers("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def binary(op: Op, x: Value, y: Value) -> Value:
    return op.emit(op.node.op, [x, y])[0]


@lowers("Invert")
def invert(op: Op, x: Value) -> Value:
    return op.BitwiseNot(x)


@lowers("LeftShift")
def shift_left(op: Op, x: Value, places: Value) -> Value:
    return _shifted(op, x, places, "LEFT")


@lowers("RightShift")
def shift_right(op: Op, x: Value, places: Value) -> Value:
    """A negative number is turned over and back, so that ones come in from the left."""
    if dtype_of(x).kind == "u":
        return _shifted(op, x, places, "RIGHT")
    signs = op.Neg(op.cast(op.Less(x, 0), dtype_of(x)))
    return op.BitwiseXor(_shifted(op, op.BitwiseXor(x, signs), places, "RIGHT"), signs)


def _shifted(op: Op, x: Value, places: Value, direction: str) -> Value:
    """ONNX shifts unsigned numbers only. TensorFlow clamps the number of places."""
    size = dtype_of(x).itemsize
    x_bits, count = (op.cast(each, f"u{size}") for each in (x, op.Clip(places, 0, size * 8 - 1)))
    return op.cast(op.BitShift(x_bits, count, direction=direction), dtype_of(x))


@lowers("PopulationCount")
def population_count(op: Op, x: Value) -> Value:
    return mapped(op, "PopulationCount", [x], np.uint8)


@lowers("Bitcast")
def bitcast(op: Op, x: Value, *, type: TfType) -> Value:
    source, target, shape = dtype_of(x), type.numpy, shape_of(x)
    if source.itemsize == target.itemsize and (source == target or {source.kind, target.kind} <= {"i", "u"}):
        return op.cast(x, target)
    if source.itemsize > target.itemsize:
        return hosted(op, "Bitcast", [x], target, extended(shape, source.itemsize // target.itemsize), to=target.name)
    kept = shape and shape[:-1] if source.itemsize < target.itemsize else shape
    return hosted(op, "Bitcast", [x], target, kept, to=target.name)
