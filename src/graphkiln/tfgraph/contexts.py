"""Find the branches and loops that each node of a flat graph lies in.

A Switch sends its input down one arm, and whatever reads it is in that arm too, until a Merge. Likewise, whatever
reads an Enter is in a loop, until an Exit.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.tfgraph.graph import Node, Ref, ancestry

MAX_DEPTH = 64
MAX_LOOP_DEPTH = 8  # a body may be lowered a few times over, and so may each loop within it

_PLAIN_FORMS = {f"Ref{op}": op for op in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")}
_OPERANDS = {"Enter": 1, "Exit": 1, "LoopCond": 1, "NextIteration": 1, "Switch": 2, "_SwitchN": 2}
SWITCHES = ("Switch", "_SwitchN")
CONTROL_OPS = frozenset({*_OPERANDS, *_PLAIN_FORMS, "Merge"} - {"RefIdentity"})


class Guard(NamedTuple):
    """One arm of a branch."""

    selector: Ref
    port: int
    ports: int | None
    """The number of arms that an index chooses from, or None for a predicate's two."""


FRAME = None
Context = tuple[Guard | None, ...]
"""From the outside in, a guard for each branch and `FRAME` for each loop."""


class Contexts:
    def __init__(self, nodes: Iterable[Node], fed: Collection[Ref]) -> None:
        self.nodes = {node.name: _plain(node) for node in nodes}
        self.fed = fed
        self._fed_nodes = {ref.node for ref in fed}
        self._contexts: dict[str, Context] = {}
        for node in ancestry(self._without_back_edges, self.nodes):
            if node.name in self.nodes:
                self._contexts[node.name] = self._find(self.nodes[node.name])

    def of_node(self, name: str) -> Context:
        return self._contexts.get(name, ())

    def of(self, ref: Ref) -> Context:
        node = self.producer(ref)
        if node is None:
            return ()
        if node.op not in SWITCHES or self.loop_cond_of(node):
            return self.of_node(node.name)
        guard = Guard(self.behind_identities(node.inputs[1]), ref.port, node.attrs.get("num_outs"))
        return (*self.of_node(node.name), guard)

    def producer(self, ref: Ref) -> Node | None:
        return None if ref in self.fed else self.nodes.get(ref.node)

    def made_by(self, ref: Ref, op: str) -> Node | None:
        node = self.producer(self.behind_identities(ref))
        return node if node is not None and node.op == op else None

    def behind_identities(self, ref: Ref) -> Ref:
        seen = set()
        while (node := self.producer(ref)) and node.op == "Identity" and node.inputs and ref not in seen:
            seen.add(ref)
            ref = node.inputs[0]
        return ref

    def needs(self, node: Node) -> Iterator[str]:
        yield from (ref.node for ref in node.inputs if self.producer(ref))
        yield from (name for name in node.after if name in self.nodes and name not in self._fed_nodes)

    def loop_cond_of(self, switch: Node) -> Node | None:
        return self.made_by(switch.inputs[1], "LoopCond")

    def back_edge(self, node: Node) -> Ref | None:
        """For the Merge that is a loop's variable, what it is in the next round."""
        return next((ref for ref in node.inputs if node.op == "Merge" and self._is_back_edge(ref)), None)

    def _is_back_edge(self, ref: Ref) -> bool:
        return (node := self.producer(ref)) is not None and node.op == "NextIteration"

    def _without_back_edges(self, name: str) -> Node:
        node = self.nodes[name]
        back = self.back_edge(node)
        return Node(name, node.op, after=[each for each in self.needs(node) if back is None or each != back.node])

    def _find(self, node: Node) -> Context:
        if node.op == "Merge":
            back = self.back_edge(node)
            return _common([self.of(ref) for ref in node.inputs if ref != back])
        sources = [*map(self.of, node.inputs), *map(self.of_node, node.after)]
        context = max(sources, key=len, default=())
        if any(context[: len(each)] != each for each in sources):
            raise UnsupportedError(f"Node {node.name!r} reads from separate branches, with no Merge between them.")
        if node.op == "Enter":
            context = (*context, FRAME)
        elif node.op == "Exit":
            if context[-1:] != (FRAME,):
                raise ModelError(f"Node {node.name!r} is the Exit of no loop. Is an input inside the loop?")
            context = context[:-1]
        if len(context) > MAX_DEPTH or context.count(FRAME) > MAX_LOOP_DEPTH:
            raise UnsupportedError(
                f"Node {node.name!r} is nested too deeply. The most is {MAX_DEPTH} levels, or {MAX_LOOP_DEPTH} loops."
            )
        return context


def _plain(node: Node) -> Node:
    node = replace(node, op=_PLAIN_FORMS[node.op]) if node.op in _PLAIN_FORMS else node
    ports = node.attrs.get("num_outs") if node.op == "_SwitchN" else 2
    is_sound = isinstance(ports, int) and 0 < ports <= 2**16 and (node.op != "Merge" or node.inputs)
    if not is_sound or len(node.inputs) != _OPERANDS.get(node.op, len(node.inputs)):
        raise ModelError(f"Node {node.name!r} is damaged: its inputs or attributes are not {node.op}'s.")
    return node


def _common(contexts: Sequence[Context]) -> Context:
    shortest = min(contexts, key=len, default=())
    differing = (at for at, guard in enumerate(shortest) if any(each[at] != guard for each in contexts))
    return shortest[: next(differing, None)]
