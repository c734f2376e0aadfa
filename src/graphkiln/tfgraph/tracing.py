"""Follow a tensor back through the graph, for code that looks for a pattern."""

from collections.abc import Collection, Iterator

from graphkiln.tfgraph.flatten import FlatGraph
from graphkiln.tfgraph.graph import Node, Ref

VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp"})
SWITCH_OPS = frozenset({"Switch", "RefSwitch"})
COPY_OPS = frozenset({"Enter", "Identity", "ReadVariableOp", "RefEnter", "RefIdentity", "Snapshot", "StopGradient"})
"""Each hands on the value of its first input."""

_MAX_STEPS = 1000  # a damaged graph may have a cycle


def node_of(graph: FlatGraph, ref: Ref) -> Node:
    """One with no op where the graph lacks it: that is an error only if the outputs need it."""
    try:
        return graph[graph.resolve(ref).node]
    except KeyError:
        return Node(ref.node, "")


def trail(graph: FlatGraph, ref: Ref, through: Collection[str] = COPY_OPS) -> Iterator[tuple[Ref, Node]]:
    """`ref`, and its node's first input, and so on for as long as the op is one of `through`."""
    for _ in range(_MAX_STEPS):
        ref, node = graph.resolve(ref), node_of(graph, ref)
        yield ref, node
        if node.op not in through or not node.inputs:
            return
        ref = node.inputs[0]


def behind(graph: FlatGraph, ref: Ref, through: Collection[str] = COPY_OPS) -> tuple[Ref, Node]:
    *_, last = trail(graph, ref, through)
    return last


def operands(graph: FlatGraph, ref: Ref, *ops: str) -> list[Ref]:
    """The two inputs of the node behind `ref`, if it is one of `ops`. Otherwise none."""
    node = behind(graph, ref)[1]
    return node.inputs if node.op in ops and len(node.inputs) == 2 else []


def variable_behind(graph: FlatGraph, ref: Ref) -> Node | None:
    node = behind(graph, ref, COPY_OPS | SWITCH_OPS | {"Cast"})[1]
    return node if node.op in VARIABLE_OPS else None
