"""A model is found from wherever a user points, and anything else is named for what it is."""

import gc
import os
import shutil

import numpy as np
import pytest
from google.protobuf import text_format

import graphkiln
from graphkiln import ModelError
from graphkiln.formats.locate import locate, model_files
from graphkiln.formats.schemas import tensorflow as pb
from tests.support.answers import assert_same
from tests.support.paths import EXAMPLES, GRAPH_DEF, SAVED_MODEL
from tests.support.sessions import session, weight


def assert_answers_as(name, path):
    with np.load(EXAMPLES / f"answers/{name}.npz") as known:
        answers = graphkiln.load(path, device="cpu").run({"picture": known["picture"]})
        assert_same(answers["probabilities"], known["probabilities"])


@pytest.mark.parametrize(
    "path",
    [
        "shapes_tf1",
        "shapes_tf1/1",
        "shapes_tf1/1/model.graphdef",
        "shapes_tf2",
        "shapes_tf2/1",
        "shapes_tf2/1/model.savedmodel",
        "shapes_tf2/1/model.savedmodel/saved_model.pb",
        "shapes_tf2/1/model.savedmodel/variables",
        "shapes_tf2/1/model.savedmodel/variables/variables",
        "shapes_tf2/1/model.savedmodel/variables/variables.index",
    ],
)
def test_the_examples_from_any_path_into_them(path):
    assert_answers_as(path.split("/")[0], EXAMPLES / "models" / path)


def test_a_name_in_capitals_is_found(tmp_path):
    shutil.copy(GRAPH_DEF, tmp_path / "MODEL.PB")
    (tmp_path / "CONFIG.PBTXT").touch()
    assert_answers_as("shapes_tf1", tmp_path)


def test_the_newest_version_is_taken(tmp_path):
    (tmp_path / "9").mkdir()
    shutil.copytree(SAVED_MODEL, tmp_path / "10")
    (tmp_path / "temp-11").mkdir()
    assert locate(tmp_path) == tmp_path / "10/saved_model.pb"


def test_the_form_is_told_by_content(tmp_path):
    assert_answers_as("shapes_tf1", shutil.copy(GRAPH_DEF, tmp_path / "saved_model.pbtxt"))
    assert_answers_as("shapes_tf1", shutil.copy(GRAPH_DEF, tmp_path / "weights.h5"))


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\n# caf\xe9\n#\n  "])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_graph(tmp_path, start, newline):
    graph_def = pytest.importorskip("tensorflow.compat.v1").GraphDef.FromString(GRAPH_DEF.read_bytes())
    (tmp_path / "graph").write_bytes(start + str(graph_def).replace("\n", newline).encode())
    assert_answers_as("shapes_tf1", tmp_path / "graph")


def test_a_text_saved_model(tmp_path):
    real = pytest.importorskip("tensorflow.core.protobuf.saved_model_pb2")
    shutil.copytree(SAVED_MODEL / "variables", tmp_path / "variables")
    message = real.SavedModel.FromString((SAVED_MODEL / "saved_model.pb").read_bytes())
    (tmp_path / "saved_model.pbtxt").write_text(text_format.MessageToString(message))
    assert_answers_as("shapes_tf2", tmp_path)


@pytest.fixture(scope="module")
def training_folder(tmp_path_factory):
    """Two steps of each version, moved from where they were written. The last that was saved is the lower step."""
    tf = pytest.importorskip("tensorflow.compat.v1")
    first = tmp_path_factory.mktemp("written")
    with session() as opened:
        scale = weight("scale")
        tf.multiply(tf.placeholder(tf.float32, [None], "x"), scale, "y")
        for version in (1, 2):
            (first / f"v{version}").mkdir()
            saver = tf.train.Saver(write_version=version)
            for step in (20, 3):
                opened.run(scale.assign(step))
                saver.save(opened, str(first / f"v{version}/model.ckpt"), step)
    return first.rename(first.with_name("moved [1]"))


@pytest.mark.parametrize(
    ("path", "step"),
    [
        ("v1", 3),
        ("v1/model.ckpt-20", 20),
        ("v1/model.ckpt-20.meta", 20),
        ("v2", 3),
        ("v2/checkpoint", 3),
        ("v2/model.ckpt-20", 20),
        ("v2/model.ckpt-20.meta", 20),
        ("v2/model.ckpt-20.index", 20),
        ("v2/model.ckpt-20.data-00000-of-00001", 20),
    ],
)
def test_a_checkpoint_from_any_path_into_it(training_folder, path, step):
    engine = graphkiln.load(training_folder / path, device="cpu")
    assert engine.source_kind == "checkpoint"
    assert engine.run({"x": [1.0]})["y"].tolist() == [step]
    assert sorted(model_files(locate(training_folder / path))) == sorted(
        (training_folder / path[:2]).glob(f"model.ckpt-{step}*")
    )


@pytest.mark.parametrize(
    ("removed", "path", "cause"),
    [
        ("checkpoint", "", "holds several models: 'model.ckpt-20.meta', 'model.ckpt-3.meta'"),
        ("none", "model.ckpt", "The checkpoints beside it are 'model.ckpt-20', 'model.ckpt-3'"),
        ("*.meta", "", "has weights but no graph"),
        ("*.meta", "model.ckpt-3", "there is no model.ckpt-3.meta"),
        ("*.index", "", "model.ckpt-3.index: No such file"),
        ("*.data*", "", "model.ckpt-3.data-00000-of-00001: No such file"),
        ("*.[di]*", "", "model.ckpt-3.index: No such file"),
    ],
)
def test_an_incomplete_checkpoint(training_folder, tmp_path, removed, path, cause):
    shutil.copytree(training_folder / "v2", tmp_path / "copy", ignore=shutil.ignore_patterns(removed))
    with pytest.raises(ModelError, match=cause):
        graphkiln.load(tmp_path / "copy" / path)


def test_a_missing_file_and_an_empty_folder(tmp_path):
    with pytest.raises(ModelError, match=r"Cannot read .*absent\.pb: No such file"):
        graphkiln.load(tmp_path / "absent.pb")
    with pytest.raises(ModelError, match="File name too long"):
        graphkiln.load(tmp_path / ("a" * 300))
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ModelError, match=r"has no saved_model\.pb, graph or checkpoint\. It holds 'notes\.txt'"):
        graphkiln.load(tmp_path)


def test_loading_leaves_the_collector_as_it_was(tmp_path):
    before = gc.get_threshold()
    graphkiln.load(GRAPH_DEF, device="cpu")
    with pytest.raises(ModelError):
        graphkiln.load(tmp_path)
    assert gc.get_threshold() == before


def test_a_pipe_is_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "model.pb")
    with pytest.raises(ModelError, match="not an ordinary file"):
        graphkiln.load(tmp_path / "model.pb")


def test_a_graph_over_protobufs_limit_is_refused_unread(tmp_path):
    with (tmp_path / "model.pb").open("wb") as stream:
        stream.truncate(2**31)
    with pytest.raises(ModelError, match="over 2 GB"):
        graphkiln.load(tmp_path / "model.pb")


def test_a_graph_that_is_not_frozen(training_folder, tmp_path):
    meta_graph = pb.MetaGraphDef.FromString((training_folder / "v2/model.ckpt-3.meta").read_bytes())
    (tmp_path / "graph.pb").write_bytes(meta_graph.graph_def.SerializeToString())
    with pytest.raises(ModelError, match=r"not frozen.*'scale'"):
        graphkiln.load(tmp_path / "graph.pb")
