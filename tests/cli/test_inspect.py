import json
import re

import numpy as np
import pytest

from graphkiln.formats.schemas import tensorflow as pb
from tests.support.commands import run_command
from tests.support.graphs import trace
from tests.support.paths import GRAPH_DEF, SAVED_MODEL
from tests.support.sessions import save_checkpoint, session, weight

PICTURES = {
    "inputs": {"picture": {"type": "float32", "shape": [None, 8, 8]}},
    "outputs": {"probabilities": {"type": "float32", "shape": [None, 4]}},
}


def inspect(capsys, model, *options, status=0):
    """The report as data, and as text."""
    runs = [run_command(capsys, "inspect", model, "--device", "cpu", *options, *form) for form in (["--json"], [])]
    assert [(run[0], run[2]) for run in runs] == [(status, "")] * 2
    return json.loads(runs[0][1]), runs[1][1]


def reasons(steps):
    """Why each node is where it is, bodies included."""
    found = {node: (step["where"], each["why"]) for step in steps for each in step["reasons"] for node in each["nodes"]}
    for body in (body for step in steps for body in step["bodies"].values()):
        found |= reasons(body)
    return found


def test_a_saved_model(capsys):
    report, text = inspect(capsys, SAVED_MODEL)
    assert (report["form"], report["tag_sets"], report["device"]) == ("saved_model", [["serve"]], "cpu")
    assert report["signatures"] == {"serving_default": PICTURES}
    assert report["engine"] == PICTURES
    read = [SAVED_MODEL / "saved_model.pb", *SAVED_MODEL.glob("variables/*")]
    assert report["size"] == sum(path.stat().st_size for path in read)
    assert re.search(r"^TensorFlow  2\.\d+\.\d+, graph version \d+$", text, re.MULTILINE)
    assert "Signature 'serving_default'\n  input  picture: float32 [?, 8, 8]\n" in text
    assert "leave out --device to use a GPU." in text


def test_an_engine_keeps_its_models_signature(capsys, tmp_path):
    run_command(capsys, "build", GRAPH_DEF, "-o", tmp_path / "model.engine", "--device", "cpu")
    (model, _), (engine, _) = inspect(capsys, GRAPH_DEF), inspect(capsys, tmp_path / "model.engine")
    assert (model["form"], engine["form"]) == ("graphdef", "engine")
    assert model["engine"] == engine["engine"] == PICTURES
    assert model["segments"] == engine["segments"]


def test_each_host_op_has_its_reason_even_in_a_loop(capsys, tmp_path):
    tf = pytest.importorskip("tensorflow")

    def brightness(files):
        pixels = tf.map_fn(lambda file: tf.io.decode_png(file, 3, name="decode"), files, fn_output_signature=tf.uint8)
        return tf.reduce_mean(tf.cast(pixels, tf.float32), name="mean")

    (tmp_path / "model.pb").write_bytes(trace(brightness, [np.array([b""], object)], [[None]]).graph_def)
    report, text = inspect(capsys, tmp_path / "model.pb", "--outputs", "y0")
    found = reasons(report["segments"])
    [(where, why)] = [reason for node, reason in found.items() if node.endswith("/decode")]
    assert (where, found["mean"][0]) == ("host", "cpu")
    assert "--inputs" in why
    assert re.search(r"In each round:\n.*/decode'", text, re.DOTALL)


def test_a_checkpoint_shows_its_changes_or_what_to_choose(capsys, tmp_path):
    tf = pytest.importorskip("tensorflow.compat.v1")
    with session() as opened:
        hidden = tf.nn.dropout(tf.placeholder(tf.float32, [4, 3], "x") * weight("w", 3), rate=0.5)
        tf.tanh(hidden, "left"), tf.exp(hidden, "right")
        save_checkpoint(opened, tmp_path)
    report, text = inspect(capsys, tmp_path, status=1)
    assert (report["description"], report["engine"]) == ("V2 checkpoint", None)
    assert "The likely ones are 'left', 'right'" in text
    report, text = inspect(capsys, tmp_path, "--outputs", "left")
    assert [change.split()[0] for change in report["changes"]] == ["Removed", "Freed"]
    assert "\n  Freed the batch size, which was 4.\n" in text


def test_every_obstacle_is_listed_and_names_stay_text(capsys, tmp_path):
    nodes = [
        {"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": "DT_STRING"}}},
        {"name": "read", "op": "ReadFile", "input": ["x"]},
        {"name": "call", "op": "PyFunc", "input": ["x"]},
    ]
    (tmp_path / "model.pb").write_bytes(pb.GraphDef(node=nodes).SerializeToString())
    report, _ = inspect(capsys, tmp_path / "model.pb", status=1)
    assert sorted(each.split(":")[0] for each in report["obstacles"]) == ["PyFunc", "ReadFile"]

    nodes[1:] = [{"name": "\x1b[2Jy", "op": "Identity", "input": ["x"]}]
    (tmp_path / "model.pb").write_bytes(pb.GraphDef(node=nodes).SerializeToString())
    assert "output \\x1b[2Jy: string" in inspect(capsys, tmp_path / "model.pb")[1]
