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
        ends = [node for node in graph if not node.domain]  # which only copy the outputs
        self._inputs, self._outputs = tuple(graph.inputs), [operands(end)[0] for end in ends]
        self._steps = [
            (node, _function_of(node), tuple(node.inputs), tuple(node.outputs), list(map(dtype_of, node.outputs)))
            for node in graph
            if node.domain
        ]
        constants = ((value, constant_of(value)) for node in graph for value in operands(node))
        self._constants = {value: _read_only(array) for value, array in constants if array is not None}

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values: dict[Value, np.ndarray] = self._constants | dict(
            zip(self._inputs, map(_read_only, arrays), strict=True)
        )
        for node, function, inputs, outputs, dtypes in self._steps:
            try:
                results = call(function, list(map(values.get, inputs)), dtypes)  # type: ignore[arg-type]
            except InputError as error:
                raise type(error)(f"Node {origin(node)!r} fails: {error}.") from error.__cause__
            values.update(zip(outputs, results, strict=True))
        # What cannot be written is a view of an input, a constant or a string, and the caller gets its own.
        return [array if array.flags.writeable else array.copy() for array in map(values.__getitem__, self._outputs)]


def _read_only(array: np.ndarray) -> np.ndarray:
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view


def _function_of(node: Node) -> Callable[..., Any]:
    if node.op_type not in HOST_OPS:
        raise UnsupportedError(f"This graphkiln has no op {node.op_type!r}, which node {origin(node)!r} needs.")
    try:
        return HOST_OPS[node.op_type].bound([constant_of(value) for value in node.inputs], attributes(node))
    except (InputError, ModelError) as error:
        kind = type(error) if isinstance(error, ModelError) else ModelError
        raise kind(f"Node {origin(node)!r} cannot run: {error}.") from None
