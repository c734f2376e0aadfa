"""Runs NVIDIA's own server beside ours. `tritonserver` must be on the PATH, and find its Python backend."""

import contextlib
import socket

from tests.serve.launch import Server

PYTHON_MODEL = """
import numpy as np
import triton_python_backend_utils as backend
{setup}

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(**{{each.name(): each.as_numpy() for each in request.inputs()}}) for request in requests]

    def answer(self, **inputs):
        return backend.InferenceResponse([backend.Tensor(*item) for item in ({function})(**inputs).items()])
"""


def write_python_model(repository, name, config, function, setup=""):
    """`function` is the text of one from inputs, by keyword, to outputs by name."""
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    (repository / name / "1/model.py").write_text(PYTHON_MODEL.format(setup=setup, function=function))


class RealTriton(Server):
    def __init__(self, repository, *arguments):
        with contextlib.ExitStack() as stack:
            free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
        ports = dict(zip(("http", "grpc", "metrics"), free, strict=True))
        flags = [
            flag for name, port in ports.items() for flag in (f"--{name}-port={port}", f"--{name}-address=127.0.0.1")
        ]
        self.http, self.grpc, self.metrics = (f"127.0.0.1:{port}" for port in free)
        self._start(["tritonserver", f"--model-repository={repository}", *flags, *arguments], "Started Metrics", 300)
