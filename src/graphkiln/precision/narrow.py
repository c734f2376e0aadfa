"""Run the heavy layers of a float32 graph in a 16-bit type.

A tensor is narrowed only if a heavy layer makes it or will read it, or if it is a sum of two such tensors, as in a
residual block. Other arithmetic stays float32: that costs nothing once a back end has fused it into a layer, and it
keeps norm statistics, softmax and mask constants from overflowing.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.replay import copy_node, rebuild
from graphkiln.ir.values import constant_of, dtype_of, operands, shape_of

# These only move or pick elements, so a narrow input can stay narrow.
_EXACT = groups.RESHAPES | {"DepthToSpace", "MaxPool", "Relu", "Shape", "Slice", "SpaceToDepth", "Split", "Transpose"}
# If the output of one of these is narrowed, its inputs may as well be.
_CARRIERS = _EXACT - {"Relu", "Shape"} | {"AveragePool", "Concat"}


def narrowed(graph: Graph, narrow: np.dtype) -> Graph:
    """The graph's inputs and outputs keep their types."""
    heavy = {node for node in graph if _is_heavy(node, narrow)}
    narrowing = _narrowing_nodes(graph, heavy)

    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        floats = [new for old, new in zip(node.inputs, inputs, strict=True) if old and new and _is_wide(old)]
        all_narrow = all(dtype_of(value) == narrow for value in floats)
        stays = all_narrow and not node.domain and node.op_type in _EXACT | {"Add", "Concat"}
        working = narrow if stays or node in narrowing else np.float32
        results = copy_node(op, node, [op.cast(new, working) if new in floats else new for new in inputs])
        return [
            op.cast(new, narrow) if _is_read_narrow(old, narrowing) else new
            for old, new in zip(node.outputs, results, strict=True)
        ]

    return rebuild(graph, [shape_of(value) for value in graph.inputs], visit)


def _narrowing_nodes(graph: Graph, heavy: set[Node]) -> set[Node]:
    """The heavy layers, and the nodes that only carry a tensor to one."""
    found = set(heavy)
    for node in reversed(graph):
        if node.op_type in _CARRIERS and not node.domain and all(_is_read_narrow(v, found) for v in node.outputs):
            found.add(node)
    return found


def _is_read_narrow(value: Value, narrowing: set[Node]) -> bool:
    return _is_wide(value) and any(use.node in narrowing for use in value.uses())


def _is_wide(value: Value) -> bool:
    return value.dtype is not None and dtype_of(value) == np.float32


def _is_heavy(node: Node, narrow: np.dtype) -> bool:
    """A layer whose weights do not fit the narrow type stays as it is."""
    if node.domain or node.op_type not in groups.HEAVY or not _is_wide(node.outputs[0]):
        return False
    largest = float(ml_dtypes.finfo(narrow).max)
    arrays = (array for value in operands(node) if (array := constant_of(value)) is not None)
    return all(max(array.max(initial=0), -array.min(initial=0)) <= largest for array in arrays)
