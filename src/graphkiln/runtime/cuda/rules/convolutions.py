"""Bring every convolution and matrix product to the one form that the product kernel takes."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.values import attributes, constant_of, dtype_of, is_float, made_by, operands, optional_operand
from graphkiln.rewrite.driver import only_use, rule
from graphkiln.runtime.cuda.fusion.fuser import DOMAIN
from graphkiln.runtime.cuda.geometry import Window, fixed_shape
from graphkiln.runtime.cuda.kernels.tactic import ceil_div
from graphkiln.runtime.cuda.rules.movement import channels_first, channels_last

FEWEST_WORTH_JOINING = 2**21  # elements; with fewer, the two are faster side by side
_VECTOR_BYTES = 16
_LONGEST_UNALIGNED_SUM = 32  # up to this, reading element by element costs less than a kernel that pads


def with_bias(op: Builder, x: Value, bias: Value | None) -> Value:
    return op.Add(x, op.reshape(bias, [-1] + [1] * (len(fixed_shape(x)) - 2))) if bias else x


@rule("Conv")
def split_bias(op: Builder, node: Node) -> Value | None:
    if not (bias := optional_operand(node, 2)):
        return None
    return with_bias(op, op.Conv(*node.inputs[:2], **attributes(node)), bias)


@rule("Conv")
def pool_after_projection(op: Builder, node: Node) -> Value | None:
    """Both are linear. The pool then has fewer channels, and the projection can join its siblings."""
    x, weights = operands(node)
    if not (pool := made_by(x, "AveragePool")) or not only_use(x) or math.prod(fixed_shape(weights)[2:]) > 1:
        return None
    source, result = fixed_shape(operands(pool)[0]), fixed_shape(node.outputs[0])
    if source[2:] != fixed_shape(x)[2:] or source[2:] != result[2:] or result[1] > source[1]:
        return None
    if any(Window.of(node).before) or max(Window.of(node).strides) > 1:
        return None
    return op.AveragePool(op.Conv(pool.inputs[0], weights, **attributes(node)), **attributes(pool))


@rule("Conv")
def widen_first_layer(op: Builder, node: Node) -> Value | None:
    """Three channels cannot be loaded as vectors. So the pixels in a stride become one, padded to a whole vector."""
    (x, weights), window, result = operands(node), Window.of(node), fixed_shape(node.outputs[0])
    (_, channels, *sizes), vector = fixed_shape(x), _VECTOR_BYTES // dtype_of(x).itemsize
    if channels >= min(vector, 8) or channels != fixed_shape(weights)[1] or max(window.dilations) > 1:
        return None
    if channels * math.prod(window.sizes) <= _LONGEST_UNALIGNED_SUM or (array := constant_of(weights)) is None:
        return None

    def folded(steps: Sequence[int]) -> tuple[Sequence[int], list[int], int]:
        wide = next(each for each in itertools.count(channels) if each * math.prod(steps) % vector == 0)
        return steps, list(map(ceil_div, window.sizes, steps)), wide

    def cost(choice: tuple[Sequence[int], list[int], int]) -> int:
        """Pixels that are no whole number of the cache's sectors are read at half the speed."""
        depth = math.prod(choice[0]) * choice[2]
        return depth * math.prod(choice[1]) * (2 if depth % (2 * vector) else 1)

    steps, taps, wide = min(map(folded, ([*[1] * (len(sizes) - 1), window.strides[-1]], window.strides)), key=cost)
    strides = np.floor_divide(window.strides, steps)
    reach = ((np.array(result[2:]) - 1) * strides + taps) * steps
    source, conversions = _before_conversions(op, x)
    after = (reach - window.before - sizes).tolist()
    picture = op.Pad(channels_last(op, source), [0, *window.before, 0, 0, *after, wide - channels])
    for each in conversions:
        types = [(dtype_of(each.outputs[0]), fixed_shape(picture))]
        [picture] = op.emit(each.op_type, [picture, *each.inputs[1:]], attributes(each), types=types)
    extra = [0, *(np.multiply(taps, steps) - window.sizes), wide - channels]
    filters = op.constant(np.pad(np.moveaxis(array, 1, -1), [(0, each) for each in extra]))
    inputs = [channels_first(op, _pixels_as_channels(op, each, steps)) for each in (picture, filters)]
    return op.emit("Conv", inputs, {"strides": strides.tolist()}, types=[(dtype_of(node.outputs[0]), result)])[0]


def _pixels_as_channels(op: Builder, x: Value, steps: Sequence[int]) -> Value:
    count, *sizes, channels = fixed_shape(x)
    coarse, rank = np.floor_divide(sizes, steps).tolist(), len(steps)
    if math.prod(steps) > steps[-1]:
        apart = op.reshape(x, [count, *itertools.chain(*zip(coarse, steps, strict=True)), channels])
        x = op.Transpose(apart, perm=[0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1])
    return op.reshape(x, [count, *coarse, -1])


@rule("Conv")
def cast_first_layer_last(op: Builder, node: Node) -> Value | None:
    """Next to the convolution, a cast of its input needs no kernel."""
    x, weights = operands(node)
    if fixed_shape(x)[1] >= 8 or not (transpose := made_by(x, "Transpose")):
        return None
    if not (cast := made_by(transpose.inputs[0], "Cast")) or not is_float(source := operands(cast)[0]):
        return None
    return op.Conv(op.cast(op.Transpose(source, **attributes(transpose)), dtype_of(x)), weights, **attributes(node))


def _before_conversions(op: Builder, x: Value) -> tuple[Value, list[Node]]:
    """The picture before its type was changed, and the nodes that change it. They keep zeros, so may follow a pad."""
    transpose, conversions = made_by(x, "Transpose"), list[Node]()
    x = operands(transpose)[0] if transpose else x
    while (node := made_by(x, "Cast", "Mul", "QuantizeLinear")) and is_float(operands(node)[0]):
        if not all(
            (array := constant_of(each)) is not None and array.shape in ((), (1,)) and np.isfinite(array)
            for each in node.inputs[1:]
        ):
            break
        x, conversions = operands(node)[0], [node, *conversions]
    return op.Transpose(x, **attributes(transpose)) if transpose else x, conversions


@rule("Add")
def join_projections(op: Builder, node: Node) -> Value | None:
    """A sum of two 1x1 convolutions, as where a residual block changes its width, is one with both their inputs."""
    shape, convs = fixed_shape(node.outputs[0]), [made_by(value, "Conv") for value in node.inputs if only_use(value)]
    if math.prod(shape) < FEWEST_WORTH_JOINING or len(set(convs) - {None}) < 2:
        return None
    pictures, kernels, biases = list[Value](), list[Value](), list[Value]()
    for conv in filter(None, convs):
        (x, weights, *bias), window = operands(conv), Window.of(conv)
        if fixed_shape(conv.outputs[0]) != shape or max(window.sizes) > 1 or any(window.before + window.after):
            return None
        if constant_of(weights) is None or fixed_shape(x)[1] != fixed_shape(weights)[1] or fixed_shape(x)[1] % 8:
            return None
        axes = list(range(2, len(shape)))
        if max(window.strides) > 1:
            x = op.Slice(x, [0] * len(axes), fixed_shape(x)[2:], axes, window.strides)
        pictures, kernels, biases = [*pictures, x], [*kernels, weights], biases + bias
    inputs, types = [pictures[0], op.Concat(*kernels, axis=1), pictures[1]], [(dtype_of(node.outputs[0]), shape)]
    [total] = op.emit("JoinedConv", inputs, types=types, domain=DOMAIN)
    return with_bias(op, total, functools.reduce(op.Add, biases) if biases else None)


@rule("ConvTranspose")
def transposed_convolution(op: Builder, node: Node) -> Value:
    """A plain convolution with a set of filters for each position within a stride, whose results are interleaved."""
    attrs, (x, weights), bias = attributes(node), operands(node)[:2], optional_operand(node, 2)
    batch, channels, *sizes = fixed_shape(node.outputs[0])
    rank, count = len(fixed_shape(x)) - 2, attrs.get("group", 1)
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    crops, per_group = (attrs.get("pads") or [0] * rank)[:rank], channels // count
    for axis in range(rank):  # each axis of the kernel becomes two: its taps, reversed, and the position
        weights = _by_position(op, weights, 2 + 2 * axis, strides[axis], dilations[axis])
    taps = fixed_shape(weights)[2::2]
    grouped = op.reshape(weights, [count, -1, *fixed_shape(weights)[1:]])
    order = [0, *range(4, 4 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)]
    filters = op.reshape(op.Transpose(grouped, perm=order), [channels * math.prod(strides), -1, *taps])
    reach = [ceil_div(size + crop, stride) for size, crop, stride in zip(sizes, crops, strides, strict=True)]
    after = np.maximum(np.subtract(reach, fixed_shape(x)[2:]), 0).tolist()
    tiled = bias and op.reshape(op.Tile(op.reshape(bias, [count, 1, -1]), [1, math.prod(strides), 1]), [-1])
    dense = channels_last(op, op.Conv(x, filters, tiled, group=count, pads=[size - 1 for size in taps] + after))
    steps = fixed_shape(dense)[1:-1]
    apart = op.reshape(dense, [batch, *steps, count, *strides, per_group])
    pairs = (each for axis in range(rank) for each in (1 + axis, rank + 2 + axis))
    woven = op.Transpose(apart, perm=[0, *pairs, rank + 1, 2 * rank + 2])
    whole = op.reshape(woven, [batch, *np.multiply(steps, strides).tolist(), channels])
    return channels_first(op, op.Slice(whole, list(crops), np.add(crops, sizes), list(range(1, rank + 1))))


def _by_position(op: Builder, weights: Value, axis: int, stride: int, dilation: int) -> Value:
    shape = fixed_shape(weights)
    size = shape[axis]
    offsets = np.arange(ceil_div((size - 1) * dilation + 1, stride) * stride).reshape(-1, stride)[::-1]
    picks = np.where((offsets % dilation == 0) & (offsets // dilation < size), offsets // dilation, size)
    with_zero = op.Pad(weights, [0] * len(shape) + [int(each == axis) for each in range(len(shape))])
    return op.Gather(with_zero, picks, axis=axis)


@rule("MatMul")
def vectors_as_matrices(op: Builder, node: Node) -> Value | None:
    left, right = operands(node)
    if min(len(fixed_shape(left)), len(fixed_shape(right))) > 1:
        return None
    left = left if len(fixed_shape(left)) > 1 else op.Unsqueeze(left, [0])
    right = right if len(fixed_shape(right)) > 1 else op.Unsqueeze(right, [1])
    return op.reshape(op.MatMul(left, right), np.array(fixed_shape(node.outputs[0]), np.int64))


RULES = (pool_after_projection, widen_first_layer, cast_first_layer_last)
EXPANSIONS = (split_bias, transposed_convolution, vectors_as_matrices)
