"""An ONNX graph with the signature that callers know it by."""

from dataclasses import dataclass

from onnx_ir import Graph

from graphkiln.signature import Signature


@dataclass(frozen=True)
class Model:
    """The graph's inputs and outputs are the signature's, in order. Users' names never enter the graph."""

    graph: Graph
    signature: Signature
