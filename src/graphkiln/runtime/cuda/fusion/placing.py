"""Where each value can be had while a graph is fused: in a kernel's registers, in memory, or both."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import groups as op_groups
from graphkiln.ir.values import attributes, constant_of, dtype_of, is_float, made_by, operands
from graphkiln.runtime.cuda.fusion.frames import Frame
from graphkiln.runtime.cuda.fusion.groups import Group, Kind
from graphkiln.runtime.cuda.geometry import fixed_shape, picked_ranges, symmetric_scale
from graphkiln.runtime.cuda.views import View

VIEW_OPS = op_groups.RESHAPES | {"Expand", "Identity", "Slice", "Split", "Transpose"}

NO_GROUP = -1


class Places:
    """Groups run in the order in which they are started, so each may read only from earlier ones."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.homes: dict[Value, int] = {}
        """The group that computes a value."""
        self.readers: dict[Value, list[int]] = defaultdict(list)
        """The MAP groups that load all of a value."""
        self._views: dict[Value, View] = {}
        self._last_writer: dict[Value, int] = {}

    def start(self, kind: Kind, frame: Frame) -> int:
        self.groups.append(Group(kind, frame))
        return len(self.groups) - 1

    def ready_after(self, values: Iterable[Value]) -> int:
        return max((self.homes.get(each, self._last_writer.get(each, NO_GROUP)) for each in values), default=NO_GROUP)

    def frame(self, value: Value) -> Frame | None:
        return self.groups[self.homes[value]].frames[value] if value in self.homes else None

    def order(self, value: Value) -> Sequence[int]:
        """The order of its axes in which a value is cheapest to store or to read."""
        return frame.order if (frame := self.frame(value)) else self.view(value).order

    def compute(self, index: int, node: Node, frames: Sequence[Frame]) -> None:
        self.groups[index].nodes.append(node)
        for value, frame in zip(node.outputs, frames, strict=True):
            self.groups[index].frames[value], self.homes[value] = frame, index

    def load(self, index: int, value: Value, frame: Frame) -> None:
        """Give a group an operand for a result in `frame`."""
        group, array = self.groups[index], constant_of(value)
        if self.homes.get(value) == index or (array is not None and not array.ndim):
            return
        group.loads[value] = self.readable(value, may_scale=True)
        if group.kind == Kind.MAP and fixed_shape(value) == frame.shape and value not in group.frames:
            group.frames[value] = frame
            self.readers[value].append(index)

    def put(self, value: Value, view: View, written_by: int = NO_GROUP) -> None:
        self._views[value], self._last_writer[value] = view, written_by

    def view(self, value: Value) -> View:
        """The value in memory. Its group stores it only if somebody asks."""
        if value in self._views:
            return self._views[value]
        if (array := constant_of(value)) is not None:
            self._views[value] = View.of_constant(array)
            return self._views[value]
        node = value.producer()
        if node and node.op_type in ("Identity", "Transpose", *op_groups.RESHAPES):
            [shared] = viewed(node, self.view(operands(node)[0]))
            if shared:
                self._views[value] = shared
                return shared
        self.store(value, View.allocate(dtype_of(value), fixed_shape(value), self.order(value)))
        return self._views[value]

    def readable(self, value: Value, *, may_scale: bool = False) -> View:
        """As `view`, for a kernel that widens what it loads anyway."""
        if may_scale and (levels := made_by(value, "DequantizeLinear")):
            return replace(self.view(operands(levels)[0]), scale=np.asarray(symmetric_scale(levels)).item())
        cast = made_by(value, "Cast")
        if cast and dtype_of(value) == np.float32 and is_float(source := operands(cast)[0]):
            return self.view(source if dtype_of(source).itemsize < 4 else value)
        return self.view(value)

    def view_in(self, value: Value, order: Sequence[int], suits: Callable[[View], bool]) -> View:
        """The value in a layout that `suits`. If it has none, it gets a dense one in `order`."""
        if (array := constant_of(value)) is not None:
            return View.of_constant(array, order)
        if suits(view := self.view(value)):
            return view
        self.store(value, view := View.allocate(dtype_of(value), fixed_shape(value), order))
        return view

    def store(self, value: Value, view: View) -> int:
        """Have the value written to `view`, with a copy only if no group computes it. Returns the writer."""
        if value in self.homes:
            index = self.homes[value]
            self._views.setdefault(value, view)
        else:
            frame = Frame.along(view.shape, view.order)
            index = self.start(Kind.MAP, frame)
            self.groups[index].frames[value], self.groups[index].loads[value] = frame, self.view(value)
        self.groups[index].stores.append((value, view))
        return index


def viewed(node: Node, source: View) -> list[View | None]:
    """The outputs of one of the `VIEW_OPS`, or None for a reshape that must move its elements."""
    if node.op_type == "Transpose":
        return [source.transposed(attributes(node)["perm"])]
    if node.op_type == "Expand":
        return [source.broadcast(fixed_shape(node.outputs[0]))]
    if node.op_type not in ("Slice", "Split"):
        return [source.reshaped(fixed_shape(node.outputs[0]))]
    views: list[View | None] = []
    for picks in picked_ranges(node):
        view = source
        for axis, picked in picks.items():
            view = view.sliced(axis, picked)
        views.append(view)
    return views
