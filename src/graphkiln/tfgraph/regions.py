"""Recover nested branches and loops from a flat graph's Switch, Merge, Enter and Exit nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import UnsupportedError
from graphkiln.tfgraph.contexts import CONTROL_OPS, FRAME, SWITCHES, Contexts, Guard
from graphkiln.tfgraph.flows import with_flows
from graphkiln.tfgraph.graph import Node, Ref, ancestry


@dataclass(frozen=True)
class Region:
    items: Sequence["Node | Branch | Loop"]
    """In an order to run them in. No control flow op is left among them."""
    outside: Sequence[str]
    """The nodes around the region that it needs."""


@dataclass(frozen=True)
class Arm:
    region: Region
    sources: dict[Ref, Ref | int]
    """For each output of the branch, the tensor or the number that this arm gives."""
    roots: Sequence[str]
    """The nodes that the branch needs if it takes this arm."""


@dataclass(frozen=True)
class Branch:
    node: Node
    """One of its Merges, to name it by."""
    selector: Ref
    """A predicate, which chooses the second arm if it is true, or an index."""
    is_indexed: bool
    arms: Sequence[Arm]
    ends: Sequence[str]
    """The names of its Merges."""


@dataclass(frozen=True)
class Variable:
    initial: Ref
    current: Ref
    following: Ref
    exits: Sequence[Ref]
    is_fixed: bool
    """Whether the body hands it on as it is."""
    readers: frozenset[str]
    """The ops that read it after the loop."""


@dataclass(frozen=True)
class Loop:
    node: Node
    """Its LoopCond, to name it by."""
    variables: Sequence[Variable]
    test: Region
    body: Region
    ends: Sequence[str]
    """The names of its Exits."""


def nested(nodes: Sequence[Node], fed: Collection[Ref], fetches: Collection[Ref]) -> Region:
    if not any(node.op in CONTROL_OPS or node.op.startswith("TensorArray") for node in nodes):
        return Region(nodes, ())
    contexts = Contexts(with_flows(nodes), fed)
    checks = [node for ref in fetches for node in _checks_of_reach(contexts, ref)]
    roots = [name for name in contexts.nodes if not contexts.of_node(name)]
    roots += [ref.node for ref in fetches if contexts.producer(ref)]
    return Region([*_Nesting(contexts, fetches).region(roots, 0).items, *checks], ())


def _checks_of_reach(contexts: Contexts, fetch: Ref) -> Iterator[Node]:
    """An output from inside a branch exists only if that arm is taken."""
    for depth, guard in enumerate(contexts.of(fetch)):
        if guard is FRAME:
            raise UnsupportedError(f"{str(fetch)!r} is inside a loop, so it cannot be an output. Name the loop's Exit.")
        port, same, text = (Ref(f"{fetch}:{depth}/{part}") for part in ("port", "same", "text"))
        yield Node(port.node, "Const", attrs={"value": np.array(guard.port, np.int32 if guard.ports else bool)})
        yield Node(text.node, "Const", attrs={"value": np.array(b"it is in a branch that is not taken", object)})
        yield Node(same.node, "Equal", [guard.selector, port])
        yield Node(str(fetch), "Assert", [same, text])


class _Nesting:
    def __init__(self, contexts: Contexts, fetches: Collection[Ref]) -> None:
        self._contexts, self._nodes = contexts, contexts.nodes
        self._readers: dict[Ref, set[str]] = {contexts.behind_identities(ref): set() for ref in fetches}
        for node in self._nodes.values():
            for ref in node.inputs:
                self._readers.setdefault(contexts.behind_identities(ref), set()).add(node.op)
        self._ends = self._group_ends()
        self._built: dict[str, tuple[Branch | Loop, list[str]]] = {}

    def region(self, roots: Iterable[str], depth: int) -> Region:
        """What `roots` need at this depth, where each branch or loop that is deeper counts as one node."""
        items: dict[str, Node | Branch | Loop] = {}
        outside = []

        def leader(name: str) -> str:
            return self._ends[name][0].name if name in self._ends else name

        def lookup(name: str) -> Node:
            needs: Iterable[str] = ()
            if self._depth(name) < depth:
                outside.append(name)
            elif name in self._ends:
                items[name], needs = self._construct(self._ends[name])
            else:
                items[name] = node = self._without_control(self._nodes[name])
                needs = self._contexts.needs(node)
            return Node(name, "", after=list(map(leader, needs)))

        order = ancestry(lookup, map(leader, roots))
        return Region([items[node.name] for node in order if node.name in items], outside)

    def _depth(self, name: str) -> int:
        return len(self._contexts.of_node(name))

    def _without_control(self, node: Node) -> Node:
        """Once the nesting is known, these ops only hand their input on."""
        if node.op in SWITCHES:
            after = node.after if self._contexts.loop_cond_of(node) else [*node.after, node.inputs[1].node]
            return Node(node.name, "IdentityN", node.inputs[:1] * node.attrs.get("num_outs", 2), after=after)
        if self._contexts.back_edge(node):
            return Node(node.name, "NoOp")  # the loop gives it its value
        return Node(node.name, "Identity", node.inputs[:1], after=node.after) if node.op in CONTROL_OPS else node

    def _group_ends(self) -> dict[str, list[Node]]:
        """For each Exit, and each Merge that ends a branch, all that end the same loop or branch.

        Branches on one predicate may follow each other, so Merges go together only if they share work.
        """
        groups: dict[str, list[Node]] = {}
        owners: dict[int, dict[str, str]] = defaultdict(dict)
        for node in self._nodes.values():
            depth = self._depth(node.name)
            if node.op == "Exit":
                shared = [self._loop_cond(node)]
            elif node.op == "Merge" and any(len(self._contexts.of(ref)) > depth for ref in node.inputs):
                shared = self._inside([node], depth, owners[depth])
            else:
                continue
            groups[node.name] = [node]
            for work in shared:
                if work.op not in (*SWITCHES, "Const", "Identity", "NoOp"):
                    _unite(groups, owners[depth].setdefault(work.name, node.name), node.name)
        return groups

    def _inside(self, ends: Sequence[Node], depth: int, known: Collection[str] = ()) -> list[Node]:
        """The nodes deeper than `depth` that `ends` need, short of what those that are known need."""

        def deeper(node: Node) -> list[str]:
            return [name for name in self._contexts.needs(node) if self._depth(name) > depth]

        def lookup(name: str) -> Node:
            return Node(name, "", after=[] if name in known else deeper(self._nodes[name]))

        return [self._nodes[node.name] for node in ancestry(lookup, [name for end in ends for name in deeper(end)])]

    def _construct(self, ends: list[Node]) -> tuple[Branch | Loop, list[str]]:
        """The branch or loop, and the nodes around it that it needs."""
        if ends[0].name not in self._built:
            self._built[ends[0].name] = self._loop(ends) if ends[0].op == "Exit" else self._branch(ends)
        return self._built[ends[0].name]

    def _branch(self, merges: list[Node]) -> tuple[Branch, list[str]]:
        contexts, depth = self._contexts, self._depth(merges[0].name)
        guard = next(each[depth] for each in map(contexts.of, merges[0].inputs) if len(each) > depth)
        if guard is None:
            raise _irregular(merges[0])
        arms, needs = [], [guard.selector.node] if contexts.producer(guard.selector) else []
        for port in range(guard.ports or 2):
            sources: dict[Ref, Ref | int] = {}
            roots: list[str] = []
            for merge in merges:
                index = self._input_from(merge, guard._replace(port=port))
                sources |= {Ref(merge.name): merge.inputs[index], Ref(merge.name, 1): index}
                after = [
                    name for name in merge.after if contexts.of_node(name)[depth:] in ((), (guard._replace(port=port),))
                ]
                roots += contexts.needs(Node(merge.name, "", [merge.inputs[index]], after=after))
            region = self.region(roots, depth + 1)
            arms.append(Arm(region, {ref: source for ref, source in sources.items() if ref in self._readers}, roots))
            needs += region.outside
        return Branch(merges[0], guard.selector, guard.ports is not None, arms, [merge.name for merge in merges]), needs

    def _input_from(self, merge: Node, guard: Guard) -> int:
        """An input that is in no arm serves for those that have none of their own."""
        guards = [self._contexts.of(ref)[self._depth(merge.name) :] for ref in merge.inputs]
        is_plain = all(len(each) < 2 and all(one and one.selector == guard.selector for one in each) for each in guards)
        index = next((guards.index(wanted) for wanted in ((guard,), ()) if wanted in guards), None)
        if index is None or not is_plain:
            raise UnsupportedError(f"Node {merge.name!r} merges tensors that are not the arms of one branch.")
        return index

    def _loop_cond(self, end: Node) -> Node:
        switch = self._contexts.made_by(end.inputs[0], "Switch")
        loop_cond = switch and self._contexts.loop_cond_of(switch)
        if loop_cond is None:
            raise _irregular(end)
        return loop_cond

    def _loop(self, exits: list[Node]) -> tuple[Loop, list[str]]:
        contexts, depth, loop_cond = self._contexts, self._depth(exits[0].name), self._loop_cond(exits[0])
        inside = self._inside(exits, depth)
        merges = [node for node in inside if contexts.back_edge(node) and self._depth(node.name) == depth + 1]
        exits_of: dict[str, list[Ref]] = {merge.name: [] for merge in merges}
        for end in exits:
            if (name := self._switched(end.inputs[0], 0)) not in exits_of:
                raise _irregular(end)
            exits_of[name].append(Ref(end.name))
        enters: list[str] = []
        variables = []
        for merge in merges:
            following = contexts.back_edge(merge)
            enter = next(filter(None, (contexts.made_by(ref, "Enter") for ref in merge.inputs)), None)
            if enter is None or following is None or len(merge.inputs) != 2:
                raise _irregular(merge)
            is_fixed = self._switched(self._nodes[following.node].inputs[0], 1) == merge.name
            readers = frozenset(op for ref in exits_of[merge.name] for op in self._readers.get(ref, ()))
            variables.append(
                Variable(enter.inputs[0], Ref(merge.name), following, exits_of[merge.name], is_fixed, readers)
            )
            enters += contexts.needs(enter)
        test = self.region([loop_cond.name], depth + 1)
        body = self.region([each.following.node for each in variables], depth + 1)
        return Loop(loop_cond, variables, test, body, [end.name for end in exits]), [
            *enters,
            *test.outside,
            *body.outside,
        ]

    def _switched(self, ref: Ref, port: int) -> str:
        """The name of the node whose output comes through this port of a loop's Switch, if any does."""
        switch = self._contexts.made_by(ref, "Switch")
        if switch is None or self._contexts.behind_identities(ref).port != port:
            return ""
        return self._contexts.behind_identities(switch.inputs[0]).node


def _irregular(node: Node) -> UnsupportedError:
    return UnsupportedError(f"Node {node.name!r} is part of a loop that is not built as tf.while_loop builds them.")


def _unite(groups: dict[str, list[Node]], first: str, second: str) -> None:
    small, large = sorted((groups[first], groups[second]), key=len)
    if small is not large:
        large += small
        groups.update((node.name, large) for node in small)
