"""What a value comes from and leads to, and the name that TensorFlow has for it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from onnx_ir import Graph, Node, Value

from graphkiln.ir.bodies import bodies
from graphkiln.ir.builder import Builder
from graphkiln.ir.replay import Visitor
from graphkiln.ir.values import constant_of, made_by, operands, origin

RESULT_OF = "result_of"
"""In a value's `meta`: the TensorFlow node whose result it is, where a layer has absorbed the nodes after it."""

_NAME = "tensor_name"


def downstream(graph: Graph, sources: Iterable[Value], *, through_shapes: bool = False) -> set[Value]:
    """`sources`, and every value whose elements depend on theirs."""
    found = set(sources)
    for node in graph:
        if not found.isdisjoint(node.inputs) and (through_shapes or node.op_type not in ("Shape", "Size")):
            found.update(node.outputs)
    return found


def upstream(graph: Graph, results: Iterable[Value]) -> list[Node]:
    """The nodes that `results` need, in order."""
    needed, nodes = set(results), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(operands(node))
            nodes.append(node)
    return nodes[::-1]


def with_bodies(node: Node) -> list[Node]:
    return [node, *(inner for body in bodies(node).values() for inner in body.all_nodes())]


def source_of(value: Value, through: Iterable[str] = ("Identity",)) -> Value:
    """The value before any ops of these types."""
    while node := made_by(value, *through):
        value = operands(node)[0]
    return value


def result_of(value: Value) -> str:
    node = value.producer()
    return value.meta.get(RESULT_OF) or (origin(node) if node else "")


def name_tensors(graph: Graph, inputs: Sequence[str]) -> None:
    """Give each value TensorFlow's name for it, `node:port`. The steps within one of its nodes are `node#1:0` and up.

    Values that differ only in their layout share a name.
    """
    names = dict(zip(graph.inputs, inputs, strict=True))
    remaining = Counter(result_of(node.outputs[0]) for node in graph if node.outputs and not _only_moves(node))
    for node in graph:
        if _only_moves(node):
            names[node.outputs[0]] = names[operands(node)[0]]
        elif node.outputs:
            name = result_of(node.outputs[0])
            remaining[name] -= 1
            step = f"#{remaining[name]}" if remaining[name] else ""
            names.update((value, f"{name}{step}:{port}") for port, value in enumerate(node.outputs))
    for value, name in names.items():
        value.meta[_NAME] = name


def name_of(value: Value) -> str:
    return value.meta.get(_NAME, "")


def keeping_names(visit: Visitor) -> Visitor:
    """For a pass that copies a graph: each value gets the name of the one that it stands for."""

    def visit_and_name(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
        results = visit(op, node, inputs)
        for old, new in zip((*node.inputs, *node.outputs), (*inputs, *results), strict=True):
            if old and new and name_of(old):
                new.meta.setdefault(_NAME, name_of(old))
        return results

    return visit_and_name


def _only_moves(node: Node) -> bool:
    moves = not node.domain and node.op_type in ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
    return moves and constant_of(operands(node)[0]) is None
