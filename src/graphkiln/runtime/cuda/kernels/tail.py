"""The part that all kernels share: the nodes that follow the first, and the stores."""

from collections.abc import Callable, Iterator

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import groups as op_groups
from graphkiln.ir.values import constant_of, dtype_of, operands
from graphkiln.runtime.cuda.fusion import Frame, Group
from graphkiln.runtime.cuda.fusion.placing import VIEW_OPS
from graphkiln.runtime.cuda.kernels import arithmetic
from graphkiln.runtime.cuda.kernels.checks import report
from graphkiln.runtime.cuda.kernels.code import Code
from graphkiln.runtime.cuda.kernels.indexed import read_indexed
from graphkiln.runtime.cuda.kernels.tiles import Tile
from graphkiln.runtime.cuda.kernels.types import literal, stored
from graphkiln.runtime.cuda.views import View

_Stores = list[tuple[Value, View]]


class Tail:
    def __init__(self, code: Code, group: Group, tile: Tile) -> None:
        self._code, self._group, self._tile = code, group, tile
        self._names: dict[Value, str] = {}
        self._loaded: dict[str, str] = {}
        self._precise = _precise_values(group)

    def preload(self, wanted: Callable[[View], bool], *, by_row: bool = True) -> None:
        """Start some loads early, so that their latency is hidden. Unless `by_row`, only those that need no `m`."""
        for value, frame in self._loads():
            strides = (view := self._group.loads[value]).broadcast(frame.shape).strides
            if wanted(view) and (by_row or not any(strides[axis] for axis in frame.rows)):
                self.load(view, frame)

    def load(self, view: View, frame: Frame) -> str:
        place = self._tile.place(self._code.pointer(view), frame, view.broadcast(frame.shape).strides)
        if place not in self._loaded:
            self._loaded[place] = self._code.let(f"tl.load({place})")
        return self._code.loaded(self._loaded[place], view)

    def finish(self, first: str | None = None, columns: tuple[str, str] | None = None) -> None:
        """`first` holds the first node's result, if the kernel has computed it itself.

        With the bounds of the tile's `columns`, work on a window that lies outside them is skipped.
        """
        if first:
            self._names[self._group.nodes[0].outputs[0]] = first
        stores = list(self._group.stores)
        self._section(None, stores)
        stores = self._store_parts_together(stores)
        for window in dict.fromkeys(filter(None, (self._group.frames[value].window for value, _ in stores))):
            if columns is None:
                self._section(window, stores)
                continue
            outside = dict(self._loaded)
            with self._code.block(f"if ({columns[0]} < {window.stop}) & ({columns[1]} > {window.start}):"):
                self._section(window, stores)
            self._loaded = outside

    def _section(self, window: range | None, stores: _Stores) -> None:
        for node in self._group.nodes:
            for value in node.outputs:
                if value not in self._names and (frame := self._group.frames[value]).window == window:
                    self._names[value] = self._compute(node, frame)
        for value, view in stores:
            if (frame := self._group.frames[value]).window == window:
                result = stored(self._operand(value, frame), view.dtype)
                self._code.write(f"tl.store({self._address(value, view)}, {result}, {self._tile.mask(frame)})")

    def _store_parts_together(self, stores: _Stores) -> _Stores:
        """The parts of a split take one store, in which each column has its own destination. Returns the others."""
        split = next((node for node in self._group.nodes if node.op_type == "Split"), None)
        parts = {value: view for value, view in stores if split and value in split.outputs}
        if not split or len(parts) < len(split.outputs) or self._tile.is_flat:
            return stores
        whole, (last, *others) = operands(split)[0], reversed(list(split.outputs))
        address = self._address(last, parts[last])
        for value in others:
            inside = self._tile.in_window(self._group.frames[value])
            address = f"tl.where({inside}, {self._address(value, parts[value])}, {address})"
        result, mask = stored(self._names[whole], parts[last].dtype), self._tile.mask(self._group.frames[whole])
        self._code.write(f"tl.store({address}, {result}, {mask})")
        return [(value, view) for value, view in stores if parts.get(value) is not view]

    def _address(self, value: Value, view: View) -> str:
        frame = self._group.frames[value]
        return f"{self._code.pointer(view)} + ({self._tile.offset(frame, view.strides)} + {self._tile.zeros(frame)})"

    def _compute(self, node: Node, frame: Frame) -> str:
        code, x = self._code, operands(node)[0]
        if node in self._group.indexed:
            return read_indexed(code, self._tile, self._group, node)
        if node.op_type in VIEW_OPS:
            return self._names[x]
        if node.op_type in op_groups.REDUCTIONS:
            source, dtype = self._group.frames[x], dtype_of(x)
            fill = literal(arithmetic.neutral(node.op_type, dtype), dtype)
            row = code.let(f"tl.where(m * 0 + n < {source.width}, {self._operand(x, source)}, {fill})")
            return code.let(arithmetic.across_columns(node.op_type, row, dtype, source.width))
        names = [self._operand(value, frame) if value else None for value in node.inputs]
        if node in self._group.checks:
            report(code, self._tile, self._group, node, f"{names[1]} == 0")
        return code.let(arithmetic.expression(node, names, ends_narrow=node.outputs[0] not in self._precise))

    def _operand(self, value: Value, frame: Frame) -> str:
        if value in self._names:
            return self._names[value]
        if value in self._group.loads:
            return self.load(self._group.loads[value], frame)
        return literal(np.asarray(constant_of(value)).item(), dtype_of(value))

    def _loads(self) -> Iterator[tuple[Value, Frame]]:
        for node in self._group.nodes:
            if node not in self._group.indexed and node.op_type not in op_groups.REDUCTIONS:
                frame = self._group.frames[node.outputs[0]]
                yield from ((value, frame) for value in operands(node) if value in self._group.loads)


def _precise_values(group: Group) -> set[Value]:
    """Those whose last bits can show: they lead to a wide store, or to a step such as a floor."""
    precise = {value for value, view in group.stores if view.dtype.itemsize > 2}
    for node in reversed(group.nodes):
        if precise.intersection(node.outputs) or not arithmetic.is_continuous(node):
            precise.update(operands(node))
    return precise


def is_constant_vector(view: View) -> bool:
    """Such as a bias. It is safe to read before the operands are ready, and takes few registers."""
    return view.buffer.content is not None and len(view.order) <= 1
