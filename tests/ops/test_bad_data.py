"""Data for which TensorFlow has no answer gets an error that names the node and the cause, and never a number."""

import numpy as np
import pytest

import graphkiln
from tests.ops.table import floats
from tests.support.devices import DEVICES
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")
raw = tf.raw_ops
MATRIX, PICTURE = floats(3, 2), floats(1, 2, 2, 1)

CASES = {
    "negative-index": (lambda n: tf.gather(MATRIX, n), [0, -1], "'GatherV2' fails: an index is negative"),
    "index-past-the-end": (lambda n: tf.gather(MATRIX, n), [3], "'GatherV2' fails: .*out of (data bounds|range)"),
    "negative-point": (
        lambda n: tf.gather_nd(MATRIX, n),
        [[0, -1]],
        "'GatherNd' fails: an index is (negative|out of range)",
    ),
    "scatter-outside": (lambda n: tf.scatter_nd(n, [1.0], [3, 2]), [[0, 2]], "an index is out of range"),
    "slice-outside": (lambda n: tf.slice(MATRIX, [n, 0], [2, 1]), 2, "'Slice' fails: the slice reaches outside"),
    "negative-padding": (lambda n: tf.pad(MATRIX, [[n, 0], [0, 0]]), -1, "'Pad' fails: its paddings are negative"),
    "mirror-too-wide": (lambda n: tf.pad(MATRIX, [[n, 0], [0, 0]], "SYMMETRIC"), 4, "wider than its input"),
    "range-backwards": (lambda n: tf.range(0, 5, n), -1, "its step does not lead to its limit"),
    "unsorted-segments": (lambda n: tf.math.segment_sum(MATRIX, n), [1, 0, 1], "not in order"),
    "one-id-for-all-rows": (lambda n: tf.math.unsorted_segment_sum(MATRIX, n, 2), [1], "do not fit"),
    "too-few-partitions": (lambda n: tf.dynamic_partition(MATRIX, n, 2), [1, 0], "do not fit"),
    "broadcast-shrinks": (lambda n: tf.broadcast_to(MATRIX, [n, 2]), 1, "the shapes of its inputs do not fit"),
    "no-permutation": (tf.math.invert_permutation, [0, 0], "its input is not a permutation"),
    "negative-depth": (lambda n: tf.one_hot([0], n), -1, "a size is negative"),
    "division-by-zero": (lambda n: 7 // n, [1, 0], "'floordiv' fails: .* by zero"),
    "best-of-nothing": (lambda x: tf.argmax(x, 0), floats(0, 2), "'ArgMax' fails: its inputs do not fit the op"),
    "singular-matrix": (tf.linalg.inv, np.zeros((2, 2), np.float32), "'MatrixInverse' fails: .*Singular"),
    "negative-scale": (
        lambda x: raw.ScaleAndTranslate(images=PICTURE, size=[2, 2], scale=x, translation=[0.0, 0.0]),
        np.float32([1, -1]),
        "is not positive",
    ),
    "range-upside-down": (
        lambda x: raw.QuantizeAndDequantizeV2(input=MATRIX, input_min=x, input_max=1.0, range_given=True),
        np.float32(2),
        "its range is upside down",
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_is_refused_as_by_tensorflow(name, device, tmp_path):
    function, array, message = CASES[name]
    arrays = [array if hasattr(array, "dtype") else np.int32(array)]
    traced = trace(function, arrays, [[None] * arrays[0].ndim])
    with pytest.raises(tf.errors.OpError):
        tensorflow_answers(traced, arrays)
    with pytest.raises(graphkiln.GraphkilnError, match=message):
        traced.run(tmp_path, arrays, device=device)


@pytest.mark.parametrize("pool", [tf.nn.max_pool2d, tf.nn.avg_pool2d])
@pytest.mark.parametrize("stated", [None, {"x0": "1x2x2x1"}])
def test_a_picture_smaller_than_the_window_is_not_pooled(pool, stated, tmp_path):
    """TensorFlow gives a picture with no pixels. ONNX Runtime would give one pixel."""
    traced = trace(lambda x: pool(x, 3, 2, "VALID"), [PICTURE], [[None, None, None, 1]])
    with pytest.raises(graphkiln.GraphkilnError, match="its input is smaller than its window"):
        traced.run(tmp_path, [PICTURE], device="cpu", shapes=stated)


def test_the_lowest_integer_over_minus_one_does_not_end_the_process(tmp_path):
    arrays = [np.int64([-(2**63), 6]), np.int64(-1)]
    quotients, remainders = trace(lambda x, y: [x // y, x % y], arrays).run(tmp_path, arrays, device="cpu")
    assert (quotients.tolist(), remainders.tolist()) == ([-(2**63), -6], [0, 0])
