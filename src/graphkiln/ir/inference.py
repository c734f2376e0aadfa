"""The types and shapes of a node's outputs, by ONNX's own rules."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir
from onnx_ir import Node, Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.ir.faults import Fault
from graphkiln.ir.values import OPSET, Dim, constant_of, dtype_of, shape_of
from graphkiln.signature import STRING, shape_text, type_name

TypeAndShape = tuple[np.dtype, tuple[Dim | None, ...] | None]

_LARGEST_SHAPE_OPERAND = 1024

_Operand = tuple[int, tuple[Dim, ...] | None, bytes | None]


@functools.cache
def schema_of(op_type: str) -> onnx.defs.OpSchema:
    # The next version of these differs only in taking bfloat16. The CPU engine widens that before it runs them.
    return onnx.defs.get_schema(op_type, OPSET + (op_type in ("AveragePool", "Conv", "ConvTranspose", "MaxPool")))


def generic_form(node: Node) -> bytes:
    """The node with its values named by position: the same bytes for every node that does the same."""
    proto = onnx.NodeProto(
        op_type=node.op_type,
        input=["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)],
        output=[f"out{index}" for index in range(len(node.outputs))],
        attribute=[onnx_ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values()],
    )
    return proto.SerializeToString()


def infer(node: Node, form: bytes) -> Sequence[TypeAndShape]:
    try:
        return _infer(form, tuple(value and _describe(value) for value in node.inputs))
    except onnx.checker.ValidationError:
        types = ", ".join(dict.fromkeys(type_name(dtype_of(value)) for value in node.inputs if value))
        raise UnsupportedError(f"{node.op_type} of {types} is not supported") from None
    except onnx.shape_inference.InferenceError as error:
        shapes = ", ".join(shape_text(shape_of(value)) for value in node.inputs if value)
        reason = str(error).rpartition("] ")[2].strip()
        raise ModelError(f"its operands of shapes {shapes} do not fit ({reason})") from None


def _describe(value: Value) -> _Operand:
    array = constant_of(value)
    telling = array is not None and array.ndim <= 1 and array.size <= _LARGEST_SHAPE_OPERAND and array.dtype != STRING
    assert value.dtype is not None
    return value.dtype, shape_of(value), array.tobytes() if array is not None and telling else None


@functools.lru_cache(maxsize=4096)
def _infer(form: bytes, inputs: tuple[_Operand | None, ...]) -> Sequence[TypeAndShape]:
    node = onnx.NodeProto.FromString(form)
    types, data = {}, {}
    for name, operand in zip(node.input, inputs, strict=True):
        if operand is not None:
            element, shape, content = operand
            types[name] = onnx.helper.make_tensor_type_proto(element, shape)
            # Newer rules refuse a TopK of none, which TensorFlow and ONNX Runtime take.
            if content is not None and (node.op_type != "TopK" or any(content)):
                data[name] = onnx.TensorProto(data_type=element, dims=shape, raw_data=content)  # type: ignore[arg-type]
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    inferred = onnx.shape_inference.infer_node_outputs(schema_of(node.op_type), node, types, data, None, opsets)
    results = [_read_type(inferred[name].tensor_type) for name in node.output]
    if node.op_type == "Reshape" and inputs[0] and len({_count(inputs[0][1]), _count(results[0][1])} - {None}) > 1:
        raise onnx.shape_inference.InferenceError(f"it cannot have the shape {shape_text(results[0][1])}")
    if node.op_type in ("AveragePool", "Conv", "MaxPool") and inputs[0] and inputs[0][1]:
        _check_window(node, inputs[0][1][2:])
    return results


def _check_window(node: onnx.NodeProto, sizes: Sequence[Dim]) -> None:
    """ONNX rounds a negative number of strides up to 0, and so finds room for a window that does not fit."""
    attrs = {each.name: each.ints for each in node.attribute}
    for axis, (size, taps) in enumerate(zip(sizes, attrs.get("kernel_shape", ()), strict=False)):
        span = (taps - 1) * (attrs["dilations"][axis] if "dilations" in attrs else 1) + 1
        if isinstance(size, int) and "pads" in attrs and size + sum(attrs["pads"][axis :: len(sizes)]) < span:
            raise onnx.shape_inference.InferenceError(Fault.WINDOW_TOO_WIDE.value)


def _count(shape: Sequence[Dim | None] | None) -> int | None:
    sizes = [size for size in shape or () if isinstance(size, int)]
    return math.prod(sizes) if shape is not None and len(sizes) == len(shape) else None


def _read_type(proto: onnx.TypeProto.Tensor) -> TypeAndShape:
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in proto.shape.dim)
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise onnx.shape_inference.InferenceError("the result would have a negative size")
    return onnx_ir.DataType(proto.elem_type).numpy(), dims if proto.HasField("shape") else None
