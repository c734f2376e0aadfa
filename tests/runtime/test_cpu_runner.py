"""Where a whole session of ONNX Runtime needs help."""

import numpy as np
import pytest

from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")


def residual(x):
    return tf.nn.conv2d(x, floats(3, 3, 16, 32), 2, "SAME") + tf.nn.conv2d(x, floats(1, 1, 16, 32), 2, "SAME")


def test_a_residual_block_of_free_sizes_takes_an_empty_batch(tmp_path):
    pictures = floats(2, 10, 12, 16)
    traced = trace(residual, [pictures], [(None, None, None, 16)])
    engine, (want,) = traced.load(tmp_path, device="cpu"), tensorflow_answers(traced, [pictures])
    for count in (0, 2, 0):  # with oneDNN, TensorFlow itself gives an empty result the wrong shape
        assert_same(engine.run({"x0": pictures[:count]})["y0"], want[:count])


def test_the_rest_of_a_call_is_answered_when_nothing_is_detected(tmp_path):
    def second_stage(x, words):
        return residual(tf.boolean_mask(x, x[:, 0, 0, 0] > 99)), tf.reduce_sum(x), words[::-1]

    arrays = [pictures := floats(2, 10, 12, 16), np.array([b"a", b"b"], object)]
    found, total, words = trace(second_stage, arrays, [(None, None, None, 16), (2,)]).run(
        tmp_path, arrays, device="cpu"
    )
    assert (found.shape, words.tolist()) == ((0, 5, 6, 32), [b"b", b"a"])
    assert_same(total, np.asarray(pictures.sum()))
