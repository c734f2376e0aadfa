"""Many clients, each checking its own answers, amid malformed requests, dropped connections and version swaps.

    python -m benchmarks.serving_soak [--requests 100000] [--clients 64] [--swaps 100]

It fails on a wrong or lost answer, on a traceback in the server's log, and if the server's memory grows.
Other options go to `graphkiln serve`.
"""

import argparse
import json
import shutil
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
from numpy.testing import assert_array_equal

from benchmarks.serving_models import INFER, grpc_request, infer_over_grpc, json_request, read_json_reply
from tests.serve import models
from tests.serve.launch import Client, RefusedError, Server, binary_request, wait_for
from tests.support.answers import assert_same

TABLE = np.arange(1 << 20, dtype=np.float32)  # 4 MB in each version, so that a version that is kept shows
ALLOWED_GROWTH_MB = 20


class Visitor:
    """One client. Each method is a kind of request."""

    def __init__(self, server, seed):
        self._address, self._random = server.http, np.random.default_rng(seed)
        self._http = Client(server.http)
        self._grpc = grpc.insecure_channel(server.grpc, [("grpc.use_local_subchannel_pool", 1)])
        self._newest = 0

    def visit(self, count, done):
        kinds, weights = zip(*self.MIX.items(), strict=True)
        with self._http, self._grpc:
            for kind in self._random.choice(kinds, count, p=np.divide(weights, sum(weights))):
                kind(self)
                done.append(kind.__name__)

    def _rows(self, *widths):
        return self._random.random((self._random.integers(1, 4), self._random.choice(widths)), np.float32)

    def _either_way(self, model, inputs):
        if self._random.integers(2):
            return self._http.infer(model, inputs)
        return infer_over_grpc(self._grpc, grpc_request(model, inputs))

    def swapped(self):
        ids = self._random.integers(len(TABLE), size=(self._random.integers(1, 4), 2))
        assert_array_equal(self._http.infer("swapped", {"ids": ids})["y"], TABLE[ids] * self._http.version, strict=True)
        assert self._http.version >= self._newest, "an older version answered after a newer"
        self._newest = self._http.version

    def joined(self):
        x = self._rows(3, 18, 6000)
        assert_same(self._either_way("mean", {"x": x})["y"], x.mean(1, keepdims=True))

    def never_joined(self):
        x = self._rows(3, 18)
        assert_same(self._either_way("centred", {"x": x})["y"], x - x.mean(0))

    def with_a_scalar(self):
        x, scale = self._rows(3), np.float32([self._random.integers(3)])
        assert_same(self._either_way("scaled", {"x": x, "scale": scale})["y"], x * scale)

    def ensemble(self):
        x = self._rows(2)
        assert_same(self._either_way("flow", {"first": x})["last"], x + (x + 1))

    def large(self):
        x = self._rows(100_000)
        assert_array_equal(self._either_way("same", {"x": x})["y"], x, strict=True)

    def as_json(self):
        x = self._rows(3, 500)
        reply = json.loads(self._http.post("/v2/models/same/infer", json_request({"x": x}))[0])
        assert_array_equal(read_json_reply(reply)["y"], x, strict=True)

    def large_json(self):
        """It is read in pieces, by two processes. A copy that is given up goes just before it."""
        x = self._rows(25_000)
        body = json_request({"x": x}, flat=self._random.integers(2))
        with Client(self._address) as impatient:
            impatient.connection.request("POST", "/v2/models/same/infer", body)
        reply = json.loads(self._http.post("/v2/models/same/infer", body)[0])
        assert_array_equal(read_json_reply(reply)["y"], x, strict=True)

    def predict(self):
        x = self._rows(3, 500)
        reply = json.loads(self._http.post("/v1/models/same:predict", json.dumps({"instances": x.tolist()}))[0])
        assert_array_equal(np.float32(reply["predictions"]), x, strict=True)

    def malformed(self):
        x = self._rows(3)
        body, headers = binary_request({"a": x, "b": x})
        cut = self._random.integers(len(body))
        faults = [
            (body[:cut], headers),
            (self._random.bytes(cut), {}),
            (body, headers | {"Content-Encoding": "gzip"}),
            binary_request({"a": x, "b": x[:, :2]}),  # which fails in the engine, perhaps in a batch
            binary_request({"a": x, "b": x.astype(np.int32)}),
        ]
        try:
            self._http.send("add", *faults[self._random.integers(len(faults))])
        except RefusedError as error:
            assert error.status == 400, error
        else:
            raise AssertionError("a malformed request was answered")

    def dropped(self):
        """It leaves in the midst of its request, or before the reply."""
        body, headers = binary_request({"x": self._rows(3, 100_000)})
        lines = [f"{name}: {value}\r\n" for name, value in (headers | {"Content-Length": len(body)}).items()]
        request = f"POST /v2/models/mean/infer HTTP/1.1\r\nHost: a\r\n{''.join(lines)}\r\n".encode() + body
        with socket.create_connection(self._address.split(":")) as connection:
            connection.sendall(request[: self._random.integers(2 * len(request))])

    def cancelled(self):
        self._grpc.unary_unary(INFER).future(grpc_request("mean", {"x": self._rows(3, 6000)})).cancel()

    MIX = {  # noqa: RUF012
        **{swapped: 25, joined: 25, never_joined: 8, with_a_scalar: 8, ensemble: 5, large: 1},
        **{as_json: 7.5, large_json: 0.5, predict: 8, malformed: 8, dropped: 2, cancelled: 2},
    }


def write_version(repository, version):
    """An odd version appears in the repository whole. An even one is copied in while the server polls."""

    def look_up(tf, ids):
        return {"y": tf.gather(TABLE * version, ids)}

    with tempfile.TemporaryDirectory(dir=repository.parent) as staging:
        written = models.write_graph(Path(staging), "swapped", {"ids": ("int64", [None, 2])}, look_up, version=version)
        (shutil.move if version % 2 else shutil.copytree)(written.parent, repository / "swapped" / str(version))


def megabytes(server):
    process = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in [process, *process.children()]) / 1e6


def swap(server, repository, version):
    write_version(repository, version)
    wait_for(lambda: f"Unloading model 'swapped' version {version - 1}." in server.log)
    shutil.rmtree(repository / "swapped" / str(version - 1))


def soak(server, repository, options):
    """The kind of each request that was made, and the server's memory after each swap."""
    done, memory, share = [], [], -(-options.requests // options.clients)
    with ThreadPoolExecutor(options.clients) as threads:
        visits = [threads.submit(Visitor(server, seed).visit, share, done) for seed in range(options.clients)]
        for turn in range(1, options.swaps + 1):
            while len(done) < options.requests * (turn - 1) / options.swaps and not all(v.done() for v in visits):
                time.sleep(0.02)
            swap(server, repository, turn + 1)
            memory.append(megabytes(server))
        for visit in visits:
            visit.result()
    return done, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--swaps", type=int, default=100)
    options, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder, "models")
        models.write_repository(repository)
        write_version(repository, 1)
        flags = ["--model-control-mode=poll", "--repository-poll-secs=0.1", f"--cache-dir={folder}/cache", *passed_on]
        with Server("--model-repository", repository, *flags) as server:
            started = time.perf_counter()
            done, memory = soak(server, repository, options)
            log = server.log
    print(
        f"{len(done):,} requests and {len(memory)} swaps in {time.perf_counter() - started:.0f} s, all as they must be:"
    )
    print("  " + ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in Counter(done).most_common()))
    fifths = [np.median(part) for part in np.array_split(memory, 5)]
    print("  the server's median memory in each fifth of the run:", ", ".join(f"{each:.0f}" for each in fifths), "MB")
    assert "Traceback" not in log, log[log.index("Traceback") - 200 :][:5000]
    assert fifths[-1] - fifths[1] < ALLOWED_GROWTH_MB, "its memory grows"  # in the first, its buffers fill


if __name__ == "__main__":
    main()
