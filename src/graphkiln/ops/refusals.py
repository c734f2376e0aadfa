"""The nodes that could not be lowered, so that one message can list them all."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from graphkiln.errors import ModelError, UnsupportedError, install_command, listing
from graphkiln.tfgraph import Node

NEEDS_TENSORFLOW = "this op is not supported without the `tensorflow` extra"


class Refusals:
    def __init__(self) -> None:
        self.reasons: dict[str, tuple[str, ModelError]] = {}
        """The op and the error of each refused node."""
        self.left_out: set[str] = set()
        """The refused nodes, and those that read them."""
        self.decided: dict[str, Sequence[str]] = {}
        """For each Merge whose predicate is constant, the nodes that it still needs."""

    def add(self, node: Node, error: ModelError) -> None:
        self.reasons[node.name] = node.op, error
        self.left_out.add(node.name)

    def raise_any(self, nodes: Sequence[Node], fetched: Iterable[str]) -> None:
        """A node that only feeds arms that are never taken stands in nobody's way."""
        if not self.reasons:
            return
        live = self._live(nodes, fetched)
        refused = {name: reason for name, reason in self.reasons.items() if name in live}
        groups = defaultdict(list)
        for name, (op, error) in refused.items():
            groups[f"{op}: {error}"].append(name)
        if groups:
            is_sound = all(isinstance(error, UnsupportedError) for _, error in refused.values())
            lines = [f"  {reason}, at {listing(names, limit=len(names))}" for reason, names in groups.items()]
            if any(NEEDS_TENSORFLOW in reason for reason in groups):
                lines.append(f"Add the extra with: {install_command('tensorflow')}")
            kind = UnsupportedError if is_sound else ModelError
            raise kind("\n".join([f"Cannot convert {len(refused)} of the model's nodes:", *lines]))

    def _live(self, nodes: Sequence[Node], fetched: Iterable[str]) -> set[str]:
        needs = {node.name: [*(ref.node for ref in node.inputs), *node.after] for node in nodes}
        unchecked = self.left_out.intersection(node.name for node in nodes if node.op == "Assert")
        live = {*fetched, *unchecked, *(needs.keys() | self.reasons.keys()).difference(*needs.values())}
        pending = list(live)
        while pending:
            name = pending.pop()
            found = set(self.decided.get(name, needs.get(name, ()))) - live
            live |= found
            pending += found
        return live
