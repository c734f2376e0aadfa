"""Real TensorFlow, on the model's own files.

It runs in a process of its own, unless the caller has imported it already: it does not share a process well with
the GPU engine's libraries, and may crash on an old model.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


class TensorFlowError(Exception):
    """TensorFlow cannot load or run the model."""


@dataclass(frozen=True)
class Job:
    graph: bytes | Path
    """A GraphDef, or the folder of a SavedModel."""
    tags: Sequence[str]
    inputs: Mapping[str, str]
    """The tensor for each key."""


class _Session:
    def __init__(self, job: Job) -> None:
        import tensorflow.compat.v1 as tf

        self._inputs, self._version = job.inputs, tf.__version__
        config = tf.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        self._session = tf.Session(graph=tf.Graph(), config=config)
        with self._session.graph.as_default():
            if isinstance(job.graph, Path):
                tf.saved_model.loader.load(self._session, list(job.tags), str(job.graph), clear_devices=True)
                return
            graph_def = tf.GraphDef.FromString(job.graph)
            for node in graph_def.node:
                node.device = ""
            tf.import_graph_def(graph_def, name="")

    def version(self) -> str:
        return self._version

    def known(self, tensors: Sequence[str]) -> list[str]:
        graph = self._session.graph
        offered = {tensor.name for op in graph.get_operations() if graph.is_fetchable(op) for tensor in op.outputs}
        return [name for name in tensors if name in offered]

    def run(self, inputs: Arrays, tensors: Mapping[str, str]) -> tuple[Arrays, float]:
        """The answers, and the seconds that they took."""
        feeds = {self._inputs[name]: array for name, array in inputs.items()}
        started = time.perf_counter()
        answers = self._session.run(dict(tensors), feeds)
        seconds = time.perf_counter() - started
        return {
            name: np.array(each, object if isinstance(each, bytes) else None) for name, each in answers.items()
        }, seconds

    def close(self) -> None:
        self._session.close()


class _Responder:
    def __init__(self) -> None:
        self._session: _Session | None = None

    def __call__(self, request: tuple[str, tuple[Any, ...]]) -> Any:
        method, arguments = request
        try:
            if method == "open":
                self._session = _Session(*arguments)
                return None
            return getattr(self._session, method)(*arguments)
        except Exception as error:  # TensorFlow raises every kind
            lines = [line for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
            return TensorFlowError(f"{type(error).__name__}: {lines[0][:200].rstrip('.') if lines else ''}")


class TensorFlow:
    def __init__(self, job: Job) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._respond: Callable[[Any], Any] = _Responder()
        if "tensorflow" not in sys.modules:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
            self._respond = self._through_pipes
        try:
            self.ask("open", job)
        except BaseException:
            self.close()
            raise

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the session."""
        if isinstance(answer := self._respond((method, arguments)), TensorFlowError):
            raise answer
        return answer

    def close(self) -> None:
        if self._process is None:
            self._respond(("close", ()))
            return
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()

    def _through_pipes(self, request: Any) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            return TensorFlowError("it crashed")


def serve() -> None:
    replies, respond = os.fdopen(os.dup(1), "wb"), _Responder()
    os.dup2(2, 1)  # what TensorFlow prints must not mix with them
    with suppress(EOFError):
        while True:
            pickle.dump(respond(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    from graphkiln.verify import tensorflow  # so that what is pickled has this module's real name

    tensorflow.serve()
