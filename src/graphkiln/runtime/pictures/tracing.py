"""Follow a picture from its decoding, through crops, padding and a bilinear resize, until its shape is fixed.

Those ops treat rows and columns apart. So the same ops on the numbers of the rows, and on those of the columns, tell
which pixels each result is blended from. That takes the picture's size, and none of its pixels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.errors import ModelError
from graphkiln.ir import Builder, groups
from graphkiln.ir.bodies import CONTROL
from graphkiln.ir.effects import ASSERT, has_effect
from graphkiln.ir.faults import Fault
from graphkiln.ir.lineage import with_bodies
from graphkiln.ir.replay import copy_node, cut, needed_for, replay
from graphkiln.ir.values import (
    attributes,
    constant_of,
    dtype_of,
    may_agree,
    operands,
    optional_operand,
    origin,
    shape_of,
    static_shape,
)
from graphkiln.ops.guards import guarded, reshaped_exactly
from graphkiln.ops.resizing import Axis
from graphkiln.runtime.cpu.photographs import blend

Step = Callable[[Builder, Value], Value]
"""Writes an element-wise op again, for pixels whose channels come last."""
FixedShape = tuple[int, ...]

OUTSIDE = 256
"""The level of padding. Its lines are numbered -1."""


@dataclass(frozen=True, eq=False)
class Sampling:
    """How a file becomes float32 pixels of one shape."""

    name: str
    """That of its resize."""
    decoding: dict[str, Any]
    """The attributes of its DecodeImage."""
    shape: tuple[int, int, int]
    levels: np.ndarray
    """What each level of each channel, and `OUTSIDE`, has become by the time of the resize."""
    taps: Graph
    """From a picture's height and width: for each row of the result and then each column, the two lines that it lies
    between, and the share of the second. It fails where the model would."""
    plain: Graph
    """From the file, by the model's own nodes."""


@dataclass(frozen=True)
class Trace:
    sampling: Sampling
    nodes: list[Node]
    """Those that it stands for, with the checks of the picture's size."""
    result: Value
    shape: FixedShape
    axes: str
    later: Sequence[Step]
    """What the sampled pixels still have to go through, to be the result."""


@dataclass(frozen=True)
class _Picture:
    axes: str
    """A letter for each: "y", "x", "c" for the channels, or "1"."""
    lines: Mapping[str, tuple[Value, ...]]
    """For "y" and "x", the numbers of the decoded lines. After the resize, two such vectors and the shares."""
    levels: np.ndarray
    later: tuple[Step, ...] = ()
    is_padded: bool = False

    @property
    def is_resized(self) -> bool:
        return len(self.lines["y"]) > 1


def trace(graph: Graph, decode: Node, stated: Mapping[Value, FixedShape]) -> Trace | None:
    """None if the rest of `graph` reads more than the result. A value that lacks its `stated` shape fails the run."""
    shape = shape_of(decode.outputs[0]) or ()
    if len(decode.inputs) > 1 or dtype_of(decode.outputs[0]) != np.uint8 or len(shape) != 3:
        return None
    try:
        return _Tracer(decode, shape[2]).run(graph, stated) if isinstance(shape[2], int) else None
    except ModelError:  # the model's own nodes will say what is wrong
        return None


class _Tracer:
    def __init__(self, decode: Node, channels: int) -> None:
        self._decode, self._channels, self._op = decode, channels, Builder()
        lines = {axis: (self._op.Range(0, self._op.input(np.dtype(np.int64), ()), 1),) for axis in "yx"}
        levels = np.arange(OUTSIDE + 1).astype(np.uint8)[:, None].repeat(channels, 1)
        self._pictures = {decode.outputs[0]: _Picture("yxc", lines, levels)}
        self._sizes: dict[Value, Value] = {}  # those that follow from the picture's size, with their copies
        self._put_off: set[Node] = set()

    def run(self, graph: Graph, stated: Mapping[Value, FixedShape]) -> Trace | None:
        followed, result = [self._decode], None
        for node in graph:
            given = [value for value in operands(node) if constant_of(value) is None]
            if not given or result in given or not all(v in self._sizes or v in self._pictures for v in given):
                continue
            if self._follow(node, [value for value in given if value in self._pictures]):
                followed.append(node)
                picture = self._pictures.get(value := node.outputs[0])
                if result is None and picture and picture.is_resized and (static_shape(value) or value in stated):
                    result = value
        if result is None:
            return None
        needed = set(needed_for(graph, [result.producer(), *filter(has_effect, followed)]))
        nodes = [node for node in followed if node in needed]
        inner = (value for node in nodes for value in node.outputs if value is not result)
        if any(value.is_graph_output() or not set(value.consumers()) <= set(nodes) for value in inner):
            return None
        picture, shape = self._pictures[result], static_shape(result) or stated[result]
        if len(shape) != len(picture.axes) or not may_agree(shape, self._fixed_sizes(picture.axes)):
            return None
        return Trace(self._sampling(nodes, result, shape), nodes, result, shape, picture.axes, picture.later)

    def _sampling(self, nodes: list[Node], result: Value, shape: FixedShape) -> Sampling:
        op, picture = self._op, self._pictures[result]
        sizes = dict(zip(picture.axes, shape, strict=True))
        rows, columns = ([op.reshape(each, [sizes[axis]]) for each in picture.lines[axis]] for axis in "yx")
        taps = op.finish(op.Concat(*pair, axis=0) for pair in zip(rows, columns, strict=True))

        def visit(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
            given = [value for value in inputs if value and constant_of(value) is None]
            results = given[:1] if node in self._put_off else copy_node(op, node, inputs)
            if node is not result.producer():
                return results
            order = sorted(range(len(shape)), key=lambda index: "1yxc".index(picture.axes[index]))
            pixels = op.Transpose(reshaped_exactly(op, results[0], op.constant(shape, np.int64)), perm=order)
            return [op.reshape(pixels, [sizes[axis] for axis in "yxc"])]

        plain = cut(nodes, operands(self._decode), [result], visit)
        name = next(origin(node) for node in nodes if node.op_type == "Resize")
        return Sampling(
            name, attributes(self._decode), (sizes["y"], sizes["x"], self._channels), picture.levels, taps, plain
        )

    def _follow(self, node: Node, pictures: list[Value]) -> bool:
        if not pictures:
            if can_copy := all(map(_is_repeatable, with_bodies(node))):
                replay(self._op, [node], self._sizes)
            return can_copy
        if node.domain or len(set(pictures)) > 1:
            return False
        picture, found = self._pictures[pictures[0]], None
        if node.op_type == "Shape":
            start, end = attributes(node).get("start"), attributes(node).get("end")
            self._sizes[node.outputs[0]] = self._shape(picture, picture.axes[start:end])
            return True
        if node.op_type in groups.ELEMENTWISE:
            found = self._mapped(node, picture, pictures[0])
        elif node.op_type in _MOVES and node.inputs[0] is pictures[0]:
            found = _MOVES[node.op_type](self, node, picture)
        if found:
            self._pictures[node.outputs[0]] = found
        return found is not None

    def _fixed_sizes(self, axes: str) -> list[int | None]:
        return list(map({"1": 1, "c": self._channels}.get, axes))

    def _shape(self, picture: _Picture, axes: str) -> Value:
        fixed = zip(axes, self._fixed_sizes(axes), strict=True)
        sizes = (np.array([size]) if size else self._op.Shape(picture.lines[axis][0]) for axis, size in fixed)
        return self._op.Concat(*sizes, axis=0)

    def _size(self, value: Value) -> Value:
        return self._sizes.get(value) or self._op.constant(constant_of(value))

    def _mapped(self, node: Node, picture: _Picture, x: Value) -> _Picture | None:
        """Its other operands may differ by channel, but not by pixel."""
        others: dict[Value | None, np.ndarray | None] = {None: None}
        for value in operands(node):
            if value is not x:
                if (array := constant_of(value)) is None or array.ndim > len(picture.axes):
                    return None
                sizes = zip(picture.axes[::-1], array.shape[::-1], strict=False)
                if any(size != 1 and (axis, size) != ("c", self._channels) for axis, size in sizes):
                    return None
                others[value] = array.reshape(-1 if array.size > 1 else ())
        op_type, inputs, attrs = node.op_type, list(node.inputs), attributes(node)

        def step(op: Builder, pixels: Value) -> Value:
            return op.emit(op_type, [pixels if value is x else others[value] for value in inputs], attrs)[0]

        if not picture.is_resized:
            folding = Builder(may_grow=True)
            levels = constant_of(step(folding, folding.constant(picture.levels)))
            return None if levels is None else replace(picture, levels=levels)
        self._put_off.add(node)
        return replace(picture, later=(*picture.later, step))

    def _transposed(self, node: Node, picture: _Picture) -> _Picture:
        return replace(picture, axes="".join(picture.axes[axis] for axis in attributes(node)["perm"]))

    def _unsqueezed(self, node: Node, picture: _Picture) -> _Picture | None:
        if (added := constant_of(node.inputs[1])) is None:
            return None
        rank, old = len(picture.axes) + added.size, iter(picture.axes)
        return replace(picture, axes="".join("1" if axis in added % rank else next(old) for axis in range(rank)))

    def _squeezed(self, node: Node, picture: _Picture) -> _Picture | None:
        if (gone := constant_of(optional_operand(node, 1))) is None or any(picture.axes[each] != "1" for each in gone):
            return None
        rank = len(picture.axes)
        return replace(picture, axes="".join(picture.axes[axis] for axis in range(rank) if axis not in gone % rank))

    def _reshaped(self, node: Node, picture: _Picture) -> _Picture | None:
        """It is taken to state sizes, or to add or drop leading axes. Where it does more, the taps fail."""
        op, shape, axes = self._op, shape_of(node.outputs[0]), picture.axes.lstrip("1")
        if shape is None or len(shape) < len(axes):
            return None
        axes = axes.rjust(len(shape), "1")
        if not may_agree(shape, self._fixed_sizes(axes)):
            return None
        wanted = self._size(operands(node)[1])
        fits = op.Or(op.Equal(wanted, self._shape(picture, axes)), op.Equal(wanted, -1))
        first, *others = picture.lines["y"]
        lines = {**picture.lines, "y": (guarded(op, first, fits, Fault.SHAPE_MISMATCH), *others)}
        return replace(picture, axes=axes, lines=lines)

    def _cropped(self, node: Node, picture: _Picture) -> _Picture | None:
        if len(operands(node)) < 4 or (axes := constant_of(node.inputs[3])) is None:
            return None
        op, lines = self._op, dict(picture.lines)
        for index, axis in enumerate(picture.axes[each] for each in axes):
            if axis not in lines:
                return None
            start, end, _, *step = (op.Slice(self._size(each), [index], [index + 1]) for each in operands(node)[1:])
            lines[axis] = tuple(op.Slice(vector, start, end, [0], *step) for vector in lines[axis])
        return replace(picture, lines=lines)

    def _padded(self, node: Node, picture: _Picture) -> _Picture | None:
        op, fill = self._op, constant_of(given) if (given := optional_operand(node, 2)) else 0
        is_plain = attributes(node).get("mode", "constant") == "constant" and not optional_operand(node, 3)
        if not is_plain or fill is None or picture.is_padded or picture.later:
            return None
        pads = op.reshape(self._size(operands(node)[1]), [2, -1])
        others = op.Gather(pads, np.flatnonzero([axis not in "yx" for axis in picture.axes]), axis=1)
        pads, lines = guarded(op, pads, op.Equal(others, 0), Fault.SHAPE_MISMATCH), {}
        for axis, vectors in picture.lines.items():
            ends = op.Gather(pads, np.int64(picture.axes.index(axis)), axis=1)
            lines[axis] = tuple(op.Pad(each, ends, -1 if dtype_of(each) == np.int64 else 0) for each in vectors)
        levels = picture.levels.copy()
        levels[OUTSIDE] = fill
        return replace(picture, lines=lines, levels=levels, is_padded=True)

    def _resized(self, node: Node, picture: _Picture) -> _Picture | None:
        op, attrs, sizes = self._op, attributes(node), optional_operand(node, 3)
        is_bilinear = attrs["mode"] == "linear" and dtype_of(node.outputs[0]) == np.float32
        if picture.is_resized or picture.axes != "1cyx" or not is_bilinear:
            return None
        old = self._shape(picture, picture.axes)
        new = self._size(sizes) if sizes else op.Mul(old, op.cast(self._size(operands(node)[-1]), np.int64))
        new, lines = guarded(op, new, op.Greater(op.Min(old, new), 0), Fault.NOT_POSITIVE), {}
        for index, name in enumerate("yx", start=2):
            axis = Axis(op, index, *(op.Gather(each, np.int64(index)) for each in (old, new)))
            *ends, shares = blend(axis, attrs["coordinate_transformation_mode"])
            lines[name] = (*(op.Gather(picture.lines[name][0], end) for end in ends), shares)
        return replace(picture, lines=lines)


_MOVES: dict[str, Callable[[_Tracer, Node, _Picture], _Picture | None]] = {
    "Pad": _Tracer._padded,
    "Reshape": _Tracer._reshaped,
    "Resize": _Tracer._resized,
    "Slice": _Tracer._cropped,
    "Squeeze": _Tracer._squeezed,
    "Transpose": _Tracer._transposed,
    "Unsqueeze": _Tracer._unsqueezed,
}


def _is_repeatable(node: Node) -> bool:
    return node.op_type == ASSERT or (node.domain in ("", CONTROL) and node.op_type not in groups.RANDOM)
