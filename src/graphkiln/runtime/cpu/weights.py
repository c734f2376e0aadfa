"""Hand weights to a session, which makes one copy of its own, and a second of each matrix as it packs it."""

import numpy as np
import onnx
import onnx_ir
from onnx_ir import Graph

from graphkiln.ir.bodies import bodies_in
from graphkiln.ir.serialize import constants_in
from graphkiln.ir.values import constant_of

SMALLEST_LENT = {"Gather": 2**28, "Gemm": 2**30, "MatMul": 2**30}
"""In bytes, by the op that reads it. A lookup gains nothing from the session's copy, but a product does."""

_MOST_INLINE = 2**29  # bytes; a protobuf holds less than 2 GiB


def lay_out(graph: Graph) -> None:
    """Replace each transposed view by the array that a session needs, one at a time, so that the old one is freed."""
    for value in constants_in(graph):
        array = constant_of(value)
        if array is not None and not array.flags.c_contiguous and all(array.strides) and array.dtype != object:
            value.const_value = onnx_ir.Tensor(np.ascontiguousarray(array))


def lend(graph: Graph, proto: onnx.GraphProto, weights: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Move the largest of `weights` to the end of the inputs, which a session reads in place. Returns those."""
    readers = {value.name: {use.node.op_type for use in value.uses()} for value in constants_in(graph)}
    lent = []
    for tensor in [tensor for tensor in proto.initializer if tensor.name in weights]:
        if all(weights[tensor.name].nbytes >= SMALLEST_LENT.get(op, np.inf) for op in readers[tensor.name]):
            lent.append(np.require(weights.pop(tensor.name), requirements=["C", "A"]))
            proto.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            proto.initializer.remove(tensor)
    return lent


def move_filters_into_bodies(graph: Graph, proto: onnx.GraphProto, weights: dict[str, np.ndarray]) -> None:
    """A convolution in a branch or loop gets the fast layout only if that very body holds its filters."""
    homes: dict[str | None, str] = {}  # the one convolution that reads each
    for value in constants_in(graph):
        reader, *others = (use.node for use in value.uses() if use.node.graph is not None)
        if reader.op_type == "Conv" and reader.graph is not graph and not others:
            homes[value.name] = str(reader.name)
    if sum(array.nbytes for name, array in weights.items() if name in homes) > _MOST_INLINE:
        return
    body_of = {node.name: body for body in bodies_in(proto) for node in body.node}
    for tensor in [tensor for tensor in proto.initializer if tensor.name in homes]:
        inline = (
            onnx.numpy_helper.from_array(weights.pop(tensor.name), tensor.name) if tensor.name in weights else tensor
        )
        body_of[homes[tensor.name]].initializer.append(inline)
        proto.initializer.remove(tensor)
