"""Write nodes that work on one row of fixed shape again, for all the rows at once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from graphkiln.ir import Builder, groups
from graphkiln.ir.values import attributes, constant_of, dims_of, dtype_of, operands, optional_operand, static_shape

_AXES_OPERAND = {**dict.fromkeys(groups.REDUCTIONS, 1), "Slice": 3}
_WITH_AXIS = ("Concat", "Gather", "Split")
_ON_ONE_TENSOR = {*groups.RESHAPES, *_AXES_OPERAND, "Clip", "Gather", "Pad", "PRelu", "Split", "Transpose"}


def can_stack(nodes: Iterable[Node], row: Value) -> bool:
    """Whether they read only `row`, each other and constants, in ways that `stacked` knows."""
    rows = {row}
    for node in nodes:
        given = [value for value in operands(node) if constant_of(value) is None]
        if node.domain or not rows.issuperset(given) or not all(map(_is_fixed, (*given, *node.outputs))):
            return False
        if node.op_type in _ON_ONE_TENSOR:
            fits = given == operands(node)[:1] and not (node.op_type == "Pad" and optional_operand(node, 3))
        else:
            fits = node.op_type in groups.ELEMENTWISE or (node.op_type == "Concat" and given == operands(node))
        if not (fits and given):
            return False
        rows.update(node.outputs)
    return True


def stacked(op: Builder, node: Node, inputs: list[Value | None]) -> Sequence[Value]:
    """Each input that is not a constant has gained a first axis, and so has each output."""
    kind, attrs = node.op_type, attributes(node)
    written: list[Any] = list(inputs)
    first = next(value for value in inputs if value and constant_of(value) is None)
    rank = len(dims_of(first)) - 1
    if kind in groups.RESHAPES:
        return [with_rows_of(op, first, dims_of(node.outputs[0]))]
    if kind in groups.ELEMENTWISE:
        for index, value in enumerate(inputs):
            if value and constant_of(value) is None:
                row = dims_of(value)[1:]
                written[index] = with_rows_of(op, value, (1,) * (len(dims_of(node.outputs[0])) - len(row)) + row)
    elif kind == "Transpose":
        attrs["perm"] = [0, *(axis + 1 for axis in attrs["perm"])]
    elif kind == "Pad":
        written[1] = np.pad(np.reshape(np.asarray(constant_of(inputs[1])), (2, -1)), [(0, 0), (1, 0)]).ravel()
    elif kind in _WITH_AXIS:
        attrs["axis"] = attrs.get("axis", 0) % rank + 1
    else:
        place = _AXES_OPERAND[kind]
        written += [None] * (place + 1 - len(written))
        if (axes := constant_of(written[place])) is None or not axes.size:
            count = dims_of(written[1])[0] if kind == "Slice" else 0 if attrs.get("noop_with_empty_axes") else rank
            axes = np.arange(int(count))
        written[place] = axes % max(rank, 1) + 1
        if not axes.size:
            return [first]
    types = [(dtype_of(value), (dims_of(first)[0], *dims_of(value))) for value in node.outputs]
    return op.emit(kind, written, attrs, types=types)


def with_rows_of(op: Builder, x: Value, shape: Sequence[int | str]) -> Value:
    if dims_of(x)[1:] == tuple(shape):
        return x
    return op.emit("Reshape", [x, [-1, *shape]], {"allowzero": 1}, types=[(dtype_of(x), (dims_of(x)[0], *shape))])[0]


def _is_fixed(value: Value) -> bool:
    return (shape := static_shape(value)) is not None and 0 not in shape
