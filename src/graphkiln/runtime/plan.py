"""Group nodes into as few segments as their placements allow."""

from collections import defaultdict
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from graphkiln.ir import groups
from graphkiln.ir.replay import cut
from graphkiln.ir.values import constant_of, operands
from graphkiln.runtime.backend import Accelerator
from graphkiln.runtime.placement import CPU, PYTHON, Placement, place


@dataclass(frozen=True)
class Segment:
    where: str
    graph: Graph
    inputs: list[Value]
    """The values of the whole graph that the segment's inputs stand for."""
    outputs: list[Value]


@dataclass(frozen=True)
class Plan:
    graph: Graph
    segments: list[Segment]
    placements: dict[Node, Placement]


def make_plan(graph: Graph, accelerator: Accelerator | None) -> Plan:
    placements = place(graph, accelerator)
    stages = _stages(graph, placements)
    if len(stages) > 1:
        for (_, where), nodes in stages.items():
            if where not in (CPU, PYTHON) and not any(node.op_type in groups.HEAVY for node in nodes):
                placements |= dict.fromkeys(
                    nodes, Placement(CPU, "it is too little work to be worth a copy to the GPU")
                )
        stages = _stages(graph, placements)
    return Plan(graph, [_segment(graph, where, nodes) for (_, where), nodes in stages.items()], placements)


def _stages(graph: Graph, placements: dict[Node, Placement]) -> dict[tuple[int, str], list[Node]]:
    """Each node joins the first stage that comes after all that it needs from elsewhere."""
    levels: dict[Node, int] = {}
    stages = defaultdict(list)
    for node in graph:
        where = placements[node].where
        sources = filter(None, (value.producer() for value in operands(node)))
        levels[node] = max((levels[each] + (placements[each].where != where) for each in sources), default=0)
        stages[levels[node], where].append(node)
    return dict(sorted(stages.items()))


def _segment(graph: Graph, where: str, nodes: list[Node]) -> Segment:
    if len(nodes) == len(graph):
        return Segment(where, graph, list(graph.inputs), list(graph.outputs))
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in operands(node))
    inputs = [value for value in read if value.producer() not in inside and constant_of(value) is None]
    outputs = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or any(use.node not in inside for use in value.uses())
    ]
    return Segment(where, cut(nodes, inputs, outputs), inputs, outputs)
