"""A checkpoint of a training graph answers as the same network does when TensorFlow builds it for inference."""

import logging
from contextlib import contextmanager

import numpy as np
import pytest

import graphkiln
from graphkiln import GraphkilnError, ModelError
from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.sessions import save_checkpoint, session, weight

tf = pytest.importorskip("tensorflow.compat.v1")
moving_averages = pytest.importorskip("tensorflow.python.training.moving_averages")

BATCH, ROW = 4, (2, 2, 3)
X = floats(7, *ROW)


def variables(scope="norm"):
    statistics = (weight(f"{scope}/{name}", 3, low=0.5, trainable=False) for name in ("first", "second"))
    return weight(f"{scope}/gamma", 3), weight(f"{scope}/beta", 3), *statistics


def subtracted(moving, value):
    return moving_averages.assign_moving_average(moving, value, 0.9, zero_debias=False)


def debiased(moving, value):
    return moving_averages.assign_moving_average(moving, value, 0.9, zero_debias=True)


def blended(moving, value):
    return tf.assign(moving, moving * 0.9 + (1 - 0.9) * value)


def corrected(moving, value):
    return subtracted(moving, value * tf.constant(15 / 16))


def batch_norm(x, training, fused=True, update=subtracted, waits=False):
    scale, offset, *moving = variables()
    if not training:
        return tf.nn.batch_normalization(x, *moving, offset, scale, 0.001)
    if fused:
        y, *statistics = tf.nn.fused_batch_norm(x, scale, offset)
    else:
        statistics = tf.nn.moments(x, [0, 1, 2])
        y = tf.nn.batch_normalization(x, *statistics, offset, scale, 0.001)
    updates = list(map(update, moving, statistics))
    with tf.control_dependencies(updates if waits else []):
        return tf.identity(y)


def self_updating_norm(x, training):
    scale, offset, *moving = variables()
    y, *updated = tf.nn.fused_batch_norm(x, scale, offset, *moving, is_training=training, exponential_avg_factor=0.1)
    with tf.control_dependencies(list(map(tf.assign, moving, updated)) if training else []):
        return tf.identity(y)


def norm_with_no_updates(x, training):
    moving = [weight(f"norm/{name}", 3, low=0.5, trainable=False) for name in ("moving_mean", "moving_variance")]
    operands = (weight("norm/gamma", 3), weight("norm/beta", 3), *(() if training else moving))
    return tf.nn.fused_batch_norm(x, *operands, is_training=training)[0]


def layer_norm(x, training):
    """As Keras spells it."""
    rows = tf.reshape(tf.transpose(x, [1, 2, 3, 0]), [1, 1, 12, -1])
    ones = tf.ones(tf.shape(x)[:1])
    normal = tf.nn.fused_batch_norm(rows, ones, ones * 0)[0]
    return tf.reshape(tf.transpose(normal), tf.shape(x)) * weight("gamma", 3)


def floor_dropout(x, keep):
    """Up to TensorFlow 1.13."""
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


def cast_dropout(x, rate):
    """From 1.14."""
    return x * (1 / (1 - tf.constant(rate))) * tf.cast(tf.random.uniform(tf.shape(x)) >= rate, tf.float32)


def stateless_dropout(x):
    import tensorflow

    return tensorflow.nn.experimental.stateless_dropout(x, 0.3, [1, 2], noise_shape=[BATCH, 1, 1, 1])


def only_in_training(layer):
    return lambda x, training: layer(x) if training else x


def behind_flag(make_flag, negated=False):
    def layer(x, training):
        if not training:
            return batch_norm(x, False)
        flag = make_flag()
        with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE):
            variables()
            branches = [lambda: tf.nn.dropout(batch_norm(x, True, waits=True), rate=0.5), lambda: batch_norm(x, False)]
            return tf.cond(flag, *(branches[::-1] if negated else branches))

    return layer


LAYERS = {
    "fused": (batch_norm, "Switched 1 batch norm"),
    "fused, waiting": (lambda x, t: batch_norm(x, t, waits=True), "Removed 2 updates"),
    "fused, debiased": (lambda x, t: batch_norm(x, t, update=debiased, waits=True), "Switched 1"),
    "fused, corrected": (lambda x, t: batch_norm(x, t, update=corrected), "Switched 1"),
    "fused, self-updating": (self_updating_norm, "Switched 1"),
    "fused, no updates": (norm_with_no_updates, "Switched 1"),
    "moments": (lambda x, t: batch_norm(x, t, fused=False), "Replaced 2 batch moments"),
    "moments, blended": (lambda x, t: batch_norm(x, t, fused=False, update=blended, waits=True), "Replaced 2"),
    "dropout": (only_in_training(lambda x: tf.nn.dropout(x, rate=0.3)), "Removed dropout"),
    "dropout, stateless": (only_in_training(stateless_dropout), "Removed dropout"),
    "dropout, cast": (only_in_training(lambda x: cast_dropout(x, 0.3)), "Removed dropout"),
    "dropout, floor": (only_in_training(lambda x: floor_dropout(x, 0.7)), "Removed dropout"),
    "dropout, fed": (only_in_training(lambda x: floor_dropout(x, tf.placeholder(tf.float32, []))), "Removed dropout"),
    "flag": (behind_flag(lambda: tf.placeholder(tf.bool, [])), "to false"),
    "flag, negated": (behind_flag(lambda: tf.placeholder(tf.bool, [], "testing"), negated=True), "'testing' to true"),
    "flag, default": (behind_flag(lambda: tf.placeholder_with_default(True, [], "mode")), "'mode' to false"),
}


def network(layer, x, training):
    x = layer(tf.nn.conv2d(x, weight("kernel", 1, 1, 3, 3), [1] * 4, "SAME"), training)
    return tf.matmul(tf.reshape(x, [x.shape[0], 12]), weight("dense", 12, 5), name="logits")


def write_training(folder, layer, resource_variables=False, feed=None, finish=None):
    with session(resource_variables) as opened:
        x, labels = feed() if feed else (tf.placeholder(tf.float32, [BATCH, *ROW], "x"), tf.placeholder(tf.int32))
        logits = network(layer, x, True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
        tf.summary.scalar("loss", loss)
        tf.train.AdamOptimizer().minimize(loss)
        if finish:
            finish(logits)
        return save_checkpoint(opened, folder)


def inference(layer, x=X):
    with session() as opened:
        logits = network(layer, tf.constant(x), False)
        opened.run(tf.global_variables_initializer())
        return opened.run(logits)


@pytest.mark.parametrize("name", LAYERS)
def test_it_answers_as_in_inference(tmp_path, name):
    layer, change = LAYERS[name]
    want = inference(layer)
    for resource_variables in (False, True) if "dropout" not in name else (False,):
        engine = graphkiln.load(write_training(tmp_path, layer, resource_variables), device="cpu")
        assert change in " ".join(engine.changes)
        assert engine.changes[-1] == "Freed the batch size, which was 4."
        for _ in range(2):  # nothing is updated
            assert_same(engine.run({"x": X})["logits"], want)


def test_layer_norm_stays_in_training_mode(tmp_path):
    engine = graphkiln.load(write_training(tmp_path, layer_norm), outputs="logits", device="cpu")
    assert "batch norm" not in " ".join(engine.changes)
    assert_same(engine.run({"x": X[:BATCH]})["logits"], inference(layer_norm, X[:BATCH]))


def test_rows_that_mix_keep_their_batch_size(tmp_path):
    def mixing(x, training):
        return tf.nn.fused_batch_norm(x, *variables()[:2])[0]

    engine = graphkiln.load(write_training(tmp_path, mixing), device="cpu")
    assert engine.inputs["x"].shape == (BATCH, *ROW)
    assert [change.split()[0] for change in engine.changes] == ["Left", "Kept"]
    assert_same(engine.run({"x": X[:BATCH]})["logits"], inference(mixing, X[:BATCH]))


SIZED_BY_BATCH = {
    "flattened": lambda x, t: tf.reshape(tf.reshape(x, [x.shape[0], -1]), [x.shape[0], 2, 2, 3]),
    "merged": lambda x, t: tf.reshape(tf.reshape(x, [x.shape[0] * 4, 3]) @ weight("w", 3, 3), x.shape),
    "first state": lambda x, t: x + tf.ones(x.shape) + tf.fill(x.shape, 2.0),
    "upsampled": lambda x, t: tf.nn.conv2d_transpose(x[:, :1, :1], weight("w", 2, 2, 3, 3), x.shape, [1, 2, 2, 1]),
}


@pytest.mark.parametrize("name", SIZED_BY_BATCH)
def test_sizes_follow_the_batch(tmp_path, name):
    engine = graphkiln.load(write_training(tmp_path, SIZED_BY_BATCH[name]), device="cpu")
    assert_same(engine.run({"x": X})["logits"], inference(SIZED_BY_BATCH[name]))


def test_a_sampled_mask_is_not_dropout(tmp_path):
    def sampling(x, training):
        return x * 3 * tf.floor(0.5 + tf.random.uniform(tf.shape(x)))

    changes = graphkiln.load(write_training(tmp_path, sampling), device="cpu").changes
    assert [change.split()[0] for change in changes] == ["Kept", "Left"]
    assert "random ops that are not dropout: 'random_uniform/RandomUniform'" in changes[1]


def test_what_the_caller_feeds_is_left_to_them(tmp_path):
    def layer(x, training):
        x = behind_flag(lambda: tf.placeholder(tf.bool, [], "phase"))(x, training)
        return floor_dropout(x, tf.placeholder(tf.float32, [], "keep")) if training else x

    engine = graphkiln.load(write_training(tmp_path, layer), inputs=["x", "keep", "phase"], device="cpu")
    answers = [engine.run({"x": X[:BATCH], "keep": keep, "phase": False})["logits"] for keep in (1.0, 0.5)]
    assert_same(answers[0], inference(layer, X[:BATCH]))
    assert not np.allclose(*answers)


def iterator():
    rows = tf.data.Dataset.from_tensor_slices((tf.placeholder(tf.float32, [None, *ROW]), tf.zeros(8, tf.int32)))
    return tf.data.make_initializable_iterator(rows.batch(BATCH, drop_remainder=True)).get_next()


def queue():
    return tf.FIFOQueue(8, [tf.float32, tf.int32], [ROW, []], name="queue").dequeue_many(BATCH)


def replicas():
    """No session can hold a TPU's ops, so these stand in for them until the graph is saved."""
    shards = tf.split(tf.placeholder(tf.float32, [2 * BATCH, *ROW], "all"), 2)
    with tf.control_dependencies([tf.no_op("metadata")]):
        return tf.identity(tf.add_n(shards, "input0")), tf.placeholder(tf.int32)


@contextmanager
def edited(prefix):
    path = prefix.with_name(f"{prefix.name}.meta")
    yield (meta_graph := tf.MetaGraphDef.FromString(path.read_bytes()))
    path.write_bytes(meta_graph.SerializeToString())


@pytest.mark.parametrize(
    ("feed", "name"), [(iterator, "IteratorGetNext"), (queue, "queue_DequeueMany"), (replicas, "input0")]
)
def test_the_caller_takes_the_place_of_a_feeder(tmp_path, feed, name):
    path, want = write_training(tmp_path, batch_norm, feed=feed), inference(batch_norm)
    with edited(path) as meta_graph:
        for node in meta_graph.graph_def.node:
            node.op = {"metadata": "TPUReplicateMetadata", "input0": "TPUReplicatedInput"}.get(node.name, node.op)
    for inputs in (None, name):
        engine = graphkiln.load(path, inputs=inputs, device="cpu")
        assert engine.changes[0].startswith(f"Cut the graph at {name!r}")
        assert_same(engine.run({name: X})["logits"], want)


def test_outputs_are_chosen_only_if_obvious(tmp_path):
    path = write_training(tmp_path, batch_norm, finish=lambda logits: tf.nn.softmax(logits, name="scores"))
    assert list(graphkiln.load(path, device="cpu").outputs) == ["scores"]
    path = write_training(tmp_path, batch_norm, finish=lambda logits: (tf.nn.softmax(logits), tf.argmax(logits, 1)))
    with pytest.raises(ModelError, match=r"The likely ones are 'Softmax', 'ArgMax', 'logits'\. Name"):
        graphkiln.load(path)


def test_moving_averages_are_an_option(tmp_path):
    with session() as opened:
        averaged, plain = weight("averaged"), weight("plain")
        tf.add(tf.placeholder(tf.float32, [None], "x") * averaged, plain, "y")
        (average := tf.train.ExponentialMovingAverage(0.9)).apply([averaged])
        for variable, value in [(averaged, 2), (average.average(averaged), 3), (plain, 10)]:
            opened.run(variable.assign(value))
        tf.train.Saver().save(opened, str(tmp_path / "both/model"))
        tf.train.Saver([averaged, plain]).save(opened, str(tmp_path / "plain/model"))
    last, averages = (graphkiln.load(tmp_path / "both", moving_averages=each, device="cpu") for each in (False, True))
    assert [engine.run({"x": [1.0]})["y"].item() for engine in (last, averages)] == [12, 13]
    assert "--moving-averages" in last.changes[0]
    assert list(averages.changes) == ["Took the moving averages of 1 weight."]
    with pytest.raises(GraphkilnError, match="has no moving averages"):
        graphkiln.load(tmp_path / "plain", moving_averages=True)


def test_changes_are_logged_and_saved(tmp_path, caplog):
    path = write_training(tmp_path, batch_norm, finish=lambda _: tf.add_to_collection("losses", tf.constant(0.0)))
    with edited(path) as meta_graph:
        meta_graph.collection_def["losses"].node_list.value.append("gone/value:0")
    engine = graphkiln.load(path, device="cpu")
    assert [message for _, level, message in caplog.record_tuples if level == logging.WARNING] == list(engine.changes)
    assert "Ignored the collection 'losses', which names the missing 'gone/value:0'." in engine.changes
    engine.save(tmp_path / "model.engine")
    again = graphkiln.load(tmp_path / "model.engine", device="cpu")
    assert (list(again.changes), again.source_kind) == (list(engine.changes), "checkpoint")


def test_a_frozen_graph_changes_only_where_an_input_is_left_out(tmp_path):
    with session() as opened:
        x, keep = tf.placeholder(tf.float32, [BATCH], "x"), tf.placeholder(tf.float32, [], "keep")
        y = floor_dropout(x, keep)
        tf.identity(tf.cond(tf.placeholder(tf.bool, [], "phase_train"), lambda: y * 0, lambda: y * 2), "y")
        (tmp_path / "model.pb").write_bytes(opened.graph_def.SerializeToString())
    whole = graphkiln.load(tmp_path / "model.pb", outputs="y", device="cpu")
    assert (list(whole.inputs), list(whole.changes)) == (["keep", "phase_train", "x"], [])
    settled = graphkiln.load(tmp_path / "model.pb", inputs="x", outputs="y", device="cpu")
    assert len(settled.changes) == 2
    assert settled.run({"x": [1.0, 2, 3, 4]})["y"].tolist() == [2, 4, 6, 8]
