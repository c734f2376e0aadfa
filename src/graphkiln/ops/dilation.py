"""Give back its dilation to a convolution that TensorFlow has spelled with SpaceToBatchND and BatchToSpaceND.

The first deals the pixels out to several small pictures and the second weaves the results together again. That is a
dilated convolution whose padding is what the first adds, less what the second crops.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import groups
from graphkiln.ir.replay import copy_node
from graphkiln.ir.sizes import sizes_of
from graphkiln.ir.values import attributes, constant_of, operands, origin, rank_of
from graphkiln.ops.extents import linear_in
from graphkiln.ops.operands import vector
from graphkiln.ops.registry import Op

_MARK = "interleaving"
_BATCH = -1
_LONGEST_CHAIN = 16  # nodes

Roles = list[int | None]
"""For each axis of a tensor: `_BATCH`, the number of the block that was dealt out along it, or None."""


@dataclass(frozen=True)
class Interleaving:
    """The operands of a SpaceToBatchND."""

    source: Value
    blocks: list[int]
    paddings: Value

    def mark(self, result: Value) -> None:
        if result is not self.source:
            result.meta[_MARK] = self


def as_dilated_convolution(op: Op, x: Value, blocks: list[int], crops: Value) -> Value | None:
    """BatchToSpaceND of `x`, if `x` is a convolution of a SpaceToBatchND with the same blocks."""
    chain: list[Node] = []
    while _MARK not in x.meta:
        if (node := x.producer()) is None or node.domain or len(chain) == _LONGEST_CHAIN:
            return None
        chain.insert(0, node)
        x = operands(node)[0]
    dealt = x.meta[_MARK]
    roles = _roles_at_convolution(chain, rank_of(x), len(blocks)) if dealt.blocks == blocks else None
    if roles is None:
        return None
    x = dealt.source
    for node in chain:
        op.origin = origin(node)
        if node.op_type == "Conv":
            x = _dilated(op, node, x, roles[2:], blocks, _net_padding(op, dealt.paddings, crops))
        else:
            x = copy_node(op, node, [x, *node.inputs[1:]])[0]
    return x


def _roles_at_convolution(chain: Sequence[Node], rank: int, blocks: int) -> Roles | None:
    """None unless the chain has one plain convolution, and otherwise treats every pixel alike."""

    def in_order(rank: int) -> Roles:
        return [_BATCH, *range(blocks), *[None] * (rank - 1 - blocks)]

    roles: Roles | None = in_order(rank)
    found = None
    for node in chain:
        assert roles is not None
        if node.op_type == "Conv":
            attrs = attributes(node)
            plain = not any(attrs.get("pads", [1])) and "dilations" not in attrs
            strided = any(role is not None and step > 1 for role, step in zip(roles[2:], attrs["strides"], strict=True))
            if found or not plain or strided or roles[:2] != [_BATCH, None]:
                return None
            found = roles
        elif node.op_type in groups.ELEMENTWISE:
            if not found or not all(_same_for_all_pixels(value, roles) for value in operands(node)[1:]):
                return None
        elif (roles := _moved(node, roles)) is None:
            return None
    return found if roles and roles == in_order(len(roles)) else None


def _same_for_all_pixels(value: Value, roles: Roles) -> bool:
    array = constant_of(value)
    if array is None or array.ndim > len(roles):
        return False
    return all(size == 1 or role is None for size, role in zip(array.shape[::-1], roles[::-1], strict=False))


def _moved(node: Node, roles: Roles) -> Roles | None:
    if node.op_type == "Transpose":
        return [roles[axis] for axis in attributes(node)["perm"]]
    if node.op_type not in ("Squeeze", "Unsqueeze") or (axes := constant_of(operands(node)[-1])) is None:
        return None
    if node.op_type == "Squeeze":
        return [role for axis, role in enumerate(roles) if axis not in axes % len(roles)]
    rank, rest = len(roles) + axes.size, iter(roles)
    return [None if axis in axes % rank else next(rest) for axis in range(rank)]


def _net_padding(op: Op, paddings: Value, crops: Value) -> Value:
    """Where sizes are free, both hold the same remainder, which is worked out at run time and cancels here."""
    cropped = sizes_of(crops)
    forms = [linear_in(paddings, index, crop) for index, crop in enumerate([] if cropped is None else cropped.flat)]
    if forms and all(form is not None and form[0] == 1 for form in forms):
        return op.constant([form[1] for form in forms if form], np.int64)
    return op.reshape(op.Sub(paddings, crops), [-1])


def _dilated(op: Op, conv: Node, x: Value, roles: Roles, blocks: list[int], padding: Value) -> Value:
    """`padding` has a pair of numbers for each block."""
    attrs = attributes(conv) | {"dilations": [1 if role is None else blocks[role] for role in roles]}
    places = [-1 if role is None else 2 * role + side for side in range(2) for role in roles]
    padding = vector(op, padding, 0)
    if (pads := constant_of(padding)) is not None and pads.min() >= 0:
        attrs["pads"] = pads[places].tolist()
    else:
        x = op.Pad(x, op.Gather(padding, np.array([-1, -1, *places[: len(roles)], -1, -1, *places[len(roles) :]])))
    return op.Conv(x, *conv.inputs[1:], **attrs)
