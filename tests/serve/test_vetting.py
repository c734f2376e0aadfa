"""Models and engines that must not be served."""

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import ModelError
from graphkiln.serve.core.vetting import vetted_engine
from graphkiln.serve.settings import Settings
from tests.serve import models
from tests.serve.launch import RefusedError, Server

PAIRS = {"x": ("float32", [None, 2])}
BROKEN = {
    "deaf": lambda tf, x: {"y": tf.matmul(x, tf.zeros([2, 2])) + 1},
    "nan": lambda tf, x: {"y": tf.matmul(x, np.full((2, 2), np.nan, np.float32))},
}


def vetted(path, precision="auto", **settings):
    return vetted_engine(path, {"device": "cpu", "precision": precision}, Settings(**settings), lambda engine: engine)


def test_a_broken_model_is_refused_in_its_status_and_a_doubtful_one_is_logged(tmp_path):
    for name, function in BROKEN.items():
        models.write_graph(tmp_path, name, PAIRS, function)
    wide = {"x": ("float32", [None, 64])}  # so that some element is sure to be dropped
    models.write_graph(tmp_path, "noisy", wide, lambda tf, x: {"y": tf.nn.dropout(x, rate=0.5)})
    with Server("--model-repository", tmp_path, "--device=cpu", "--exit-on-error=false") as server:
        index = {row["name"]: row for row in server.post("/v2/repository/index")[1]}
        assert [index[name]["state"] for name in ("deaf", "nan", "noisy")] == ["UNAVAILABLE", "UNAVAILABLE", "READY"]
        assert "constant at" in index["deaf"]["reason"] and "non-finite at 'MatMul'" in index["nan"]["reason"]
        [status] = server.get("/v1/models/nan")[1]["model_version_status"]
        assert status["status"]["error_message"] == index["nan"]["reason"]
        with pytest.raises(RefusedError, match=r"404.*broken.*--force"):
            server.infer("nan", {"x": np.ones((1, 2), np.float32)})
        assert "may give wrong answers. dropout at" in server.log


def test_force_serves_it_but_leaves_no_way_round_through_the_cache_or_an_engine(tmp_path, caplog):
    model = models.write_graph(tmp_path, "nan", PAIRS, BROKEN["nan"])
    assert np.isnan(vetted(model, force=True, cache_dir=tmp_path / "cache").run({"x": [[1, 1]]})["y"]).all()
    assert "The model is broken" in caplog.text
    graphkiln.build(model, device="cpu", reference="graph", force=True).save(tmp_path / "built.engine")
    for path in (model, tmp_path / "built.engine"):
        with pytest.raises(ModelError, match="The model is broken"):
            vetted(path, cache_dir=tmp_path / "cache")


def test_a_model_that_compares_its_rows_is_not_broken(tmp_path):
    def standardized(tf, x):
        return {"y": (x - tf.reduce_mean(x, 0)) / tf.math.reduce_std(x, 0)}

    engine = vetted(models.write_graph(tmp_path, "standardized", PAIRS, standardized))
    assert engine.run({"x": [[0, 4], [2, 0]]})["y"].tolist() == [[-1, 1], [1, -1]]


def test_a_16_bit_engine_must_give_the_models_answers(tmp_path):
    def tiny_gap(tf, x):
        return {"y": tf.matmul(tf.matmul(x, np.float32([[1, 1.0001], [1, 1.0002]])), np.float32([[1e4], [-1e4]]))}

    sound = models.write_graph(tmp_path, "sound", PAIRS, lambda tf, x: {"y": tf.matmul(x, np.float32([[1], [2]]))})
    assert vetted(sound, "fp16").report.measures
    touchy, cache = models.write_graph(tmp_path, "touchy", PAIRS, tiny_gap), tmp_path / "cache"
    for way_past in ({"verify": False}, {"force": True}):
        assert vetted(touchy, "fp16", cache_dir=cache, **way_past).precision == "fp16"
        with pytest.raises(ModelError, match="In fp16 it does not give the model's answers"):
            vetted(touchy, "fp16", cache_dir=cache)
