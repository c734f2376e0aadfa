"""Write a graph's unsigned Q/DQ pairs as ONNX Runtime's integer kernels.

Its own search for those patterns misses some, which then run slower than in floats, and moves pairs about, which
changes the answers. So that is switched off. Whatever is not matched here runs in floats, just as it is written.
"""

import functools
from collections.abc import Sequence

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder, groups, sessions
from graphkiln.ir.replay import copy_as_typed, cut
from graphkiln.ir.serialize import to_proto
from graphkiln.ir.values import attributes, constant_of, dtype_of, made_by, operands, origin, shape_of

_CONTRIBUTED = "com.microsoft"


def session_settings(graph: Graph) -> dict[str, str]:
    settings = {"session.disable_quant_qdq": "1", "session.disable_double_qdq_remover": "1"}
    if any(node.op_type in ("MatMulIntegerToFloat", "QLinearConv") for node in graph) and _products_saturate():
        settings["session.x64quantprecision"] = "1"  # makes the weights unsigned too, which halves the speed
    return settings


@functools.cache
def _products_saturate() -> bool:
    """Without VNNI, x86 adds each pair of products of an unsigned and a signed byte in 16 bits."""
    op, size = Builder(), 32
    total = op.MatMulInteger(op.input(np.dtype(np.uint8), (4, size)), np.full((size, 16), 127, np.int8))
    session = sessions.open_session(to_proto(op.finish([total]))[0], sessions.quiet_options())
    return bool((sessions.run(session, [np.full((4, size), 255, np.uint8)])[0] != size * 255 * 127).any())


def with_integer_kernels(graph: Graph) -> Graph:
    if not any(node.op_type == "QuantizeLinear" for node in graph):
        return graph
    graph = cut(graph, graph.inputs, graph.outputs, _visit)
    graph.opset_imports[_CONTRIBUTED] = 1
    return graph


def _visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
    """What is replaced loses its readers, and so is dropped at the end."""
    result, given = None, list(filter(None, inputs))
    if node.op_type == "QuantizeLinear" and dtype_of(node.outputs[0]) == np.uint8:
        result = _levels(op, *given)
    elif node.op_type == "MatMul" and (x := _unsigned(given[0])) and (weights := _signed(given[1])):
        arguments = [value for pair in zip(x, weights, strict=True) for value in pair]
        result = _contributed(op, "MatMulIntegerToFloat", arguments, np.dtype(np.float32), node.outputs[0])
    elif node.op_type in groups.PICKERS and not node.domain and (x := _unsigned(given[0])):
        types = [(np.dtype(np.uint8), shape_of(value)) for value in node.outputs]
        if all(dtype_of(value) == np.float32 for value in node.outputs):
            moved = op.emit(node.op_type, [x[0], *inputs[1:]], attributes(node), types=types)
            return [op.DequantizeLinear(each, *x[1:]) for each in moved]
    return [result] if result else copy_as_typed(op, node, inputs)


def _levels(op: Builder, x: Value, scale: Value, zero: Value) -> Value | None:
    """`x` in 8 bits, if it can be had without floats."""
    node, step, offset = x.producer(), constant_of(scale), constant_of(zero)
    if node is None or node.domain or step is None or offset is None:
        return None
    sources = list(map(_unsigned, operands(node)))
    if node.op_type in ("Clip", "Relu"):
        bounds = (
            [np.zeros(()), None] if node.op_type == "Relu" else [*map(constant_of, node.inputs[1:]), None, None][:2]
        )
        if any(each is not None and constant_of(each) is None for each in node.inputs[1:]):
            return None
        ends = (
            end if each is None else np.rint(each / step) + offset for each, end in zip(bounds, (0, 255), strict=True)
        )
        low, high = (np.clip(end, 0, 255).astype(np.uint8) for end in ends)
        levels = _levels(op, operands(node)[0], scale, zero)
        return levels if levels is None or (low, high) == (0, 255) else op.Clip(levels, low, high)
    if (own := _unsigned(x)) and constant_of(own[1]) == step and constant_of(own[2]) == offset:
        return own[0]
    if node.op_type == "Conv":
        return _convolution(op, node, scale, zero)
    if not all(sources):
        return None
    parts, bytes_ = [value for source in filter(None, sources) for value in source], np.dtype(np.uint8)
    if node.op_type == "Concat":
        return _contributed(op, "QLinearConcat", [scale, zero, *parts], bytes_, x, **attributes(node))
    if node.op_type in ("Add", "AveragePool") and "dilations" not in node.attributes:
        return _contributed(op, f"QLinear{node.op_type}", [*parts, scale, zero], bytes_, x, **attributes(node))
    return None


def _convolution(op: Builder, conv: Node, scale: Value, zero: Value) -> Value | None:
    x, weights, biases = _unsigned(conv.inputs[0]), _signed(conv.inputs[1]), list(map(constant_of, operands(conv)[2:]))
    if x is None or weights is None or any(bias is None for bias in biases):
        return None
    unit = np.multiply(constant_of(x[1]), constant_of(weights[1]), dtype=np.float64)  # type: ignore[arg-type]
    counts = [np.rint(bias / unit).astype(np.int32) for bias in biases]
    types = [(np.dtype(np.uint8), shape_of(conv.outputs[0]))]
    op.origin = origin(conv)
    return op.emit("QLinearConv", [*x, *weights, scale, zero, *counts], attributes(conv), types=types)[0]


def _contributed(
    op: Builder, op_type: str, inputs: list[Value], dtype: np.dtype, like: Value, **attrs: object
) -> Value:
    return op.emit(op_type, inputs, attrs, types=[(dtype, shape_of(like))], domain=_CONTRIBUTED)[0]


def _unsigned(value: Value | None) -> list[Value] | None:
    """The levels, scale and zero point behind an activation."""
    node = made_by(value, "DequantizeLinear")
    return operands(node) if node and dtype_of(operands(node)[0]) == np.uint8 else None


def _signed(value: Value | None) -> list[Value] | None:
    node = made_by(value, "DequantizeLinear")
    return operands(node) if node and dtype_of(operands(node)[0]) == np.int8 else None
