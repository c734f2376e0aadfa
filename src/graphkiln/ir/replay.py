"""Write a graph's nodes again, into another graph. Specialising, casting and cutting graphs all start here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.errors import ModelError
from graphkiln.ir.bodies import CONTROL, IF, bodies, carried_count, no_rows, results_of
from graphkiln.ir.builder import Builder
from graphkiln.ir.control import branch, loop, loop_body
from graphkiln.ir.effects import ASSERT, require
from graphkiln.ir.values import Dim, attributes, constant_of, dtype_of, new_constant, operands, origin, shape_of

Visitor = Callable[[Builder, Node, list[Value | None]], Sequence[Value]]
"""Writes a node's equivalent, given the equivalents of its inputs."""

Known = Iterable[Dim | None] | np.ndarray | None
"""What is known of an input: its shape, its very value, or nothing."""


def copy_node(op: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    if node.domain == CONTROL:
        return _copy_control(op, node, *filter(None, inputs))
    if node.op_type == ASSERT:
        return [require(op, *filter(None, inputs), **attributes(node))]
    if node.domain:
        return copy_as_typed(op, node, inputs)
    return op.emit(node.op_type, inputs, attributes(node), outputs=len(node.outputs))


def copy_as_typed(op: Builder, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    """Keeps the types and shapes that the node has, and folds nothing."""
    types = [(dtype_of(value), shape_of(value)) for value in node.outputs]
    return op.emit(node.op_type, inputs, attributes(node), types=types, domain=node.domain)


def copy_with_bodies(
    op: Builder, node: Node, inputs: Sequence[Value | None], change: Callable[[Graph], Graph]
) -> Sequence[Value]:
    """Takes a pass into the bodies of a branch or loop. `change` must keep the types of their inputs and outputs."""
    attrs = attributes(node) | {name: change(body) for name, body in bodies(node).items()}
    types = [(dtype_of(value), shape_of(value)) for value in node.outputs]
    return op.emit(node.op_type, inputs, attrs, types=types, domain=node.domain)


def _copy_control(op: Builder, node: Node, condition: Value, *inputs: Value) -> Sequence[Value]:
    """Shapes and constants reach the bodies, and a branch whose predicate is now known is gone."""
    graphs = bodies(node)

    def inline(name: str, inner: Builder, arguments: Sequence[Value] = inputs) -> list[Value]:
        copies = dict(zip(graphs[name].inputs, map(inner.capture, arguments), strict=True))
        replay(inner, graphs[name], copies)
        return [copies[value] for value in graphs[name].outputs]

    if node.op_type == IF:
        return branch(op, condition, partial(inline, "then_branch"), partial(inline, "else_branch"))
    carried = carried_count(node)
    if (go := constant_of(condition)) is not None and not go:
        return [*inputs[:carried], *(op.constant(no_rows(value)) for value in node.outputs[carried:])]

    def step(inner: Builder, current: Sequence[Value]) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        go, *results = inline("body", inner, [*current, *inputs[carried:]])
        return go, results[:carried], results[carried:]

    finals, stacks = loop(op, condition, loop_body(op, inputs[:carried], step))
    return [*finals, *stacks]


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


def cut(
    nodes: Iterable[Node], inputs: Sequence[Value], outputs: Sequence[Value], visit: Visitor = copy_as_typed
) -> Graph:
    """`nodes` as a graph of their own, each as `visit` writes it."""
    op = Builder()
    copies = {value: op.input(dtype_of(value), shape_of(value)) for value in inputs}
    replay(op, nodes, copies, visit)
    return op.finish([copies[value] for value in outputs])


def copied(graph: Graph, visit: Visitor | None = None) -> Graph:
    """A copy that shares the weights. With no `visit`, a rewrite of `graph` or of its bodies leaves it alone."""
    op, ends = Builder(), [value.producer() for value in graph.outputs]
    copies = {value: op.input(dtype_of(value), shape_of(value)) for value in graph.inputs}
    replay(op, (node for node in graph if node not in ends), copies, visit or partial(copy_with_bodies, change=copied))
    return op.finish([copies.get(value) or op.constant(constant_of(value)) for value in results_of(graph)])


def needed_for(graph: Graph, ends: Iterable[Node | None]) -> list[Node]:
    """`ends` and all that they read, in order."""
    needed = set(ends)
    for node in reversed(graph):
        if node in needed:
            needed.update(map(Value.producer, operands(node)))
    return [node for node in graph if node in needed]


@contextmanager
def _blamed_on(node: Node) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if node.domain == CONTROL:
            raise  # a node within it has the blame
        raise type(error)(f"Node {origin(node)!r} fails: {error}.") from None
