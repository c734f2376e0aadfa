"""Small models for the server's tests, written by TensorFlow."""

import numpy as np

ECHOED_TYPES = ("bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64", "string")


def _tensorflow():
    import tensorflow as tf

    return tf.compat.v1


def placeholders(tf, inputs):
    return {name: tf.placeholder(dtype, shape, name) for name, (dtype, shape) in inputs.items()}


def write_graph(repository, name, inputs, function, config="", version=1):
    """`inputs` has a type and a shape by name. `function` takes TensorFlow and them, and names the outputs."""
    tf = _tensorflow()
    with tf.Graph().as_default() as graph:
        for key, tensor in function(tf, **placeholders(tf, inputs)).items():
            tf.identity(tensor, key)
    folder = repository / name / str(version)
    folder.mkdir(parents=True)
    (folder / "model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())
    if config:
        (folder.parent / "config.pbtxt").write_text(config)
    return folder / "model.graphdef"


def write_saved_model(folder, make_signatures):
    """Its main op fills any tables."""
    tf = _tensorflow()
    with tf.Graph().as_default(), tf.Session() as session:
        signatures = make_signatures(tf)
        session.run(tf.global_variables_initializer())
        builder = tf.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=tf.tables_initializer())
        builder.save()


def write_half_plus(folder, offset):
    def signatures(tf):
        half, plus = tf.Variable(0.5), tf.Variable(float(offset))
        x, other = tf.placeholder("float32", [None, 1], "x"), tf.placeholder("float32", [None, 2], "other")
        text = tf.placeholder("string", [None], "text")
        predict = tf.saved_model.predict_signature_def
        return {
            "serving_default": predict({"x": x}, {"y": half * x + plus}),
            "pair": predict({"x": x, "other": other}, {"sum": x + other, "y": half * x + plus}),
            "echo": predict({"text": text}, {"same": tf.identity(text), "same_bytes": tf.identity(text)}),
            "total": predict({"x": x}, {"total": tf.reduce_sum(x)}),
        }

    write_saved_model(folder, signatures)


def write_estimator(folder):
    """It takes tf.Examples with the features `x` and `bias`."""

    def signatures(tf):
        examples = tf.placeholder("string", [None], "examples")
        features = tf.parse_example(examples, {name: tf.FixedLenFeature([1], "float32") for name in ("x", "bias")})
        y = 0.5 * features["x"] + features["bias"]
        classes = tf.tile([["low", "high"]], [tf.shape(y)[0], 1])
        return {
            "serving_default": tf.saved_model.classification_signature_def(examples, classes, tf.concat([-y, y], 1)),
            "regress": tf.saved_model.regression_signature_def(examples, y),
        }

    write_saved_model(folder, signatures)


def write_namer(folder):
    """A classifier that names its class from a table, and has outputs of one shape in no order."""

    def signatures(tf):
        x = tf.placeholder("float32", [None, 2], "x")
        names = tf.lookup.KeyValueTensorInitializer(np.int64([0, 1]), ["left", "right"])
        name = tf.lookup.StaticHashTable(names, "none").lookup(tf.argmax(x, 1))
        outputs = {"name": name, "index": tf.argmax(x, 1), "z": x + 1, "a": x + 2, "m": x + 3}
        return {"serving_default": tf.saved_model.predict_signature_def({"x": x}, outputs)}

    write_saved_model(folder, signatures)


def write_counter(folder):
    """Each call of its main signature adds one to a count, which the other signature reads."""

    def signatures(tf):
        x, count = tf.placeholder("float32", [None, 1], "x"), tf.Variable(0.0)
        predict = tf.saved_model.predict_signature_def
        return {
            "serving_default": predict({"x": x}, {"y": x + count.assign_add(1.0)}),
            "peek": predict({"x": x}, {"y": x + count}),
        }

    write_saved_model(folder, signatures)


def write_plus(repository, name, offset, version=1, config=""):
    inputs = {"x": ("float32", [None, 2])}
    return write_graph(repository, name, inputs, lambda tf, x: {"y": x + float(offset)}, config, version)


def write_slow(repository, name, config=""):
    """A row takes some tens of milliseconds, and comes back as it was."""

    def compute(tf, x):
        square = tf.reshape(x, [-1, 1, 1]) * np.eye(384, dtype=np.float32)
        for _ in range(16):
            square = tf.nn.relu(tf.matmul(square, tf.sign(square)))
        return {"y": tf.reduce_max(square, axis=2)[:, :1]}

    write_graph(repository, name, {"x": ("float32", [None, 1])}, compute, config)


ENSEMBLE = """
platform: "ensemble" max_batch_size: 8
input { name: "first" data_type: TYPE_FP32 dims: 2 }
output { name: "last" data_type: TYPE_FP32 dims: 2 }
ensemble_scheduling {
  step { model_name: "add" model_version: -1
         input_map { key: "a" value: "first" } input_map { key: "b" value: "middle" }
         output_map { key: "sum" value: "last" } }
  step { model_name: "plus" model_version: 1
         input_map { key: "x" value: "first" } output_map { key: "y" value: "middle" } }
}
"""
RESHAPED = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 4 reshape { shape: [2, 2] } }
output { name: "y" data_type: TYPE_FP32 dims: 1 reshape { } }
"""


def write_repository(repository):
    rows = ("float32", [None, None])
    write_graph(
        repository, "add", {"a": rows, "b": rows}, lambda tf, a, b: {"sum": a + b, "gap": a - b}, "max_batch_size: 16"
    )
    typed = {name: (name, [None, None]) for name in ECHOED_TYPES}
    write_graph(repository, "echo", typed, lambda tf, **given: {f"{name}_out": x for name, x in given.items()})
    write_graph(repository, "same", {"x": rows}, lambda tf, x: {"y": x}, "max_batch_size: 8")
    write_graph(
        repository, "mean", {"x": rows}, lambda tf, x: {"y": tf.reduce_mean(x, 1, keepdims=True)}, "max_batch_size: 64"
    )
    centred = "max_batch_size: 64 dynamic_batching {}"
    write_graph(repository, "centred", {"x": rows}, lambda tf, x: {"y": x - tf.reduce_mean(x, 0)}, centred)
    write_graph(repository, "scaled", {"x": rows, "scale": ("float32", [])}, lambda tf, x, scale: {"y": x * scale})
    write_graph(repository, "positive", {"x": rows}, lambda tf, x: {"y": tf.boolean_mask(x, x > 0)})
    squares = {"x": ("float32", [None, 2, 2])}
    write_graph(repository, "reshaped", squares, lambda tf, x: {"y": tf.reduce_sum(x, [1, 2])}, RESHAPED)
    for version in (1, 2):
        write_plus(repository, "plus", version, version, "max_batch_size: 8 version_policy { all {} }")
    write_namer(repository / "namer/1/model.savedmodel")
    write_counter(repository / "counter/1")
    (repository / "flow/1").mkdir(parents=True)
    (repository / "flow/config.pbtxt").write_text(ENSEMBLE)
