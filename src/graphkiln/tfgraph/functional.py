"""Spell If, Case and While in the older form of control flow, with Switch, Merge and frames.

Their bodies then lie in the flat graph, where every pass sees them and whatever no output needs is left out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import ModelError
from graphkiln.formats.tensors import TfType
from graphkiln.tfgraph.graph import Node, Ref

FUNCTIONAL_OPS = ("Case", "If", "StatelessCase", "StatelessIf", "StatelessWhile", "While")


def spelled_out(node: Node, unused: Callable[[str], str]) -> tuple[list[Node], list[Ref]]:
    """The nodes that replace `node`, one of them under its name, and the tensors that replace its outputs."""
    writer = _Writer(node, unused)
    try:
        results, done = _loop(writer, node) if node.op.endswith("While") else _choice(writer, node)
    except (KeyError, IndexError, TypeError, ValueError):
        raise ModelError(f"Node {node.name!r} is damaged: its inputs or attributes are not {node.op}'s.") from None
    return [*writer.nodes, Node(node.name, "NoOp", after=[*node.after, done.node])], results


class _Writer:
    def __init__(self, node: Node, unused: Callable[[str], str]) -> None:
        self.nodes: list[Node] = []
        self._prefix, self._unused = node.name, unused

    def name(self, local: str) -> str:
        return self._unused(f"{self._prefix}/{local}")

    def add(self, local: str, op: str, inputs: Sequence[Ref], after: Sequence[str] = (), **attrs: Any) -> Ref:
        self.nodes.append(Node(self.name(local), op, list(inputs), attrs, list(after)))
        return Ref(self.nodes[-1].name)


def _choice(writer: _Writer, node: Node) -> tuple[list[Ref], Ref]:
    selector, *arguments = node.inputs
    if node.op.endswith("If"):
        functions = {"else": node.attrs["else_branch"], "then": node.attrs["then_branch"]}
        selector = writer.add("predicate", "ToBool", [selector], node.after)
        switch, attrs = "Switch", {}
    else:
        functions = {f"branch{index}": function for index, function in enumerate(node.attrs["branches"])}
        switch, attrs = "_SwitchN", {"num_outs": len(functions)}
    pivot, *switches = (
        writer.add(f"switch{index}", switch, [ref, selector], node.after, **attrs)
        for index, ref in enumerate([selector, *arguments])
    )
    calls, ends = [], []
    for port, (local, function) in enumerate(functions.items()):
        taken = writer.add(f"{local}_taken", "Identity", [Ref(pivot.node, port)])
        inputs = [Ref(each.node, port) for each in switches]
        calls.append(writer.add(local, "PartitionedCall", inputs, [taken.node], f=function).node)
        ends.append(writer.add(f"{local}_done", "Identity", [taken], calls[-1:]))
    results = [
        writer.add(f"output{port}", "Merge", [Ref(call, port) for call in calls])
        for port in range(len(node.attrs["Tout"]))
    ]
    return results, writer.add("done", "Merge", ends)


def _loop(writer: _Writer, node: Node) -> tuple[list[Ref], Ref]:
    """A body must return each resource as it got it, so those are not carried. One more variable carries effects."""
    cond, body = writer.name("cond"), writer.name("body")
    start = writer.add("start", "Const", [], [*node.after, node.inputs[0].node], value=np.array(True))
    nexts = [Ref(body, port) for port in range(len(node.inputs))]
    is_fixed = [each == TfType("resource") for each in node.attrs["T"]]
    predicate = Ref(writer.name("LoopCond"))

    def variable(label: int | str, initial: Ref, following: Ref) -> tuple[Ref, Ref, Ref]:
        """Its value in the condition, in the body and after the loop."""
        enter = writer.add(f"enter_{label}", "Enter", [initial], node.after, frame_name=node.name)
        back = writer.add(f"next_{label}", "NextIteration", [following])
        merge = writer.add(f"merge_{label}", "Merge", [enter, back])
        switch = writer.add(f"switch_{label}", "Switch", [merge, predicate])
        return merge, Ref(switch.node, 1), writer.add(f"output_{label}", "Exit", [switch])

    def constant(label: int, ref: Ref) -> tuple[Ref, Ref, Ref]:
        enter = writer.add(f"enter_{label}", "Enter", [ref], node.after, frame_name=node.name, is_constant=True)
        return enter, enter, writer.add(f"output_{label}", "Identity", [ref], [done.node])

    testing, running, done = variable("effects", start, Ref(writer.name("body_done")))
    running = writer.add("body_taken", "Identity", [running])
    writer.add("body_done", "Identity", [running], [body])
    variables = [
        constant(port, ref) if fixed else variable(port, ref, following)
        for port, (ref, following, fixed) in enumerate(zip(node.inputs, nexts, is_fixed, strict=True))
    ]
    in_cond, in_body, results = (list(each) for each in zip(*variables, strict=True))
    writer.add("cond", "PartitionedCall", in_cond, [testing.node], f=node.attrs["cond"])
    writer.add("LoopCond", "LoopCond", [writer.add("predicate", "ToBool", [Ref(cond)])])
    writer.add("body", "PartitionedCall", in_body, [running.node], f=node.attrs["body"])
    return results, done
