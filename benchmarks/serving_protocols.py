"""The server's own time for a request in each protocol, with models that give their inputs back.

    python -m benchmarks.serving_protocols

Requests are encoded beforehand and replies are checked once, so the client adds little.
Options go to `graphkiln serve`.
"""

import base64
import json
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np

from benchmarks.serving_models import INFER, grpc_request, infer_over_grpc, json_request, read_json_reply
from graphkiln.formats.tensors import decode_tensor
from graphkiln.serve.files.models_config import serving
from graphkiln.serve.tfserving.tensors import encode_tensor
from tests.serve import models
from tests.serve.launch import Client, Server, binary_request

PREDICT = "/tensorflow.serving.PredictionService/Predict"
SECONDS = 0.3

random = np.random.default_rng(0)
LOADS = {
    "4 floats": {"a": random.random((1, 4), np.float32)},
    "A 224x224x3 picture": {"a": random.random((1, 224, 224, 3), np.float32)},
    "32x128 ids, twice": {name: random.integers(0, 30_000, (32, 128)) for name in "ab"},
    "1,000 rows of 8 features": {name: random.random((1000, 1), np.float32) for name in "abcdefgh"},
    "10,000 words": {"a": np.array([[b"word %d" % number] for number in range(10_000)], object)},
    "8 files of 100 kB": {"a": np.array([[base64.b64encode(random.bytes(75_000))] for _ in range(8)], object)},
}


def as_text(inputs):
    return {name: array.astype(str) if array.dtype == object else array for name, array in inputs.items()}


def triton_binary(client, channel, model, inputs):
    body, headers = binary_request(inputs)
    return lambda: client.post(f"/v2/models/{model}/infer", body, headers), client.send(model, body, headers)


def triton_json(client, channel, model, inputs):
    path, body = f"/v2/models/{model}/infer", json_request(inputs, flat=True)
    return lambda: client.post(path, body), read_json_reply(json.loads(client.post(path, body)[0]))


def triton_grpc(client, channel, model, inputs):
    call, body = channel.unary_unary(INFER), grpc_request(model, inputs)
    return lambda: call(body), infer_over_grpc(channel, body)


def rest_columns(client, channel, model, inputs):
    path = f"/v1/models/{model}:predict"
    body = json.dumps({"inputs": {name: array.tolist() for name, array in as_text(inputs).items()}}).encode()
    got = json.loads(client.post(path, body)[0])["outputs"]
    return lambda: client.post(path, body), got if len(inputs) > 1 else {"a_out": got}


def rest_rows(client, channel, model, inputs):
    path, columns = f"/v1/models/{model}:predict", (array.tolist() for array in as_text(inputs).values())
    body = json.dumps({"instances": [dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)]})
    rows = json.loads(client.post(path, body := body.encode())[0])["predictions"]
    got = {name: [row[name] for row in rows] for name in rows[0]} if len(inputs) > 1 else {"a_out": rows}
    return lambda: client.post(path, body), got


def predict_grpc(client, channel, model, inputs):
    request = serving.PredictRequest(model_spec={"name": model})
    for name, array in inputs.items():
        encode_tensor(array, request.inputs[name], as_content=True)
    call, body = channel.unary_unary(PREDICT), request.SerializeToString()
    got = serving.PredictResponse.FromString(call(body)).outputs
    return lambda: call(body), {name: decode_tensor(tensor) for name, tensor in got.items()}


PROTOCOLS = {
    "Triton binary": triton_binary,
    "Triton JSON": triton_json,
    "Triton gRPC": triton_grpc,
    "REST columns": rest_columns,
    "REST rows": rest_rows,
    "Predict gRPC": predict_grpc,
}


def median_ms(send, got, inputs):
    for name, array in as_text(inputs).items():
        np.testing.assert_array_equal(np.array(got[f"{name}_out"]).astype(array.dtype), array)
    times = []
    while sum(times) < SECONDS:
        started = time.perf_counter()
        send()
        times.append(time.perf_counter() - started)
    return np.median(times) * 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        for number, inputs in enumerate(LOADS.values()):
            specs = {n: ("string" if a.dtype == object else a.dtype, [None, *a.shape[1:]]) for n, a in inputs.items()}
            echo = lambda tf, **given: {f"{name}_out": tensor for name, tensor in given.items()}  # noqa: E731
            models.write_graph(Path(folder), f"m{number}", specs, echo, "max_batch_size: 10000")
        with (
            Server("--model-repository", folder, "--device=cpu", *sys.argv[1:]) as server,
            Client(server.http) as client,
            grpc.insecure_channel(server.grpc) as channel,
        ):
            print(f"| In and out, ms | {' | '.join(PROTOCOLS)} |")
            for number, (title, inputs) in enumerate(LOADS.items()):
                prepared = (each(client, channel, f"m{number}", inputs) for each in PROTOCOLS.values())
                print(f"| {title} | {' | '.join(f'{median_ms(*each, inputs):.2f}' for each in prepared)} |", flush=True)


if __name__ == "__main__":
    main()
