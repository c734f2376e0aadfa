"""Moving blocks of pixels between space and the batch or the channels."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.ir.values import Dim, assume_rank, dims_of, dtype_of, rank_of, static_shape
from graphkiln.ops.dilation import Interleaving, as_dilated_convolution
from graphkiln.ops.extents import shaped
from graphkiln.ops.operands import Layout, count_of, known_ints, positions, size_along, vector
from graphkiln.ops.registry import Op, lowers


@lowers("DepthToSpace", "SpaceToDepth")
def between_space_and_depth(
    op: Op, x: Value, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC"
) -> Value:
    layout = Layout(data_format)
    assume_rank(x, 4)
    x = layout.enter(op, x)
    _, channels, *space = dims_of(x)
    if op.node.op == "DepthToSpace":
        _check_multiples([channels], block_size**2)
    else:
        _check_multiples(space, block_size)
    if dtype_of(x).kind in "iu" and dtype_of(x).itemsize == 8:  # ONNX Runtime moves doubles, but not these
        places = op.cast(op.reshape(positions(op, count_of(op, op.Shape(x))), op.Shape(x)), np.float64)
        moved = op.emit(op.node.op, [places], {"blocksize": block_size})[0]
        return layout.leave(op, op.Gather(op.reshape(x, [-1]), op.cast(moved, np.int64)))
    return layout.leave(op, op.emit(op.node.op, [x], {"blocksize": block_size})[0])


@lowers("SpaceToBatchND")
def space_to_batch(op: Op, x: Value, block_shape: Value, paddings: Value) -> Value:
    blocks, paddings = _blocks(x, block_shape, paddings), op.cast(paddings, np.int64)
    count, rest = len(blocks), dims_of(x)[1 + len(blocks) :]
    padded = op.Pad(x, _margins(op, paddings, len(rest)))
    for size, block in zip(dims_of(padded)[1:], blocks, strict=False):
        _check_multiples([size], block)
    batch, tail = size_along(op, x, 0), op.Shape(x, start=1 + count)
    small = [op.Div(size_along(op, padded, 1 + axis), block) for axis, block in enumerate(blocks)]
    pairs = [each for pair in zip(small, blocks, strict=True) for each in pair]
    split = op.reshape(padded, vector(op, batch, *pairs, tail))
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, rank_of(split))]
    result = op.reshape(op.Transpose(split, perm=order), vector(op, op.Mul(batch, math.prod(blocks)), *small, tail))
    Interleaving(x, blocks, paddings).mark(result)
    return shaped(result, [*[None] * (1 + count), *rest])


@lowers("BatchToSpaceND")
def batch_to_space(op: Op, x: Value, block_shape: Value, crops: Value) -> Value:
    blocks, crops = _blocks(x, block_shape, crops), op.cast(crops, np.int64)
    if (convolved := as_dilated_convolution(op, x, blocks, crops)) is not None:
        return convolved
    count, rest = len(blocks), dims_of(x)[1 + len(blocks) :]
    _check_multiples(dims_of(x)[:1], math.prod(blocks))
    batch = op.Div(size_along(op, x, 0), math.prod(blocks))
    split = op.reshape(x, vector(op, blocks, batch, op.Shape(x, start=1)))
    pairs = [each for axis in range(count) for each in (count + 1 + axis, axis)]
    woven = op.Transpose(split, perm=[count, *pairs, *range(2 * count + 1, rank_of(split))])
    large = op.Mul(op.Shape(x, start=1, end=1 + count), blocks)
    whole = op.reshape(woven, vector(op, batch, large, op.Shape(x, start=1 + count)))
    starts, ends = (op.Gather(crops, np.int64(side), axis=1) for side in range(2))
    return shaped(op.Slice(whole, starts, op.Sub(large, ends), np.arange(1, 1 + count)), [*[None] * (1 + count), *rest])


@lowers("SpaceToBatch", "BatchToSpace")
def with_square_blocks(op: Op, x: Value, margins: Value, *, block_size: int) -> Value:
    assume_rank(x, 4)
    move = space_to_batch if op.node.op == "SpaceToBatch" else batch_to_space
    return move(op, x, op.constant([block_size] * 2), margins)


def _blocks(x: Value, block_shape: Value, margins: Value) -> list[int]:
    blocks = known_ints(block_shape, "block shape")
    if not 0 < len(blocks) < rank_of(x) or min(blocks) < 1 or static_shape(margins) not in (None, (len(blocks), 2)):
        raise ModelError(f"its block shape {blocks} does not fit its other inputs")
    shaped(margins, [len(blocks), 2])
    return blocks


def _margins(op: Op, paddings: Value, rest: int) -> Value:
    before, after = (op.Gather(paddings, np.int64(side), axis=1) for side in range(2))
    return vector(op, 0, before, [0] * (rest + 1), after, [0] * rest)


def _check_multiples(sizes: Sequence[Dim], block: int) -> None:
    for size in sizes:
        if block < 1 or (isinstance(size, int) and size % block):
            raise ModelError(f"a size of {size} cannot be cut into blocks of {block}")
