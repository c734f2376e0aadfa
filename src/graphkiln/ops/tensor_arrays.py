"""TensorArray, in three versions. The flow stands for the contents (`tfgraph.flows`), and the handle for nothing."""

from collections.abc import Sequence

from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.elements import elements_of
from graphkiln.ops import lists
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import Shape
from graphkiln.tfgraph.flows import versions


def _contents(flow: Value) -> Value:
    if elements_of(flow) is None:
        raise UnsupportedError("its flow does not come straight from its TensorArray")
    return flow


@lowers(*versions(""))
def new(
    op: Op,
    length: Value,
    *,
    dtype: TfType,
    element_shape: Shape | None = None,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> tuple[Value, Value]:
    """`clear_after_read` saves memory, and `identical_element_shapes` is a promise. Neither changes an answer."""
    shape = lists.shape_operand(op, element_shape)
    return op.constant(0), lists.new(op, dtype.numpy, length, shape, grows=dynamic_size, write_once=True)


@lowers(*versions("Write"))
def write(op: Op, handle: Value, index: Value, item: Value, flow: Value) -> Value:
    return lists.put(op, _contents(flow), index, item)


@lowers(*versions("Scatter"))
def scatter(op: Op, handle: Value, indices: Value, rows: Value, flow: Value) -> Value:
    return lists.scatter(op, _contents(flow), indices, rows)


@lowers("TensorArrayUnpack")
def unpack(op: Op, handle: Value, rows: Value, flow: Value) -> Value:
    return lists.unstack(op, _contents(flow), rows)


@lowers(*versions("Split"))
def split(op: Op, handle: Value, whole: Value, lengths: Value, flow: Value) -> Value:
    return lists.split(op, _contents(flow), whole, lengths)


@lowers(*versions("Read"))
def read(op: Op, handle: Value, index: Value, flow: Value, *, dtype: TfType) -> Value:
    return lists.get(op, _contents(flow), index, dtype.numpy, lists.shape_operand(op, None))


@lowers(*versions("Gather"))
def gather(
    op: Op, handle: Value, indices: Value, flow: Value, *, dtype: TfType, element_shape: Shape | None = None
) -> Value:
    return lists.gather(op, _contents(flow), indices, dtype.numpy, lists.shape_operand(op, element_shape))


@lowers("TensorArrayPack")
def pack(op: Op, handle: Value, flow: Value, *, dtype: TfType, element_shape: Shape | None = None) -> Value:
    return lists.stack(op, _contents(flow), dtype.numpy, lists.shape_operand(op, element_shape))


@lowers(*versions("Concat"))
def concat(
    op: Op, handle: Value, flow: Value, *, dtype: TfType, element_shape_except0: Shape | None = None
) -> Sequence[Value]:
    shape = None if element_shape_except0 is None else (None, *element_shape_except0)
    return lists.concat(op, _contents(flow), dtype.numpy, lists.shape_operand(op, shape))


@lowers(*versions("Size"))
def size(op: Op, handle: Value, flow: Value) -> Value:
    return lists.length_of(op, _contents(flow))


@lowers(*versions("Close"))
def close(op: Op, handle: Value) -> None:
    pass
