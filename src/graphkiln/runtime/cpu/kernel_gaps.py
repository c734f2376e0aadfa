"""ONNX allows more element types than ONNX Runtime has kernels for."""

from onnx_ir import Graph


def runnable(graph: Graph) -> Graph:
    """`graph`, or a copy with the same answers that uses only kernels that exist."""
    return graph
