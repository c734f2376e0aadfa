"""NVIDIA's own server and load generator, where they are installed. docs/serving.md lists the differences."""

import gzip
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.serve import models
from tests.serve.launch import JSON_LENGTH, Server, binary_request
from tests.serve.real_triton import RealTriton, write_python_model

CONFIG = """
max_batch_size: 8 dynamic_batching {}
input { name: "x" data_type: TYPE_FP32 dims: 2 }
output { name: "y" data_type: TYPE_FP32 dims: 2 label_filename: "labels" }
"""
MODEL = "/v2/models/plus"
PAIR = np.float32([[1, 2]])


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    if not shutil.which("tritonserver"):
        pytest.skip("tritonserver is not installed")
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    models.write_plus(ours, "plus", 1, config=CONFIG)
    write_python_model(theirs, "plus", CONFIG, 'lambda x: {"y": x + 1}')
    for repository in (ours, theirs):
        (repository / "plus/labels").write_text("first\nsecond\n")
    with (
        Server("--model-repository", ours, "--device=cpu", "--allow-client-shm") as graphkiln,
        RealTriton(theirs) as triton,
    ):
        yield graphkiln, triton


def form(value):
    """The keys of a body and the kinds of its values."""
    if isinstance(value, dict):
        return {key: form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [form(item) for item in value[:1]]
    return float if type(value) is int else type(value)


def request(outputs=None, **changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]} | changes
    return {"inputs": [tensor]} | ({"outputs": outputs} if outputs else {})


def infer(body, headers=None, model=MODEL):
    return "POST", f"{model}/infer", body, headers


BINARY, BINARY_HEADERS = binary_request({"x": PAIR})
SAME_ANSWER = {
    "json": infer(request()),
    "nested": infer(request(data=[[1, 2]]) | {"id": "a"}),
    "version": infer(request(), model=f"{MODEL}/versions/1"),
    "classes": infer(request([{"name": "y", "parameters": {"classification": 5}}])),
    "gzip": infer(gzip.compress(json.dumps(request()).encode()), {"Content-Encoding": "gzip"}),
    "binary": infer(BINARY, BINARY_HEADERS),
    "bytes alone": infer(PAIR.tobytes(), {JSON_LENGTH: "0"}),
    "parameters": infer(request() | {"parameters": {"priority": 1, "timeout": 10**7, "own": "a"}}),
}
SAME_FORM = {
    **{path: ("GET", path) for path in ("/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/stats", "/v2/other")},
    **{
        model + ending: ("GET", model + ending)
        for model in (MODEL, f"{MODEL}/versions/1", f"{MODEL}/versions/2", "/v2/models/absent")
        for ending in ("", "/ready", "/stats")
    },
    "config of none": ("GET", "/v2/models/absent/config"),
    "wrong method": ("GET", f"{MODEL}/infer"),
    "index": ("POST", "/v2/repository/index"),
    "load": ("POST", "/v2/repository/models/plus/load"),
    "unload": ("POST", "/v2/repository/models/plus/unload"),
    "regions": ("GET", "/v2/systemsharedmemory/status"),
    "no region": ("GET", "/v2/systemsharedmemory/region/a/status"),
    "unregister": ("POST", "/v2/systemsharedmemory/region/a/unregister"),
    "unregister cuda": ("POST", "/v2/cudasharedmemory/unregister"),
    "no model": infer(request(), model="/v2/models/absent"),
    "no version": infer(request(), model=f"{MODEL}/versions/2"),
    "name": infer(request(name="z")),
    "type": infer(request(datatype="INT32")),
    "shape": infer(request(shape=[1, 1, 2])),
    "no rows": infer(request(shape=[0, 2], data=[])),
    "many rows": infer(request(shape=[9, 2], data=[0] * 18)),
    "no inputs": infer({"inputs": []}),
    "twice": infer({"inputs": request()["inputs"] * 2}),
    "output": infer(request([{"name": "z"}])),
    "short": infer(BINARY[:-1], BINARY_HEADERS),
    "long": infer(BINARY + b"0", BINARY_HEADERS),
    "header": infer(BINARY, {JSON_LENGTH: "9999"}),
    "coding": infer(request(), {"Content-Encoding": "br"}),
}
TRITON_SAYS_500 = {
    "broken": infer(b"{"),
    "few values": infer(request(data=[1])),
    "a string": infer(request(data=[1, "2"])),
    "not gzip": infer(request(), {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("case", SAME_ANSWER)
def test_a_good_request_gets_the_same_reply(both, case):
    ours, theirs = (server.request(*SAME_ANSWER[case]) for server in both)
    assert ours == theirs and ours[0] == 200


@pytest.mark.parametrize("case", SAME_FORM)
def test_the_same_status_and_form(both, case):
    for server in both:
        server.request(*SAME_ANSWER["json"])
    ours, theirs = (server.request(*SAME_FORM[case]) for server in both)
    for stats in theirs[1].get("model_stats", []) if isinstance(theirs[1], dict) else []:
        stats["response_stats"] = {}
    assert (ours[0], form(ours[1])) == (theirs[0], form(theirs[1])), (ours, theirs)


@pytest.mark.parametrize("case", TRITON_SAYS_500)
def test_a_clients_mistake_is_a_400(both, case):
    ours, theirs = (server.request(*TRITON_SAYS_500[case]) for server in both)
    assert (ours[0], form(ours[1])) == (400, form(theirs[1])) and theirs[0] in (400, 500)


def test_the_same_config(both):
    ours, theirs = (server.get(f"{MODEL}/config")[1] for server in both)
    for key in ("name", "max_batch_size", "input", "output", "version_policy"):
        assert ours[key] == theirs[key]
    assert theirs.keys() - ours.keys() <= {"optimization"}


def test_the_same_reply_for_an_output_in_shared_memory(both):
    place = {"shared_memory_region": "out", "shared_memory_byte_size": 8}
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(8)
        for server in both:
            server.post("/v2/systemsharedmemory/region/out/register", {"key": Path(file.name).name, "byte_size": 8})
        ours, theirs = (server.request(*infer(request([{"name": "y", "parameters": place}]))) for server in both)
        assert ours == theirs and file.read() == (PAIR + 1).tobytes()
        for server in both:
            server.post("/v2/systemsharedmemory/unregister")


def tensor(**changes):
    return {"model_name": "plus", "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2]} | changes]}


RAW = {"raw_input_contents": [PAIR.tobytes()]}
CALLS = [
    ("ModelInfer", tensor() | RAW | {"id": "a"}),
    ("ModelInfer", tensor(contents={"fp32_contents": [1, 2]})),
    ("ModelInfer", tensor(contents={"fp32_contents": [1, 2]}) | RAW),
    ("ModelInfer", tensor(contents={"fp32_contents": [1]})),
    ("ModelInfer", tensor(shape=[1, 3]) | RAW),
    ("ModelInfer", tensor(name="z") | RAW),
    ("ModelInfer", tensor(datatype="INT32") | RAW),
    ("ModelInfer", tensor() | RAW | {"model_name": "absent"}),
    ("ModelInfer", tensor() | RAW | {"model_version": "2"}),
    ("ModelInfer", tensor() | RAW | {"model_version": "two"}),
    ("ModelInfer", tensor() | RAW | {"outputs": [{"name": "y", "parameters": {"classification": {"int64_param": 1}}}]}),
    *[
        (method, {"name": name})
        for method in ("ModelReady", "ModelMetadata", "ModelStatistics")
        for name in ("plus", "a")
    ],
    *[(method, {}) for method in ("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex")],
    ("RepositoryModelLoad", {"model_name": "plus"}),
    ("SystemSharedMemoryStatus", {"name": "a"}),
]


@pytest.mark.parametrize(("method", "fields"), CALLS)
def test_the_same_over_grpc(both, method, fields):
    def call(server):
        with grpc.insecure_channel(server.grpc) as channel:
            stub = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
            try:
                reply = MessageToDict(stub(getattr(service_pb2, f"{method}Request")(**fields)))
            except grpc.RpcError as error:
                return error.code()
        for stats in reply.get("modelStats", []):
            stats.pop("responseStats", None)
        return reply if method == "ModelInfer" else form(reply)

    ours, theirs = map(call, both)
    assert ours == theirs


@pytest.mark.skipif(not shutil.which("perf_analyzer"), reason="perf_analyzer is not installed")
@pytest.mark.parametrize(
    "flags", ["-i http", "-i grpc", "-i grpc --streaming --async", "-i http --shared-memory system"]
)
def test_perf_analyzer(server, flags):
    address = server.grpc if "grpc" in flags else server.http
    command = f"perf_analyzer -m shapes_tf1 -u {address} -b 2 --concurrency-range 4 --request-count 100 {flags}"
    ended = subprocess.run(command.split(), capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0 and "Request count: 100" in ended.stdout, ended.stdout + ended.stderr
