"""Order nodes into as few stages as can be: first of all the fewest on the accelerator, and then on the CPU.

A light node that no heavy layer leads to, such as a cast of an input or a sum of sizes, is not tied to a stage. It is
repeated in each accelerator stage that reads it, and on the CPU if it is read there. So a check or a host op that
depends on it does not cut the accelerator's work in two.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx_ir import Node

from graphkiln.ir import groups
from graphkiln.ir.bodies import CONTROL, LOOP, bodies
from graphkiln.ir.effects import has_effect, only_checks
from graphkiln.ir.values import operands
from graphkiln.runtime.placement import CPU, PYTHON, TOO_LIGHT, Survey, reads_only_shape


class Stage(NamedTuple):
    """Each trip to the accelerator follows some turns, each of them Python's and then the CPU's."""

    trip: int = 0
    is_accelerated: bool = False
    turn: int = 0
    is_cpu: bool = False

    def next_for(self, where: str) -> "Stage":
        """The first stage in that place that is not before this one."""
        if where not in (CPU, PYTHON):
            return Stage(self.trip, is_accelerated=True)
        if self.is_accelerated:
            return Stage(self.trip + 1, is_cpu=where == CPU)
        return Stage(self.trip, False, self.turn + (self.is_cpu and where == PYTHON), where == CPU)


def staged(found: Survey, nodes: Sequence[Node]) -> list[tuple[str, list[Node]]]:
    """Each stage's place and nodes, in order. Those that are not worth a trip are moved to the CPU in `found`."""
    while True:
        loose = _loose(found, nodes)
        stages = _earliest(found, nodes, loose)
        worth_while = {stages[node] for node in found.heavy}
        light = [node for node, stage in stages.items() if stage.is_accelerated and stage not in worth_while]
        if not light:
            break
        found.placements |= dict.fromkeys(light, TOO_LIGHT)

    # Going backwards, each loose node joins its readers' accelerator stages, and its own if any reader is elsewhere.
    members: dict[Stage, list[Node]] = defaultdict(list)
    readers: dict[Node, set[Stage]] = defaultdict(set)
    for end in (value.producer() for value in found.graph.outputs):
        for source in _sources(end) if end else ():
            readers[source].add(Stage())
    for node in reversed(nodes):
        homes = {stages[node]}
        if node in loose:
            homes = {stage if stage.is_accelerated else stages[node] for stage in readers[node]}
            if not any(stage.is_accelerated for stage in homes):
                found.placements[node] = TOO_LIGHT
        elif reads_only_shape(node) and stages[node].is_accelerated:  # a size is only known where it is read
            homes |= {stage for stage in readers[node] if stage.is_accelerated}
        elif node.op_type == "DequantizeLinear" and all(stage.is_cpu for stage in (*homes, *readers[node])):
            homes = readers[node]  # a layer runs in 8 bits only if it sees its operands in them
        for stage in homes:
            members[stage].append(node)
        for source in _sources(node):
            readers[source] |= homes
    places = {stage: found.placements[node].where for node, stage in stages.items() if stage.is_accelerated}
    return [(places.get(each, CPU if each.is_cpu else PYTHON), members[each][::-1]) for each in sorted(members)]


def _loose(found: Survey, nodes: Sequence[Node]) -> set[Node]:
    loose: set[Node] = set()
    tied: set[Node] = set()
    for node in nodes:
        if found.placements[node].where in (CPU, PYTHON):
            continue
        reads_tied = any(value.producer() in tied for value in operands(node) if value not in found.sizes)
        (tied if node in found.heavy or reads_tied or node.op_type in groups.RANDOM else loose).add(node)
    return loose


def _earliest(found: Survey, nodes: Sequence[Node], loose: set[Node]) -> dict[Node, Stage]:
    """A loose node gets the stage that it has if it is read off the accelerator."""
    stages: dict[Node, Stage] = {}
    for_accelerator: dict[Node, Stage] = {}
    effects: dict[int, Stage] = {}  # the last of them on each trip
    for node in nodes:
        where, sources = found.placements[node].where, list(_sources(node))
        ready = max((for_accelerator[source] for source in sources), default=Stage())
        if node in loose or where in (CPU, PYTHON):
            after = max((stages[source] for source in sources), default=Stage())
            stage = after.next_for(CPU if node in loose else where)
        else:
            stage = ready.next_for(where)
        if has_effect(node) and not only_checks(node):
            stage = max([stage, *effects.values()]).next_for(where)
        elif _loops(node):  # a check may be all that keeps it from running for ever
            stage = max(stage, effects.get(stage.trip, stage)).next_for(where)
        stages[node], for_accelerator[node] = stage, ready if node in loose else stage
        if has_effect(node):
            effects[stage.trip] = max(stage, effects.get(stage.trip, stage))
    return stages


def _sources(node: Node) -> Iterator[Node]:
    return filter(None, (value.producer() for value in operands(node)))


def _loops(node: Node) -> bool:
    inside = (each for body in bodies(node).values() for each in body)
    return node.domain == CONTROL and (node.op_type == LOOP or any(map(_loops, inside)))
