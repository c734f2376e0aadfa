"""Run a segment in an ONNX Runtime session."""

import re
from collections.abc import Sequence

import numpy as np
import onnxruntime
from onnx_ir import Graph

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir import sessions
from graphkiln.ir.serialize import to_proto
from graphkiln.ir.values import origin
from graphkiln.runtime.cpu.kernel_gaps import runnable


class CpuRunner:
    def __init__(self, graph: Graph) -> None:
        graph = runnable(graph)
        self._origins = {node.name: origin(node) for node in graph.all_nodes()}
        proto, weights = to_proto(graph)
        options = sessions.quiet_options()
        # Between calls, the cores belong to whoever reads the next request.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # The session copies these as it opens.
        values = [
            onnxruntime.OrtValue.ortvalue_from_numpy(np.require(each, requirements="CA")) for each in weights.values()
        ]
        options.add_external_initializers(list(weights), values)
        try:
            self._session = sessions.open_session(proto, options)
        except sessions.FAILURES as error:
            raise UnsupportedError(f"The CPU engine cannot run this model. {self._explained(error)}") from None

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return sessions.run(self._session, arrays)
        except sessions.FAILURES as error:
            raise InputError(self._explained(error)) from None

    def _explained(self, error: Exception) -> str:
        """ONNX Runtime's message, with TensorFlow's name for the node and without its own source locations."""
        text = str(error)
        node = next(filter(None, map(self._origins.get, re.findall(r"\bnode\d+", text))), None)
        reason = re.split(r"Status Message: |was false\. | : ", text)[-1]
        reason = re.sub(r"^\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", reason).strip().rstrip(".")
        return f"Node {node!r} fails: {reason}." if node else f"{reason}."
