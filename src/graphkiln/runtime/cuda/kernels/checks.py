"""Data that TensorFlow refuses is refused here too. A kernel notes it, and the program raises the error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node

from graphkiln.ir.faults import fault_in
from graphkiln.ir.values import constant_of, dtype_of, origin
from graphkiln.runtime.cuda.fusion import Group
from graphkiln.runtime.cuda.fusion.fuser import GATHERS
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.tactic import FAULTS
from graphkiln.runtime.cuda.kernels.tiles import Tile
from graphkiln.runtime.cuda.views import View


@dataclass(frozen=True)
class Check:
    node: str
    is_lookup: bool

    def message(self, evidence: int) -> str:
        lookup = fault_in(str(evidence)) or "an index is out of range"
        return f"Node {self.node!r} fails: {lookup if self.is_lookup else 'an integer is divided by zero'}."


def number_checks(groups: Sequence[Group]) -> None:
    failing = ((group, node) for group in groups for node in group.nodes if _can_fail(group, node))
    for number, (group, node) in enumerate(failing):
        group.checks[node] = number


def checks_of(groups: Sequence[Group]) -> list[Check]:
    return [Check(origin(node), node.op_type in GATHERS) for group in groups for node in group.checks]


def report(code: Code, tile: Tile, group: Group, node: Node, is_bad: str, evidence: str = "1") -> None:
    """`evidence` is never zero."""
    if node in group.checks:
        frame = group.frames[node.outputs[0]]
        slot, zeros = code.pointer(View(FAULTS, np.dtype(np.int64), (), (), group.checks[node])), tile.zeros(frame)
        code.write(f"tl.store({slot} + ({zeros}), {evidence} + {zeros}, ({is_bad}) & {tile.mask(frame)})")


def _can_fail(group: Group, node: Node) -> bool:
    if node.op_type in ("Gather", "GatherElements") and (indices := constant_of(node.inputs[1])) is not None:
        size = group.indexed[node][0].shape[node.attributes.get_int("axis", 0)]
        return not -size <= indices.min() <= indices.max() < size
    if node.op_type in ("Div", "Mod") and dtype_of(node.outputs[0]).kind in "iu":
        divisor = constant_of(node.inputs[1])
        return divisor is None or not divisor.all()
    return node.op_type in GATHERS
