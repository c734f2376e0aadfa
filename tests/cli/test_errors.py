"""Each mistake on the command line gets one short line that names its cause, and no traceback."""

import gzip
import io
import shutil
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest

from tests.support.commands import run_command
from tests.support.paths import GRAPH_DEF, SAVED_MODEL

COMMANDS = ("inspect", "build", "run", "bench")
PICTURE = np.zeros((1, 8, 8), np.float32)


@pytest.fixture
def refusal(tmp_path, capsys):
    """Runs a command that must fail, and gives its message."""

    def refusal(command, model, *options, samples=None):
        np.savez(tmp_path / "samples.npz", **samples or {"picture": PICTURE})
        output = tmp_path / "output"
        own = {"build": ["-o", output], "run": ["-o", output, "--samples", tmp_path / "samples.npz"]}
        status, printed, error = run_command(capsys, command, model, *own.get(command, ()), *options)
        assert (status, printed, output.exists()) == (2, "", False)
        assert error.startswith("Error: ")
        assert error.count("\n") == 1
        assert len(error.replace(str(tmp_path), "")) < 300
        return error

    return refusal


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_file(refusal, tmp_path, command):
    assert f"{tmp_path / 'absent.pb'}: No such file" in refusal(command, tmp_path / "absent.pb")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", "variables/variables.data-*"])
def test_a_truncated_saved_model(refusal, tmp_path, command, name):
    [path] = shutil.copytree(SAVED_MODEL, tmp_path / "model").glob(name)
    path.write_bytes(path.read_bytes()[:100])
    error = refusal(command, tmp_path / "model")
    assert str(path) in error
    assert "cut short" in error or "truncated" in error


def test_a_truncated_engine(refusal, tmp_path, capsys):
    path = tmp_path / "model.engine"
    assert run_command(capsys, "build", GRAPH_DEF, "-o", path)[0] == 0
    path.write_bytes(path.read_bytes()[:-100])
    for command in COMMANDS:
        assert "truncated" in refusal(command, path)


def _archive(kind):
    stream = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(stream, "w") as archive:
            archive.write(GRAPH_DEF)
    else:
        with tarfile.open(fileobj=stream, mode="w") as archive:
            archive.add(GRAPH_DEF, "model.pb")
    return stream.getvalue()


WRONG_FILES = {
    "it is empty": b"",
    "truncated or damaged, or is another kind": GRAPH_DEF.read_bytes()[:5000],
    "or is another kind of file": b"label,score\ncat,1\n",
    "its text is truncated or damaged (2:": b'node { name: "x" op: "Const"\nattr { key: "va',
    "one with no name or no op": b'node { name: "x" }',
    "it is a zip archive; unpack it": _archive("zip"),
    "a zip archive that is truncated": _archive("zip")[:500],
    "it is a tar archive": _archive("tar"),
    "compressed with gzip": gzip.compress(b"graph"),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "TensorFlow Lite": b"\x1c\0\0\0TFL3\0\0",
    "an ONNX model": b"\x08\x07\x12\x07pytorch\x1a\x032.1",
    "a web page": b"\n<!DOCTYPE html><title>Not found</title>",
    "it is JSON": b'{"format": "graph-model"}',
    "UTF-16": 'node { name: "x" op: "NoOp" }'.encode("utf-16"),
}


@pytest.mark.parametrize("cause", WRONG_FILES)
def test_a_wrong_kind_of_file(refusal, tmp_path, cause):
    (tmp_path / "model.pb").write_bytes(WRONG_FILES[cause])
    error = refusal("build", tmp_path / "model.pb")
    assert cause in error
    assert str(tmp_path / "model.pb") in error


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (GRAPH_DEF, "--outputs probabilites", "no node 'probabilites'. Did you mean 'probabilities'"),
        (GRAPH_DEF, "--inputs pictures:0", "no node 'pictures'. Did you mean 'picture'"),
        (GRAPH_DEF, "--outputs probabilities:1", "no tensor 'probabilities:1'"),
        (GRAPH_DEF, "--shape image=1x8x8", "given for 'image', but the model takes 'picture'"),
        (GRAPH_DEF, "--tags serve", "has no tags"),
        (GRAPH_DEF, "--signature predict", "no signature 'predict'"),
        (SAVED_MODEL, "--outputs scores", "no node 'scores'. The signature has 'probabilities'"),
        (SAVED_MODEL, "--signature predict", "no signature 'predict'. Its signatures are 'serving_default'"),
        (SAVED_MODEL, "--tags train", "no graph tagged 'train'. Its tag sets are 'serve'"),
    ],
)
def test_an_unknown_name(refusal, command, model, options, cause):
    assert cause in refusal(command, model, *options.split())


@pytest.mark.parametrize("model", [GRAPH_DEF, SAVED_MODEL])
@pytest.mark.parametrize(
    ("samples", "causes"),
    [
        ({"image": PICTURE}, ["'image'", "takes 'picture'"]),
        ({"picture": PICTURE.astype(np.int32)}, ["'picture'", "int32", "float32"]),
        ({"picture": np.array([b"a.jpg"])}, ["'picture'", "string", "float32"]),
        ({"picture": PICTURE[:, :5]}, ["'picture'", "5, 8]", "[?, 8, 8]"]),
        ({"picture": PICTURE[0, 0]}, ["'picture'", "8]", "[?, 8, 8]"]),
    ],
    ids=["name", "type", "strings", "size", "rank"],
)
def test_a_wrong_input(refusal, model, samples, causes):
    error = refusal("run", model, samples=samples)
    assert [cause for cause in causes if cause not in error] == []


def test_the_installed_command_says_no_more(tmp_path):
    (tmp_path / "model.pb").write_bytes(GRAPH_DEF.read_bytes()[:5000])
    command = [sys.executable, "-m", "graphkiln.cli", "build", "model.pb", "-o", "model.engine"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        "Error: model.pb is not a TensorFlow GraphDef, SavedModel or checkpoint: it is truncated or damaged, "
        "or is another kind of file.\n"
    )
