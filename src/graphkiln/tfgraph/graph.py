"""TensorFlow's nodes as plain Python values."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from graphkiln.errors import ModelError
from graphkiln.formats.assets import Assets
from graphkiln.signature import TensorSpec

PLACEHOLDER_OPS = ("Placeholder", "PlaceholderV2")
FEEDER_OPS = frozenset(
    "FunctionBufferingResourceGetNext InfeedDequeue InfeedDequeueTuple IteratorGetNext IteratorGetNextSync "
    "MultiDeviceIteratorGetNextFromShard QueueDequeue QueueDequeueMany QueueDequeueManyV2 QueueDequeueUpTo "
    "QueueDequeueUpToV2 QueueDequeueV2 TPUReplicatedInput Unstage".split()
)
"""These hand training its data. For inference, the caller does."""


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, name: str) -> Self:
        node, colon, port = name.rpartition(":")
        return cls(node, int(port)) if colon and port.isdecimal() and len(port) < 10 else cls(name)

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node


@dataclass
class Node:
    name: str
    op: str
    inputs: list[Ref] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    after: list[str] = field(default_factory=list)
    """Control inputs: the nodes that must run first."""


@dataclass(frozen=True)
class Endpoint:
    """A tensor that a caller feeds or fetches."""

    ref: Ref
    spec: TensorSpec | None = None
    """Its type and shape, where the model states them."""


@dataclass(frozen=True)
class Resources:
    """The files that a graph may read, its tables, and the variables that are not constants."""

    assets: Assets | None = None
    setup: Sequence[Node] = ()
    """Makes each table and variable, and gives it its first value."""
    written: frozenset[str] = frozenset()
    """Those that a call may change."""
    lasting: frozenset[str] = frozenset()
    """Of those, the ones that outlast the call."""
    shared: frozenset[str] = frozenset()
    """Of those, the ones that another signature uses. Whoever offers both must learn that this one writes them."""


@dataclass
class InferenceGraph:
    nodes: list[Node]
    """What the outputs need, each node after its inputs. Calls are inlined, and most variables are constants."""
    inputs: dict[str, Endpoint]
    outputs: dict[str, Endpoint]
    resources: Resources = Resources()
    changes: list[str] = field(default_factory=list)
    """How it differs from the graph that was saved, in sentences."""


def ancestry(lookup: Callable[[str], Node], roots: Iterable[str], fed: Collection[Ref] = ()) -> list[Node]:
    """`roots` and all that they need, short of the `fed` tensors, each after its inputs (bar a loop's back edge)."""
    fed_nodes = {ref.node for ref in fed}

    def needs(node: Node) -> Iterator[str]:
        yield from (ref.node for ref in node.inputs if ref not in fed)
        yield from (name for name in node.after if name not in fed_nodes)

    ordered: list[Node] = []
    seen: set[str] = set()
    # An explicit stack, since graphs are deeper than Python's recursion limit.
    stack: list[tuple[Node | None, Iterator[str]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        name = next((name for name in pending if name not in seen), None)
        if name is None:
            stack.pop()
            ordered += [node] if node else []
            continue
        seen.add(name)
        try:
            needed = lookup(name)
        except KeyError:
            user = f"Node {node.name!r}" if node else "The model"
            raise ModelError(f"{user} refers to the node {name!r}, which is not in the graph.") from None
        stack.append((needed, needs(needed)))
    return ordered
