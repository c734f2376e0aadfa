"""Joining, splitting, repeating and padding tensors."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ir.sizes import sizes_of
from graphkiln.ir.values import assume_rank, constant_of, rank_of, shape_of, static_shape
from graphkiln.ops.guards import guarded, within
from graphkiln.ops.operands import entries, int64_vector, known_int, positions, size_along, sizes_in, vector
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import Shape


@lowers("ConcatV2")
def concat(op: Op, *operands: Value) -> Value:
    *parts, axis = operands
    return op.Concat(*parts, axis=known_int(axis, "axis"))


@lowers("Concat")
def concat_with_axis_first(op: Op, axis: Value, *parts: Value) -> Value:
    return concat(op, *parts, axis)


@lowers("ParallelConcat")
def concat_rows(op: Op, *parts: Value, shape: Shape | None) -> Value:
    return op.Concat(*parts, axis=0)


@lowers("Pack")
def stack(op: Op, *parts: Value, axis: int = 0) -> Value:
    return op.Concat(*(op.Unsqueeze(part, [axis]) for part in parts), axis=axis)


@lowers("Unpack")
def unstack(op: Op, x: Value, *, num: int, axis: int = 0) -> Sequence[Value]:
    if static_shape(x) == (num,) and sizes_of(x) is not None:  # a shape, whose sizes are followed one by one
        return [op.Gather(x, np.int64(index)) for index in range(num)]
    return [op.Squeeze(part, [axis]) for part in _split(op, x, op.constant([1] * num, np.int64), axis, num)]


@lowers("Split")
def split_evenly(op: Op, axis: Value, x: Value, *, num_split: int) -> Sequence[Value]:
    """The sizes are spelled out, since ONNX would accept a last part that is shorter."""
    along = known_int(axis, "axis")
    if num_split < 1:
        raise ModelError(f"it cannot split into {num_split} parts")
    return _split(op, x, op.Expand(op.Div(size_along(op, x, along), num_split), [num_split]), along, num_split)


@lowers("SplitV")
def split(op: Op, x: Value, size_splits: Value, axis: Value, *, num_split: int) -> Sequence[Value]:
    along, sizes = known_int(axis, "axis"), int64_vector(op, size_splits)
    if (stated := constant_of(sizes)) is None or -1 in stated:
        rest = op.Sub(size_along(op, x, along), op.Add(op.ReduceSum(sizes), 1))
        sizes = op.Where(op.Equal(sizes, -1), rest, sizes)
    return _split(op, x, sizes, along, num_split)


def _split(op: Op, x: Value, sizes: Value, axis: int, count: int) -> Sequence[Value]:
    return op.emit("Split", [x, sizes], {"axis": axis}, outputs=count) if count else []


@lowers("Tile")
def tile(op: Op, x: Value, multiples: Value) -> Value:
    repeats = int64_vector(op, multiples)
    is_once = static_shape(repeats) == (0,) or (shape_of(x) is not None and sizes_in(repeats) == (1,) * rank_of(x))
    return x if is_once else op.Tile(x, repeats)


@lowers("Pad", "PadV2")
def pad(op: Op, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    return x if shape_of(x) == () else op.Pad(x, _befores_then_afters(op, paddings), fill)


@lowers("MirrorPad")
def mirror_pad(op: Op, x: Value, paddings: Value, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Value:
    if mode == "REFLECT":
        return op.Pad(x, _befores_then_afters(op, paddings), mode="reflect")
    pads = entries(op, paddings, "paddings")
    assume_rank(x, len(pads) // 2)
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        if before == after == 0:
            continue
        size = size_along(op, x, axis)
        widths = vector(op, before, after)
        total = guarded(
            op, op.Add(size, op.ReduceSum(widths)), within(op, widths, 0, op.Add(size, 1)), Fault.PADDING_TOO_WIDE
        )
        places = op.Sub(positions(op, total), before)
        folded = op.Max(places, op.Sub(-1, places))
        x = op.Gather(x, op.Min(folded, op.Sub(op.Sub(op.Mul(size, 2), 1), folded)), axis=axis)
    return x


def _befores_then_afters(op: Op, paddings: Value) -> Value:
    """ONNX would take a negative padding as a crop."""
    pads = op.reshape(op.Transpose(op.cast(paddings, np.int64), perm=[1, 0]), [-1])
    return guarded(op, pads, op.GreaterOrEqual(pads, 0), Fault.NEGATIVE_PADDING)
