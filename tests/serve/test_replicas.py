"""Engines in replicas, on a real Ray that the server starts. That is slow, so one server meets all of its fates."""

import ipaddress
import json
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc

from graphkiln.cli import app
from graphkiln.errors import GraphkilnError
from graphkiln.serve.replicas.cluster import shares
from graphkiln.serve.settings import Settings
from tests.serve import manual, models
from tests.serve.conftest import Stubs
from tests.serve.launch import FREE_PORTS, Client, Server, binary_request, wait_for
from tests.support.paths import EXAMPLES, ROOT

TOKEN = {"Authorization": "Bearer sesame"}
METADATA = [("authorization", "Bearer sesame")]
EAGER = ("upscale_delay_s=0", "look_back_period_s=1", "metrics_interval_s=0.25", "target_ongoing_requests=2")

# In each Python process of Ray's, this refuses and notes any look-up or connection that is not for loopback.
GUARD = """
import os, sys
def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        address = arguments[0] if "get" in event else arguments[1]
        host = address[0] if isinstance(address, tuple) else address if "get" in event else None
        if host not in (None, "127.0.0.1", "::1", "localhost"):
            with open(os.path.join(os.path.dirname(__file__), "outside"), "a") as notes:
                print(sys.argv[0], event, host, file=notes)
            raise OSError("not loopback")
sys.addaudithook(guard)
open(os.path.join(os.path.dirname(__file__), f"guarded-{os.getpid()}"), "w").close()
"""


def family(server):
    return [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children(recursive=True)]


def replicas(server):
    found = []
    for process in family(server):
        with suppress(psutil.NoSuchProcess):
            found += [process] * "".join(process.cmdline()).startswith("ray::ServeReplica")
    return found


def running(server):
    return int(server.log.rpartition("Replicas running: ")[2].partition(".")[0])


def ask(client, model, x):
    body, headers = binary_request({"x": x})
    return client.send(model, body, headers | TOKEN)["y"]


@contextmanager
def load(server, clients, check):
    """Each client calls `check` again and again. No call may fail."""
    done, answered = threading.Event(), []

    def work():
        with Client(server.http) as client:
            while not done.is_set():
                check(client, float(next(numbers)))
                answered.append(True)

    numbers = count()
    with ThreadPoolExecutor(clients) as threads:
        futures = [threads.submit(work) for _ in range(clients)]

        def more(least):
            least += len(answered)
            wait_for(lambda: len(answered) > least or any(future.done() for future in futures))

        try:
            more(clients)
            yield
            more(clients)
        finally:
            done.set()
            for future in futures:
                future.result()


def check_plus(client, number):
    """Version N adds N."""
    x = np.full((1, 2), number, np.float32)
    np.testing.assert_array_equal(ask(client, "plus", x), x + client.version)
    time.sleep(0.1)


def every_protocol_answers(server, pictures):
    def check(answer):
        np.testing.assert_allclose(answer, pictures["probabilities"], atol=1e-6)

    given = pictures["picture"]
    reply = server.post("/v2/models/shapes_tf1/infer", (EXAMPLES / "request.json").read_bytes(), TOKEN)[1]
    assert reply["outputs"][0]["data"][0].endswith(":3:triangle")
    check(server.post("/v1/models/shapes_tf1:predict", {"instances": given.tolist()}, TOKEN)[1]["predictions"])
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        tensor = tritonclient.grpc.InferInput("picture", given.shape, "FP32").set_data_from_numpy(given)
        check(client.infer("shapes_tf1", [tensor], headers=dict(METADATA)).as_numpy("probabilities"))
    with grpc.insecure_channel(server.grpc) as channel:
        stubs = Stubs(channel)
        inputs = {"picture": stubs.tf.make_tensor_proto(given)}
        request = stubs.apis.predict_pb2.PredictRequest(model_spec={"name": "shapes_tf1"}, inputs=inputs)
        check(stubs.tf.make_ndarray(stubs.prediction.Predict(request, metadata=METADATA).outputs["probabilities"]))
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            stubs.prediction.Predict(request)


def the_defaults_are_safe(server):
    path = "/v1/models/plus:predict"
    assert server.post(path, {"instances": [[0, 0]]})[0] == 401
    assert server.post(path, json.dumps({"instances": [[0, 0]] * 2000}), TOKEN)[0] == 413
    assert server.post(path, {"instances": [[0, 0, 0]]}, TOKEN)[0] == 400
    for process in family(server):
        with suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard/dashboard.py") for word in process.cmdline())
            for connection in process.net_connections():
                assert ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback, process
    [control] = [process for process in family(server) if process.name() == "gcs_server"]
    assert control.environ()["RAY_AUTH_MODE"] == "token"


def refusal(server, model):
    rows = server.post("/v2/repository/index", None, TOKEN)[1]
    return next((row.get("reason") for row in rows if row["name"] == model), None)


def test_the_life_of_a_fleet(tmp_path, monkeypatch, pictures):
    repository, staged = tmp_path / "repository", tmp_path / "staged"
    models.write_plus(repository, "plus", 1)
    models.write_slow(repository, "slow")
    models.write_plus(staged, "plus", 2, version=2)
    models.write_counter(staged / "counter/1")
    (tmp_path / "token").write_text("sesame")
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    monkeypatch.chdir(ROOT)
    arguments = [
        *manual.arguments("graphkiln serve", "--replicas"),
        *("--model-repository", repository, "--model-control-mode=poll", "--repository-poll-secs=0.5"),
        *("--token-file", tmp_path / "token", "--max-request-bytes=10000", "--device=cpu"),
        *(f"--autoscaling={setting}" for setting in EAGER),
    ]
    with (
        tempfile.TemporaryDirectory() as short_path,  # for Ray's sockets
        Server(*arguments, environment={"PYTHONPATH": tmp_path, "RAY_TMPDIR": short_path}, patience=240) as server,
    ):
        assert len(replicas(server)) == running(server) == 2
        assert all((tmp_path / f"guarded-{each.pid}").exists() for each in (server.process, *replicas(server)))
        every_protocol_answers(server, pictures)
        the_defaults_are_safe(server)

        (staged / "counter").rename(repository / "counter")
        assert "replicas cannot share" in wait_for(lambda: refusal(server, "counter"))

        with load(server, 3, check_plus):
            (staged / "plus/2").rename(repository / "plus/2")
            wait_for(lambda: "Unloading model 'plus' version 1" in server.log)
            shutil.rmtree(repository / "plus/1")
            shutil.rmtree(repository / "plus/2")  # A replica that starts later must not need the files.
            survivor, victim = replicas(server)[:2]
            counts = server.log.count("Replicas running")
            victim.kill()
            wait_for(lambda: server.log.count("Replicas running") >= counts + 2 and running(server) >= 2, 180)

        def check_slow(client, number):
            np.testing.assert_array_equal(ask(client, "slow", np.float32([[number]])), [[number]])

        with load(server, 8, check_slow):
            wait_for(lambda: time.sleep(0.3) or len(replicas(server)) == 3, 180)
        wait_for(lambda: running(server) == 3, 180)

        with load(server, 3, check_plus):
            survivor.kill()  # From here on, only replicas that never saw the files answer.
        assert "Traceback" not in server.log
        processes = family(server)[1:]
    assert server.process.returncode == 0
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes))
    assert not (tmp_path / "outside").exists(), (tmp_path / "outside").read_text()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--replicas 0", "must be 1 or more"),
        ("--replicas 4..2", "a range such as"),
        ("--gpu-share 0.5", "--gpu-share needs --replicas"),
        ("--replicas 2 --autoscaling upscale_delay_s=1", "needs a range"),
        ("--replicas 2 --op-library ops.so", "--op-library cannot"),
        ("--replicas 2", r"needs Ray Serve\. Add it with: .*pip install .*ray\[serve\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(monkeypatch, line, words):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("graphkiln.serve.process.start_logging", lambda settings: None)
    with pytest.raises(GraphkilnError, match=words):
        app(["serve", "model", *FREE_PORTS, *line.split()], standalone_mode=False)


@pytest.mark.parametrize(
    ("machine", "fields", "outcome"),
    [
        ({"CPU": 8, "GPU": 2}, {"replicas": (2, 2)}, 1),
        ({"CPU": 8, "GPU": 2}, {"replicas": (2, 8), "gpu_share": 0.25}, 0.25),
        ({"CPU": 8, "GPU": 2}, {"replicas": (2, 8), "load_options": {"device": "cpu"}}, 0),
        ({"CPU": 8}, {"replicas": (2, 8)}, 0),
        ({"CPU": 1}, {"replicas": (2, 8), "load_options": {"device": "cuda"}, "ray_address": "auto"}, 1),
        ({"CPU": 8, "GPU": 2}, {"replicas": (2, 3), "gpu_share": 0.6}, "room for 2.*--gpu-share"),
        ({"CPU": 2}, {"replicas": (3, 3)}, "room for 2.*--cpu-share"),
        ({"CPU": 2}, {"replicas": (1, 1), "load_options": {"device": "cuda"}}, "finds no GPU"),
    ],
)
def test_what_a_replica_reserves(machine, fields, outcome):
    if isinstance(outcome, str):
        with pytest.raises(GraphkilnError, match=outcome):
            shares(Settings(**fields), machine)
    else:
        assert shares(Settings(**fields), machine) == {"num_cpus": 1, "num_gpus": outcome}
