"""Free the batch size that a training graph has built in."""

from dataclasses import replace

import numpy as np

from graphkiln.formats.tensors import TfType
from graphkiln.signature import TensorSpec
from graphkiln.tfgraph.graph import Endpoint, InferenceGraph, Node, Ref, ancestry

# For each op, the input that is a shape and so may start with the batch size.
_SHAPE_OPERANDS = {
    "BroadcastTo": 1,
    "Conv2DBackpropInput": 0,
    "Conv3DBackpropInputV2": 0,
    "Fill": 0,
    "Reshape": 1,
    "Slice": 2,
    "Tile": 1,
}
_MAX_DEPTH = 4


def fixed_batch(graph: InferenceGraph) -> int | None:
    """The first size of every input that is not a scalar, if they agree on one."""
    shapes = [end.spec.shape for end in graph.inputs.values() if end.spec and end.spec.shape]
    sizes = {shape[0] for shape in shapes}
    return sizes.pop() if len(sizes) == 1 else None


def with_free_batch(graph: InferenceGraph, batch: int) -> InferenceGraph:
    """Each size that looks like the batch's now follows the inputs'.

    At `batch` rows the answers are those of `graph`, whatever was mistaken for the batch size. So if the result
    can be shown to keep its rows apart, it is right for any number of them.
    """
    inputs = {name: _freed(end) for name, end in graph.inputs.items()}
    editor = _Editor(graph, batch, next(end.ref for end in inputs.values() if end.spec and end.spec.shape))
    for node in graph.nodes:
        editor.copy(node)
    nodes = ancestry(editor.nodes.__getitem__, [node.name for node in graph.nodes], editor.fed)
    outputs = {name: Endpoint(end.ref) for name, end in graph.outputs.items()}
    return replace(graph, nodes=nodes, inputs=inputs, outputs=outputs)


def _freed(end: Endpoint) -> Endpoint:
    if not end.spec or not end.spec.shape:
        return end
    return Endpoint(end.ref, TensorSpec(end.spec.dtype, (None, *end.spec.shape[1:])))


class _Editor:
    def __init__(self, graph: InferenceGraph, batch: int, example: Ref) -> None:
        self.nodes = {node.name: node for node in graph.nodes}
        self.fed = {end.ref for end in graph.inputs.values()}
        self._batch, self._example = batch, example
        self._batched = {ref.node for ref in self.fed}

    def copy(self, node: Node) -> None:
        attrs = {name: value for name, value in node.attrs.items() if name != "_output_shapes"}
        self.nodes[node.name] = node = replace(node, inputs=list(node.inputs), attrs=attrs)
        index, value = _SHAPE_OPERANDS.get(node.op, len(node.inputs)), attrs.get("value")
        sizes = self._constant(node.inputs[index]) if index < len(node.inputs) else None
        if sizes is not None and sizes.ndim == 1 and sizes.size and sizes[0] > 0:
            reshapes_rows = node.op == "Reshape" and node.inputs[0].node in self._batched
            if reshapes_rows and sizes[0] % self._batch == 0 and sizes.min() > 0:
                node.inputs[index] = self._add(node, "Const", value=np.array([-1, *sizes[1:]], sizes.dtype))
            elif sizes[0] == self._batch and (reshapes_rows or self._grows_with_batch(node)):
                node.inputs[index] = self._following_batch(node, sizes)
        elif node.op == "Const" and isinstance(value, np.ndarray) and self._is_filled(value):
            filling = self._add(node, "Const", value=np.array(value.flat[0], value.dtype))
            node.op, node.attrs = "Fill", {}
            node.inputs = [self._following_batch(node, np.array(value.shape, np.int32)), filling]
        if any(ref.node in self._batched for ref in node.inputs):
            self._batched.add(node.name)

    def _grows_with_batch(self, node: Node) -> bool:
        """Where the batch size is 1, most shapes that start with it do so by chance."""
        if node.op.startswith("Conv"):
            return True
        if node.op == "Slice":
            return node.inputs[0].node in self._batched
        return node.op != "Reshape" and self._batch > 1

    def _is_filled(self, value: np.ndarray) -> bool:
        """As an RNN's first state is: one value, in a row for each of the batch."""
        return value.ndim > 1 and len(value) == self._batch > 1 and value.size > 0 and not any(value.strides)

    def _following_batch(self, user: Node, sizes: np.ndarray) -> Ref:
        def constant(value: object) -> Ref:
            return self._add(user, "Const", value=np.array(value, sizes.dtype))

        shape = self._add(user, "Shape", self._example, out_type=TfType(sizes.dtype.name))
        batch = self._add(user, "Slice", shape, constant([0]), constant([1]))
        result = self._add(user, "ConcatV2", batch, constant(sizes[1:]), constant(0))
        self._batched.add(result.node)
        return result

    def _add(self, user: Node, op: str, *inputs: Ref, **attrs: object) -> Ref:
        name = f"{user.name}/batch:{len(self.nodes)}"  # TensorFlow allows no colon in a name
        self.nodes[name] = Node(name, op, list(inputs), attrs)
        return Ref(name)

    def _constant(self, ref: Ref, depth: int = 0) -> np.ndarray | None:
        """The value of a shape that is written out, whole or in parts."""
        node = None if ref in self.fed or depth > _MAX_DEPTH else self.nodes.get(ref.node)
        if node is not None and node.op == "Const":
            value = node.attrs.get("value")
            return value if isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.ndim < 2 else None
        if node is None or node.op not in ("ConcatV2", "Identity", "Pack"):
            return None
        parts = [self._constant(each, depth + 1) for each in node.inputs[: -1 if node.op == "ConcatV2" else None]]
        known = [part for part in parts if part is not None]
        return np.hstack(known) if known and len(known) == len(parts) else None
