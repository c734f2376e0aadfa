"""Starting, changing models while serving, guarding, and stopping."""

import http.client
import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.serve import models
from tests.serve.launch import FREE_PORTS, GRAPHKILN, Client, RefusedError, Server, binary_request, wait_for
from tests.support.paths import EXAMPLES

ZEROS = {"x": np.zeros((1, 2), np.float32)}
POLLING = ("--model-control-mode=poll", "--repository-poll-secs=0.05", "--device=cpu")


def offset(server, model="plus"):
    return server.infer(model, ZEROS)["y"][0, 0]


def index(server):
    return {(row["name"], row.get("version")): row for row in server.post("/v2/repository/index")[1]}


def patched(code):
    """The command, with `code` run first."""
    return sys.executable, "-c", f"from graphkiln.engine import Engine\n{code}\nfrom graphkiln.cli import main\nmain()"


def test_versions_change_under_load_and_a_broken_one_changes_nothing(tmp_path):
    repository, done = tmp_path / "repository", threading.Event()
    models.write_plus(repository, "plus", 1)
    staged = {version: models.write_plus(tmp_path, "staged", version, version).read_bytes() for version in (2, 3)}

    def ask_until_done():
        with Client(server.http) as client:
            while not done.is_set():
                assert client.infer("plus", ZEROS)["y"][0, 0] == client.version

    with Server("--model-repository", repository, *POLLING, "--workers=1") as server, ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(ask_until_done) for _ in range(2)]
        try:
            (second := repository / "plus/2/model.graphdef").parent.mkdir()
            second.write_bytes(staged[2][:-20])
            reason = wait_for(lambda: index(server).get(("plus", "2"), {}).get("reason"))
            assert "truncated" in reason and offset(server) == 1 and server.get("/v2/health/ready")[0] == 200
            newest = server.get("/v1/models/plus")[1]["model_version_status"][0]
            assert (newest["state"], newest["status"]["error_message"]) == ("END", reason)

            second.write_bytes(staged[2])
            wait_for(lambda: index(server)["plus", "1"]["state"] == "UNAVAILABLE")
            assert offset(server) == 2

            (repository / "plus/config.pbtxt").write_text("max_batch_size: many")
            assert "Cannot parse" in wait_for(lambda: index(server)["plus", "2"].get("reason")) and offset(server) == 2
            (repository / "plus/config.pbtxt").write_text("max_batch_size: 5")
            wait_for(lambda: server.get("/v2/models/plus/config")[1]["max_batch_size"] == 5)
        finally:
            done.set()
        for client in clients:
            client.result()

        models.write_plus(repository, "newcomer", 7)
        wait_for(lambda: server.get("/v2/models/newcomer/ready")[0] == 200)
        shutil.rmtree(repository / "plus")
        wait_for(lambda: list(index(server)) == [("newcomer", "1")])

        [worker] = psutil.Process(server.process.pid).children()
        worker.kill()
        wait_for(lambda: "Starting another" in server.log and accepts(server.http))
        assert offset(server, "newcomer") == 7


def test_a_new_graph_is_not_served_with_the_old_weights(tmp_path):
    def write(folder, factor, weight):
        def signatures(tf):
            x = tf.placeholder("float32", [None, 2], "x")
            y = x + factor * tf.Variable(weight)
            return {"serving_default": tf.saved_model.predict_signature_def({"x": x}, {"y": y})}

        models.write_saved_model(folder, signatures)

    write(served := tmp_path / "repository/plus/1", 1.0, 2.0)
    write(new := tmp_path / "new", 10.0, 3.0)
    with Server("--model-repository", tmp_path / "repository", *POLLING, "--cache-dir", tmp_path / "cache") as server:
        shutil.copy(new / "saved_model.pb", served)
        wait_for(lambda: index(server)["plus", "1"].get("reason") or offset(server) != 2)
        assert offset(server) == 2 and "variables.index has not" in index(server)["plus", "1"]["reason"]
        shutil.copytree(new / "variables", served / "variables", copy_function=shutil.copy, dirs_exist_ok=True)
        wait_for(lambda: offset(server) != 2)
        assert offset(server) == 30

        (served.parent / "config.pbtxt").write_text("max_batch_size: 5")
        wait_for(lambda: server.log.count("Serving model") == 3)
        assert server.log.count("Building") == 2  # The last came from the cache.


COUNT_ENGINES = """
import signal, weakref
signal.signal(signal.SIGUSR1, lambda *_: print("Engines:", len(engines), flush=True))
engines, real_init = weakref.WeakSet(), Engine.__init__
Engine.__init__ = lambda self, *arguments: engines.add(self) or real_init(self, *arguments)
"""


def test_a_replaced_version_leaves_no_engine_and_no_thread(tmp_path):
    repository = tmp_path / "repository"
    model = models.write_plus(repository, "plus", 1)
    arguments = ["--model-repository", repository, "--model-control-mode=explicit", "--load-model=plus", "--device=cpu"]
    with Server(*arguments, command=patched(COUNT_ENGINES)) as server:
        threads = []
        for version in range(2, 12):
            shutil.copytree(model.parent, repository / f"plus/{version}")
            assert server.post("/v2/repository/models/plus/load")[0] == 200 and offset(server) == 1
            threads.append(psutil.Process(server.process.pid).num_threads())
        server.process.send_signal(signal.SIGUSR1)
        assert wait_for(lambda: re.search(r"Engines: (\d+)\n", server.log))[1] == "1"
        assert threads[-1] < threads[0] + 9


def accepts(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def test_clients_load_and_unload_in_explicit_mode_but_only_from_the_repository(model_files, tmp_path):
    repository = shutil.copytree(model_files / "repository", tmp_path / "repository")
    models.write_plus(tmp_path, "outside", 9)
    arguments = ["--model-repository", repository, "--model-control-mode=explicit", "--load-model=same", "--device=cpu"]
    with Server(*arguments) as server, tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        assert index(server)["plus", None] == {"name": "plus"} and client.is_server_ready()
        client.load_model("flow")
        assert server.infer("flow", {"first": ZEROS["x"]})["last"].tolist() == [[1, 1]]
        client.load_model("plus", config=json.dumps({"max_batch_size": 3, "version_policy": {"all": {}}}))
        with pytest.raises(InferenceServerException, match="outside"):
            client.load_model(
                "plus", config=json.dumps({"default_model_filename": "../../../outside/1/model.graphdef"})
            )
        assert server.get("/v2/models/plus/config")[1]["max_batch_size"] == 3
        for name in ("../outside", str(tmp_path / "outside")):
            with pytest.raises(InferenceServerException, match="not in the model repository"):
                client.load_model(name)

        assert server.post("/v2/repository/models/flow/unload", {"parameters": {"unload_dependents": True}}) == (
            200,
            b"",
        )
        assert index(server)["plus", "2"] == {
            "name": "plus",
            "version": "2",
            "state": "UNAVAILABLE",
            "reason": "unloaded",
        }
        assert [row["name"] for row in server.post("/v2/repository/index", {"ready": True})[1]] == ["same"]
        status, reply = server.post("/v2/systemsharedmemory/region/a/register", {"key": "/a", "byte_size": 1})
        assert status == 400 and "--allow-client-shm" in reply["error"]


def test_tensorflow_servings_list_is_polled_and_can_be_replaced(model_files, tmp_path):
    from tensorflow_serving.apis import model_management_pb2 as management
    from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub

    base, listed = tmp_path / "served/half", tmp_path / "served/models.config"
    base.mkdir(parents=True)
    template = 'model_config_list {{ config {{ name: "half" base_path: "{}" {} }} }}'
    listed.write_text(template.format(base, ""))
    polls = ["--version-poll-secs=0.05", "--model-config-poll-secs=0.05", "--model-control-mode=explicit"]

    def predict(path):
        return server.post(f"/v1/models/{path}:predict", {"inputs": [[0]]})[1].get("outputs")

    def replace_list(path):
        with grpc.insecure_channel(server.grpc) as channel:
            config = {"model_config_list": {"config": [{"name": "renamed", "base_path": str(path)}]}}
            return ModelServiceStub(channel).HandleReloadConfigRequest(management.ReloadConfigRequest(config=config))

    with Server("--model-config-file", listed, *polls, "--device=cpu") as server:
        assert server.get("/v2/health/ready")[0] == 400
        shutil.copytree(model_files / "half", base, dirs_exist_ok=True)
        wait_for(lambda: predict("half") == [[3]])
        listed.write_text(
            template.format(base, 'model_version_policy { all {} } version_labels { key: "old" value: 2 }')
        )
        wait_for(lambda: predict("half/labels/old") == [[2]])
        with pytest.raises(grpc.RpcError, match="outside the folders"):
            replace_list(base / "../../elsewhere")
        assert replace_list(base).status.error_code == 0
        assert (predict("renamed"), predict("half")) == ([[3]], None)


HOLD = """
import pathlib, time
real_run = Engine.run
def run(self, inputs):
    time.sleep(0.001)  # or it would be found quick, and run without a queue
    while inputs["x"].any() and not pathlib.Path({0!r}).exists():
        time.sleep(0.01)
    return real_run(self, inputs)
Engine.run = run
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_full_queue_a_client_that_leaves_and_a_drain(tmp_path, workers):
    config = (
        "max_batch_size: 1 instance_group { count: 1 } dynamic_batching { default_queue_policy { max_queue_size: 2 } }"
    )
    models.write_plus(tmp_path / "repository", "plus", 1, config=config)
    body, headers = binary_request({"x": np.ones((1, 2), np.float32)})

    def begin(sent=None):
        connection = http.client.HTTPConnection(server.http, timeout=30)
        connection.request("POST", "/v2/models/plus/infer", body[:sent], headers | {"Content-Length": str(len(body))})
        return connection

    def await_waiting(count):
        line = f'nv_inference_pending_request_count{{model="plus",version="1"}} {count}.0'
        wait_for(lambda: line in server.get("/metrics")[1].decode())

    arguments = ["--model-repository", tmp_path / "repository", f"--workers={workers}", "--device=cpu"]
    with Server(*arguments, command=patched(HOLD.format(str(tmp_path / "go")))) as server:
        first, second = begin(), begin()
        await_waiting(1)
        leaving = begin()
        await_waiting(2)
        with pytest.raises(RefusedError, match=r"503.*maximum queue size"):
            server.infer("plus", ZEROS)
        leaving.close()
        half_sent = begin(sent=10)
        await_waiting(1)

        server.process.terminate()
        wait_for(lambda: not accepts(server.http))
        half_sent.send(body[10:])
        (tmp_path / "go").touch()
        for connection in (first, second, half_sent):
            assert connection.getresponse().read().endswith(np.float32([2, 2]).tobytes())
            connection.close()
        assert server.process.wait(30) == 0


FAULTY_GPU = """
from graphkiln.errors import DeviceError
real_run, broken = Engine.run, []
def run(self, inputs):
    broken.extend([True] * int(inputs["x"].max() == 2))
    if broken or inputs["x"].max() == 1:
        raise DeviceError("an illegal memory access" if broken else "out of memory")
    return real_run(self, inputs)
Engine.run = run
"""


def test_the_server_outlives_a_passing_gpu_error_and_exits_on_a_lasting_one(tmp_path):
    model = models.write_plus(tmp_path, "plus", 1)
    with Server(model, "--model-name=plus", "--device=cpu", command=patched(FAULTY_GPU)) as server:
        with pytest.raises(RefusedError, match=r"500.*out of memory"):
            server.infer("plus", {"x": ZEROS["x"] + 1})
        assert offset(server) == 1
        with pytest.raises(RefusedError, match="illegal memory access"):
            server.infer("plus", {"x": ZEROS["x"] + 2})
        assert server.process.wait(30) != 0 and "The GPU has failed" in server.log


def test_it_is_live_but_not_ready_while_it_builds_and_stops_when_told(tmp_path):
    stalled = patched("import time; Engine.prepare = lambda *_: time.sleep(600)")
    with Server(models.write_plus(tmp_path, "plus", 1), "--device=cpu", command=stalled, until="Loading") as server:
        assert [server.get(f"/v2/{path}")[0] for path in ("health/live", "health/ready", "models/model/ready")] == [
            200,
            400,
            400,
        ]
        with pytest.raises(RefusedError, match=r"503.*still being built"):
            server.infer("model", ZEROS)
        assert "Only this machine can connect" in server.log
        server.process.terminate()
        assert server.process.wait(10) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes a certificate")
def test_tls_a_token_a_slow_body_and_the_verbose_log(tmp_path):
    certificate, key, token = (tmp_path / name for name in ("certificate", "key", "token"))
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    token.write_text("sesame\r\n")
    arguments = ["--tls-certificate", certificate, "--tls-key", key, "--token-file", token, "--timeout-secs=0.5"]

    def status(address, path, body=None, **headers):
        connection = http.client.HTTPSConnection(address, context=ssl.create_default_context(cafile=certificate))
        connection.request(
            "GET" if body is None else "POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()}
        )
        with connection.getresponse() as reply:
            return reply.status

    with Server(models.write_plus(tmp_path, "plus", 1), *arguments, "--log-verbose=1", "--device=cpu") as server:
        predict = (server.http, "/v1/models/model:predict", '{"inputs": [[1, 2]]}')
        assert status(server.http, "/v2/health/ready") == status(*predict, Authorization="Bearer sesame") == 200
        assert (
            status(*predict)
            == status(*predict, Authorization="Bearer sesam")
            == status(server.metrics, "/metrics")
            == 401
        )
        assert status(*predict, Authorization="Bearer sesame", Content_Length="99") == 504
        with tritonclient.grpc.InferenceServerClient(
            server.grpc, ssl=True, root_certificates=str(certificate)
        ) as client:
            assert client.is_server_live() and client.is_model_ready(
                "model", headers={"authorization": "Bearer sesame"}
            )
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.is_model_ready("model")
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.get_inference_statistics()
        [line] = [line for line in server.log.splitlines() if "REST predict" in line and "took" in line]
        assert all(stage in line for stage in ("receive", "parse", "queue", "run", "reply", "'1 cpu'"))
        assert "sesame" not in server.log


def test_a_failure_to_start_is_a_short_message(tmp_path):
    (tmp_path / "bad/1").mkdir(parents=True)
    (tmp_path / "bad/1/model.graphdef").write_bytes(b"not a model")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "Cannot serve model 'bad' version 1": ["--model-repository", tmp_path],
            "Address already in use": [
                "--model-repository",
                EXAMPLES / "models",
                f"--grpc-port={taken.getsockname()[1]}",
            ],
        }
        for words, arguments in cases.items():
            ended = subprocess.run(
                [*GRAPHKILN, "serve", *FREE_PORTS, *arguments], capture_output=True, text=True, timeout=60
            )
            assert ended.returncode == 2 and words in ended.stderr and "Traceback" not in ended.stderr
