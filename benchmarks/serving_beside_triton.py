"""graphkiln and NVIDIA's Triton (Python backend) on the CPU, under the same load from h2load, in alternating rounds.

    python -m benchmarks.serving_beside_triton
    python -m benchmarks.serving_beside_triton --saved-model MODEL --engine ENGINE

With no options the model does next to nothing, so that the servers are what is timed. With them, Triton runs MODEL in
TensorFlow and graphkiln runs ENGINE, one row a request; benchmarks.precision_trained makes such a pair. It needs
`tritonserver` and `h2load` on the PATH. Other options go to `graphkiln serve`.
"""

import argparse
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import psutil

import graphkiln
from benchmarks.serving_models import (
    INFER,
    check_answers,
    grpc_request,
    infer_over_grpc,
    json_request,
    read_json_reply,
    statistics,
)
from graphkiln.samples.probes import random_inputs
from graphkiln.serve.datatypes import config_type
from tests.serve import models
from tests.serve.launch import Client, Server, binary_request
from tests.serve.real_triton import RealTriton, write_python_model

SCHEDULING = "max_batch_size: 8 instance_group { kind: KIND_CPU count: 2 }\n"
TRIVIAL = {"tiny": (1, 4), "large": (2, 299, 299, 3), "image": (1, 224, 224, 3)}


@dataclass
class Load:
    title: str
    model: str
    protocol: str
    inputs: dict
    wanted: tuple[dict, dict]
    """From graphkiln, and from Triton."""
    requests: int

    def encoded(self):
        if self.protocol == "http":
            return binary_request(self.inputs)
        if self.protocol.endswith("json"):
            return json_request(self.inputs, flat=self.protocol == "flat json"), {}
        return grpc_request(self.model, self.inputs), {"content-type": "application/grpc", "te": "trailers"}

    def check(self, server, wanted):
        body, headers = self.encoded()
        if self.protocol == "http":
            with Client(server.http) as client:
                got = client.send(self.model, body, headers)
        elif self.protocol.endswith("json"):
            got = read_json_reply(server.post(f"/v2/models/{self.model}/infer", body)[1])
        else:
            with grpc.insecure_channel(server.grpc) as channel:
                got = infer_over_grpc(channel, body)
        check_answers(got, wanted, "fp32")

    def command(self, server, folder, clients):
        body, headers = self.encoded()
        is_grpc = self.protocol == "grpc"
        (folder / "body").write_bytes(struct.pack(">BI", 0, len(body)) + body if is_grpc else body)
        url = f"http://{server.grpc}{INFER}" if is_grpc else f"http://{server.http}/v2/models/{self.model}/infer"
        flags = [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]
        flags += [] if is_grpc else ["--h1"]
        return ["h2load", f"-n{self.requests}", f"-c{clients}", "-d", folder / "body", *flags, url]


def successes(server, model):
    return statistics(server, model)["inference_stats"]["success"]["count"]


def cpu_seconds(server):
    process = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


def measure(server, load, command):
    """Requests a second, and the server's CPU milliseconds for each."""
    answered, spent = successes(server, load.model), cpu_seconds(server)
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spent = cpu_seconds(server) - spent
    # A refusal over gRPC is still an HTTP 200. Triton counts a success just after it has replied.
    assert successes(server, load.model) - answered >= load.requests - 16, report
    return float(re.search(r"([\d.]+) req/s", report)[1]), spent / load.requests * 1000


def trivial_loads(ours, theirs, batching):
    loads, spread = {}, np.arange(601, dtype=np.float32)
    for name, shape in TRIVIAL.items():
        config = SCHEDULING + f'input {{ name: "x" data_type: TYPE_FP32 dims: {list(shape[1:])} }}'
        config += ' output { name: "y" data_type: TYPE_FP32 dims: 601 }' + " dynamic_batching {}" * batching

        def corner(tf, x):
            return {"y": tf.reshape(x[(slice(None), *[slice(1)] * (len(x.shape) - 1))], [-1, 1]) + spread}

        models.write_graph(ours, name, {"x": ("float32", [None, *shape[1:]])}, corner, config)
        function = 'lambda x: {"y": x.reshape(len(x), -1)[:, :1] + SPREAD}'
        write_python_model(theirs, name, config, function, "SPREAD = np.arange(601, dtype=np.float32)")
        x = np.random.default_rng(0).random(shape, np.float32)
        loads[name] = {"x": x}, ({"y": x.reshape(len(x), -1)[:, :1] + spread},) * 2
    return [
        Load("HTTP, 16 bytes", "tiny", "http", *loads["tiny"], 10_000),
        Load("HTTP, 2 MB", "large", "http", *loads["large"], 300),
        Load("gRPC, 16 bytes", "tiny", "grpc", *loads["tiny"], 10_000),
        Load("gRPC, 2 MB", "large", "grpc", *loads["large"], 300),
        Load("HTTP, JSON of 224x224x3, flat", "image", "flat json", *loads["image"], 96),
        Load("HTTP, JSON of 224x224x3, nested", "image", "json", *loads["image"], 96),
    ]


def model_loads(ours, theirs, saved_model, engine):
    (ours / "model/1").mkdir(parents=True)
    (ours / "model/1/model.engine").symlink_to(engine.resolve())
    built, exact = (graphkiln.load(path, device="cpu") for path in (engine, saved_model))
    inputs = random_inputs(built.inputs, {})
    wanted = built.run(inputs), exact.run(inputs)
    config = "max_batch_size: 8 instance_group { kind: KIND_CPU count: 1 }\n"
    for role, arrays in (("input", inputs), ("output", wanted[1])):
        for name, array in arrays.items():
            config += (
                f'{role} {{ name: "{name}" data_type: {config_type(array.dtype)} dims: {list(array.shape[1:])} }}\n'
            )
    setup = f"import tensorflow as tf\nMODEL = tf.saved_model.load({str(saved_model.resolve())!r})"
    call = 'MODEL.signatures["serving_default"](**{name: tf.constant(array) for name, array in given.items()})'
    function = f"lambda **given: {{name: tensor.numpy() for name, tensor in {call}.items()}}"
    write_python_model(theirs, "model", config, function, setup)
    return [Load(f"HTTP, {engine.name} in {built.precision}", "model", "http", inputs, wanted, 48)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--saved-model", type=Path)
    parser.add_argument("--engine", type=Path)
    parser.add_argument("--triton-batching", action="store_true", help="add dynamic_batching to the trivial models")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="part of a load's title")
    options, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        repositories = folder / "ours", folder / "theirs"
        if options.engine:
            loads = model_loads(*repositories, options.saved_model, options.engine)
        else:
            loads = trivial_loads(*repositories, options.triton_batching)
        with (
            Server("--model-repository", repositories[0], "--device=cpu", *passed_on) as ours,
            RealTriton(repositories[1]) as theirs,
        ):
            print("| Load | Clients | Requests/s: ours, Triton | Ratio (range) | CPU ms a request: ours, Triton |")
            for load in (load for load in loads if options.only in load.title):
                for clients in (1, 16):
                    print(compare(load, clients, (ours, theirs), folder, options.rounds), flush=True)


def compare(load, clients, servers, folder, rounds):
    commands = [load.command(server, folder, clients) for server in servers]
    figures = np.zeros((rounds, 2, 2))  # round, server, figure
    for server, wanted in zip(servers, load.wanted, strict=True):
        load.check(server, wanted)
    for turn in range(rounds):
        for side in (0, 1) if turn % 2 else (1, 0):
            figures[turn, side] = measure(servers[side], load, commands[side])
    (rate, cpu), (their_rate, their_cpu) = np.median(figures, axis=0)
    low, ratio, high = np.percentile(figures[:, 0, 0] / figures[:, 1, 0], [0, 50, 100])
    cells = f"{rate:,.0f}, {their_rate:,.0f} | {ratio:.2f} ({low:.2f} to {high:.2f}) | {cpu:.3f}, {their_cpu:.3f}"
    return f"| {load.title} | {clients} | {cells} |"


if __name__ == "__main__":
    main()
