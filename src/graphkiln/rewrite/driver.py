"""Apply rules until none matches, in time that is linear in the graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.bodies import bodies
from graphkiln.ir.builder import is_unused, remove_unused
from graphkiln.ir.lineage import RESULT_OF, result_of
from graphkiln.ir.values import operands, origin

Replace = Callable[[Builder, Node], Value | Sequence[Value] | None]
"""Looks at a node and what feeds it. Writes and returns what replaces its outputs, or returns None."""


@dataclass(frozen=True)
class Rule:
    op_types: tuple[str, ...]
    replace: Replace


def rule(*op_types: str) -> Callable[[Replace], Rule]:
    return lambda replace: Rule(op_types, replace)


def apply_rules(graph: Graph, rules: Sequence[Rule], *, may_grow: bool = False) -> None:
    """Rules look backwards, so one pass in order finds every match if it also visits the nodes that they write."""
    by_op = defaultdict(list)
    for each in rules:
        for op_type in each.op_types:
            by_op[op_type].append(each.replace)
    op = Builder(graph, may_grow=may_grow)
    pending = list(reversed(graph))
    while pending:
        node = pending.pop()
        for body in bodies(node).values():
            apply_rules(body, rules, may_grow=may_grow)
        if node.graph is None or node.domain:
            continue
        op.before, op.origin = node, origin(node)
        for replace in by_op[node.op_type]:
            op.written = written = list[Node]()
            if (results := replace(op, node)) is not None:
                for value in (value for each in written for value in each.outputs):
                    value.meta[RESULT_OF] = result_of(node.outputs[0])
                _swap(graph, node, [results] if isinstance(results, Value) else results)
                pending += reversed(written)
                break
    remove_unused(graph)


def only_use(value: Value | None) -> bool:
    """Whether a rule may absorb the node behind `value` without leaving a second copy of its work."""
    return value is not None and len({use.node for use in value.uses()}) == 1 and not value.is_graph_output()


def _swap(graph: Graph, node: Node, results: Sequence[Value]) -> None:
    for old, new in zip(node.outputs, results, strict=True):
        old.replace_all_uses_with(new)
    # At once, since a dead consumer would stop the rules that need an only use.
    dead = [node]
    while dead:
        node = dead.pop()
        if node.graph is graph and is_unused(node):
            dead += filter(None, (value.producer() for value in operands(node)))
            graph.remove(node, safe=True)
