"""Run a segment of host ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import Graph, Node

from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.ir.host import HOST_OPS, call
from graphkiln.ir.values import attributes, constant_of, dtype_of, operands, origin
from graphkiln.runtime.wiring import Wiring


class HostRunner:
    def __init__(self, graph: Graph) -> None:
        nodes = [node for node in graph if node.domain]  # the others only copy the outputs
        results = [operands(node)[0] for node in graph if not node.domain]
        wiring = Wiring(graph.inputs, [(node.inputs, node.outputs) for node in nodes], results)
        self._constants = [None if array is None else _read_only(array) for array in wiring.constants]
        self._results = wiring.results
        self._steps = [
            (node, _function_of(node), places, list(map(dtype_of, node.outputs)))
            for node, places in zip(nodes, wiring.operands, strict=True)
        ]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values: list[Any] = [*self._constants, *map(_read_only, arrays)]
        for node, function, places, dtypes in self._steps:
            try:
                values += call(function, [values[place] for place in places], dtypes)
            except InputError as error:
                raise type(error)(f"Node {origin(node)!r} fails: {error}.") from error.__cause__
        # What cannot be written is a view of an input, a constant or a string, and the caller gets its own.
        return [array if array.flags.writeable else array.copy() for array in map(values.__getitem__, self._results)]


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
