"""The engine file."""

import json
import shutil
import zipfile

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.engine import file
from tests.support.nets import Net, rows
from tests.support.paths import GRAPH_DEF, SAVED_MODEL

INPUTS = {"picture": rows(24, 8).reshape(3, 8, 8)}


@pytest.fixture(scope="module")
def engine():
    return graphkiln.build(GRAPH_DEF, device="cpu", reference="graph", shapes={"picture": "1..4x8x8"})


@pytest.fixture
def path(engine, tmp_path):
    engine.save(tmp_path / "model.engine")
    return tmp_path / "model.engine"


def rewrite(path, manifest, **members):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | members
    contents["graphkiln.json"] = json.dumps(json.loads(contents["graphkiln.json"]) | manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def test_everything_comes_back(engine, path):
    loaded = graphkiln.load(path, device="cpu")
    for name in ("inputs", "outputs", "ranges", "precision", "source_kind", "report"):
        assert getattr(loaded, name) == getattr(engine, name)
    assert loaded.run(INPUTS)["probabilities"].tobytes() == engine.run(INPUTS)["probabilities"].tobytes()


def test_it_needs_nothing_of_its_source(tmp_path):
    source = shutil.copytree(SAVED_MODEL, tmp_path / "source")
    (engine := graphkiln.load(source, device="cpu")).save(tmp_path / "engine")
    shutil.rmtree(source)
    loaded = graphkiln.load(tmp_path / "engine", device="cpu")
    np.testing.assert_array_equal(loaded.run(INPUTS)["probabilities"], engine.run(INPUTS)["probabilities"])
    assert loaded.report is None


def test_it_holds_json_onnx_and_raw_weights_and_loads_with_no_pickle(path, monkeypatch):
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["graphkiln.json", "graph.onnx", "weights.bin", "report.json"]
        assert json.loads(archive.read("graphkiln.json"))["format_version"] == 1
        assert onnx.ModelProto.FromString(archive.read("graph.onnx")).graph.node
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(f"pickle.{name}")
    assert graphkiln.load(path, device="cpu").run(INPUTS)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(engine, path, failure, monkeypatch):
    def fail(stream, recipe):
        stream.write(b"half")
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(file, "_write_archive", fail)
    with pytest.raises(graphkiln.InputError if isinstance(failure, OSError) else KeyboardInterrupt):
        engine.save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_truncation_anywhere_is_refused(path):
    whole = path.read_bytes()
    for size in (*range(50, len(whole), len(whole) // 20), len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(graphkiln.ModelError, match="truncated or damaged"):
            graphkiln.load(path, device="cpu")


def test_a_changed_byte_is_refused_or_changes_nothing(engine, path):
    whole, want = path.read_bytes(), engine.run(INPUTS)["probabilities"]
    for place in (*range(50, len(whole), len(whole) // 30), *range(len(whole) - 250, len(whole), 5)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            loaded = graphkiln.load(path, device="cpu")
        except graphkiln.ModelError:
            continue
        np.testing.assert_array_equal(loaded.run(INPUTS)["probabilities"], want)


@pytest.mark.parametrize("manifest", [{"format_version": 2}, {"host_ops": ["OfTheFuture"]}])
def test_what_a_later_version_needs_asks_for_an_upgrade(path, manifest):
    rewrite(path, manifest)
    with pytest.raises(graphkiln.ModelError, match="Upgrade graphkiln"):
        graphkiln.load(path)


def test_what_a_later_version_only_adds_is_passed_over(engine, path):
    report = json.dumps(json.loads(engine.report.to_json()) | {"novelty": 1})
    rewrite(path, {"novelty": 1}, **{"novelty.bin": b"1", "report.json": report})
    assert graphkiln.load(path, device="cpu").report == engine.report


def test_it_is_no_larger_than_its_source(path, tmp_path):
    assert path.stat().st_size <= 1.1 * GRAPH_DEF.stat().st_size
    net = Net()
    shared, x = net.Identity(net.weights(128, 128)), net.input("x", None, 128)
    for _ in range(4):
        x = net.Tanh(net.Mul(net.MatMul(x, shared, transpose_b=True), net.weights(128)))
    spread = net.Tile(net.weights(1, 128), [4096, 1], Tmultiples=np.dtype("i4"))
    model = net.save(tmp_path / "model.pb", y=net.MatMul(x, spread, transpose_b=True))
    graphkiln.load(**model, device="cpu").save(path)
    assert path.stat().st_size <= 1.1 * model["path"].stat().st_size


def test_options_that_cannot_apply_to_it_are_refused(path):
    with pytest.raises(graphkiln.InputError, match="For fp16, build it again"):
        graphkiln.load(path, precision="fp16")
    with pytest.raises(graphkiln.ModelError, match="no output 'logits'"):
        graphkiln.load(path, outputs="logits")
