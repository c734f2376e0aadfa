"""Make each TensorArray's flow stand for its contents.

A TensorArray is a handle to changing state, and a float, its flow, that every op on it hands to the next so as to
keep them in order. We pass the contents along that same path, and have no use for the handle.
"""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.errors import UnsupportedError
from graphkiln.tfgraph.contexts import CONTROL_OPS
from graphkiln.tfgraph.graph import Node, Ref


def versions(op: str) -> tuple[str, ...]:
    return f"TensorArray{op}", f"TensorArray{op}V2", f"TensorArray{op}V3"


_MAKERS = versions("")
_WRITERS = {*versions("Scatter"), *versions("Split"), *versions("Write"), "TensorArrayUnpack"}
_READERS = {*versions("Concat"), *versions("Gather"), *versions("Read"), *versions("Size"), "TensorArrayPack"}
_PASSING = CONTROL_OPS | {"Identity", "RefIdentity"}


def with_flows(nodes: Sequence[Node]) -> Sequence[Node]:
    """Before V3, the first flow is a constant. Here it becomes the second output of the op that makes the array."""
    users = [node for node in nodes if node.op in _WRITERS or node.op in _READERS]
    if not users:
        return nodes
    by_name = {node.name: replace(node, inputs=list(node.inputs)) for node in nodes}
    makers = {node.name: maker for node in users if (maker := _maker(by_name, node))}
    read, consumed = {makers.get(node.name) for node in users if node.op in _READERS}, _consumed(nodes)
    seen = set()
    for name, maker in makers.items():
        if by_name[name].op in _WRITERS and name not in consumed and maker in read:
            raise UnsupportedError(f"Node {name!r} writes to a TensorArray, but the array that it returns is not used.")
        edges = [(by_name[name], len(by_name[name].inputs) - 1)]
        while edges:
            reader, index = edges.pop()
            source = by_name.get(reader.inputs[index].node)
            if source and source.op == "Const":
                reader.inputs[index] = Ref(maker, 1)
            elif source and source.op in _PASSING and source.name not in seen:
                seen.add(source.name)
                count = len(source.inputs) if source.op.endswith("Merge") else min(len(source.inputs), 1)
                edges += [(source, at) for at in range(count)]
    return list(by_name.values())


def _maker(nodes: dict[str, Node], user: Node) -> str | None:
    node: Node | None = user
    for _ in nodes:  # a damaged graph may hold a cycle
        node = nodes.get(node.inputs[0].node) if node and node.inputs else None
        if node is None or node.op not in _PASSING:
            break
    return node.name if node and node.op in _MAKERS else None


def _consumed(nodes: Sequence[Node]) -> set[str]:
    return {ref.node for node in nodes for ref in node.inputs}
