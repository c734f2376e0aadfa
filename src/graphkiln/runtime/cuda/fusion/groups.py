"""The nodes of one kernel."""

from dataclasses import dataclass, field
from enum import Enum, auto

from onnx_ir import Node, Value

from graphkiln.ir.values import origin
from graphkiln.runtime.cuda.fusion.frames import Frame
from graphkiln.runtime.cuda.views import Buffer, View


class Kind(Enum):
    MAP = auto()
    """Computes each element on its own, or each row if it reduces."""
    PRODUCT = auto()
    """Starts with a convolution or a matrix product."""
    REDUCTION = auto()
    """Starts with a reduction that is too long for a tile, or whose axes are not the innermost."""
    ATTENTION = auto()
    SELECTION = auto()
    """Picks the best of each row, and does nothing else."""


@dataclass(eq=False)
class Group:
    kind: Kind
    frame: Frame
    """That of its first result. It gives the size of the kernel's matrix."""
    nodes: list[Node] = field(default_factory=list)
    frames: dict[Value, Frame] = field(default_factory=dict)
    """For each value that it computes, and each that it loads whole."""
    indexed: dict[Node, list[View]] = field(default_factory=dict)
    """The operands of the nodes that choose for themselves which elements to read."""
    loads: dict[Value, View] = field(default_factory=dict)
    """The operands that other nodes take from memory."""
    stores: list[tuple[Value, View]] = field(default_factory=list)
    checks: dict[Node, int] = field(default_factory=dict)
    """The nodes that can meet bad data, each with its number in the program."""

    @property
    def name(self) -> str:
        return origin(self.nodes[0]) if self.nodes else "copy"

    @property
    def sources(self) -> list[View]:
        return [*self.loads.values(), *(view for each in self.indexed.values() for view in each)]

    @property
    def views(self) -> list[View]:
        return [*self.sources, *(view for _, view in self.stores)]

    @property
    def reads(self) -> set[Buffer]:
        return {view.buffer for view in self.sources}

    @property
    def writes(self) -> set[Buffer]:
        return {view.buffer for _, view in self.stores}

    @property
    def buffers(self) -> list[Buffer]:
        """In a steady order, so that the same graph always gets the same arena."""
        return list(dict.fromkeys(view.buffer for view in self.views))

    def prune(self, wanted: set[Buffer]) -> None:
        """Keep only the work that fills one of the `wanted` buffers."""
        self.stores = [(value, view) for value, view in self.stores if view.buffer in wanted]
        needed, kept = {value for value, _ in self.stores}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                kept.append(node)
                needed.update(() if node in self.indexed else filter(None, node.inputs))
        self.nodes = kept[::-1]
        self.indexed = {node: views for node, views in self.indexed.items() if node in kept}
        self.loads = {value: view for value, view in self.loads.items() if value in needed}
