"""Run the heavy layers of a float32 graph in a 16-bit type.

A tensor is narrowed only if a heavy layer makes it or will read it, if it is a sum of two such tensors, as in a
residual block, or if it is a layer's activation that is only scaled on its way to the next. Other arithmetic stays
float32: that costs nothing once a back end has fused it into a layer, and it keeps norm statistics, softmax, mask
constants, box coordinates and ids from overflowing or being rounded.
"""

from collections.abc import Collection, Iterator, Sequence

import ml_dtypes
import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.bodies import bodies
from graphkiln.ir.lineage import downstream, keeping_names
from graphkiln.ir.replay import copy_node, copy_with_bodies, rebuild
from graphkiln.ir.values import constant_of, dtype_of, made_by, operands, origin, shape_of

# These only move or pick elements, so a narrow input can stay narrow.
_EXACT = groups.PICKERS | {"DepthToSpace", "Relu", "Shape", "SpaceToDepth"}
# If the output of one of these is narrowed, its inputs may as well be.
_CARRIERS = _EXACT - {"Relu", "Shape"} | {"AveragePool", "Concat"}


def narrowed(graph: Graph, narrow: np.dtype, wide: Collection[str] = ()) -> Graph:
    """The graph's inputs and outputs keep their types, as do the layers from the TensorFlow nodes in `wide`."""
    heavy = {node for node in graph if _is_heavy(node, narrow) and origin(node) not in wide}
    narrowing = _narrowing_nodes(graph, heavy)
    activations = downstream(graph, (node.outputs[0] for node in heavy))

    def is_kept_narrow(value: Value) -> bool:
        """Whether all its readers get it narrowed. If not, only the layers do."""
        if _is_activated(value, heavy) and all(map(only_scales_for_layers, value.consumers())):
            return True
        others = [use.node for use in value.uses() if use.node not in narrowing]
        suits_others = all(node.op_type == "Shape" or _is_residual(node, activations) for node in others)
        return _is_wide(value) and len(others) < len(value.uses()) and suits_others

    def only_scales_for_layers(node: Node) -> bool:
        """As the mean and the product of a squeeze-and-excite block do."""
        return node.op_type == "Shape" or (node.op_type in ("Mul", "ReduceMean") and is_kept_narrow(node.outputs[0]))

    def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        floats = [new for old, new in zip(node.inputs, inputs, strict=True) if old and new and _is_wide(old)]
        all_narrow = all(dtype_of(value) == narrow for value in floats)
        stays = all_narrow and not node.domain and node.op_type in _EXACT | {"Add", "Concat"}
        working = narrow if stays or node in narrowing else np.float32
        rounded = _terms_to_round(node, wide)
        for index, (old, new) in enumerate(zip(node.inputs, inputs, strict=True)):
            if new and new in floats:
                inputs[index] = op.cast(op.cast(new, narrow) if old in rounded else new, working)
        if bodies(node):
            results = copy_with_bodies(op, node, inputs, lambda body: narrowed(body, narrow, wide))
        else:
            results = copy_node(op, node, inputs)
        pairs = zip(node.outputs, results, strict=True)
        return [op.cast(new, narrow) if is_kept_narrow(old) else new for old, new in pairs]

    return rebuild(graph, [shape_of(value) for value in graph.inputs], keeping_names(visit))


def _narrowing_nodes(graph: Graph, heavy: set[Node]) -> set[Node]:
    """The heavy layers, and the nodes that carry a tensor to one and to nothing that needs it exact."""
    found = set(heavy)
    for node in reversed(graph):
        if node.op_type in _CARRIERS and not node.domain and all(map(_is_wide, node.outputs)):
            readers = [use.node for value in node.outputs for use in value.uses() if use.node.op_type != "Shape"]
            if readers and found.issuperset(readers):
                found.add(node)
    return found


def _is_activated(value: Value, heavy: set[Node]) -> bool:
    """Whether it is a layer's result times a share of 0 to 1, and so fits whatever type that result does."""
    node = made_by(value, "Gelu", "HardSwish", "Mish", "Mul")
    factors = [each for each in operands(node) if not made_by(each, "HardSigmoid", "Sigmoid")] if node else []
    return len(factors) == 1 and factors[0].producer() in heavy


def _terms_to_round(node: Node, wide: Collection[str]) -> list[Value]:
    """Where a branch of 8-bit matrix products ends in a sum, the terms that a layer makes or reads.

    In float32, a transformer's sums would move more bytes than its layers.
    """
    terms = operands(node) if node.op_type == "Add" else []
    if any(constant_of(each) is not None or made_by(each, "DequantizeLinear") for each in terms):
        return []
    made = [each for each in terms if (layer := _8_bit_product_of(each)) and origin(layer) not in wide]
    read = [each for each in terms if any(reader.op_type == "QuantizeLinear" for reader in _readers_of(each))]
    return made and made + read


def _8_bit_product_of(value: Value) -> Node | None:
    """Before any bias and reshape."""
    if (node := made_by(value, "Add", *groups.RESHAPES)) and (
        node.op_type != "Add" or constant_of(node.inputs[1]) is not None
    ):
        return _8_bit_product_of(operands(node)[0])
    return node if (node := made_by(value, "MatMul")) and made_by(node.inputs[1], "DequantizeLinear") else None


def _readers_of(value: Value) -> Iterator[Node]:
    for node in value.consumers():
        yield from _readers_of(node.outputs[0]) if node.op_type in groups.RESHAPES else [node]


def _is_residual(node: Node, activations: set[Value]) -> bool:
    return node.op_type == "Add" and activations.issuperset(operands(node))


def _is_wide(value: Value) -> bool:
    return value.dtype is not None and dtype_of(value) == np.float32


def _is_heavy(node: Node, narrow: np.dtype) -> bool:
    """A layer in 8 bits stays as it is, and so does one whose weights do not fit the narrow type."""
    if node.domain or node.op_type not in groups.HEAVY or not _is_wide(node.outputs[0]):
        return False
    if made_by(node.inputs[1], "DequantizeLinear"):
        return False
    largest = float(ml_dtypes.finfo(narrow).max)
    arrays = (array for value in operands(node) if (array := constant_of(value)) is not None)
    return all(max(array.max(initial=0), -array.min(initial=0)) <= largest for array in arrays)
