import importlib.util
import json
import zipfile

import numpy as np
import pytest

import graphkiln
from graphkiln import ModelError
from graphkiln.formats import keras_export
from graphkiln.formats.keras_safety import check_config
from tests.support.answers import assert_same

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
h5py = pytest.importorskip("h5py")

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def sequential(*layers):
    return keras.Sequential([keras.Input([4], name="features"), *layers, keras.layers.Dense(2, name="scores")])


def exported(path):
    """In this process, which has TensorFlow imported already."""
    keras_export.export(path, path.parent / "export")
    return graphkiln.load(path.parent / "export", device="cpu")


def test_a_keras_file_loads_whatever_its_name(tmp_path):
    model = sequential(keras.layers.Dense(8, "gelu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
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
    answers = exported(tmp_path / "model.h5").run({"z": X, "a": 3 * X})
    assert_same(answers["gap"], X - 3 * X)
    assert_same(answers["dense"], model.get_layer("dense")(3 * X).numpy())


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_a_file_of_keras_2_keeps_its_meaning(tmp_path, name):
    """Keras 3 has another `hard_sigmoid`, no layers for TensorFlow's functions, and no `groups` for this layer."""
    old = pytest.importorskip("tf_keras")
    x = old.Input([4], name="x")
    y = old.layers.DepthwiseConv2D(1)(tf.reshape(tf.nn.relu(x * 3 + 1), [-1, 2, 2, 1]))[:, 0, :, 0]
    model = old.Model(x, old.layers.Dense(2, "hard_sigmoid", name="y")(y))
    model.save(str(tmp_path / name))
    assert_same(exported(tmp_path / name).run({"x": X})["y"], model(X).numpy())


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_a_lambda_is_not_run(tmp_path, name):
    sequential(keras.layers.Lambda(lambda x: x * 2)).save(tmp_path / name)
    with pytest.raises(ModelError, match="its Lambda layer holds code"):
        exported(tmp_path / name)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"module": "my_layers", "class_name": "Gate"}, "Gate from the Python module 'my_layers'"),
        ({"module": "keras.utils", "class_name": "function", "config": "get_file"}, "function 'get_file'"),
        ({"module": "builtins", "class_name": "function", "config": "eval"}, "function 'eval'"),
        ({"class_name": "StringLookup", "config": {"vocabulary": "../words.txt"}}, "reads a file"),
        ({"class_name": "TFOpLambda", "config": {"function": "io.write_file"}}, r"calls tf\.io\.write_file"),
        ({"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": "ReadFile"}}}, r"raw_ops\.ReadFile"),
    ],
)
def test_a_layer_that_does_more_than_compute_is_refused(layer, cause):
    with pytest.raises(ModelError, match=cause):
        check_config({"class_name": "Sequential", "config": {"layers": [layer]}})


def test_weights_in_another_file_are_refused(tmp_path):
    sequential().save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "a") as file:
        file["model_weights"].create_dataset("more", [1], "f4", external=str(tmp_path / "other"))
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.write(tmp_path / "model.h5", "model.weights.h5")
        archive.writestr("config.json", json.dumps({}))
    for name in ("model.h5", "model.keras"):
        with pytest.raises(ModelError, match="link to another file"):
            exported(tmp_path / name)


def test_weights_alone_and_a_truncated_file(tmp_path):
    sequential().save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(ModelError, match="holds weights but no model"):
        exported(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ModelError, match="truncated"):
        graphkiln.load(path)


def test_without_the_extra_it_says_so(tmp_path, monkeypatch):
    h5py.File(tmp_path / "model.h5", "w").close()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r"pip install .*'keras>="):
        graphkiln.load(tmp_path / "model.h5")
