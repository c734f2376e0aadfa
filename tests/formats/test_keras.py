import importlib.util
import json
import zipfile

import numpy as np
import pytest

import graphkiln
from graphkiln import ModelError
from graphkiln.formats import keras_export
from tests.support.answers import assert_same

pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
h5py = pytest.importorskip("h5py")

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def sequential(*layers):
    return keras.Sequential([keras.Input([4], name="features"), *layers, keras.layers.Dense(2, name="scores")])


def test_a_keras_file_loads_whatever_its_name(tmp_path):
    model = sequential(keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
    model.save(tmp_path / "model.keras")
    engine = graphkiln.load((tmp_path / "model.keras").rename(tmp_path / "download"), device="cpu")
    assert engine.source_kind == "keras"
    assert_same(engine.run({"features": X})["scores"], model(X).numpy())


@pytest.mark.parametrize("keyed", [False, True])
def test_inputs_and_outputs_keep_their_names(tmp_path, keyed):
    z, a = keras.Input([4], name="z"), keras.Input([4], name="a")
    outputs = [keras.layers.Subtract(name="gap")([z, a]), keras.layers.Dense(1, name="dense")(a)]
    model = keras.Model({"z": z, "a": a} if keyed else [z, a], outputs)
    model.save(tmp_path / "model.h5")
    keras_export.export(tmp_path / "model.h5", tmp_path / "export")
    answers = graphkiln.load(tmp_path / "export", device="cpu").run({"z": X, "a": 3 * X})
    assert_same(answers["gap"], X - 3 * X)
    assert_same(answers["dense"], model.get_layer("dense")(3 * X).numpy())


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_a_lambda_is_not_run(tmp_path, name):
    sequential(keras.layers.Lambda(lambda x: x * 2)).save(tmp_path / name)
    with pytest.raises(ModelError, match="its Lambda layer holds code"):
        graphkiln.load(tmp_path / name)


def test_no_other_module_is_imported(tmp_path):
    config = {"class_name": "Sequential", "config": {"layers": [{"module": "my_layers", "class_name": "Gate"}]}}
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(ModelError, match="Gate from the Python module 'my_layers'"):
        keras_export.export(tmp_path / "model.keras", tmp_path / "export")


def test_weights_alone_and_a_truncated_file(tmp_path):
    sequential().save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(ModelError, match="holds weights but no model"):
        keras_export.export(path, tmp_path / "export")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ModelError, match="truncated"):
        graphkiln.load(path)


def test_without_the_extra_it_says_so(tmp_path, monkeypatch):
    h5py.File(tmp_path / "model.h5", "w").close()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r"pip install 'graphkiln\[tensorflow\]'"):
        graphkiln.load(tmp_path / "model.h5")
