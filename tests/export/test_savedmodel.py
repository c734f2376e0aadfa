import numpy as np
import pytest

import graphkiln
from graphkiln.export import export
from tests.export import models
from tests.support import nets
from tests.support.paths import GRAPH_DEF


def served(folder, **inputs):
    import tensorflow as tf

    loaded = tf.saved_model.load(str(folder))
    answers = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in inputs.items()})
    return {name: each.numpy() for name, each in answers.items()}


@pytest.fixture(autouse=True)
def with_tensorflow(monkeypatch):
    monkeypatch.setattr("graphkiln.ops.fallback.is_installed", lambda: True)


def test_a_frozen_graph_of_tensorflow_1(tmp_path):
    engine = graphkiln.load(GRAPH_DEF, device="cpu")
    assert export(GRAPH_DEF, tmp_path / "out", "savedmodel").is_verified
    inputs = {name: np.full((2, *spec.shape[1:]), 0.5, spec.dtype) for name, spec in engine.inputs.items()}
    got = served(tmp_path / "out", **inputs)
    for name, want in engine.run(inputs).items():
        np.testing.assert_allclose(got[name], want, 1e-4, 1e-6)


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_training_checkpoint(tmp_path, use_resource):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        weights = tf.get_variable("w", initializer=models.weights(4, 3), use_resource=use_resource)
        hidden = tf.nn.dropout(tf.placeholder(tf.float32, [8, 4], "x"), rate=0.5) @ weights
        tf.identity(tf.reshape(hidden, [8, 3, 1]), "y")
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(tmp_path / "model.ckpt"))
    export(tmp_path / "model.ckpt", tmp_path / "out", "savedmodel", outputs="y")
    x = nets.rows(3, 4)
    np.testing.assert_allclose(served(tmp_path / "out", x=x)["y"][..., 0], x @ models.weights(4, 3), 1e-5)


def test_functions_loops_variables_and_a_vocabulary(tmp_path):
    import tensorflow as tf

    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    module = tf.Module()
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table, module.rows = tf.lookup.StaticHashTable(words, 3), tf.Variable(models.weights(4, 4))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")], autograph=False)
    def function(text):
        ids = module.table.lookup(text)
        x = tf.gather(module.rows, ids)
        x = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + tf.gather(module.rows, ids)), (0, x))[1]
        return {"y": tf.cond(tf.size(text) > 1, lambda: x @ module.rows, lambda: -x)}

    tf.saved_model.save(module, str(tmp_path / "in"), function)
    samples = [np.array([b"c", b"zz", b"a"], object), np.array([b"b"], object)]
    wanted = [function(each)["y"] for each in samples]
    export(tmp_path / "in", tmp_path / "out", "savedmodel", samples=samples)
    (tmp_path / "words.txt").unlink()
    (tmp_path / "in").rename(tmp_path / "gone")
    for text, want in zip(samples, wanted, strict=True):
        np.testing.assert_allclose(served(tmp_path / "out", text=text)["y"], want, 1e-5)
    assert graphkiln.load(tmp_path / "out", device="cpu").run({"text": samples[1]})["y"] == pytest.approx(
        wanted[1].numpy()
    )


def test_a_model_that_tf_trt_converted(tmp_path):
    from tests.tfgraph.test_tensorrt import ANSWERS, X, write_graph

    export(write_graph(tmp_path, segment_func=lambda name: {"func": {"name": name}}), tmp_path / "out", "savedmodel")
    got = served(tmp_path / "out", x=X)
    for name, want in zip(sorted(got), ANSWERS.values(), strict=True):
        np.testing.assert_allclose(got[name], want, 1e-5, 1e-6)


def test_an_engine_has_no_graph_to_give(tmp_path):
    graphkiln.load(GRAPH_DEF, device="cpu").save(tmp_path / "m.engine")
    with pytest.raises(graphkiln.InputError, match="holds no TensorFlow graph"):
        export(tmp_path / "m.engine", tmp_path / "out", "savedmodel")
