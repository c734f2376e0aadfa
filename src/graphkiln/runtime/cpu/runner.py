"""Run a segment in an ONNX Runtime session."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx_ir import DataType, Graph, Value

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir import sessions
from graphkiln.ir.bodies import standardize
from graphkiln.ir.faults import fault_in
from graphkiln.ir.serialize import to_proto
from graphkiln.ir.strings import Numbering
from graphkiln.ir.values import operands, origin
from graphkiln.runtime.cores import usable_cores
from graphkiln.runtime.cpu.integers import session_settings, with_integer_kernels
from graphkiln.runtime.cpu.kernel_gaps import runnable
from graphkiln.runtime.cpu.slow_kernels import with_fast_kernels
from graphkiln.runtime.cpu.weights import lend, move_filters_into_bodies

# To add two tensors in its blocked layout, ONNX Runtime may reshape them, and cannot work out the -1 for an empty one.
_EMPTY_IN_BLOCKS = re.compile(r"Name:'Reshape.*Input shape:\{0,")


class CpuRunner:
    def __init__(
        self, graph: Graph, trace: Path | None = None, *, threads: int = 0, blocked_layout: bool = True
    ) -> None:
        """With no number of `threads`, it takes one for each core."""
        self._graph, self._threads, self._is_blocked = graph, threads, blocked_layout
        graph = with_integer_kernels(with_fast_kernels(runnable(graph)))
        self._origins = {node.name: origin(node) for node in graph.all_nodes()}
        # A node that ONNX Runtime has rewritten is named after its output.
        self._origins |= {value.name: origin(node) for node in graph.all_nodes() for value in node.outputs}
        proto, weights = to_proto(graph)
        standardize(proto.graph)
        self._numbering = Numbering() if _has_strings(graph) else None
        self._string_outputs = [index for index, value in enumerate(graph.outputs) if _is_string(value)]
        if self._numbering:
            self._numbering.convert(proto.graph)
        move_filters_into_bodies(graph, proto.graph, weights)
        self._lent = lend(graph, proto.graph, weights)
        options = sessions.quiet_options()
        options.intra_op_num_threads = threads or usable_cores()  # left to itself, it would also pin each to a core
        # Between calls, the cores belong to whoever reads the next request.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for key, value in session_settings(graph).items():
            options.add_session_config_entry(key, value)
        options.enable_profiling, options.profile_file_prefix = trace is not None, str(trace)
        # The session copies these as it opens.
        values = [sessions.to_value(each) for each in weights.values()]
        options.add_external_initializers(list(weights), values)
        try:
            self._session = sessions.open_session(proto, options, blocked_layout=blocked_layout)
        except sessions.FAILURES as error:
            raise UnsupportedError(f"The CPU engine cannot run this model. {self._explained(error)}") from None
        self._call = sessions.caller(self._session)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        numbering = self._numbering and self._numbering.extension()
        fed = [numbering.numbers(each) if each.dtype.hasobject else each for each in arrays] if numbering else arrays
        try:
            results = self._call([*fed, *self._lent])
        except sessions.FAILURES as error:
            if self._is_blocked and _EMPTY_IN_BLOCKS.search(str(error)):
                return self._without_blocks(arrays)
            raise InputError(self._explained(error)) from None
        if numbering:
            for index in self._string_outputs:
                results[index] = numbering.strings(results[index])
        return results

    def end_trace(self) -> Path:
        return Path(self._session.end_profiling())

    def origin_in(self, text: str) -> str | None:
        """The TensorFlow node that ONNX Runtime speaks of."""
        return next(filter(None, map(self._origins.get, re.findall(r"\b(?:node|v)\d+", text)[::-1])), None)

    @cached_property
    def _without_blocks(self) -> "CpuRunner":
        return CpuRunner(self._graph, threads=self._threads, blocked_layout=False)

    def _explained(self, error: Exception) -> str:
        """ONNX Runtime's message, with TensorFlow's name for the node and without its own source locations."""
        text = str(error)
        node = self.origin_in(text)
        reason = re.split(r"Status Message: |was false\. | : ", text)[-1]
        reason = re.sub(r"^\S+\.(cc|h):\d+ (\w+ (?=[A-Z])|.*?\)( const)?( \[with .*?\])? |\w+ )", "", reason)
        reason = fault_in(text) or reason.strip().rstrip(".") or "its inputs do not fit the op"
        return f"Node {node!r} fails: {reason}." if node else f"{reason}."


def _is_string(value: Value) -> bool:
    return value.dtype == DataType.STRING


def _has_strings(graph: Graph) -> bool:
    used = (value for node in graph.all_nodes() for value in (*operands(node), *node.outputs))
    return any(map(_is_string, graph.inputs)) or any(map(_is_string, used))
