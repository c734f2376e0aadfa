"""Run a segment of host ops.

A host op is a function from arrays to an array or a tuple of them, with the node's attributes as keywords. It raises
`InputError` for data that it cannot take. Its name and attributes are saved in engines, so they never change.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx_ir import Graph, Node, Value

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir.values import attributes, constant_of, dtype_of, operands, origin

HOST_OPS: dict[str, Callable[..., Any]] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def runs(op_type: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        assert op_type not in HOST_OPS, f"{op_type} is defined twice"
        HOST_OPS[op_type] = function
        return function

    return register


class HostRunner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps = [(node, _function_of(node), attributes(node)) for node in graph]
        constants = ((value, constant_of(value)) for node in graph for value in operands(node))
        self._constants = {value: array for value, array in constants if array is not None}

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values: dict[Value, np.ndarray] = self._constants | dict(zip(self._graph.inputs, arrays, strict=True))
        for node, function, attrs in self._steps:
            try:
                results = function(*(value and values[value] for value in node.inputs), **attrs)
            except InputError as error:
                raise InputError(f"Node {origin(node)!r} fails: {error}.") from None
            for value, array in zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True):
                values[value] = np.asarray(array, dtype_of(value))
        return [values[value] for value in self._graph.outputs]


def _function_of(node: Node) -> Callable[..., Any]:
    if not node.domain and node.op_type == "Identity":  # ends the segment
        return lambda array: array
    if node.op_type not in HOST_OPS:
        raise UnsupportedError(f"This graphkiln has no op {node.op_type!r}, which node {origin(node)!r} needs.")
    return HOST_OPS[node.op_type]
