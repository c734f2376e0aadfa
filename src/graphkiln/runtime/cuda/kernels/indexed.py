"""Nodes that pick their own elements from memory: pools, depthwise convolutions, padding and gathers."""

import math
from dataclasses import replace

import numpy as np
from onnx_ir import Node

from graphkiln.ir.values import attributes, dtype_of
from graphkiln.runtime.cuda.fusion import Frame, Group
from graphkiln.runtime.cuda.geometry import Window, pads_before
from graphkiln.runtime.cuda.kernels import arithmetic
from graphkiln.runtime.cuda.kernels.checks import report
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.tiles import Tile, added, all_of
from graphkiln.runtime.cuda.kernels.types import literal, widened, working_type
from graphkiln.runtime.cuda.views import View

_MOST_UNROLLED_TAPS = 25


def read_indexed(code: Code, tile: Tile, group: Group, node: Node) -> str:
    frame, views = group.frames[node.outputs[0]], group.indexed[node]
    if node.op_type == "Pad":
        return _pad(code, tile, frame, node, *views)
    if node.op_type.startswith("Gather"):
        return _gather(code, tile, group, node, *views)
    return _slide(code, tile, frame, node, *views)


def window_origin(code: Code, tile: Tile, frame: Frame, window: Window) -> list[str]:
    """Where each output's window starts, on each spatial axis of the input."""
    return [
        code.let(f"{tile.coordinate(frame, axis + 2)} * {stride} - {before}")
        for axis, (stride, before) in enumerate(zip(window.strides, window.before, strict=True))
    ]


def window_tap(code: Code, x: View, window: Window, origin: list[str], tap: str) -> tuple[str, list[str]]:
    """How far element number `tap` of a window is from its start, and the tests that it is not in the padding."""
    offsets, masks = [], []
    for axis, size in enumerate(window.sizes):
        inner = math.prod(window.sizes[axis + 1 :])
        step = code.let(f"{tap} // {inner} % {size} * {window.dilations[axis]}") if size > 1 else "0"
        offsets += [f"{step} * {x.strides[axis + 2]}"] * (size > 1)
        if window.is_padded(axis):
            masks += [f"{origin[axis]} + {step} >= 0", f"{origin[axis]} + {step} < {x.shape[axis + 2]}"]
    return added(offsets), masks


def window_start(tile: Tile, frame: Frame, x: View, origin: list[str]) -> str:
    """The offset of each window's start, in channel 0."""
    spatial = (f"{start} * {stride}" for start, stride in zip(origin, x.strides[2:], strict=True))
    return added([f"{tile.coordinate(frame, 0)} * {x.strides[0]}", *spatial])


def _slide(code: Code, tile: Tile, frame: Frame, node: Node, x: View, weights: View | None = None) -> str:
    window, dtype = Window.of(node), dtype_of(node.outputs[0])
    origin, taps = window_origin(code, tile, frame, window), math.prod(window.sizes)
    channel, multiplier = tile.coordinate(frame, 1), frame.shape[1] // x.shape[1]
    source = f"{channel} // {multiplier}" if multiplier > 1 else channel
    start = code.let(f"{window_start(tile, frame, x, origin)} + {source} * {x.strides[1]} + {tile.zeros(frame)}")
    reduction = "ReduceMax" if node.op_type == "MaxPool" else "ReduceSum"
    fill = arithmetic.neutral(reduction, dtype)
    counts = node.op_type == "AveragePool" and any(map(window.is_padded, range(len(origin))))
    counts = counts and not attributes(node).get("count_include_pad")

    total = code.let(literal(fill, dtype, tile.shape))
    count = code.let(literal(0 if counts else taps, dtype, tile.shape))
    with code.block(f"for tap in {'tl.static_range' if taps <= _MOST_UNROLLED_TAPS else 'range'}({taps}):"):
        offset, inside = window_tap(code, x, window, origin, "tap")
        place = f"{code.pointer(x)} + ({start} + {offset}), {all_of([tile.mask(frame), *inside])}"
        element = code.loaded(f"tl.load({place}, {literal(fill, dtype)})", x) + f".to({working_type(dtype)})"
        if weights:
            place = f"{code.pointer(weights)} + (tap * {frame.shape[1]} + {channel} + {tile.zeros(frame)})"
            element += " * " + widened(f"tl.load({place}, {tile.mask(frame)}, 0.0)", weights.dtype)
        joined = arithmetic.combined(reduction, total, element)
        if reduction == "ReduceMax" and dtype == np.int8 and code.compares_packed_numbers:
            joined = f"larger_bytes({total}, {element})"
        code.write(f"{total} = ({joined}).to({working_type(dtype)})")
        if counts:
            code.write(f"{count} += ({all_of(inside)}).to({working_type(dtype)})")
    return code.let(f"{total} / {count}") if node.op_type == "AveragePool" else total


def _pad(code: Code, tile: Tile, frame: Frame, node: Node, x: View, fill: View | None = None) -> str:
    shift, inside = 0, []
    for axis, (size, pad) in enumerate(zip(x.shape, pads_before(node), strict=True)):
        if pad or frame.shape[axis] > size:
            coordinate = code.let(f"{tile.coordinate(frame, axis)} + {tile.zeros(frame)}")
            inside += [f"{coordinate} >= {pad}", f"{coordinate} < {pad + size}"]
            shift += pad * x.strides[axis]
    offset = f"{tile.offset(frame, x.strides)} + {tile.zeros(frame)} - {shift}"
    other = f"tl.load({code.pointer(fill)})" if fill else literal(0, x.dtype)
    element = f"tl.load({code.pointer(x)} + ({offset}), {all_of([tile.mask(frame), *inside])}, {other})"
    return code.let(widened(element, x.dtype))


def _gather(code: Code, tile: Tile, group: Group, node: Node, table: View, indices: View) -> str:
    frame = group.frames[node.outputs[0]]
    strides, lookups = _lookups(node, table, indices, frame.shape)
    offsets, in_range = [tile.offset(frame, strides), tile.zeros(frame)], []
    for axis, view in lookups.items():
        given = code.let(f"tl.load({tile.place(code.pointer(view), frame, view.strides)}).to(tl.int64)")
        index = code.let(f"tl.where({given} < 0, {given} + {table.shape[axis]}, {given})")
        in_range += [f"{index} >= 0", f"{index} < {table.shape[axis]}"]
        offsets.append(f"{index}{'' if code.is_wide else '.to(tl.int32)'} * {table.strides[axis]}")
    valid = code.let(all_of(in_range))
    report(code, tile, group, node, f"{valid} == 0", given if len(lookups) == 1 else "1")
    element = f"tl.load({code.pointer(table)} + ({added(offsets)}), {valid} & {tile.mask(frame)}, 0)"
    return code.let(widened(element, table.dtype))


def _lookups(node: Node, table: View, indices: View, shape: tuple[int, ...]) -> tuple[tuple[int, ...], dict[int, View]]:
    """The table's stride along each axis of the result, and the indices for each axis of the table that has them."""

    def spread(view: View, first_axis: int) -> View:
        strides = (0,) * first_axis + view.broadcast(view.shape).strides
        return replace(view, shape=shape, strides=strides + (0,) * (len(shape) - len(strides)))

    own = table.broadcast(table.shape).strides
    if node.op_type == "GatherND":
        batch, depth = attributes(node).get("batch_dims", 0), indices.shape[-1]
        strides = own[:batch] + (0,) * (len(indices.shape) - 1 - batch) + own[batch + depth :]
        columns = (indices.sliced(len(indices.shape) - 1, range(k, k + 1)) for k in range(depth))
        without_last = (replace(view, shape=view.shape[:-1], strides=view.strides[:-1]) for view in columns)
        return strides, {batch + k: spread(view, 0) for k, view in enumerate(without_last)}
    axis = attributes(node).get("axis", 0) % len(own)
    if node.op_type == "GatherElements":
        return (*own[:axis], 0, *own[axis + 1 :]), {axis: spread(indices, 0)}
    return own[:axis] + (0,) * len(indices.shape) + own[axis + 1 :], {axis: spread(indices, axis)}
