"""Write TensorFlow's nodes back as a GraphDef.

Our passes leave out what they do not need: the types of the nodes that they add, and the difference between a
variable and the constant that took its place. TensorFlow's own definition of each op supplies them again.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.errors import UnsupportedError
from graphkiln.export.portion import unused_name
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import TfType, encode_tensor
from graphkiln.ops.fallback import argument_types, encoded_attribute, op_def_of
from graphkiln.tfgraph import Node, Ref

_RESOURCE = TfType("resource")
# What each op on a variable becomes on a constant, or on a variable of TensorFlow 1's kind.
_ON_VALUES = {
    "AssignVariableOp": "Assign",
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
    **{f"Ref{op}": op for op in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")},
}


class GraphWriter:
    def __init__(self, nodes: Sequence[Node], producer: int) -> None:
        self.graph_def = pb.GraphDef(versions={"producer": producer})
        self._types: dict[Ref, TfType] = {}
        self._names: dict[str, str] = {}
        self._taken = set[str]()
        for node in nodes:
            legal = re.sub(r"^[^A-Za-z0-9.]", r"n\g<0>", re.sub(r"[^A-Za-z0-9_./-]", "_", node.name))
            self._names[node.name] = unused_name(legal, self._taken)
            self._taken.add(self._names[node.name])
        while nodes:  # within a loop, a node may come before the one that gives it its type
            waiting = [node for node in nodes if not self._write(node)]
            if len(waiting) == len(nodes):
                raise UnsupportedError(f"The types of the inputs of node {waiting[0].name!r} cannot be found.")
            nodes = waiting

    def tensor(self, ref: Ref) -> str:
        return f"{self._names[ref.node]}:{ref.port}"

    def _write(self, node: Node) -> bool:
        """False if it has to wait."""
        types = [self._types.get(ref) for ref in node.inputs]
        if node.op.endswith("Merge"):
            types = [next(filter(None, types), None)] * len(types)
        if not all(types):
            return False
        if node.op in _ON_VALUES and types[0] != _RESOURCE:
            node = self._on_values(node)
            types = [self._types.get(ref, types[0]) for ref in node.inputs]
        definition = op_def_of(node.op)
        attrs = node.attrs | dict(_implied(definition, list(filter(None, types)), node))
        written = self.graph_def.node.add(name=self._names[node.name], op=node.op)
        written.input.extend(map(self.tensor, node.inputs))
        written.input.extend(f"^{self._names[name]}" for name in dict.fromkeys(node.after) if name in self._names)
        for attr in definition.attr:
            value = encoded_attribute(attrs[attr.name], attr.type) if attr.name in attrs else attr.default_value
            written.attr[attr.name].ParseFromString(value.SerializeToString())
        if node.op == "Const":  # a quantised type has no array of its own
            written.attr["value"].tensor.dtype = written.attr["dtype"].type
        outputs = argument_types(definition.output_arg, written)
        self._types.update((Ref(node.name, port), kind) for port, kind in enumerate(outputs))
        return True

    def _on_values(self, node: Node) -> Node:
        node = replace(node, op=_ON_VALUES[node.op])
        if node.op != "GatherV2":
            return node
        name = unused_name(f"{self._names[node.name]}/axis", self._taken)
        self._names[name] = name
        self._taken.add(name)
        # Within a loop or a branch, a constant must wait for something that is in there.
        axis = {"value": np.array(node.attrs.get("batch_dims", 0), np.int32)}
        self._write(Node(name, "Const", attrs=axis, after=[node.inputs[1].node]))
        return replace(node, inputs=[*node.inputs, Ref(name)])


def _implied(definition: Any, types: Sequence[TfType], node: Node) -> Iterator[tuple[str, Any]]:
    """The attributes that follow from a node's inputs."""
    if node.op == "Const" and "dtype" not in node.attrs:
        yield "dtype", TfType.numbered(encode_tensor(node.attrs["value"]).dtype)
    attrs, start = node.attrs, 0
    for arg in definition.input_arg:
        length = 1
        if arg.number_attr:
            length = attrs.get(arg.number_attr, len(types) - len(definition.input_arg) + 1)
            yield arg.number_attr, length
        if arg.type_list_attr:
            length = len(attrs.get(arg.type_list_attr, types))
            yield arg.type_list_attr, types[start : start + length]
        elif arg.type_attr and length:
            yield arg.type_attr, types[start]
        start += length
