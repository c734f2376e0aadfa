"""Which nodes read which tensors in 8 bits. Each back end is fast with a different answer."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import groups
from graphkiln.ir.lineage import source_of, upstream
from graphkiln.ir.values import constant_of, dtype_of, made_by, operands

_CLAMPS = ("Clip", "Relu")


@dataclass
class Places:
    edges: set[tuple[Value, Node]] = field(default_factory=set)
    """Each tensor with a node that reads it through a Q/DQ pair."""
    borrowed: dict[Value, Value] = field(default_factory=dict)
    """The tensors that take the scale of another."""

    def scale_owner(self, value: Value) -> Value:
        while value in self.borrowed:
            value = self.borrowed[value]
        return value

    def store(self, value: Value) -> None:
        self.edges.update((value, use.node) for use in value.uses())


def is_layer(node: Node) -> bool:
    """A float32 convolution or matrix product of an activation and finite weights."""
    if node.domain or node.op_type not in ("Conv", "MatMul") or dtype_of(node.outputs[0]) != np.float32:
        return False
    x, weights, *bias = map(constant_of, operands(node))
    if x is not None or weights is None or not weights.size or (node.op_type == "MatMul" and weights.ndim != 2):
        return False
    return all(array is not None and np.isfinite(array).all() for array in (weights, *bias))


def for_cpu(graph: Graph, layers: Collection[Node]) -> Places:
    """ONNX Runtime's 8-bit convolution gives 8 bits, so whatever follows one goes on in them for as long as it can."""
    places, stored = Places({(operands(node)[0], node) for node in layers}), set[Value]()
    # The last layers give floats, since rounded scores would tie.
    inner = set(upstream(graph, (value for node in graph if node.op_type in groups.HEAVY for value in operands(node))))
    for node in filter(inner.__contains__, graph):
        inputs = operands(node)[:1] if node.op_type in groups.PICKERS else operands(node)
        follows = node.op_type in groups.PICKERS | {"Add", "AveragePool", "Concat"} and stored.issuperset(inputs)
        if follows or (node in layers and node.op_type == "Conv"):
            for value in node.outputs if node.op_type in groups.PICKERS else map(_clamped, node.outputs):
                stored.add(value)
                places.store(value)
    _share_scales(graph, places)
    return places


def for_gpu(graph: Graph, layers: Collection[Node]) -> Places:
    """TensorRT's rules: a layer's inputs, what a pool or concatenation hands to one, and a residual's skip input."""
    places = Places({(operands(node)[0], node) for node in layers})
    order = {node: index for index, node in enumerate(graph)}
    for node in reversed(graph):
        result = node.outputs[0] if node.outputs else None
        if result and node.op_type in groups.POOLS | {"Concat"} and constant_of(operands(node)[0]) is None:
            readers = [use.node for use in result.uses() if use.node.op_type != "Shape"]
            if readers and all((result, reader) in places.edges for reader in readers):
                places.edges.update((value, node) for value in operands(node) if constant_of(value) is None)
        elif result and node.op_type == "Add" and all(constant_of(value) is None for value in operands(node)):
            skip, branch = sorted(operands(node), key=lambda value: _fusable(value, layers, order))
            if _fusable(branch, layers, order) >= 0 and skip.shape is not None and len(skip.shape) > 2:
                exact = (use.node for use in skip.uses() if use.node.op_type in groups.HEAVY | {"Identity"})
                places.edges.update((skip, reader) for reader in {use.node for use in skip.uses()}.difference(exact))
    _share_scales(graph, places)
    return places


def _fusable(value: Value, layers: Collection[Node], order: dict[Node, int]) -> int:
    """The place of the 8-bit convolution that could take a sum with `value` into its kernel, or else -1."""
    conv = made_by(source_of(value, (*_CLAMPS, "LeakyRelu")), "Conv")
    return order[conv] if conv and conv in layers and len(value.uses()) == 1 else -1


def _clamped(value: Value) -> Value:
    """After any activation that quantising does for free."""
    while len(uses := list(value.uses())) == 1 and uses[0].node.op_type in _CLAMPS and not uses[0].idx:
        value = uses[0].node.outputs[0]
    return value


def _share_scales(graph: Graph, places: Places) -> None:
    """So that moving elements needs no arithmetic, and layers can write straight into a concatenation."""
    quantised = {value for value, _ in places.edges}
    for node in graph:
        if node.op_type in groups.PICKERS and (operands(node)[0], node) in places.edges:
            places.borrowed.update(dict.fromkeys(node.outputs, operands(node)[0]))
        elif node.op_type == "Concat" and node.outputs[0] in quantised:
            parts = [value for value in operands(node) if (value, node) in places.edges and len(value.uses()) == 1]
            if len({made_by(value, *_CLAMPS) is None for value in parts}) == 1:  # or the clamps would not be free
                places.borrowed.update((value, node.outputs[0]) for value in parts if value not in places.borrowed)
