"""Layers that read the same tensor become one wider layer: Inception's projections, and query, key and value."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.ir import Builder
from graphkiln.ir.builder import remove_unused
from graphkiln.ir.values import attributes, constant_of, dtype_of, new_constant, operands, origin
from graphkiln.rewrite.driver import only_use
from graphkiln.runtime.cuda.fusion.fuser import ELEMENTWISE
from graphkiln.runtime.cuda.geometry import fixed_shape

_WHOLE_VECTORS = 8  # elements; a part that is no multiple of this would spoil the next one's alignment
_SCALARS_ONLY = ("Clip", "DequantizeLinear", "QuantizeLinear")


def merge_siblings(graph: Graph) -> None:
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph:
        if node.op_type in ("Conv", "MatMul") and (weights := constant_of(node.inputs[1])) is not None:
            is_plain = attributes(node).get("group", 1) == 1 if node.op_type == "Conv" else weights.ndim == 2
            if (
                is_plain
                and not _takes_a_residual_in_8_bits(node)
                and fixed_shape(node.outputs[0])[_axis(node)] % _WHOLE_VECTORS == 0
            ):
                families[node.inputs[0], _form(node), weights.shape[2:], weights.dtype].append(node)
    op, join = Builder(graph, may_grow=True), functools.cache(_joined_weights)  # a loop's rounds share their weights
    for layers in families.values():
        if len(layers) > 1:
            op.before, op.origin = layers[0], origin(layers[0])
            parts = (operands(layer)[1] for layer in layers)
            _merge(op, layers, join(int(layers[0].op_type == "MatMul"), *parts))
    remove_unused(graph)


def _takes_a_residual_in_8_bits(layer: Node) -> bool:
    """Merged, it would come before the residual, and would have to store its float32 sums until then."""
    value = layer.outputs[0]
    while dtype_of(operands(layer)[1]).itemsize == 1 and only_use(value):
        node = value.consumers()[0]
        if node.op_type not in ("Add", "Mul"):
            break
        if all(constant_of(each) is None for each in operands(node)):
            return True
        value = node.outputs[0]
    return False


def _axis(layer: Node) -> int:
    """That of its channels, counted from the end."""
    return 1 - len(fixed_shape(layer.outputs[0])) if layer.op_type == "Conv" else -1


def _form(node: Node) -> Hashable:
    return node.op_type, repr(attributes(node)), len(node.inputs)


def _joined_weights(axis: int, *weights: Value) -> Value:
    return new_constant(np.concatenate([np.asarray(constant_of(each)) for each in weights], axis))


def _merge(op: Builder, layers: Sequence[Node], weights: Value) -> None:
    first, axis, parts = layers[0], _axis(layers[0]), [layer.outputs[0] for layer in layers]
    widths = [fixed_shape(part)[axis] for part in parts]
    shape = list(fixed_shape(parts[0]))
    shape[axis] = sum(widths)
    [whole] = op.emit(
        first.op_type, [first.inputs[0], weights], attributes(first), types=[(dtype_of(parts[0]), tuple(shape))]
    )
    # As long as they go on alike, as with a bias and an activation, they go on as one.
    while True:
        nodes = [part.consumers()[0] if only_use(part) else None for part in parts]
        if all(nodes) and (joined := _joined(op, list(filter(None, nodes)), parts, whole, axis)):
            whole, parts = joined, [node.outputs[0] for node in filter(None, nodes)]
        elif partly := _joined_in_part(op, nodes, parts, whole, axis):
            whole, parts = partly
        else:
            break
    types = [(dtype_of(part), fixed_shape(part)) for part in parts]
    for old, new in zip(parts, op.emit("Split", [whole, widths], {"axis": axis}, types=types), strict=True):
        old.replace_all_uses_with(new)


def _joined_in_part(
    op: Builder, nodes: list[Node | None], parts: list[Value], whole: Value, axis: int
) -> tuple[Value, list[Value]] | None:
    """A bias or a ReLU that only some of the parts have. For the others it adds zero, or has no floor."""
    if dtype_of(whole).itemsize == 1 or dtype_of(whole).kind in "iu":  # These have no infinity.
        return None
    for op_type, joined_type, neutral in (("Add", "Add", 0), ("Relu", "Max", -np.inf)):
        columns, results = [], []
        for node, part in zip(nodes, parts, strict=True):
            array = None
            if node and node.op_type == op_type and fixed_shape(node.outputs[0]) == fixed_shape(part):
                array = constant_of(node.inputs[1]) if op_type == "Add" else np.array(0)
            is_joined = array is not None and _is_per_column(array, axis)
            column = np.asarray(array if is_joined else neutral, dtype_of(whole)).reshape(-1)
            columns.append(np.broadcast_to(column, fixed_shape(part)[axis]))
            results.append(node.outputs[0] if node and is_joined else part)
        if results != parts:
            operand = np.concatenate(columns).reshape(-1, *[1] * (-1 - axis))
            return op.emit(joined_type, [whole, operand])[0], results
    return None


def _is_per_column(array: np.ndarray, axis: int) -> bool:
    return array.size == (*[1] * -axis, *array.shape)[axis]


def _joined(op: Builder, nodes: list[Node], parts: list[Value], whole: Value, axis: int) -> Value | None:
    first, shapes = nodes[0], [fixed_shape(node.outputs[0]) for node in nodes]
    if len({(_form(node), node.inputs.index(part)) for node, part in zip(nodes, parts, strict=True)}) > 1:
        return None
    if first.op_type == "Reshape" and axis == -1:
        keeps_columns = all(
            shape == (*shapes[0][:-1], fixed_shape(part)[-1]) for shape, part in zip(shapes, parts, strict=True)
        )
        return op.reshape(whole, [*shapes[0][:-1], -1]) if keeps_columns else None
    if first.op_type not in ELEMENTWISE - {"Identity"} or shapes != list(map(fixed_shape, parts)):
        return None
    if any(len(operands(node)) < len(node.inputs) for node in nodes):
        return None
    inputs: list[Value | np.ndarray] = []
    for values in zip(*map(operands, nodes), strict=True):
        arrays = [array for value in values if (array := constant_of(value)) is not None]
        if list(values) == parts:
            inputs.append(whole)
        elif len(arrays) < len(values):
            return None
        elif all(array.ndim == 0 and array == arrays[0] for array in arrays):
            inputs.append(arrays[0])
        elif first.op_type not in _SCALARS_ONLY and all(_is_per_column(array, axis) for array in arrays):
            columns = (np.broadcast_to(a.reshape(-1), shape[axis]) for a, shape in zip(arrays, shapes, strict=True))
            inputs.append(np.concatenate(list(columns)).reshape(-1, *[1] * (-1 - axis)))
        else:
            return None
    return op.emit(first.op_type, inputs, attributes(first))[0]
