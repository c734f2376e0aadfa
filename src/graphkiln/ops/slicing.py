"""Taking a box out of a tensor."""

import itertools
from collections.abc import Mapping

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.faults import Fault
from graphkiln.ir.sizes import holds_only_sizes
from graphkiln.ir.values import assume_rank
from graphkiln.ops.guards import guarded, within
from graphkiln.ops.operands import Size, entries, known, known_ints, scalar, size_along, sizes_in, vector
from graphkiln.ops.registry import Op, lowers

_LAST, _BEFORE_FIRST = 2**63 - 1, -(2**63)

Span = tuple[Size, Size, Size]
"""A start, an end and a step, as ONNX reads them."""


def sliced(op: Op, x: Value, spans: Mapping[int, Span]) -> Value:
    """Axes that are taken whole are left out, so that their sizes stay known."""
    spans = {axis: span for axis, span in spans.items() if span != (0, _LAST, 1)}
    if not spans:
        return x
    starts, ends, steps = (vector(op, *column) for column in zip(*spans.values(), strict=True))
    return op.Slice(x, starts, ends, list(spans), steps)


@lowers("Slice")
def slice_by_size(op: Op, x: Value, begin: Value, size: Value) -> Value:
    starts, lengths = (entries(op, each, "begin and size", (begin, size, op.Shape(x))) for each in (begin, size))
    if len(starts) != len(lengths):
        raise ModelError("its begin and size must be equally long")
    dims, spans = assume_rank(x, len(starts)), {}
    wanted: list[Size] = []
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        whole, first = size_along(op, x, axis), vector(op, start)
        if start == 0 and (length == -1 or sizes_in(vector(op, length)) == (dims[axis],)):
            wanted.append(whole)
            continue
        last = op.Where(op.Equal(vector(op, length), -1), whole, op.Add(first, length))
        fits = op.And(within(op, first, 0, op.Add(last, 1)), op.LessOrEqual(last, whole))
        spans[axis] = first, guarded(op, last, fits, Fault.SLICE_OUT_OF_RANGE), 1
        stated = length != -1 and (isinstance(length, int) or holds_only_sizes(length))
        wanted.append(length if stated else op.Sub(last, first))
    return op.reshape(sliced(op, x, spans), vector(op, *wanted))  # which changes nothing, but shows the sizes


@lowers("StridedSlice")
def strided_slice(
    op: Op,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    bounds = begin, end, strides
    starts, ends, steps = (entries(op, each, "begin, end and strides", bounds) for each in bounds)
    if not len(starts) == len(ends) == len(steps) or ellipsis_mask.bit_count() > 1:
        raise ModelError("its begin, end and strides must be equally long, with at most one ellipsis")
    places = range(len(starts))
    ellipsis = ellipsis_mask.bit_length() - 1 if ellipsis_mask else len(starts)
    added = {at for at in places if new_axis_mask >> at & 1} - {ellipsis}
    shrunk = {at for at in places if shrink_axis_mask >> at & 1} - added - {ellipsis}
    picked = {at for at in shrunk if isinstance(starts[at], Value)}

    def axes_without(absent: set[int]) -> dict[int, int]:
        """The axis at each place. Those after the ellipsis count from the end, so the rank need not be known."""
        before = [at for at in places if at < ellipsis and at not in absent]
        after = [at for at in reversed(places) if at > ellipsis and at not in absent]
        return dict(zip(before, itertools.count())) | dict(zip(after, itertools.count(-1, -1)))

    axes, spans = axes_without(added), {}
    for at, axis in axes.items():
        start, stop = None if begin_mask >> at & 1 else starts[at], None if end_mask >> at & 1 else ends[at]
        if at not in shrunk:
            spans[axis] = _span(op, x, axis, start, stop, steps[at])
        elif isinstance(index := starts[at], int):
            spans[axis] = index, index + 1 or _LAST, 1
    x = sliced(op, x, spans)
    # From the middle outwards, so that the axes that are still to come keep their numbers.
    for at in sorted(picked, key=lambda at: -abs(axes[at] + 0.5)):
        x = op.Gather(x, scalar(op, vector(op, starts[at])), axis=axes[at])
    if shrunk - picked:
        x = op.Squeeze(x, [axis for at, axis in axes_without(added | picked).items() if at in shrunk])
    return op.Unsqueeze(x, [axis for at, axis in axes_without(shrunk).items() if at in added]) if added else x


def _span(op: Op, x: Value, axis: int, start: Size | None, end: Size | None, step: Size) -> Span:
    """Python's `start:end:step`."""
    if step == 0:
        raise ModelError("its strides must not be 0")
    if isinstance(step, int) and step > 0:
        return 0 if start is None else start, _LAST if end is None else end, step
    if isinstance(step, int) and start is None and end is None:
        return -1, _BEFORE_FIRST, step
    forward, size = op.Greater(vector(op, step), 0), size_along(op, x, axis)
    first = op.Where(forward, np.int64(0), np.int64(-1)) if start is None else vector(op, start)
    last = op.Where(forward, size, _BEFORE_FIRST) if end is None else op.Min(vector(op, end), size)
    # Going backwards from before the first element gives nothing. ONNX would start at that element.
    return first, op.Where(op.Or(forward, op.GreaterOrEqual(first, op.Neg(size))), last, size), step


@lowers("ReverseV2")
def reverse(op: Op, x: Value, axes: Value) -> Value:
    return sliced(op, x, dict.fromkeys(known_ints(axes, "axes"), (-1, _BEFORE_FIRST, -1)))


@lowers("Reverse")
def reverse_where_true(op: Op, x: Value, marks: Value) -> Value:
    return reverse(op, x, op.constant(np.flatnonzero(known(marks, "dims"))))
