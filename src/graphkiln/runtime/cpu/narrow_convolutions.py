"""Fill the vector lanes of a convolution that has few filters, such as the last one of a picture model.

ONNX Runtime computes 8 or 16 filters at once, however few there are. So each filter is repeated, a step further along
each time, and the convolution gives several neighbouring pixels at once, as channels.
"""

import math
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.control import branch
from graphkiln.ir.values import attributes, constant_of, dims_of, dtype_of, optional_operand, shape_of
from graphkiln.rewrite.driver import rule

_LANES = 16
# Costs are in products of one vector.
_SHUFFLE = 6  # for each element of the result
_LEAST_SAVED = 2**17
_SAVED_SHARE = 0.3

_IS_FALLBACK = "is_fallback"


@rule("Conv")
def fill_lanes(op: Builder, node: Node) -> Value | None:
    x, bias, attrs = node.inputs[0], optional_operand(node, 2), attributes(node)
    weights, result = constant_of(node.inputs[1]), node.outputs[0]
    if (
        result.meta.get(_IS_FALLBACK)
        or weights is None
        or weights.ndim != 4
        or dtype_of(result) != np.float32
        or shape_of(result) is None
    ):
        return None
    if "pads" not in attrs or attrs.get("group", 1) > 1 or max(attrs.get("dilations", [1])) > 1:
        return None
    strides = attrs.get("strides", (1, 1))
    if x is None or (fold := _best_fold(weights.shape, strides, result)) is None:
        return None
    packed = _several_at_once(op, x, weights, bias, attrs, *fold)
    # The repeated filters are padded with zeros, and zero times infinity would spoil a pixel that is sound.
    total = op.ReduceSum(packed, keepdims=0)

    def plainly(inner: Builder) -> list[Value]:
        plain = inner.Conv(*node.inputs, **attrs)
        plain.meta[_IS_FALLBACK] = True
        return [plain]

    return branch(op, op.Equal(op.Sub(total, total), 0), lambda _: [packed], plainly)[0]


def _best_fold(kernel: tuple[int, ...], strides: tuple[int, int], result: Value) -> tuple[int, int] | None:
    """The axis, and how many pixels along it to give at once."""
    filters, channels = kernel[:2]
    if not 0 < filters <= _LANES // 2:
        return None
    sizes = [size if isinstance(size, int) else 256 if axis else 1 for axis, size in enumerate(dims_of(result))]
    count, pixels = _LANES // filters, math.prod(sizes) // filters

    def cost(axis: int) -> float:
        growth = 1 + (count - 1) * strides[axis - 2] / kernel[axis]
        groups = pixels / max(sizes[axis], 1) * math.ceil(sizes[axis] / count)
        return groups * math.prod(kernel[1:]) * growth + pixels * (filters * _SHUFFLE + channels)

    axis, plain = min((2, 3), key=cost), pixels * math.prod(kernel[1:])
    return (axis, count) if plain - cost(axis) > max(_LEAST_SAVED, _SAVED_SHARE * plain) else None


def _several_at_once(
    op: Builder, x: Value, weights: np.ndarray, bias: Value | None, attrs: dict[str, Any], axis: int, count: int
) -> Value:
    strides, pads = list(attrs.get("strides", (1, 1))), list(attrs["pads"])
    stride, filters = strides[axis - 2], len(weights)
    reach = pads[axis - 2] + pads[axis] - weights.shape[axis] + stride
    wanted = op.Div(op.Add(op.Shape(x, start=axis, end=axis + 1), reach), stride)
    strides[axis - 2] *= count
    pads[axis] += (count - 1) * stride

    def shifted(steps: int) -> np.ndarray:
        margins = steps * stride, (count - 1 - steps) * stride
        return np.pad(weights, [margins if each == axis else (0, 0) for each in range(4)])

    repeated = np.concatenate(np.stack([shifted(steps) for steps in range(count)], 1))
    biases = bias and op.Gather(bias, np.arange(filters).repeat(count))
    y = op.Conv(x, repeated, biases, strides=strides, pads=pads)
    batch, plane = op.Shape(y, end=1), op.Shape(y, start=2)
    y = op.reshape(y, op.Concat(batch, [filters, count], plane, axis=0))
    y = op.Transpose(y, perm=[0, 1, 3, 2, 4] if axis == 2 else [0, 1, 3, 4, 2])
    y = op.reshape(y, op.Concat(batch, [filters], op.Mul(plane, [count, 1] if axis == 2 else [1, count]), axis=0))
    return op.Slice(y, [0], wanted, [axis])
