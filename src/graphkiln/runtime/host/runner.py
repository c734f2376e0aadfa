"""Run a segment of host ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.ir.host import HOST_OPS, call, computes, runs
from graphkiln.ir.values import attributes, constant_of, dtype_of, operands, origin

__all__ = ["HOST_OPS", "HostRunner", "computes", "runs"]


class HostRunner:
    def __init__(self, graph: Graph) -> None:
        self._inputs, self._outputs = tuple(graph.inputs), tuple(graph.outputs)
        self._steps = [(node, _function_of(node), [dtype_of(value) for value in node.outputs]) for node in graph]
        constants = ((value, constant_of(value)) for node in graph for value in operands(node))
        self._constants = {value: _read_only(array) for value, array in constants if array is not None}

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values: dict[Value, np.ndarray] = self._constants | dict(
            zip(self._inputs, map(_read_only, arrays), strict=True)
        )
        for node, function, dtypes in self._steps:
            try:
                results = call(function, [value and values[value] for value in node.inputs], dtypes)
            except InputError as error:
                raise type(error)(f"Node {origin(node)!r} fails: {error}.") from error.__cause__
            values.update(zip(node.outputs, results, strict=True))
        # What cannot be written is a view of an input, a constant or a string, and the caller gets its own.
        return [array if array.flags.writeable else array.copy() for array in map(values.__getitem__, self._outputs)]


def _read_only(array: np.ndarray) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _function_of(node: Node) -> Callable[..., Any]:
    if not node.domain and node.op_type == "Identity":  # ends the segment
        return lambda array: array
    if node.op_type not in HOST_OPS:
        raise UnsupportedError(f"This graphkiln has no op {node.op_type!r}, which node {origin(node)!r} needs.")
    try:
        return HOST_OPS[node.op_type].bound([constant_of(value) for value in node.inputs], attributes(node))
    except (InputError, ModelError) as error:
        kind = type(error) if isinstance(error, ModelError) else ModelError
        raise kind(f"Node {origin(node)!r} cannot run: {error}.") from None
