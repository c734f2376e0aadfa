"""Whole models, in small. benchmarks/model_families.py has full-size ones."""

import numpy as np
import pytest

import graphkiln
from tests.ops.table import floats, ints
from tests.support.answers import assert_same
from tests.support.devices import DEVICES
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")
networks = pytest.importorskip("tests.ops.cases.networks")
control = pytest.importorskip("tests.support.control")

SIDE, CLASSES, MOST = 12, 3, 40


def anchors(cells):
    """The centre and the size of a square at each cell of a grid."""
    centres = (tf.range(cells, dtype=tf.float32) + 0.5) / cells
    across, down = (tf.reshape(each, [-1]) for each in tf.meshgrid(centres, centres))
    return tf.concat([tf.stack([down, across], 1), tf.fill([cells * cells, 2], 2 / cells)], 1)


def padded(rows):
    extra = MOST - tf.shape(rows)[0]
    zeros = tf.zeros(tf.concat([[tf.maximum(extra, 0)], tf.shape(rows)[1:]], 0))
    return tf.cond(extra < 0, lambda: tf.gather(rows, tf.range(MOST)), lambda: tf.concat([rows, zeros], 0))


def detections(boxes, scores):
    """One picture's: each class is thresholded and suppressed apart, and the best of all are kept."""
    boxes, found = tf.clip_by_value(boxes, 0, 1), []
    for label, column in enumerate(tf.unstack(scores, CLASSES, 1)):
        likely = tf.cast(tf.reshape(tf.where(column > 0.5), [-1]), tf.int32)
        fields = [tf.gather(each, likely) for each in (boxes, column)]
        kept = tf.image.non_max_suppression(*fields, tf.minimum(MOST, tf.size(likely)), 0.3)
        corners, best = (tf.gather(each, kept) for each in fields)
        found.append([corners, best, tf.zeros_like(best) + label])
    fields = [tf.concat(each, 0) for each in zip(*found, strict=True)]
    count = tf.shape(fields[0])[0]
    with tf.control_dependencies([tf.Assert(tf.equal(count, tf.size(fields[1])), ["a box has no score"])]):
        order = tf.nn.top_k(fields[1], count).indices
    return [*(padded(tf.gather(each, order)) for each in fields), tf.cast(tf.minimum(count, MOST), tf.float32)]


def ssd(pictures):
    """As TensorFlow 1's Object Detection API exports it, with a loop over the batch at each end."""
    x = tf.map_fn(lambda each: tf.compat.v1.image.resize(each, [SIDE, SIDE]), tf.cast(pictures, tf.float32))
    x, heads = x * (2 / 255) - 1, []
    for seed in range(2):
        x = tf.nn.relu6(networks.batch_norm(networks.conv(x, 3, 4, 2, seed=seed), seed)) - 1
        heads.append(tf.reshape(networks.conv(x, 1, 4 + CLASSES, seed=seed), [tf.shape(x)[0], -1, 4 + CLASSES]))
    shifts, stretches, logits = tf.split(tf.concat(heads, 1), [2, 2, CLASSES], 2)
    centres, sizes = tf.split(tf.concat([anchors(SIDE // 2), anchors(SIDE // 4)], 0), 2, 1)
    centres, sizes = centres + shifts / 10 * sizes, sizes * tf.exp(stretches / 5)
    boxes = tf.concat([centres - sizes / 2, centres + sizes / 2], 2)
    return tf.map_fn(lambda pair: detections(*pair), (boxes, tf.sigmoid(logits)), [tf.float32] * 4)


@pytest.mark.parametrize("device", DEVICES)
def test_an_ssd_gives_tensorflows_detections(device, tmp_path):
    arrays = [ints(2, 15, 17, 3, low=0, high=256, dtype=np.uint8)]
    traced = trace(control.in_form("v1", ssd), arrays, [[None, None, None, 3]])
    wanted = tensorflow_answers(traced, arrays)
    assert wanted[3].min() > 0
    for got, want in zip(traced.run(tmp_path, arrays, device=device, precision="fp32"), wanted, strict=True):
        assert_same(got, want)


def test_keras_mobilenet_v3_gives_tensorflows_answers(tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV3Small((32, 32, 3), 0.25, weights=None, classes=5, classifier_activation=None)
    pictures = floats(16, 32, 32, 3, low=0, high=255)
    for layer in model.layers:
        layer.momentum = 0.0  # so that one pass sets the batch norms, without which the answers fade to nothing
    model(pictures, training=True)
    tf.saved_model.save(
        model, tmp_path
    )  # whose restore op, unlike that of `model.export`, fills copies of the variables

    (got,) = graphkiln.load(tmp_path, device="cpu").run({"inputs": pictures[:3]}).values()
    assert np.ptp(got, axis=0).min() > 0.01
    assert_same(got, model(pictures[:3]).numpy())
