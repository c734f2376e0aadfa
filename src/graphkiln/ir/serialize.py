"""Graphs to and from ONNX's protobuf, with their weights kept outside it."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir
from onnx_ir import Graph, Value

from graphkiln.ir.bodies import bodies
from graphkiln.ir.values import IR_VERSION, constant_of, fresh_name, new_constant, operands
from graphkiln.signature import STRING

_LARGEST_INLINE = 1024  # bytes; ONNX Runtime must find shape operands in the protobuf itself


def to_proto(graph: Graph) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The graph, and the weights that it refers to by name."""
    proto = onnx_ir.serde.serialize_model(onnx_ir.Model(graph, ir_version=IR_VERSION, producer_name="graphkiln"))
    weights = {}
    for value in constants_in(graph):
        array = constant_of(value)
        assert array is not None
        if array.nbytes <= _LARGEST_INLINE or array.dtype == STRING:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            continue
        weights[str(value.name)] = array
        tensor = proto.graph.initializer.add(name=value.name, data_type=value.dtype, dims=array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=value.name)
    return proto, weights


def from_proto(proto: onnx.ModelProto, read_weight: Callable[[str], memoryview]) -> Graph:
    arrays = {tensor.name: _read_initializer(tensor, read_weight) for tensor in proto.graph.initializer}
    graph = onnx_ir.serde.deserialize_model(proto).graph
    for name, array in arrays.items():
        graph.initializers.pop(name).replace_all_uses_with(new_constant(array))
    _rename(graph)
    return graph


def _rename(graph: Graph) -> None:
    """Names are unique within a process, so those from another one must go."""
    for value in graph.inputs:
        value.name = fresh_name("v")
    for node in graph:
        node.name = fresh_name("node")
        for value in node.outputs:
            value.name = fresh_name("v")
        for body in bodies(node).values():
            _rename(body)


def constants_in(graph: Graph) -> list[Value]:
    inputs = (value for node in graph.all_nodes() for value in operands(node))
    return list(dict.fromkeys(value for value in inputs if value.const_value is not None))


def _read_initializer(tensor: onnx.TensorProto, read_weight: Callable[[str], memoryview]) -> np.ndarray:
    if tensor.data_type == onnx.TensorProto.STRING:
        return np.array(tensor.string_data, STRING).reshape(tensor.dims)
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    return np.frombuffer(read_weight(tensor.name), onnx_ir.DataType(tensor.data_type).numpy()).reshape(tensor.dims)
