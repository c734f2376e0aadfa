"""Runs a real server in a process of its own, and talks to it with nothing but the standard library."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from graphkiln.serve.datatypes import DATATYPES, DTYPES, pack, unpack

JSON_LENGTH = "Inference-Header-Content-Length"
FREE_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")
GRAPHKILN = (sys.executable, "-m", "graphkiln.cli")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


class Server:
    def __init__(
        self, *arguments, ports=FREE_PORTS, command=GRAPHKILN, environment=(), until="Ready.|Started", patience=120
    ):
        self._start([*command, "serve", *ports, *map(str, arguments)], until, patience, environment)
        addresses = dict(re.findall(r"(HTTP|gRPC|metrics) on (\S+:\d+)", self.log))
        self.http, self.grpc, self.metrics = (addresses.get(name) for name in ("HTTP", "gRPC", "metrics"))

    def _start(self, words, until, patience, environment=()):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | dict(environment))
        try:
            wait_for(lambda: re.search(until, self.log) or self.process.poll() is not None, patience)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def request(self, method, path, body=None, headers=None):
        """The status, and the body: parsed if it is JSON."""
        connection = http.client.HTTPConnection(self.http, timeout=60)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict | list) else body, headers or {})
            reply = connection.getresponse()
            content = reply.read()
        finally:
            connection.close()
        is_json = content.startswith((b"{", b"[")) and not reply.getheader(JSON_LENGTH)
        return reply.status, json.loads(content) if is_json else content

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def infer(self, model, inputs):
        with Client(self.http) as client:
            return client.infer(model, inputs)


class RefusedError(Exception):
    def __init__(self, status, body):
        super().__init__(status, body)
        self.status, self.message = status, json.loads(body)["error"]


def binary_request(inputs, **parameters):
    """The body and the headers of a KServe request, for binary outputs."""
    blocks = [pack(array) for array in inputs.values()]
    entries = [
        {"name": name, "datatype": DATATYPES[a.dtype], "shape": a.shape, "parameters": {"binary_data_size": len(block)}}
        for (name, a), block in zip(inputs.items(), blocks, strict=True)
    ]
    text = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True, **parameters}}).encode()
    return b"".join([text, *blocks]), {JSON_LENGTH: str(len(text))}


class Client:
    """One kept connection."""

    def __init__(self, address):
        self.connection = http.client.HTTPConnection(address, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def post(self, path, body, headers=None):
        self.connection.request("POST", path, body, headers or {})
        reply = self.connection.getresponse()
        content = reply.read()
        if reply.status != 200:
            raise RefusedError(reply.status, content)
        return content, int(reply.getheader(JSON_LENGTH, len(content)))

    def infer(self, model, inputs, **parameters):
        return self.send(model, *binary_request(inputs, **parameters))

    def send(self, model, body, headers):
        content, start = self.post(f"/v2/models/{model}/infer", body, headers)
        document = json.loads(content[:start])
        self.version = int(document["model_version"])
        outputs: dict[str, np.ndarray] = {}
        for entry in document["outputs"]:
            end = start + entry["parameters"]["binary_data_size"]
            name, shape = entry["name"], entry["shape"]
            outputs[name] = unpack(name, memoryview(content)[start:end], DTYPES[entry["datatype"]], shape).reshape(
                shape
            )
            start = end
        return outputs
