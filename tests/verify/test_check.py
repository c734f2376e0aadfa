"""Each way that a model can be broken is found and named, and what only looks broken is not."""

import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import graphkiln
from graphkiln.verify import screen
from tests.support.commands import run_command
from tests.support.graphs import trace
from tests.support.nets import images, rows
from tests.support.paths import GRAPH_DEF, SAVED_MODEL

PICTURES, ROWS = images(16), rows(16, 8)


def weights(*shape):
    return np.random.default_rng(shape).normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype(np.float32)


def fused_norm(x, mean, variance, training):
    given = () if training else (mean, variance)
    return tf.nn.fused_batch_norm(x, 1 + weights(8) / 9, weights(8) / 9, *given, is_training=training, name="norm")[0]


def spelled_norm(x, mean, variance, training):
    given = tf.nn.moments(x, [0, 1, 2]) if training else map(tf.constant, (mean, variance))
    return tf.nn.batch_normalization(x, *given, weights(8) / 9, 1 + weights(8) / 9, 1e-3, name="norm")


def classifier(norm=fused_norm, mean=0.01, variance=0.6, training=False, after=lambda x: x):
    """With the defaults, its statistics are those of pictures in -1..1."""

    def network(x):
        x = tf.nn.conv2d(x, weights(3, 3, 3, 8), 1, "SAME")
        x = norm(x, np.full(8, mean, np.float32), np.full(8, variance, np.float32), training) if norm else x
        return tf.nn.softmax(tf.reshape(after(tf.nn.relu(x)), [-1, 512]) @ (4 * weights(512, 5)))

    return network


@pytest.fixture
def saved(tmp_path):
    def saved(function, *arrays):
        traced = trace(function, arrays, [(None, *each.shape[1:]) if each.ndim else () for each in arrays])
        (tmp_path / "model.pb").write_bytes(traced.graph_def)
        return {"path": tmp_path / "model.pb", "inputs": traced.inputs, "outputs": traced.outputs}

    return saved


def with_nan(array):
    return np.where(np.arange(array.size).reshape(array.shape) == 3, np.nan, array).astype(np.float32)


BROKEN = {
    "variances near zero": (classifier(variance=1e-9), PICTURES, "moving-statistics", "norm"),
    "spelled-out variances near zero": (
        classifier(spelled_norm, variance=1e-9),
        PICTURES,
        "moving-statistics",
        "norm/mul_1",
    ),
    "statistics never updated": (classifier(mean=0, variance=1), PICTURES, "moving-statistics", "norm"),
    "statistics of other data": (classifier(mean=1e5, variance=4), PICTURES, "moving-statistics", "norm"),
    "fused norm in training": (classifier(training=True), PICTURES, "training-batch-norm", "norm"),
    "spelled-out norm in training": (classifier(spelled_norm, training=True), PICTURES, "row-mixing", "moments/mean"),
    "dropout": (classifier(after=lambda x: tf.nn.dropout(x, rate=0.3)), PICTURES, "dropout", "dropout/SelectV2"),
    "weights never restored": (lambda x: tf.matmul(x, np.zeros((8, 4), "f"), name="fc") + 1, ROWS, "constant", "fc"),
    "a dead layer": (lambda x: tf.nn.relu(-tf.abs(x), "dead") @ weights(8, 4), ROWS, "all-zero", "dead"),
    "no path from the input": (lambda x: tf.constant([1.0, 2.0]), ROWS, "constant", "y0"),
    "NaN in the weights": (lambda x: tf.matmul(x, with_nan(weights(8, 4)), name="fc") * 2, ROWS, "non-finite", "fc"),
    "a negative root": (lambda x: tf.sqrt(-1 - x * x, "root") @ weights(8, 4), ROWS, "non-finite", "root"),
    "centred on the batch": (lambda x: tf.subtract(x, tf.reduce_mean(x, 0), "c") + x, ROWS, "row-mixing", "Mean"),
}


@pytest.mark.parametrize("with_samples", [False, True])
@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_model_gets_its_cause_and_its_node(saved, case, with_samples):
    function, samples, kind, node = BROKEN[case]
    first = graphkiln.check(**saved(function, samples), samples=samples if with_samples else None).findings[0]
    assert (first.kind, first.node) == (kind, node)


def detector(x):
    found = tf.reshape(tf.reduce_mean(x, [1, 2]) @ weights(3, 50), [-1, 10, 5])
    return tf.image.combined_non_max_suppression(
        found[:, :, None, :4], tf.sigmoid(found[..., 4:] - 999), 3, 3, 0.5, 0.5
    )


def layer_norm(x):
    """As Keras writes it."""
    ones = tf.ones(tf.shape(x)[:1])
    return tf.reshape(
        tf.nn.fused_batch_norm(tf.reshape(x, [1, -1, 8, 1]), ones, 0 * ones, data_format="NCHW")[0], [-1, 8]
    )


HEALTHY = {
    "a classifier": (classifier(), PICTURES),
    "a classifier with a spelled-out norm": (classifier(spelled_norm), PICTURES),
    "one class for all noise": (lambda x: tf.argmax(tf.nn.softmax(tf.tanh(x) @ weights(8, 3) + [99, 0, 0]), 1), ROWS),
    "a detector that finds nothing in noise": (detector, PICTURES),
    "a constant output beside a live one": (lambda x: (x @ weights(8, 2), tf.constant([b"no", b"yes"])), ROWS),
    "a logarithm": (lambda x: tf.log(x - 1000) @ weights(8, 2), 2000 + ROWS),
    "columns in large units": (lambda x: tf.nn.softmax((x - 2000) @ weights(8, 3)), 2000 + ROWS),
    "layer norm": (layer_norm, ROWS),
    "sampling": (lambda x: x + tf.random.normal(tf.shape(x)), ROWS),
    "dropout at a rate of zero": (lambda x: x * tf.floor(1 + tf.random.uniform(tf.shape(x))), ROWS),
    "a rate that the caller sets": (lambda x, rate: tf.nn.dropout(x, rate=rate), ROWS, np.float32(0)),
    "a running sum over time": (lambda x: tf.cumsum(x), ROWS),
    "a total": (lambda x: tf.reduce_sum(x, 0), ROWS),
    "a shape": (lambda x: tf.shape(x), ROWS),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_model_has_no_findings(saved, case):
    function, *arrays = HEALTHY[case]
    model = saved(function, *map(np.asarray, arrays))
    assert graphkiln.check(**model).findings == []
    assert graphkiln.check(**model, samples=dict(zip(model["inputs"], arrays, strict=True))).findings == []
    assert screen(graphkiln.load(**model, device="cpu")) == []


@pytest.mark.parametrize(("norm", "node"), [(fused_norm, "norm"), (None, "x0")])
def test_bytes_given_to_a_network_for_small_numbers(saved, norm, node):
    [finding] = graphkiln.check(**saved(classifier(norm), PICTURES), samples=(PICTURES + 1) * 127.5).findings
    assert (finding.kind, finding.node) == ("input-range", node)
    assert "255" in finding.evidence and "x / " in finding.mend


def test_small_numbers_given_to_a_network_for_bytes(saved):
    [finding] = graphkiln.check(**saved(classifier(variance=2e4), PICTURES), samples=(PICTURES + 1) / 2).findings
    assert (finding.kind, "smaller" in finding.evidence) == ("input-range", True)


def test_a_sample_that_holds_nan_is_blamed_and_not_the_model(saved):
    [finding] = graphkiln.check(**saved(lambda x: x @ weights(8, 4), ROWS), samples=with_nan(ROWS)).findings
    assert (finding.kind, finding.node, finding.certain) == ("non-finite", "x0", False)


def test_a_loop_that_only_the_data_ends_gets_no_probes(saved):
    model = saved(lambda x: tf.while_loop(lambda x: tf.reduce_max(x) < 9, lambda x: [x * 2], [x]), ROWS)
    assert "only the data ends" in graphkiln.check(**model).basis


@pytest.mark.parametrize(
    ("case", "certain"),
    [
        ("weights never restored", True),
        ("no path from the input", True),
        ("a negative root", True),
        ("NaN in the weights", False),
        ("dropout", False),
        ("fused norm in training", False),
    ],
)
def test_a_screen_is_certain_only_of_a_useless_model(saved, case, certain):
    [finding] = screen(graphkiln.load(**saved(*BROKEN[case][:2]), device="cpu"))
    assert finding.certain == certain


def test_a_screen_of_a_healthy_model_takes_three_calls():
    engine, calls = graphkiln.load(GRAPH_DEF, device="cpu"), []
    [runner] = engine.executor.runners
    engine.executor.runners = [lambda arrays: calls.append(arrays) or runner(arrays)]
    assert (screen(engine), len(calls)) == ([], 3)


def test_the_command_exits_with_0_1_or_2(saved, capsys, tmp_path):
    assert run_command(capsys, "check", SAVED_MODEL)[:2] == (0, "Nothing was found wrong, on probes.\n")
    status, printed, _ = run_command(capsys, "check", saved(*BROKEN["dropout"][:2])["path"], "--json")
    assert (status, json.loads(printed)["findings"][0]["kind"]) == (1, "dropout")
    assert run_command(capsys, "check", SAVED_MODEL, "--samples", tmp_path / "absent.npz")[0] == 2
