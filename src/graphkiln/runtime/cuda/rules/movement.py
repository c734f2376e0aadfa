"""Ops that only move elements, as views and gathers."""

import math

import numpy as np
from onnx_ir import Node, Value

from graphkiln.errors import ModelError
from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes, constant_of, dtype_of, made_by, operands, optional_operand
from graphkiln.rewrite.driver import only_use, rule
from graphkiln.runtime.cuda.geometry import fixed_operand, fixed_shape


def channels_last(op: Builder, x: Value) -> Value:
    """Pictures are stored this way, so a reshape of this is the one that can be a view."""
    return op.Transpose(x, perm=[0, *range(2, len(fixed_shape(x))), 1])


def channels_first(op: Builder, x: Value) -> Value:
    rank = len(fixed_shape(x))
    return op.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)])


@rule("Concat")
def flatten_concat(op: Builder, node: Node) -> Value | None:
    """So that the kernel that makes each part can write it straight to its last place."""
    rank = len(fixed_shape(node.outputs[0]))
    axis, parts = attributes(node)["axis"] % rank, []
    for part in operands(node):
        if (inner := made_by(part, "Concat")) and only_use(part) and attributes(inner)["axis"] % rank == axis:
            parts += operands(inner)
        elif fixed_shape(part)[axis]:
            parts.append(part)
    return op.Concat(*parts, axis=axis) if parts and parts != operands(node) else None


@rule("Gather")
def pick_as_view(op: Builder, node: Node) -> Value | None:
    (x, indices), axis = operands(node), attributes(node).get("axis", 0)
    if (array := constant_of(indices)) is None or array.size != 1 or not 0 <= array.item() < fixed_shape(x)[axis]:
        return None
    return op.reshape(op.Slice(x, [array.item()], [array.item() + 1], [axis]), list(fixed_shape(node.outputs[0])))


@rule(*groups.UNARY - {"Cast", "Identity"})
def activate_before_moving(op: Builder, node: Node) -> Value | None:
    """The kernel that makes the elements can then do it."""
    x = operands(node)[0]
    if not (move := made_by(x, "Slice", "Transpose", *groups.RESHAPES)) or not only_use(x):
        return None
    source, *rest = move.inputs
    if not source or not source.producer() or math.prod(fixed_shape(source)) > 2 * math.prod(fixed_shape(x)):
        return None
    return op.emit(move.op_type, [op.emit(node.op_type, [source], attributes(node))[0], *rest], attributes(move))[0]


@rule("Cast")
def narrow_before_repeating(op: Builder, node: Node) -> Value | None:
    """As after a nearest resize. Its copies then take half the bytes, and may need no kernel to narrow them."""
    x, moves = operands(node)[0], list[Node]()
    while (move := made_by(x, "Expand", "Transpose", *groups.RESHAPES)) and only_use(x):
        moves.append(move)
        x = operands(move)[0]
    is_narrower = dtype_of(node.outputs[0]).itemsize < dtype_of(x).itemsize
    if not is_narrower or not x.producer() or all(move.op_type != "Expand" for move in moves):
        return None
    x = op.cast(x, dtype_of(node.outputs[0]))
    for move in reversed(moves):
        x = op.emit(move.op_type, [x, *move.inputs[1:]], attributes(move))[0]
    return x


@rule("ConstantOfShape")
def fill(op: Builder, node: Node) -> Value:
    element = attributes(node)["value"].numpy().reshape(()) if "value" in node.attributes else np.float32(0)
    return op.emit("Expand", [element, node.inputs[0]], types=[(element.dtype, fixed_shape(node.outputs[0]))])[0]


@rule("Tile")
def tile(op: Builder, node: Node) -> Value:
    x = operands(node)[0]
    return _repeated(
        op, x, [(times, size) for times, size in zip(fixed_operand(node, 1) or [], fixed_shape(x), strict=True)], 0
    )


def _repeated(op: Builder, x: Value, pairs: list[tuple[int, int]], copies: int) -> Value:
    """Each axis becomes a pair of axes, of which number `copies` repeats the other."""
    spread = op.reshape(x, [1 if place == copies else size for pair in pairs for place, size in enumerate(pair)])
    return op.reshape(op.Expand(spread, [size for pair in pairs for size in pair]), [a * b for a, b in pairs])


@rule("Resize")
def resize(op: Builder, node: Node) -> Value:
    """Nearest resizes reach here only with whole factors, and linear ones only in TensorFlow's three grids."""
    attrs, x = attributes(node), channels_last(op, operands(node)[0])
    batch, channels, *sizes = fixed_shape(node.outputs[0])
    if attrs["mode"] == "nearest":
        pairs = [(old, new // old) for old, new in zip(fixed_shape(x), (batch, *sizes, channels), strict=True)]
        return channels_first(op, _repeated(op, x, pairs, 1))
    for axis, new in enumerate(sizes, start=1):
        old, pixels = fixed_shape(x)[axis], np.arange(new, dtype=np.float32)
        positions = {
            "align_corners": pixels * (np.float32(old - 1) / np.float32(max(new - 1, 1))),
            "asymmetric": pixels * (np.float32(old) / np.float32(new)),
            "half_pixel": (pixels + 0.5) * (np.float32(old) / np.float32(new)) - 0.5,
        }[attrs["coordinate_transformation_mode"]]
        if old != new:
            low, high = (
                op.Gather(x, each(positions).clip(0, old - 1).astype(np.int32), axis=axis)
                for each in (np.floor, np.ceil)
            )
            share = (positions % 1).astype(dtype_of(x)).reshape(-1, *[1] * (len(sizes) + 1 - axis))
            x = op.Add(low, op.Mul(op.Sub(high, low), share))
    return channels_first(op, x)


@rule("Pad")
def mirror_pad(op: Builder, node: Node) -> Value | None:
    if (mode := attributes(node).get("mode", "constant")) == "constant":
        return None
    x = operands(node)[0]
    axes = fixed_operand(node, 3) if optional_operand(node, 3) else range(len(fixed_shape(x)))
    for axis, pads in zip(axes or (), np.reshape(fixed_operand(node, 1) or [], (2, -1)).T, strict=True):
        if pads.min() < 0:
            raise ModelError("A mirrored padding is negative.")
        if pads.any():
            x = op.Gather(x, np.pad(np.arange(fixed_shape(x)[axis], dtype=np.int32), pads, mode), axis=axis)
    return x


RULES = (flatten_concat, pick_as_view)
EXPANSIONS = (fill, mirror_pad, resize, tile)
