"""Cut a graph into segments, each of which runs in one place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from onnx_ir import Graph, Node, Value

from graphkiln.ir.bodies import results_of
from graphkiln.ir.replay import cut
from graphkiln.ir.values import constant_of, operands
from graphkiln.runtime.backend import Accelerator, TakesPictures
from graphkiln.runtime.pictures.batching import with_batched_pictures
from graphkiln.runtime.pictures.tracing import Sampling
from graphkiln.runtime.placement import CPU, PYTHON, Placement, Survey, survey
from graphkiln.runtime.stages import staged

SAMPLED = Placement(PYTHON, "it decodes pictures, one on each core, and the GPU crops and resizes them all at once")


@dataclass(frozen=True)
class Segment:
    where: str
    graph: Graph
    inputs: list[Value]
    """The values of the whole graph that the segment's inputs stand for."""
    outputs: list[Value]
    nodes: list[Node]
    """The nodes of the whole graph that it runs. A light one may be in several segments."""
    bodies: Mapping[str, "Plan"] = field(default_factory=dict)
    """If it is one branch or loop that Python steps through, a plan for each body."""
    sampling: Sampling | None = None
    """If it is one node that reads pictures for the accelerator."""


@dataclass(frozen=True)
class Plan:
    graph: Graph
    segments: list[Segment]
    placements: dict[Node, Placement]
    results: list[Value]
    """What gives each of the graph's outputs: a segment's output, an input or a constant."""

    def all_segments(self) -> Iterator[tuple["Plan", Segment]]:
        """Each segment with its plan, and after a branch or loop, those of its bodies."""
        for segment in self.segments:
            yield self, segment
            for body in segment.bodies.values():
                yield from body.all_segments()


def make_plan(graph: Graph, accelerator: Accelerator | None) -> Plan:
    if isinstance(accelerator, TakesPictures) and (plan := _plan_with_pictures(graph, accelerator)):
        return plan
    found = survey(graph, accelerator)
    places = {placement.where for placement in found.placements.values()}
    if len(places) == 1 and PYTHON not in places and _needs_no_cut(graph):
        whole = Segment(places.pop(), graph, list(graph.inputs), list(graph.outputs), list(graph))
        return Plan(graph, [whole], found.placements, list(graph.outputs))
    return _plan(found, is_whole=True)


def _plan_with_pictures(graph: Graph, accelerator: Accelerator) -> Plan | None:
    """Only if their pixels are wanted nowhere but on the accelerator."""
    graph, readers = with_batched_pictures(graph)
    if not readers:
        return None
    found = survey(graph, accelerator)
    found.placements |= dict.fromkeys(readers, SAMPLED)
    plan = _plan(found, readers=readers)
    elsewhere = (value for segment in plan.segments if segment.where != accelerator.name for value in segment.inputs)
    return None if any(value.producer() in readers for value in (*plan.results, *elsewhere)) else plan


def _needs_no_cut(graph: Graph) -> bool:
    """An input that nothing reads, or an output that nothing computes, may be of a type that no engine takes."""
    return all(value.uses() for value in graph.inputs) and all(value.producer() for value in results_of(graph))


def _plan(found: Survey, *, is_whole: bool = False, readers: Mapping[Node, Sampling] = {}) -> Plan:
    graph, ends = found.graph, {value.producer() for value in found.graph.outputs}
    nodes = [node for node in graph if node not in ends]
    places = {found.placements[node].where for node in nodes}
    stages = [(places.pop(), nodes)] if is_whole and len(places) == 1 else staged(found, nodes)
    # Each branch or loop that Python steps through is a segment of its own, as is each reader of pictures.
    parts = [
        (where, list(part))
        for where, members in stages
        for _, part in groupby(members, lambda node: node if node in found.steps or node in readers else None)
    ]
    results = results_of(graph)
    inputs = [_inputs(part) for _, part in parts]
    wanted = {*results, *(value for values in inputs for value in values)}
    # Where several segments compute a value, the others get it from the CPU, or else from the first.
    makers: dict[Value, int] = {}
    for index, (where, part) in enumerate(parts):
        for value in (value for node in part for value in node.outputs if value in wanted):
            makers[value] = index if where == CPU else makers.get(value, index)
    segments = []
    for index, ((where, part), taken) in enumerate(zip(parts, inputs, strict=True)):
        given = [value for node in part for value in node.outputs if makers.get(value) == index]
        plans = {name: _plan(body) for name, body in found.steps.get(part[0], {}).items()}
        segments.append(Segment(where, cut(part, taken, given), taken, given, part, plans, readers.get(part[0])))
    return Plan(graph, segments, found.placements, results)


def _inputs(nodes: Sequence[Node]) -> list[Value]:
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in operands(node))
    return [value for value in read if value.producer() not in inside and constant_of(value) is None]
