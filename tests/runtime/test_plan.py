"""Where nodes run and how they are grouped, with an accelerator that is ONNX Runtime under another name."""

import numpy as np
import pytest

from graphkiln.errors import InputError
from graphkiln.ir.replay import rebuild
from graphkiln.runtime import placement, rounds
from graphkiln.runtime.cpu import CpuRunner
from graphkiln.runtime.executor import Executor
from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.control import FORMS, in_form
from tests.support.graphs import tensorflow_answers, trace
from tests.support.pictures import photo, saved

tf = pytest.importorskip("tensorflow")

X = floats(3, 4)


class FakeAccelerator:
    name = "fake"

    def __init__(self):
        self.calls = []

    def objection(self, node):
        return f"it has no kernel for {node.op_type}" if node.op_type in ("Loop", "Sin") else None

    def runner(self, graph):
        assert not any(node.domain for node in graph)
        assert not any(value.dtype.is_string() for value in graph.inputs)

        def run(arrays):
            self.calls.append([array.shape for array in arrays])
            return CpuRunner(rebuild(graph, [array.shape for array in arrays]))(arrays)

        return run


@pytest.fixture
def planned(tmp_path):
    """An executor for a function whose batch is free. It has given TensorFlow's answers once."""

    def make(function, *arrays):
        traced = trace(function, arrays, [[None, *array.shape[1:]] if array.ndim else [] for array in arrays])
        executor = Executor(traced.load(tmp_path, device="cpu").executor.plan.graph, FakeAccelerator())
        for got, want in zip(executor(arrays), tensorflow_answers(traced, arrays), strict=True):
            assert_same(got, want)
        for plan, segment in executor.plan.all_segments():
            for node in segment.nodes:
                assert plan.placements[node].why or plan.placements[node].where == "fake"
        return executor

    return make


def places(executor):
    return [segment.where for _, segment in executor.plan.all_segments()]


def placed(executor, op_type):
    plans = (plan for plan, _ in executor.plan.all_segments())
    return {where for plan in plans for node, where in plan.placements.items() if node.op_type == op_type}


def layer(x, seed=0):
    return tf.nn.relu(x @ floats(4, 4, seed=seed))


def conv(x):
    return tf.nn.relu(tf.nn.conv2d(x, floats(3, 3, 2, 2), 1, "SAME"))


@pytest.mark.parametrize("function", [layer, tf.abs])
def test_a_graph_that_the_accelerator_takes_whole_is_one_segment(planned, function):
    executor = planned(function, X)
    assert places(executor) == ["fake"]
    assert executor.plan.segments[0].graph is executor.plan.graph


def test_an_objection_cuts_the_work_and_is_the_reason(planned):
    def function(x):
        first = layer(x)
        return tf.reshape(layer(tf.sin(first), 1), [tf.shape(first)[0] * 2, 2]) + tf.reduce_sum(layer(x, 2))

    executor = planned(function, X)
    assert places(executor) == ["fake", "cpu", "fake"]
    assert placed(executor, "Sin") == {placement.Placement("cpu", "it has no kernel for Sin")}
    assert not any(value.dtype.is_integer() for segment in executor.plan.segments for value in segment.inputs)


def test_light_work_is_not_sent_back_to_the_accelerator(planned):
    executor = planned(lambda x: tf.sin(y := layer(tf.sin(tf.exp(x)))) * y + 1, X)
    assert places(executor) == ["cpu", "fake", "cpu"]
    assert placed(executor, "Exp") == placed(executor, "Mul") == {placement.TOO_LIGHT}


def test_light_work_that_both_need_is_done_by_both(planned):
    def function(x):
        doubled = x * 2
        return layer(layer(doubled) + tf.sin(doubled), 1)

    assert places(planned(function, X)) == ["cpu", "fake"]


def test_checks_do_not_cut_the_accelerators_work(planned):
    def function(x):
        for seed in range(3):
            checks = [tf.debugging.assert_less(tf.shape(x)[0], 5), tf.debugging.assert_less(x, 99.0, "too large")]
            with tf.control_dependencies(checks):
                x = layer(x, seed)
        return x

    executor = planned(function, X)
    assert places(executor).count("fake") == 1
    assert placed(executor, "Assert") == {placement.CHECK}
    with pytest.raises(InputError, match="too large"):
        executor([np.full_like(X, 98)])


def test_a_check_of_the_inputs_runs_first_and_leaves_the_segment_alone(planned):
    def function(x):
        with tf.control_dependencies([tf.debugging.assert_less(tf.shape(x)[0], 5, "too many")]):
            return tf.reshape(layer(x), [tf.shape(x)[0], 2, 2])

    executor = planned(function, X)
    assert places(executor) == ["cpu", "host", "fake"]
    assert executor.plan.segments[-1].inputs == list(executor.plan.graph.inputs)
    with pytest.raises(InputError, match="too many"):
        executor([floats(5, 4)])
    assert executor.accelerator.calls == [[(3, 4)]]


def test_host_ops_on_the_inputs_all_come_first(planned):
    def function(x, text):
        numbers = tf.strings.to_number(text)
        return tf.reshape(layer(layer(x) + numbers, 1), [tf.shape(text)[0] * 4]), tf.strings.length(text)

    executor = planned(function, X, np.full((3, 4), b"1.5", object))
    assert places(executor) == ["host", "cpu", "fake"]
    assert placed(executor, "Reshape") == {placement.Placement("fake")}


def test_shapes_that_depend_on_the_data_stay_off_the_accelerator(planned):
    def function(x, count):
        tiled = tf.tile(y := layer(x), [1, count])
        return tf.exp(tiled), y

    executor = planned(function, X, np.asarray(2, np.int32))
    assert places(executor)[-2:] == ["fake", "cpu"]
    assert (placed(executor, "Tile"), placed(executor, "Exp")) == ({placement.SIZED_BY_DATA}, {placement.ERRATIC_INPUT})


def test_once_a_heavy_layer_takes_such_a_shape_the_rest_follows(planned):
    def function(x, count):
        x = tf.ensure_shape(tf.tile(x[:, None], [1, count, 1]), [None, None, 4])
        for seed in range(3):
            x += layer(x, seed)
        return x

    assert places(planned(function, X, np.asarray(2, np.int32))).count("fake") == 1


def test_heavy_layers_in_a_branch_reach_the_accelerator(planned):
    executor = planned(lambda x: tf.cond(x[0, 0] < 9, lambda: layer(x), lambda: -x), X)
    assert placed(executor, "If") == {placement.HEAVY_BODY}
    assert executor.accelerator.calls == [[(3, 4)]]
    assert_same(executor([X + 20])[0], -(X + 20))
    assert len(executor.accelerator.calls) == 1


def test_a_loop_sends_only_one_rounds_rows_to_the_accelerator(planned):
    executor = planned(lambda x: tf.map_fn(lambda row: conv(row[None])[0], x), floats(3, 5, 5, 2))
    assert placed(executor, "Loop") == {placement.HEAVY_BODY}
    assert executor.accelerator.calls == [[(5, 5, 2)]] * 3


def test_a_loop_of_small_products_stays_in_one_piece(planned):
    executor = planned(lambda x: layer(tf.scan(lambda state, row: layer((state + row)[None])[0], x, tf.zeros(4))), X)
    assert places(executor) == ["cpu", "fake"]
    assert placed(executor, "Loop") == {placement.LIGHT_BODY}


def test_layers_after_a_loop_of_host_ops_reach_the_accelerator(planned):
    def function(text):
        parse = lambda line: tf.strings.to_number(tf.strings.split([line]).values)  # noqa: E731
        return layer(tf.map_fn(parse, text, fn_output_signature=tf.TensorSpec([4])) * 2)

    executor = planned(function, np.array([b"1 2 3 4", b"5 6 7 8"], object))
    assert placed(executor, "Loop") == {placement.HOST_BODY}
    assert executor.accelerator.calls == [[(2, 4)]]


def classify(files):
    def picture(data):
        return tf.image.resize(tf.io.decode_jpeg(data, 3), [2, 2])[..., 0]

    return layer(tf.reshape(tf.map_fn(picture, files, fn_output_signature=tf.float32), [-1, 4]))


@pytest.mark.parametrize("form", FORMS)
def test_pictures_are_decoded_side_by_side_and_come_out_in_order(planned, form, monkeypatch):
    monkeypatch.setattr(rounds, "usable_cores", lambda: 3)
    monkeypatch.setattr(rounds, "_LIGHTEST_SHARED", -1)
    files = np.array([saved(photo(9 + seed, 20 - seed, seed), "JPEG") for seed in range(9)], object)
    executor = planned(in_form(form, classify), files)
    assert placed(executor, "Loop") == {placement.THREADED_BODY}
    assert executor.accelerator.calls == [[(9, 2, 2)]]
    for count in (0, 1, 2):
        assert_same(executor([files[:count]])[0], executor([files])[0][:count])
    files[[3, 5]] = b"first", b"second"
    with pytest.raises(InputError, match="starts with 'first'"):
        executor([files])


def test_rounds_that_depend_on_a_picture_take_turns(planned):
    def brightness(files):
        return tf.foldl(
            lambda total, data: total / 2 + tf.cast(tf.io.decode_jpeg(data)[0, 0, 0], tf.float32), files, 0.0
        )

    files = np.array([saved(photo(8, 8, seed), "JPEG") for seed in range(3)], object)
    assert placed(planned(brightness, files), "Loop") == {placement.HOST_BODY}


def test_the_caller_owns_every_output(planned):
    executor = planned(lambda x: (x, tf.constant([1.0]), (y := layer(tf.sin(x))), y), X)
    arrays = [X, *executor([X]), *executor([X])]
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])
