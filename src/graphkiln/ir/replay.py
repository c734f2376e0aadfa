"""Write a graph's nodes again, into another graph. Specialising, casting and cutting graphs all start here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.errors import ModelError
from graphkiln.ir.builder import Builder
from graphkiln.ir.effects import ASSERT
from graphkiln.ir.values import Dim, attributes, constant_of, dtype_of, new_constant, origin, shape_of

Visitor = Callable[[Builder, Node, list[Value | None]], Sequence[Value]]
"""Writes a node's equivalent, given the equivalents of its inputs."""

Known = Iterable[Dim | None] | np.ndarray | None
"""What is known of an input: its shape, its very value, or nothing."""


def copy_node(op: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    if node.op_type == ASSERT and (condition := constant_of(inputs[0])) is not None and condition.all():
        return [op.constant(True)]
    if node.domain:
        return copy_as_typed(op, node, inputs)
    return op.emit(node.op_type, inputs, attributes(node), outputs=len(node.outputs))


def copy_as_typed(op: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    """Keeps the types and shapes that the node has, and folds nothing."""
    types = [(dtype_of(value), shape_of(value)) for value in node.outputs]
    return op.emit(node.op_type, inputs, attributes(node), types=types, domain=node.domain)


def replay(op: Builder, nodes: Iterable[Node], copies: dict[Value, Value], visit: Visitor = copy_node) -> None:
    """Write `nodes` with `op`. `copies` holds the equivalents of their inputs, and gains those of their outputs."""

    def copy_of(value: Value) -> Value:
        if value not in copies and (array := constant_of(value)) is not None:
            copies[value] = new_constant(array)
        return copies[value]

    for node in nodes:
        op.origin = origin(node)
        with _blamed_on(node):
            results = visit(op, node, [value and copy_of(value) for value in node.inputs])
        copies.update(zip(node.outputs, results, strict=True))


def rebuild(graph: Graph, inputs: Sequence[Known], visit: Visitor = copy_node, *, may_grow: bool = False) -> Graph:
    """A copy of `graph` for these `inputs`, with whatever they make constant folded."""
    op = Builder(may_grow=may_grow)
    copies = {}
    for value, known in zip(graph.inputs, inputs, strict=True):
        fresh = op.input(dtype_of(value), known.shape if isinstance(known, np.ndarray) else known)
        copies[value] = new_constant(known) if isinstance(known, np.ndarray) else fresh
    replay(op, graph, copies, visit)
    return op.finish([op.cast(copies[value], dtype_of(value)) for value in graph.outputs])


def cut(nodes: Iterable[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """`nodes` as a graph of their own."""
    op = Builder()
    copies = {value: op.input(dtype_of(value), shape_of(value)) for value in inputs}
    replay(op, nodes, copies, copy_as_typed)
    return op.finish([copies[value] for value in outputs])


@contextmanager
def _blamed_on(node: Node) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"Node {origin(node)!r} fails: {error}.") from None
