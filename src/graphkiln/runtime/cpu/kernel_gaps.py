"""ONNX allows more element types than ONNX Runtime has kernels for."""

from collections.abc import Sequence

from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder, sessions
from graphkiln.ir.replay import copy_as_typed, rebuild
from graphkiln.ir.values import attributes, shape_of
from graphkiln.ir.widening import stand_ins


def runnable(graph: Graph) -> Graph:
    """`graph`, or a copy with the same answers that uses only kernels that exist."""
    if not any(map(_lacks_kernel, graph)):
        return graph
    return rebuild(graph, [shape_of(value) for value in graph.inputs], _with_kernels)


def _lacks_kernel(node: Node) -> bool:
    given = tuple(value and value.dtype for value in node.inputs)
    return not node.domain and bool(stand_ins(node.op_type, given, len(node.outputs), sessions.kernel_types))


def _with_kernels(op: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    widened = (
        None
        if node.domain
        else op.widened(node.op_type, inputs, attributes(node), len(node.outputs), sessions.kernel_types)
    )
    return widened or copy_as_typed(op, node, inputs)
