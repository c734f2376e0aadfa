"""Servers that share an engine cache."""

from contextlib import ExitStack

import numpy as np

from graphkiln.serve.files.cache import load_engine
from tests.serve import manual
from tests.serve.launch import Server, wait_for
from tests.serve.test_lifecycle import patched
from tests.support.paths import EXAMPLES, GRAPH_DEF

# The first server is caught with half of an entry written.
STALLING = """
import time
def save(self, path):
    path.with_name(f".{path.stem}.0.partial").write_bytes(b"half")
    print("Stalled", flush=True)
    time.sleep(600)
Engine.save = save
"""
TELLING = """
save = Engine.save
Engine.save = lambda self, path: print("Stored", flush=True) or save(self, path)
"""


def test_one_builds_while_the_others_wait_and_a_killed_builder_blocks_nobody(tmp_path, monkeypatch, pictures):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    arguments = [*manual.arguments("graphkiln serve", "--cache-dir"), "--device=cpu"]
    with ExitStack() as servers:
        builder = servers.enter_context(Server(*arguments, command=patched(STALLING), until="Stalled"))
        others = [
            servers.enter_context(Server(*arguments, command=patched(TELLING), until="Waiting for another server"))
            for _ in range(2)
        ]
        builder.process.kill()
        for server in others:
            wait_for(lambda server=server: "Ready." in server.log)
            answer = server.infer("shapes_tf1", {"picture": pictures["picture"]})["probabilities"]
            np.testing.assert_allclose(answer, pictures["probabilities"], atol=1e-6)
        assert sum(server.log.count("Stored") for server in others) == 2  # once for each model
    assert [path.suffix for path in (tmp_path / "shared/engines").iterdir()] == [".engine"] * 2


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    engine = load_engine(GRAPH_DEF, {"device": "cpu"}, lambda engine: engine, tmp_path / "file/cache")
    assert list(engine.inputs) == ["picture"] and "cannot be cached" in caplog.text
