"""The rules that steer around ONNX Runtime's slow kernels, on matches and on near misses."""

import numpy as np
import pytest

from graphkiln.ir.serialize import to_proto
from graphkiln.ir.values import shape_of
from graphkiln.runtime.cpu.kernel_gaps import runnable
from graphkiln.runtime.cpu.slow_kernels import with_fast_kernels
from graphkiln.runtime.cpu.weights import move_filters_into_bodies
from tests.ops.table import floats, ints
from tests.support.answers import assert_same
from tests.support.graphs import tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")

X, COLOURS, SLOPES = floats(2, 16, 3), floats(3), floats(20)
X[0, 0], X[0, 1] = (np.nan, np.inf, -np.inf), 0


def nodes_for(function, tmp_path, *arrays, shape=(None, 16, 3)):
    """What ONNX Runtime is given, by op, after each of `arrays` has got TensorFlow's answer."""
    arrays = arrays or [X]
    traced = trace(function, arrays[:1], [shape])
    engine = traced.load(tmp_path, device="cpu")
    for array in arrays:
        assert_same(engine.run({"x0": array})["y0"], tensorflow_answers(traced, [array])[0])
    return {node.op_type: node for node in with_fast_kernels(runnable(engine.executor.plan.graph))}


@pytest.mark.parametrize(
    ("constant", "shape"),
    [
        (COLOURS, (16, 3)),
        (COLOURS[None, None, None], (1, 1, 16, 3)),
        (floats(16, 1), (16, 3)),
        (floats(2, 16, 1), (2, 16, 1)),
        (floats(1), (1,)),
    ],
)
def test_only_what_is_the_same_for_each_row_is_repeated_along_it(tmp_path, constant, shape):
    assert shape_of(nodes_for(lambda x: x / constant, tmp_path)["Div"].inputs[1]) == shape


def test_a_row_of_any_width_is_filled(tmp_path):
    assert "Expand" in nodes_for(lambda x: COLOURS - x, tmp_path, X, X[:, :1], X[:, :0], shape=(None, None, 3))


def test_a_mask_of_rows_and_columns_is_widened_before_it_is_joined(tmp_path):
    def masked(x):
        return tf.where((x[:, :1, :1] > -1) & (x[1:, :, :1] > 0), x, 7.0)

    assert shape_of(nodes_for(masked, tmp_path, shape=X.shape)["And"].outputs[0]) == X.shape


@pytest.mark.parametrize(
    ("array", "is_by_planes"),
    [
        (X, True),
        (floats(1, 2, 16, 2, low=-200, high=200), True),
        (X[1], False),
        (X[:, :4], False),
        (floats(1, 16, 16), False),
    ],
)
def test_only_a_few_classes_for_many_pixels_lose_their_softmax(tmp_path, array, is_by_planes):
    nodes = nodes_for(tf.nn.softmax, tmp_path, array, array[:0], shape=(None, *array.shape[1:]))
    assert ("Softmax" not in nodes) == is_by_planes


@pytest.mark.parametrize(
    ("kernel", "options", "is_packed"),
    [
        ((5, 5, 8, 1), {}, True),
        ((3, 21, 8, 8), {"padding": "VALID"}, True),
        ((9, 2, 8, 3), {"strides": 2, "padding": [[0, 0], [3, 1], [0, 2], [0, 0]]}, True),
        ((1, 20, 8, 2), {"strides": (1, 3), "padding": "VALID"}, True),
        ((5, 5, 8, 9), {}, False),
        ((1, 1, 8, 2), {}, False),
        ((5, 5, 8, 1), {"dilations": 2}, False),
        ((5, 5, 4, 2), {}, False),  # in two groups
    ],
)
def test_only_a_large_kernel_with_few_filters_gives_several_pixels_at_once(tmp_path, kernel, options, is_packed):
    def layer(x):
        return tf.nn.conv2d(x, floats(*kernel), **{"strides": 1, "padding": "SAME"} | options) + floats(kernel[-1])

    pictures = [floats(2, 37, 41, 8), floats(1, 9, 21, 8), floats(0, 32, 32, 8), spoilt := floats(1, 32, 32, 8)]
    spoilt[0, 14, 16, 0] = np.inf  # which must not reach the pixels that are computed beside those that read it
    assert ("If" in nodes_for(layer, tmp_path, *pictures, shape=(None, None, None, 8))) == is_packed


def test_a_small_picture_is_not_worth_packing(tmp_path):
    picture = floats(1, 8, 8, 8)
    nodes = nodes_for(lambda x: tf.nn.conv2d(x, floats(5, 5, 8, 1), 1, "SAME"), tmp_path, picture, shape=picture.shape)
    assert "If" not in nodes


@pytest.mark.parametrize(
    ("function", "is_relu"),
    [
        (lambda x: tf.where(x > 0, x, COLOURS * x), True),
        (lambda x: tf.where(x > 0, x, x * x), False),
        (lambda x: tf.where(x > 0, x, np.float32([np.inf, 1, 1]) * x), False),
        (lambda x: tf.where(x > 1, x, COLOURS * x), False),
        (lambda x: tf.where(x > 0, x, COLOURS * -x), False),
        (lambda x: tf.where(x > 0, x, floats(2, 1, 1, 1) * x), True),
    ],
)
def test_only_a_parametric_relu_loses_its_where(tmp_path, function, is_relu):
    assert ("Where" not in nodes_for(function, tmp_path)) == is_relu


@pytest.mark.parametrize(
    ("activation", "is_relu"),
    [
        (lambda y: tf.where(y > 0, y, y * SLOPES), True),
        (lambda y: tf.nn.relu(y) + SLOPES * (y - abs(y)) * 0.5, True),
        (lambda y: tf.nn.relu(y) + -SLOPES * tf.nn.relu(-y), True),
        (lambda y: tf.where(y > np.zeros((2, 1, 1, 1), np.float32), y, y * SLOPES), False),
        (lambda y: tf.nn.relu(y) + SLOPES * (abs(y) - y), False),
        (lambda y: tf.nn.relu(y) + SLOPES * (y - abs(y + 1)), False),
        (lambda y: tf.nn.relu(y) + y * tf.nn.relu(-y), False),
        (lambda y: tf.nn.relu(y) + floats(16, 20) * tf.nn.relu(-y), False),
    ],
)
def test_only_a_parametric_relu_keeps_to_the_ops_of_the_blocked_layout(tmp_path, activation, is_relu):
    def layer(x):
        return activation(tf.nn.conv2d(x, floats(1, 1, 3, 20), 1, "SAME"))

    nodes = nodes_for(layer, tmp_path, X[None], shape=(None, None, None, 3))
    assert (not {"Abs", "Min", "Neg", "Where"} & nodes.keys()) == is_relu


@pytest.mark.parametrize(("classes", "is_by_planes"), [(3, True), (6, False)])
def test_softmax_is_seen_through_a_list_of_pixels(tmp_path, classes, is_by_planes):
    nodes = nodes_for(lambda x: tf.nn.softmax(tf.reshape(x, [-1, classes])), tmp_path)
    assert ("Softmax" not in nodes) == is_by_planes


@pytest.mark.parametrize(("like", "is_made"), [(lambda x: x, False), (lambda x: tf.stack([x, x]), True)])
def test_zeros_are_made_only_where_they_shape_the_result(tmp_path, like, is_made):
    assert ("Expand" in nodes_for(lambda x: tf.where(x > 0, x, tf.zeros_like(like(x))), tmp_path)) == is_made


@pytest.mark.parametrize(
    ("size", "options", "dtype", "is_by_lines"),
    [
        ((91, 100), {}, np.uint8, True),
        ((91, 100), {"align_corners": True}, np.uint8, True),
        ((91, 100), {"half_pixel_centers": True}, np.uint8, True),
        ((9, 10), {}, np.uint8, False),
        ((91, 100), {}, np.float32, False),
    ],
)
def test_only_bytes_are_resized_by_lines(tmp_path, size, options, dtype, is_by_lines):
    pictures = [ints(*shape, 3, low=0, high=256, dtype=dtype) for shape in [(2, 100, 37), (1, 1, 1), (0, 5, 5)]]

    def resized(x):
        return tf.raw_ops.ResizeBilinear(images=x, size=size, **options)

    assert ("Resize" not in nodes_for(resized, tmp_path, *pictures, shape=(None, None, None, 3))) == is_by_lines


def test_a_branch_holds_the_filters_of_its_own_convolutions(tmp_path):
    def layers(x):
        x = tf.nn.conv2d(x, floats(3, 3, 3, 16), 1, "SAME")
        return tf.cond(x[0, 0, 0, 0] > -99, lambda: tf.nn.conv2d(x, floats(3, 3, 16, 16), 1, "SAME"), lambda: x)

    picture = floats(1, 4, 4, 3)
    graph = nodes_for(layers, tmp_path, picture, shape=picture.shape)["If"].graph
    proto, weights = to_proto(graph)
    move_filters_into_bodies(graph, proto.graph, weights)
    assert [array.shape for array in weights.values()] == [(16, 3, 3, 3)]
    (branch,) = (node for node in proto.graph.node if node.op_type == "If")
    assert [tensor.dims for each in branch.attribute for tensor in each.g.initializer] == [[16, 16, 3, 3]]
