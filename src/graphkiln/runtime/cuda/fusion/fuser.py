"""Walk a graph once. Each node joins the kernel that has its operands at hand if it can, or starts a new one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import Graph, Node, Value

from graphkiln.errors import UnsupportedError
from graphkiln.ir import groups as op_groups
from graphkiln.ir.values import attributes, constant_of, dtype_of, is_float, made_by, operands, origin
from graphkiln.runtime.cuda.fusion.frames import Frame
from graphkiln.runtime.cuda.fusion.groups import Group, Kind
from graphkiln.runtime.cuda.fusion.placing import NO_GROUP, VIEW_OPS, Places, viewed
from graphkiln.runtime.cuda.geometry import fixed_shape, is_depthwise, picked_ranges, reduced_axes
from graphkiln.runtime.cuda.views import View, channels_last

DOMAIN = "graphkiln.cuda"
"""That of the ops that only this back end's rules write."""
GATHERS = ("Gather", "GatherElements", "GatherND")
ELEMENTWISE = op_groups.ELEMENTWISE | {"DequantizeLinear", "QuantizeLinear"}
LONGEST_ROW = 8192
"""The most elements that are reduced within one tile."""


@dataclass(frozen=True)
class Fused:
    groups: list[Group]
    inputs: list[View]
    outputs: list[View]


def fuse(graph: Graph) -> Fused:
    places = Places()
    inputs = [View.allocate(dtype_of(value), fixed_shape(value)) for value in graph.inputs]
    for value, view in zip(graph.inputs, inputs, strict=True):
        places.put(value, view)
    for node in graph:
        if node.op_type not in _HANDLERS:
            raise UnsupportedError(f"node {origin(node)!r} needs {node.op_type}, which has no GPU kernel")
        _HANDLERS[node.op_type](places, node)
    outputs = [View.allocate(dtype_of(value), fixed_shape(value)) for value in graph.outputs]
    for value, view in zip(graph.outputs, outputs, strict=True):
        places.store(value, view)

    wanted = {view.buffer for view in outputs}
    for group in reversed(places.groups):
        group.prune(wanted)
        wanted |= group.reads
    return Fused([group for group in places.groups if group.stores], inputs, outputs)


def _open_groups(places: Places, values: Sequence[Value]) -> Iterator[int]:
    """The groups that hold one of `values`, and are late enough to have them all. The latest comes first."""
    earliest = places.ready_after(values)
    holders = {index for value in values for index in (*places.readers[value], places.homes.get(value, NO_GROUP))}
    for index in sorted(holders - {NO_GROUP}, reverse=True):
        # What a group stores, it cannot read back.
        if index >= earliest and all(places.homes.get(v) == index or places.ready_after([v]) < index for v in values):
            yield index


def _elementwise(places: Places, node: Node) -> None:
    values, shape = operands(node), fixed_shape(node.outputs[0])
    for index in _open_groups(places, values):
        group = places.groups[index]
        if group.kind == Kind.PRODUCT and _widens_for_a_norm(node):
            continue
        held = [value for value in values if places.homes.get(value) == index]
        held = held or [value for value in values if value in group.frames][:1]
        width = group.frame.width if group.kind == Kind.MAP else 0  # only there are whole rows at hand
        frames = [group.frames[value].broadcast(shape, width) for value in held]
        if (frame := frames[0]) and all(each == frame for each in frames):
            break
    else:
        largest = max(values, key=lambda value: (math.prod(fixed_shape(value)), constant_of(value) is None))
        shift = len(shape) - len(fixed_shape(largest))
        inner = [axis + shift for axis in places.order(largest)]
        frame = Frame.along(shape, [axis for axis in range(len(shape)) if axis not in inner] + inner)
        index = places.start(Kind.MAP, frame)
    for value in values:
        places.load(index, value, frame)
    places.compute(index, node, [frame])


def _widens_for_a_norm(node: Node) -> bool:
    """What lies between a product and a layer norm is best done by the norm: it then reads half the bytes."""
    value = node.outputs[0]
    if node.op_type != "Cast" or dtype_of(value).itemsize <= dtype_of(operands(node)[0]).itemsize:
        return False
    while len(readers := value.consumers()) == 1 and readers[0].op_type in ELEMENTWISE - {"Cast"}:
        value = readers[0].outputs[0]
    last = len(fixed_shape(value)) - 1
    return any(each.op_type in op_groups.REDUCTIONS and reduced_axes(each) == {last} for each in readers)


def _reduction(places: Places, node: Node) -> None:
    x, axes = operands(node)[0], reduced_axes(node)
    for index in _open_groups(places, [x]):
        group = places.groups[index]
        frame = group.frames[x]
        if group.kind == Kind.MAP and set(frame.columns) == axes and frame.width <= LONGEST_ROW:
            break
    else:
        view = places.readable(x, may_scale=node.op_type in ("ReduceMean", "ReduceSum"))
        order = view.order
        frame = Frame.of(fixed_shape(x), (a for a in order if a not in axes), (a for a in order if a in axes))
        if order[-1] in axes and frame.width <= LONGEST_ROW:
            index = places.start(Kind.MAP, frame)
            places.load(index, x, frame)
        else:
            index = places.start(Kind.REDUCTION, frame)
            places.groups[index].indexed[node] = [view]
    result = frame.reduced(axes, fixed_shape(node.outputs[0]))
    assert result
    places.compute(index, node, [result])


def _view(places: Places, node: Node) -> None:
    x = operands(node)[0]
    if frames := _frames_in_place(places, node):
        places.compute(places.homes[x], node, frames)
        return
    views, writer = viewed(node, places.view(x)), places.ready_after([x])
    if views[0] is None:
        writer = places.store(x, dense := View.allocate(dtype_of(x), fixed_shape(x)))
        views = viewed(node, dense)
    for value, view in zip(node.outputs, views, strict=True):
        assert view
        places.put(value, view, writer)


def _frames_in_place(places: Places, node: Node) -> list[Frame]:
    """The frames of a view's outputs, if the kernel that makes its input can go on with them."""
    x = operands(node)[0]
    if not (frame := places.frame(x)) or node.op_type == "Expand":
        return []
    if node.op_type == "Transpose":
        return [frame.transposed(attributes(node)["perm"])]
    if node.op_type not in ("Slice", "Split"):
        frames = [frame.reshaped(fixed_shape(node.outputs[0]))]
    elif places.groups[places.homes[x]].kind == Kind.PRODUCT and any(map(_has_more_to_do, node.outputs)):
        frames = [frame.windowed(*pick.popitem()) if len(pick) == 1 else None for pick in picked_ranges(node)]
    else:
        return []
    return list(filter(None, frames)) if all(frames) else []


def _has_more_to_do(part: Value) -> bool:
    """If no part has, they are all windows on one stored tensor."""
    return any(node.op_type in (*ELEMENTWISE, "Concat") for node in part.consumers())


def _concat(places: Places, node: Node) -> None:
    """Each part is written straight to its place."""
    parts, shape = operands(node), fixed_shape(node.outputs[0])
    axis = attributes(node)["axis"] % len(shape)
    order = max((places.order(part) for part in parts if constant_of(part) is None), key=len, default=())
    whole = View.allocate(dtype_of(parts[0]), shape, order if axis in order else None)
    start, writers = 0, []
    for part in parts:
        size = fixed_shape(part)[axis]
        writers.append(places.store(part, whole.sliced(axis, range(start, start + size))))
        start += size
    places.put(node.outputs[0], whole, max(writers))


def _start_indexed(places: Places, node: Node, kind: Kind, frame: Frame, views: list[View]) -> None:
    index = places.start(kind, frame)
    places.groups[index].indexed[node] = views
    places.compute(index, node, [frame])


def _before_cast(places: Places, value: Value) -> Value:
    """A kernel can narrow as it reads. That is worth it for a small tensor that is only in memory."""
    cast = made_by(value, "Cast")
    source = operands(cast)[0] if cast else value
    return source if source not in places.homes and is_float(source) and fixed_shape(value)[1] < 8 else value


def _convolution(places: Places, node: Node) -> None:
    x, weights, *second = operands(node)
    shape = fixed_shape(node.outputs[0])
    order = channels_last(len(shape))
    frame = Frame.of(shape, order[:-1], [1])
    picture, *others = (
        places.view_in(_before_cast(places, each), order, lambda view: view.shape[1] < 8 or view.strides[1] == 1)
        for each in (x, *second)
    )
    order = [*order[1:], 0] if is_depthwise(node) else order
    kernel = places.view_in(weights, order, lambda view: view.is_dense(order))
    _start_indexed(places, node, Kind.MAP if is_depthwise(node) else Kind.PRODUCT, frame, [picture, kernel, *others])


def _matmul(places: Places, node: Node) -> None:
    left, right = operands(node)
    shape, rank = fixed_shape(node.outputs[0]), len(fixed_shape(right))
    # Tensor cores read both operands along the summed axis, and a constant can be stored that way.
    views = [places.view(left), places.view_in(right, [*range(rank - 2), rank - 1, rank - 2], lambda view: True)]
    _start_indexed(places, node, Kind.PRODUCT, Frame.of(shape, range(len(shape) - 1), [len(shape) - 1]), views)


def _attention(places: Places, node: Node) -> None:
    shape, views = fixed_shape(node.outputs[0]), [places.view(value) for value in operands(node)]
    _start_indexed(places, node, Kind.ATTENTION, Frame.of(shape, range(len(shape) - 1), [len(shape) - 1]), views)


def _pool_or_pad(places: Places, node: Node) -> None:
    x = places.readable(operands(node)[0], may_scale=node.op_type == "AveragePool")
    shape = fixed_shape(node.outputs[0])
    grown = [axis for axis in range(len(shape)) if shape[axis] > 1 and axis not in x.order]
    order = channels_last(len(shape)) if grown == [1] else x.order if not grown else range(len(shape))
    fill = [places.view(value) for value in operands(node)[2:3]]
    _start_indexed(places, node, Kind.MAP, Frame.along(shape, order), [x, *fill])


def _gather(places: Places, node: Node) -> None:
    views, shape = [places.readable(value) for value in operands(node)], fixed_shape(node.outputs[0])
    last = len(places.groups) - 1
    # Lookups that are added up, as embeddings and the taps of a resize are, come one after another.
    if places.ready_after(operands(node)) < last:
        group = places.groups[last]
        if group.frame.shape == shape and group.nodes and group.nodes[0].op_type in GATHERS:
            group.indexed[node] = views
            places.compute(last, node, [group.frame])
            return
    same_axes = [size > 1 for size in shape] == [size > 1 for size in views[0].shape]
    _start_indexed(
        places, node, Kind.MAP, Frame.along(shape, views[0].order if same_axes else range(len(shape))), views
    )


def _selection(places: Places, node: Node) -> None:
    scores, shape = operands(node)[0], fixed_shape(operands(node)[0])
    if places.view(scores).strides[-1] not in (0, 1):  # a row is read many times
        dense = View.allocate(dtype_of(scores), shape)
        places.put(scores, dense, places.store(scores, dense))
    views = [places.view(value) for value in operands(node)]
    index = places.start(Kind.SELECTION, Frame.of(shape, range(len(shape) - 1), [len(shape) - 1]))
    group = places.groups[index]
    group.nodes, group.indexed[node] = [node], views
    for value in node.outputs:
        places.put(value, view := View.allocate(dtype_of(value), fixed_shape(value)), index)
        group.stores.append((value, view))


_HANDLERS = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(op_groups.REDUCTIONS, _reduction),
    **dict.fromkeys(VIEW_OPS, _view),
    **dict.fromkeys((*op_groups.POOLS, "Pad"), _pool_or_pad),
    **dict.fromkeys(GATHERS, _gather),
    **dict.fromkeys(("Best", "Survivors"), _selection),
    "Attention": _attention,
    "Concat": _concat,
    "Conv": _convolution,
    "JoinedConv": _convolution,
    "MatMul": _matmul,
}
FUSED_OPS = frozenset(_HANDLERS)
