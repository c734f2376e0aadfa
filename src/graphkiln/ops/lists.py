"""What TensorArray and TensorList have in common.

Each step on a list is written as a host op, which is right in every case. Where the whole list is also known as
one tensor, reads go to that instead. The host ops are then unused, and the usual map or RNN is left with none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir import control
from graphkiln.ir.elements import Elements, elements_of, with_elements
from graphkiln.ir.faults import Fault
from graphkiln.ir.sizes import sizes_of
from graphkiln.ir.values import (
    attributes,
    constant_of,
    dtype_of,
    made_by,
    may_agree,
    operands,
    origin,
    shape_of,
    spec_of,
    static_shape,
)
from graphkiln.ops.guards import guarded
from graphkiln.ops.hosting import hosted
from graphkiln.ops.operands import Size, entries, int64_vector, part, positions, scalar, size_along, unwrapped, vector
from graphkiln.ops.registry import Op
from graphkiln.signature import STRING, Shape, shape_text, zero
from graphkiln.tfgraph.flows import versions

STACKING_OPS = frozenset({*versions("Gather"), "TensorArrayPack", "TensorListGather", "TensorListStack"})
"""These need all elements to have one shape."""


def shape_operand(op: Op, shape: Shape | None) -> Value:
    """As TensorList ops take a shape: -1 for a free size, and a scalar for a free rank."""
    return op.constant(-1 if shape is None else [-1 if size is None else size for size in shape], np.int64)


def new(op: Op, dtype: np.dtype, length: Value, shape: Value, limit: Value | None = None, **traits: Any) -> Value:
    """A list whose elements read as zeros until they are written. It may not grow past a `limit` that is >= 0."""
    limit = limit or op.constant(-1, np.int32)
    known_limit, length = constant_of(limit), scalar(op, op.cast(length, np.int32))
    is_blank = known_limit is not None and bool(known_limit < 0)
    elements = replace(Elements(dtype, shape, is_blank=is_blank, length=length), **traits)
    return _changed(op, "ListNew", [length, shape, op.constant(zero(dtype)), limit], elements)


def known_of(items: Value, dtype: np.dtype) -> Elements:
    """Nothing is known of a list that came out of a tensor of lists."""
    return elements_of(items) or Elements(dtype, written=frozenset([None]))


def length_of(op: Op, items: Value) -> Value:
    return known_of(items, STRING).length or hosted(op, "ListLength", [items], np.int32, ())


def put(op: Op, items: Value, index: Value, item: Value, *, grows: bool = False) -> Value:
    before = known_of(items, dtype_of(item))
    grows = grows or before.grows
    after = replace(_having(before, spec_of(item).shape), length=None if grows else before.length)
    operands = [items, scalar(op, index), item]
    return _changed(op, "ListPut", operands, after, grows=int(grows), once=int(before.write_once))


def push(op: Op, items: Value, item: Value) -> Value:
    return _changed(op, "ListPush", [items, item], _having(known_of(items, dtype_of(item)), spec_of(item).shape))


def resized(op: Op, items: Value, length: Value) -> Value:
    elements = elements_of(items)
    return _changed(op, "ListResize", [items, length], elements and elements.vague())


def scatter(op: Op, items: Value, indices: Value, rows: Value, *, grows: bool = False) -> Value:
    before = known_of(items, dtype_of(rows))
    grows, shape = grows or before.grows, spec_of(rows).shape
    after = replace(_having(before, shape and shape[1:]), length=None if grows else before.length)
    # ONNX Runtime has no real strings or complex numbers.
    if before.is_blank and before.length and before.dtype.kind not in "Oc":
        rows = _conformed(op, rows, before.declared)
        if _counts_rows(indices, rows) and _numbers(before.length) in (_row_count(rows), [0] if grows else ()):
            after = replace(after, length=scalar(op, op.cast(size_along(op, rows, 0), np.int32)), stacked=rows)
        else:
            length = before.length
            if grows:
                length = op.Max(length, op.Add(op.ReduceMax(op.cast(indices, np.int32), keepdims=0), 1))
            after = replace(after, length=length, stacked=_placed(op, length, indices, rows, before.write_once))
    return _changed(op, "ListScatter", [items, indices, rows], after, grows=int(grows), once=int(before.write_once))


def unstack(op: Op, items: Value, rows: Value) -> Value:
    return scatter(op, items, positions(op, size_along(op, rows, 0)), rows)


def split(op: Op, items: Value, whole: Value, lengths: Value) -> Value:
    before, shape = known_of(items, dtype_of(whole)), spec_of(whole).shape
    after = _having(before, shape and (None, *shape[1:]))
    return _changed(op, "ListSplit", [items, whole, lengths], after, grows=int(before.grows))


def joined(op: Op, op_type: str, first: Value, second: Value, dtype: np.dtype, added: frozenset[Shape | None]) -> Value:
    """For the ops that work on each list in a tensor of lists."""
    result, before = hosted(op, op_type, [first, second], STRING, shape_of(first)), known_of(first, dtype)
    return with_elements(result, replace(before.vague(), written=before.written | added))


def get(op: Op, items: Value, index: Value, dtype: np.dtype, shape: Value) -> Value:
    elements, index = known_of(items, dtype), scalar(op, index)
    if elements.stacked is None:
        expected = _element_shape(elements, shape)
        return hosted(op, "ListGet", [items, index, shape, shape_operand(op, expected)], dtype, expected)
    item = op.Gather(elements.stacked, unwrapped(op, index))
    row = op.Unsqueeze(item, [0])
    conformed = _conformed(op, row, shape_operand(op, _stated(shape)))
    return item if conformed is row else op.Squeeze(conformed, [0])


def gather(op: Op, items: Value, indices: Value, dtype: np.dtype, shape: Value) -> Value:
    elements = known_of(items, dtype)
    if elements.stacked is None:
        expected = _element_shape(elements, shape)
        dims = None if expected is None else ((shape_of(indices) or [None])[0], *expected)
        return hosted(op, "ListGather", [items, indices, shape, shape_operand(op, expected)], dtype, dims)
    rows = elements.stacked
    return _conformed(op, rows if _counts_rows(indices, rows) else op.Gather(rows, unwrapped(op, indices)), shape)


def stack(op: Op, items: Value, dtype: np.dtype, shape: Value) -> Value:
    if stacked := known_of(items, dtype).stacked:
        return _conformed(op, stacked, shape)
    return gather(op, items, positions(op, length_of(op, items)), dtype, shape)


def concat(op: Op, items: Value, dtype: np.dtype, shape: Value, leading: Value | None = None) -> Sequence[Value]:
    """The elements end to end, and the length of each. `leading` has the lengths of those that are not written."""
    expected = _element_shape(known_of(items, dtype), shape)
    expected = expected and (None, *expected[1:])
    inputs = [items, leading or op.constant([], np.int64), shape, shape_operand(op, expected)]
    return op.host("ListConcat", inputs, [(dtype, expected), (np.dtype(np.int64), (None,))])


@dataclass(frozen=True)
class Write:
    """What each round of a loop does to a list."""

    operands: Sequence[Value]
    """The index, unless it is the list's end or the number of the round, and the element."""
    at_end: bool
    grows: bool
    origin: str

    def apply(self, op: Op, items: Value, stacks: Sequence[Value]) -> Value:
        """Make the writes of all rounds at once, from the stacked operands."""
        op.origin = self.origin
        *given, rows = stacks
        if given:
            return scatter(op, items, given[0], rows, grows=self.grows)
        counted = positions(op, size_along(op, rows, 0))
        if not self.at_end:
            return scatter(op, items, counted, rows, grows=self.grows)
        length = op.cast(length_of(op, items), np.int64)
        return scatter(op, items, counted if _numbers(length) == [0] else op.Add(counted, length), rows, grows=True)


def deferrable_write(body: control.Body, variable: control.Variable, is_stacked: bool) -> Write | None:
    """Rows must all have one shape. They do if it is fixed, or if the list `is_stacked` after the loop."""
    node = made_by(variable.following, "ListPut", "ListPush")
    handed_on = [each.following for each in body.variables if each is not variable]
    if node is None or not control.is_only_written(variable.current, variable.following):
        return None
    items, *index, item = operands(node)
    if items is not variable.current or items in handed_on or variable.following in handed_on or elements_of(item):
        return None
    if not is_stacked and static_shape(item) is None:
        return None
    counters = [each.current for each in body.variables if each.is_counter]
    given = [each for each in index if each not in counters]
    return Write([*given, item], not index, bool(attributes(node).get("grows")), origin(node))


def _changed(op: Op, op_type: str, inputs: Sequence[Value], elements: Elements | None, **attrs: int) -> Value:
    return with_elements(hosted(op, op_type, inputs, STRING, (), **attrs), elements)


def _having(elements: Elements, shape: Shape | None) -> Elements:
    return replace(elements.vague(), written=elements.written | {shape})


def _numbers(value: Value | None) -> list[int | str] | None:
    sizes = None if value is None else sizes_of(value)
    return None if sizes is None else sizes.reshape(-1).tolist()


def _row_count(rows: Value) -> list[int | str]:
    return list((shape_of(rows) or ())[:1])


def _counts_rows(indices: Value, rows: Value) -> bool:
    """Whether `indices` are 0, 1, 2 and so on, up to the last of `rows`."""
    if (known := constant_of(indices)) is not None:
        return _row_count(rows) == [known.size] and np.array_equal(known, np.arange(known.size))
    counter = made_by(indices, "Range")
    return counter is not None and list(map(_numbers, counter.inputs)) == [[0], _row_count(rows), [1]]


def _stated(shape: Value | None) -> Shape | None:
    """What is known of a shape operand before run time."""
    sizes = _numbers(shape) if shape is not None and len(shape_of(shape) or ()) == 1 else None
    return None if sizes is None else tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)


def _element_shape(elements: Elements, wanted: Value) -> Shape | None:
    shapes = [_stated(wanted), _stated(elements.declared)]
    written = [shape for shape in elements.written if shape is not None]
    if len(written) == len(elements.written) and len({len(shape) for shape in written}) == 1:
        shapes.append(tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*written, strict=True)))
    ranked = [shape for shape in shapes if shape is not None]
    agreeing = (shape for shape in ranked if len(shape) == len(ranked[0]))
    merged = tuple(next((size for size in sizes if size is not None), None) for sizes in zip(*agreeing, strict=True))
    return merged if ranked else None


def _conformed(op: Op, rows: Value, shape: Value | None) -> Value:
    """`rows`, known to have this `shape` each, or else a failure. If there are none, they take it on."""
    if shape is None or (stated := _stated(shape)) is None:
        return rows
    dims = shape_of(rows)
    if dims is not None:
        wanted = _numbers(shape) or []
        if not may_agree(dims, (None, *stated)):
            raise ModelError(f"elements of shape {shape_text(dims[1:])} do not fit a list of {shape_text(stated)}")
        if all(size in (-1, dim) for size, dim in zip(wanted, dims[1:], strict=True)):
            return rows
    count, found = size_along(op, rows, 0), op.Shape(rows, start=1)
    if dims is None:
        found = part(op, vector(op, found, [0] * len(stated)), 0, len(stated))
    sizes: list[Size] = []
    for axis, size in enumerate(entries(op, shape, "element shape")):
        own = part(op, found, axis, axis + 1)
        if constant_of(own) is not None or (isinstance(size, int) and size < 0):
            sizes.append(own)
        else:
            sizes.append(size if isinstance(size, int) else op.Where(op.Less(size, 0), own, size))
    differences = op.ReduceSum(op.Abs(op.Sub(vector(op, *sizes), found)))
    fits = op.Equal(op.Mul(differences, count), 0)
    return op.reshape(rows, vector(op, guarded(op, count, fits, Fault.UNEXPECTED_SHAPE), *sizes))


def _placed(op: Op, length: Value, indices: Value, rows: Value, write_once: bool) -> Value:
    """`length` rows: the last that was written to each index, or else zeros."""
    indices, length = unwrapped(op, indices), int64_vector(op, length)
    counted = positions(op, size_along(op, rows, 0))
    sources = op.ScatterElements(op.Expand(np.int64(-1), length), indices, counted, reduction="max")
    if write_once:
        firsts = op.ScatterElements(sources, indices, counted, reduction="min")
        sources = guarded(op, sources, op.Equal(firsts, sources), Fault.WRITTEN_TWICE)
    zeros = op.Expand(zero(dtype_of(rows)), vector(op, 1, op.Shape(rows, start=1)))
    return op.Gather(op.Concat(rows, zeros, axis=0), sources)
