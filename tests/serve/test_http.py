"""KServe over HTTP as it is written by hand: JSON tensors, odd framing, limits and metrics."""

import gzip
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serve.launch import JSON_LENGTH, Client, RefusedError, binary_request
from tests.support.answers import assert_same
from tests.support.paths import EXAMPLES

SAME = "/v2/models/same/infer"
LIMIT = 8 << 20


def tensor(data, shape=(1, 2), **fields):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": data} | fields]}


def test_the_example_request(server):
    status, reply = server.post("/v2/models/shapes_tf1/infer", (EXAMPLES / "request.json").read_bytes())
    assert status == 200 and reply["outputs"][0]["data"][0].endswith(":3:triangle")


def test_json_keeps_every_digit_and_the_special_values(server):
    values = [555557.5, 0.1, 1e-45, 3.4028235e38, float("nan"), float("-inf")]
    for given in (values[:4], values):
        status, reply = server.post(SAME, tensor([given], [1, len(given)]) | {"id": "é"})
        assert (status, reply["id"], reply["model_version"]) == (200, "é", "1")
        np.testing.assert_array_equal(np.float32(reply["outputs"][0]["data"]), np.float32(given))


@pytest.mark.parametrize("width", [5000, 25_000])
def test_a_large_json_tensor(server, width):
    array = np.random.default_rng(0).standard_normal((4, width), np.float32)
    reply = server.post(SAME, tensor(array.tolist(), array.shape))[1]
    np.testing.assert_array_equal(np.float32(reply["outputs"][0]["data"]), array.ravel())


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"", {}, 400, "not valid JSON"),
        (b"[]", {}, 400, "must be a JSON object"),
        (b"[" * 100_000, {}, 400, "nested more than 64 deep"),
        ({}, {}, 400, "'inputs' is missing"),
        ({"inputs": [7]}, {}, 400, "Expected an object as an input"),
        (tensor([1]), {}, 400, "has 1 values, which do not fill its shape [1, 2]"),
        (tensor([1, None]), {}, 400, "holds null"),
        (tensor([1, 2], [1, -2]), {}, 400, "shape of input 'x'"),
        (tensor([], [0, 2**62, 2**62]), {}, 400, "do not fill its shape"),
        (tensor([1, 2], datatype="FLOAT"), {}, 400, "must be one of BOOL"),
        (tensor([1, 2], name="\ud800"), {}, 400, "Unknown input"),
        (tensor(None, parameters={"binary_data_size": 8}), {}, 400, "0 bytes are left"),
        (tensor([1, 2]), {JSON_LENGTH: "9999"}, 400, "the body has only"),
        (tensor([1, 2]), {JSON_LENGTH: "-1"}, 400, "must be a number of bytes"),
        (tensor([1, 2]), {"Content-Encoding": "br"}, 501, "gzip or deflate"),
        (tensor([1, 2]), {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(bytes(LIMIT + 1)), {"Content-Encoding": "gzip"}, 413, "decompressed body is larger"),
        (b"", {"Content-Length": str(LIMIT + 1)}, 413, "--max-request-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(server, body, headers, status, words):
    got, reply = server.post(SAME, body, headers)
    assert got == status and words in reply["error"], reply


def test_requests_with_the_same_json_each_get_their_own_answer_or_refusal(server):
    with Client(server.http) as client:
        for step in range(3):
            a, b = np.float32([[1, 2, 3]]) + step, np.float32([[7, 5, 3]]) * step
            body, headers = binary_request({"b": b, "a": a})
            assert_same(client.send("add", body, headers)["gap"], a - b)
            for wrong, words in ((body + b"1234", "ends in 4 bytes"), (body[:-4], "8 bytes are left")):
                with pytest.raises(RefusedError, match=words):
                    client.send("add", wrong, headers)
            assert_same(
                client.infer("reshaped", {"x": np.full((2, 4), step, "f")})["y"], np.full((2, 1), 4 * step, "f")
            )
            assert client.infer("same", {"x": np.zeros((1, 0), "f")})["y"].shape == (1, 0)
            named = client.infer("namer", {"x": np.float32([[0.5, step]])})
            assert named["name"].item() == (b"right" if step else b"left")
            kept = client.infer("positive", {"x": a - 2})["y"]
            assert kept.ravel().tolist() == list(range(1, step + 2))


def test_unknown_paths_and_methods(server):
    assert server.get("/v3")[0] == 404
    assert server.get(SAME)[0] == 405
    assert server.get("/v2/models/absent/ready") == (400, {"error": "Model version not ready"})
    assert server.get("/v2/models/absent/stats")[0] == 400


def test_a_chunked_body_and_a_body_of_bytes_alone(server):
    text = json.dumps(tensor([1, 2])).encode()
    assert server.post(SAME, iter([text[:9], text[9:]]))[1]["outputs"][0]["data"] == [1, 2]
    assert server.post(SAME, iter([bytes(LIMIT), b"0"]))[0] == 413
    values = np.float32([1, 2, 3]).tobytes()
    assert server.post(SAME, values, {JSON_LENGTH: "0"})[1].endswith(values)


def test_curl_is_told_to_continue(server):
    body = json.dumps(tensor([1, 2])).encode()
    host, port = server.http.split(":")
    with socket.create_connection((host, port), timeout=30) as connection:
        connection.sendall(
            f"POST {SAME} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("opening", "status", "connection"),
    [
        (b"GET /v2 HTTP/1.0", b"200", b"close"),
        (b"GET /v2 HTTP/1.0\r\nConnection: keep-alive", b"200", b"keep-alive"),
        (b"GET /v2 HTTP/1.1\r\nConnection: close", b"200", b"close"),
        (b"HEAD /v2 HTTP/1.1", b"405", None),
    ],
)
def test_a_connection_stays_open_as_the_client_asks(server, opening, status, connection):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as client, client.makefile("rb") as reader:
        client.sendall(opening + b"\r\nHost: x\r\n\r\n")
        assert reader.readline().split()[1] == status
        headers = dict(line.strip().split(b": ") for line in iter(reader.readline, b"\r\n"))
        assert headers.get(b"Connection") == connection
        if not opening.startswith(b"HEAD"):
            assert json.loads(reader.read(int(headers[b"Content-Length"])))["name"]
        if connection != b"close":
            client.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n")
        assert reader.readline() == (b"" if connection == b"close" else b"HTTP/1.1 200 OK\r\n")


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [("identity", None), ("br, GZIP;q=0.5", "gzip"), ("gzip; q=0, deflate", "deflate"), ("gzip;q=0.000", None)],
)
def test_a_reply_is_compressed_only_in_a_coding_that_is_accepted(server, accepted, coding):
    with Client(server.http) as client:
        client.connection.request("POST", SAME, json.dumps(tensor([[1, 2]])), {"Accept-Encoding": accepted})
        reply = client.connection.getresponse()
        assert reply.getheader("Content-Encoding") == coding
        content = {None: bytes, "gzip": gzip.decompress, "deflate": zlib.decompress}[coding](reply.read())
        assert json.loads(content)["outputs"][0]["data"] == [1, 2]


def test_a_larger_batch_after_a_smaller_is_right_in_every_row(server, pictures):
    for rows in (slice(8), slice(3, 5), slice(None, None, -1)):
        answer = server.infer("shapes_tf1", {"picture": pictures["picture"][rows]})
        assert_same(answer["probabilities"], pictures["probabilities"][rows])


def test_requests_sent_together_get_the_answers_that_they_get_alone(server):
    """Differing lengths, differing scalars, a model that mixes its rows, and a bad neighbour."""

    def ask(seed):
        random = np.random.default_rng(seed)
        with Client(server.http) as client:
            for _ in range(10):
                x = random.random((random.integers(1, 4), random.choice([3, 18, 6000])), np.float32)
                scale = np.float32([seed])
                assert_same(client.infer("mean", {"x": x})["y"], x.mean(1, keepdims=True))
                assert_same(client.infer("centred", {"x": x})["y"], x - x.mean(0))
                assert_same(client.infer("scaled", {"x": x, "scale": scale})["y"], x * scale)
                assert_same(client.infer("add", {"a": x, "b": x})["sum"], x + x)
                with pytest.raises(RefusedError, match="400"):
                    client.infer("add", {"a": x, "b": x[:, :2]})

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(ask, range(16)))
    [centred] = server.get("/v2/models/centred/stats")[1]["model_stats"]
    assert centred["execution_count"] == centred["inference_stats"]["success"]["count"] == 160


def test_metrics_under_all_three_sets_of_names(server):
    def read(path):
        families = text_string_to_metric_families(server.get(path)[1].decode())
        samples = (sample for family in families for sample in family.samples if "shapes_tf2" in sample.labels.values())
        return {(each.name, *each.labels.values()): each.value for each in samples}

    before = read("/metrics")
    assert server.post("/v2/models/shapes_tf2/infer", *binary_request({"picture": np.zeros((3, 8, 8), "f")}))[0] == 200
    grown = {key: value - before.get(key, 0) for key, value in read("/monitoring/prometheus/metrics").items()}

    def growth(name, *labels):
        return sum(value for key, value in grown.items() if key[0] == name and set(labels) <= set(key))

    assert (growth("nv_inference_request_success"), growth("nv_inference_count")) == (1, 3)
    assert growth(":tensorflow:serving:request_count", "OK") == growth(":tensorflow:serving:request_latency_count") == 1
    for stage in ("receive", "parse", "queue", "run", "reply"):
        assert growth("graphkiln_stage_seconds_sum", stage) > 0
    assert 0 < growth("graphkiln_step_seconds_total", "1 cpu") <= growth("graphkiln_stage_seconds_sum", "run")
    total = growth("graphkiln_stage_seconds_sum") * 1e6
    assert total == pytest.approx(growth("nv_inference_request_duration_us"), abs=2)
