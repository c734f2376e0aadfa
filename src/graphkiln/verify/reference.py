"""What an engine is compared with: TensorFlow, or else the model as it was lowered, in FP32 on the CPU."""

import importlib.util
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from graphkiln.errors import InputError
from graphkiln.formats.source import Source
from graphkiln.samples import Arrays
from graphkiln.tfgraph import InferenceGraph, Ref
from graphkiln.tfgraph.endpoints import default_signature, described
from graphkiln.verify.subject import Subject
from graphkiln.verify.tensorflow import Job, TensorFlow, TensorFlowError

REFERENCES = ("auto", "tensorflow", "graph")

_GRAPH = "the unrewritten FP32 graph"
_SHARED = "which shares graphkiln's lowering of each op"


class Reference:
    def __init__(self, subject: Subject, name: str = _GRAPH) -> None:
        self.subject, self.name = subject, name
        self.caveat = ""
        self._tensorflow: TensorFlow | None = None
        self._outputs: Mapping[str, str] = {}
        self._is_required = False

    def use_tensorflow(self, source: Source, graph: InferenceGraph, signature: str | None, choice: str) -> None:
        """Where it is installed and can run the model."""
        self._is_required = choice == "tensorflow"
        if choice == "graph":
            self.caveat = f"The reference is {_GRAPH}, {_SHARED}."
        elif not importlib.util.find_spec("tensorflow"):
            self._fall_back("TensorFlow is not installed")
        elif source.kind == "checkpoint":
            self._fall_back("TensorFlow would run a checkpoint's graph as in training")
        elif self.subject.is_stateful:
            self._fall_back("TensorFlow would change the model's state with each call")
        else:
            job, self._outputs = _job(source, graph, signature)
            try:
                self._tensorflow = TensorFlow(job)
                self.name = f"TensorFlow {self._tensorflow.ask('version')}"
            except TensorFlowError as error:
                self._fall_back(f"TensorFlow cannot load the model ({error})")

    def run(self, inputs: Arrays) -> Arrays:
        return self.timed(inputs)[0]

    def timed(self, inputs: Arrays) -> tuple[Arrays, float]:
        if self._tensorflow:
            try:
                return self._tensorflow.ask("run", inputs, self._outputs)
            except TensorFlowError as error:
                self.subject.run(inputs)  # if this fails too, the inputs are at fault
                self._fall_back(f"TensorFlow cannot run the model ({error})")
        started = time.perf_counter()
        return self.subject.run(inputs), time.perf_counter() - started

    def tensors(self, inputs: Arrays, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Those that TensorFlow will give. It gives none from within a function."""
        with suppress(TensorFlowError):
            if self._tensorflow:
                known = self._tensorflow.ask("known", names)
                return self._tensorflow.ask("run", inputs, dict(zip(known, known, strict=True)))[0]
        return {}

    def close(self) -> None:
        if self._tensorflow:
            self._tensorflow.close()
        self._tensorflow = None

    def _fall_back(self, reason: str) -> None:
        self.close()
        if self._is_required:
            raise InputError(f"{reason}, so it cannot be the reference.")
        self.name = _GRAPH
        self.caveat = f"{reason}, so the reference is {_GRAPH}, {_SHARED}."


def _job(source: Source, graph: InferenceGraph, signature: str | None) -> tuple[Job, dict[str, str]]:
    """What TensorFlow loads, and the tensor for each output."""
    meta_graph = source.meta_graph
    signature = signature or default_signature(meta_graph)
    offered = described(meta_graph.signature_def[signature].outputs) if signature else {}
    inputs = {key: tensor_name(end.ref) for key, end in graph.inputs.items()}
    outputs = {key: tensor_name(offered[key].ref if key in offered else Ref.parse(key)) for key in graph.outputs}
    content = meta_graph.graph_def.SerializeToString() if source.kind == "graphdef" else source.path.parent
    return Job(content, list(meta_graph.meta_info_def.tags), inputs), outputs


def tensor_name(ref: Ref) -> str:
    return f"{ref.node}:{ref.port}"
