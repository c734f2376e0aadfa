"""What nodes do to indices, once every shape is fixed."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx_ir import Node, Value

from graphkiln.errors import UnsupportedError
from graphkiln.ir.values import attributes, constant_of, operands, optional_operand, static_shape


def fixed_shape(value: Value) -> tuple[int, ...]:
    shape = static_shape(value)
    if shape is None:
        raise UnsupportedError("one of its shapes depends on the data")
    return shape


def fixed_operand(node: Node, index: int) -> list[int] | None:
    """An operand that holds sizes or axes. None if it is left out."""
    if (value := optional_operand(node, index)) is None:
        return None
    if (array := constant_of(value)) is None:
        raise UnsupportedError("one of its shapes depends on the data")
    return array.reshape(-1).tolist()


def reduced_axes(node: Node) -> set[int]:
    """Without those of size 1."""
    shape, axes = fixed_shape(operands(node)[0]), fixed_operand(node, 1)
    if not axes and not attributes(node).get("noop_with_empty_axes"):
        axes = list(range(len(shape)))
    return {axis % len(shape) for axis in axes or () if shape[axis] > 1}


def is_depthwise(node: Node) -> bool:
    return node.op_type == "Conv" and attributes(node).get("group", 1) > 1 and fixed_shape(operands(node)[1])[1] == 1


def pads_before(node: Node) -> list[int]:
    """For each axis of a Pad."""
    rank = len(fixed_shape(node.outputs[0]))
    pairs = zip(fixed_operand(node, 3) or range(rank), fixed_operand(node, 1) or [], strict=False)
    before = {axis % rank: pad for axis, pad in pairs}
    return [before.get(axis, 0) for axis in range(rank)]


def symmetric_scale(node: Node) -> np.ndarray | None:
    """The scale of a QuantizeLinear or DequantizeLinear, if it is of the kind that tensor cores take."""
    scale, zero = constant_of(node.inputs[1]), constant_of(optional_operand(node, 2))
    if scale is None or zero is None or scale.dtype != np.float32 or zero.dtype.name not in ("int8", "float8_e4m3fn"):
        return None
    return scale if (scale > 0).all() and not zero.astype(np.float32).any() else None


def picked_ranges(node: Node) -> list[dict[int, range]]:
    """For each output of a Slice or a Split: the indices that it picks, on each axis that it does not keep whole."""
    shape, results = fixed_shape(operands(node)[0]), [fixed_shape(value) for value in node.outputs]
    if node.op_type == "Split":
        axis = attributes(node).get("axis", 0) % len(shape)
        ends = np.cumsum([result[axis] for result in results]).tolist()
        picks = [{axis: range(end - result[axis], end)} for end, result in zip(ends, results, strict=True)]
    else:
        starts = fixed_operand(node, 1) or []
        axes, steps = fixed_operand(node, 3) or range(len(starts)), fixed_operand(node, 4) or [1] * len(starts)
        picks = [{}]
        for axis, start, step in zip(axes, starts, steps, strict=True):
            first = min(max(start + shape[axis] if start < 0 else start, 0), shape[axis] - 1)
            step = step if results[0][axis] > 1 else 1
            picks[0][axis % len(shape)] = range(first, first + results[0][axis] * step, step)
    return [{axis: each for axis, each in pick.items() if each != range(shape[axis])} for pick in picks]


@dataclass(frozen=True)
class Window:
    """The sliding window of a convolution or a pool. Each field has an entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    """The padding that the last window really reaches."""

    @classmethod
    def of(cls, node: Node) -> Self:
        attrs, source, result = attributes(node), fixed_shape(operands(node)[0])[2:], fixed_shape(node.outputs[0])[2:]
        sizes = tuple(attrs.get("kernel_shape") or fixed_shape(operands(node)[1])[2:])
        strides, dilations = (tuple(attrs.get(name) or [1] * len(sizes)) for name in ("strides", "dilations"))
        reach = (np.subtract(result, 1) * strides + np.subtract(sizes, 1) * dilations + 1) - source
        total = np.maximum(reach, 0)
        before = {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}.get(
            attrs.get("auto_pad", ""), np.array(attrs.get("pads") or [0] * len(sizes))[: len(sizes)]
        )
        return cls(sizes, strides, dilations, tuple(before.tolist()), tuple(np.maximum(reach - before, 0).tolist()))

    def is_padded(self, axis: int) -> bool:
        return bool(self.before[axis] or self.after[axis])
