"""Find what feeds a node of an inference graph."""

import numpy as np

from graphkiln.tfgraph.graph import InferenceGraph, Node, Ref
from graphkiln.tfgraph.tracing import COPY_OPS, SWITCH_OPS

_SAME_VALUE = COPY_OPS | SWITCH_OPS | {"Cast"}


class Lookup:
    def __init__(self, graph: InferenceGraph) -> None:
        self._nodes = {node.name: node for node in graph.nodes}

    def behind(self, ref: Ref) -> Node | None:
        node = self._nodes.get(ref.node)
        while node and node.op in _SAME_VALUE and node.inputs:
            node = self._nodes.get(node.inputs[0].node)
        return node

    def floats(self, ref: Ref) -> np.ndarray | None:
        """The tensor, if it is a constant of floats."""
        node = self.behind(ref)
        value = node.attrs.get("value") if node and node.op == "Const" else None
        return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype.kind in "fV" else None
