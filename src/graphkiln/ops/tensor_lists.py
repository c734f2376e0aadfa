"""TensorList, which is what TensorFlow 2 makes of a TensorArray."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.formats.tensors import TfType
from graphkiln.ir.effects import require
from graphkiln.ir.elements import elements_of
from graphkiln.ir.values import constant_of, shape_of, spec_of
from graphkiln.ops import lists
from graphkiln.ops.hosting import hosted
from graphkiln.ops.operands import size_along, vector
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import STRING, Shape


def _dtype(element: TfType) -> np.dtype:
    return STRING if element.name == "variant" else element.numpy  # a list of lists


@lowers("EmptyTensorList")
def empty(op: Op, shape: Value, limit: Value, *, element_dtype: TfType) -> Value:
    return lists.new(op, _dtype(element_dtype), op.constant(0), shape, limit)


@lowers("TensorListReserve")
def reserve(op: Op, shape: Value, length: Value, *, element_dtype: TfType) -> Value:
    return lists.new(op, _dtype(element_dtype), length, shape)


@lowers("TensorListFromTensor")
def from_tensor(op: Op, rows: Value, shape: Value, *, element_dtype: TfType) -> Value:
    return lists.unstack(op, reserve(op, shape, size_along(op, rows, 0), element_dtype=element_dtype), rows)


@lowers("TensorListScatter", "TensorListScatterV2")
def scatter(
    op: Op, rows: Value, indices: Value, shape: Value, length: Value | None = None, *, element_dtype: TfType
) -> Value:
    """A `length` of -1 is as much as the indices need."""
    length = length or op.constant(-1, np.int32)
    known = constant_of(length)
    items = reserve(op, shape, op.Max(length, 0), element_dtype=element_dtype)
    if known is None:
        require(op, op.Or(op.Equal(length, -1), op.Less(indices, length)), "an index is past the list's length", length)
    return lists.scatter(op, items, indices, rows, grows=known is None or bool(known < 0))


@lowers("TensorListScatterIntoExistingList")
def scatter_into(op: Op, items: Value, rows: Value, indices: Value, *, element_dtype: TfType) -> Value:
    return lists.scatter(op, items, indices, rows, grows=True)


@lowers("TensorListSplit")
def split(op: Op, whole: Value, shape: Value, lengths: Value, *, element_dtype: TfType) -> Value:
    return lists.split(op, reserve(op, shape, size_along(op, lengths, 0), element_dtype=element_dtype), whole, lengths)


@lowers("TensorListSetItem")
def set_item(
    op: Op,
    items: Value,
    index: Value,
    item: Value,
    *,
    element_dtype: TfType,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    return lists.put(op, items, index, item, grows=resize_if_index_out_of_bounds)


@lowers("TensorListPushBack")
def push(op: Op, items: Value, item: Value, *, element_dtype: TfType) -> Value:
    return lists.push(op, items, item)


@lowers("TensorListPushBackBatch")
def push_to_each(op: Op, batch: Value, rows: Value, *, element_dtype: TfType) -> Value:
    shape = spec_of(rows).shape
    return lists.joined(op, "ListPushEach", batch, rows, _dtype(element_dtype), frozenset([shape and shape[1:]]))


@lowers("TensorListConcatLists")
def concat_lists(op: Op, first: Value, second: Value, *, element_dtype: TfType) -> Value:
    dtype = _dtype(element_dtype)
    return lists.joined(op, "ListJoinEach", first, second, dtype, lists.known_of(second, dtype).written)


@lowers("TensorListPopBack")
def pop(op: Op, items: Value, shape: Value, *, element_dtype: TfType) -> tuple[Value, Value]:
    last = op.Sub(lists.length_of(op, items), 1)
    item = lists.get(op, items, last, _dtype(element_dtype), shape)
    return lists.resized(op, items, last), item


@lowers("TensorListResize")
def resize(op: Op, items: Value, length: Value) -> Value:
    return lists.resized(op, items, length)


@lowers("TensorListLength")
def length(op: Op, items: Value) -> Value:
    return lists.length_of(op, items)


@lowers("TensorListElementShape")
def element_shape(op: Op, items: Value, *, shape_type: TfType) -> Value:
    elements = elements_of(items)
    declared = (elements and elements.declared) or hosted(op, "ListShape", [items], np.int64, None)
    return op.cast(declared, shape_type.numpy)


@lowers("TensorListGetItem")
def get_item(op: Op, items: Value, index: Value, shape: Value, *, element_dtype: TfType) -> Value:
    return lists.get(op, items, index, _dtype(element_dtype), shape)


@lowers("TensorListGather")
def gather(op: Op, items: Value, indices: Value, shape: Value, *, element_dtype: TfType) -> Value:
    return lists.gather(op, items, indices, _dtype(element_dtype), shape)


@lowers("TensorListStack")
def stack(op: Op, items: Value, shape: Value, *, element_dtype: TfType, num_elements: int = -1) -> Value:
    rows = lists.stack(op, items, _dtype(element_dtype), shape)
    if num_elements < 0 or (shape_of(rows) or ())[:1] == (num_elements,):
        return rows
    return op.reshape(rows, vector(op, num_elements, op.Shape(rows, start=1)))


@lowers("TensorListConcat")
def concat(op: Op, items: Value, *, element_dtype: TfType, element_shape: Shape | None = None) -> Sequence[Value]:
    shape = lists.shape_operand(op, element_shape and (None, *element_shape[1:]))
    return lists.concat(op, items, _dtype(element_dtype), shape)


@lowers("TensorListConcatV2")
def concat_padded(op: Op, items: Value, shape: Value, leading: Value, *, element_dtype: TfType) -> Sequence[Value]:
    return lists.concat(op, items, _dtype(element_dtype), shape, leading)
