"""Loops of a fixed number of rounds are part of one CUDA graph, and the others say why they are not."""

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError
from graphkiln.ir.control import loop, loop_body
from graphkiln.precision import Scheme
from graphkiln.runtime import loop_blocks, placement, unrolling
from graphkiln.runtime.cuda.kernels import tactics_for
from graphkiln.runtime.cuda.runner import CudaRunner
from graphkiln.runtime.devices import open_accelerator
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.rows import rows_stay_apart
from tests.runtime.cuda.blocks import Net
from tests.runtime.cuda.test_kernels import AMPERE, assert_close, groups_of, run
from tests.support.answers import assert_same
from tests.support.control import FORMS, in_form
from tests.support.devices import CUDA_DEVICES, LIBRARY_DEVICES
from tests.support.graphs import tensorflow_answers, trace

on_every_device = pytest.mark.parametrize("device", [*CUDA_DEVICES, *LIBRARY_DEVICES])


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(unrolling, "SMALLEST_MATRIX", 0)


def lstm(steps=3, units=8, *, joined=False, is_fixed=True, after=lambda op, hidden: hidden):
    """As Keras writes it, or with the input `joined` to the state, as TensorFlow 1 does."""
    net = Net()
    net.arrays.append(net.weight(2, steps, 5))
    x = net.Transpose(net.input(np.dtype(np.float32), ["batch", steps if is_fixed else "steps", 5]), perm=[1, 0, 2])
    length = net.constant(steps) if is_fixed else net.Gather(net.Shape(x), np.int64(0))
    weights = net.weight(5 + units, 4 * units, scale=units**-0.5)
    first, second, both, bias = map(net.constant, (weights[:5], weights[5:], weights, net.weight(4 * units)))

    def step(op, state):
        time, hidden, cell = state
        row, time = op.Gather(x, time), op.Add(time, 1)
        sums = (
            op.MatMul(op.Concat(row, hidden, axis=1), both)
            if joined
            else op.Add(op.MatMul(row, first), op.MatMul(hidden, second))
        )
        admit, keep, fresh, show = op.emit("Split", [op.Add(sums, bias)], {"axis": 1, "num_outputs": 4}, outputs=4)
        cell = op.Add(op.Mul(op.Sigmoid(keep), cell), op.Mul(op.Sigmoid(admit), op.Tanh(fresh)))
        hidden = after(op, op.Mul(op.Sigmoid(show), op.Tanh(cell)))
        return op.Less(time, length), [time, hidden, cell], [hidden]

    zeros = net.Expand(np.float32(0), net.Concat(net.Shape(x, start=1, end=2), [units], axis=0))
    finals, [rows] = loop(net, net.Less(0, length), loop_body(net, [net.constant(0), zeros, zeros], step))
    return net.finish([net.Transpose(rows, perm=[1, 0, 2]), finals[2]]), net.arrays


def placement_of_loop(graph, arrays, device):
    executor = Executor(graph, open_accelerator(device, "fp32"))
    assert_close(executor(arrays), Executor(graph, None)(arrays), "fp32")
    [found] = (each for node, each in executor.plan.placements.items() if node.op_type == "Loop")
    return found


@on_every_device
@pytest.mark.parametrize(("joined", "precision"), [(False, "fp32"), (True, "fp16")])
def test_an_lstm_is_one_program(device, joined, precision):
    graph, arrays = lstm(joined=joined)
    wanted = Executor(graph, None)(arrays)
    assert_close(run(Scheme(precision).applied(graph), arrays, device, precision), wanted, precision)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_another_round_adds_two_launches_and_no_kernels_or_weights(joined, precision):
    def counts(steps):
        graph, arrays = lstm(steps, joined=joined)
        groups = groups_of(Scheme(precision).applied(graph), arrays, AMPERE)
        kernels = {kernel for group in groups for kernel in tactics_for(group, AMPERE)[0].kernels}
        weights = {each.content.ctypes.data for group in groups for each in group.reads if each.content is not None}
        return np.array([len(groups), len(kernels), len(weights)])

    assert (counts(9) - counts(8)).tolist() == [2, 0, 0]


def test_a_batch_is_padded_only_if_no_round_mixes_its_rows():
    assert rows_stay_apart(lstm()[0], [(3, 5)], [None])
    centred, _ = lstm(after=lambda op, hidden: op.Sub(hidden, op.ReduceMean(hidden, [0])))
    assert not rows_stay_apart(centred, [(3, 5)], [None])


def test_a_loop_that_is_not_written_out_says_why(device, monkeypatch):
    assert placement_of_loop(*lstm(is_fixed=False), device).why.endswith(unrolling.UNCOUNTED)
    sums = lstm(after=lambda op, hidden: op.CumSum(hidden, np.int64(1)))
    assert placement_of_loop(*sums, device).why.endswith(unrolling.MIXED)
    monkeypatch.setattr(unrolling, "MOST_NODES", 50)
    assert placement_of_loop(*lstm(), device).why.endswith(unrolling.TOO_LONG)
    monkeypatch.setattr(unrolling, "SMALLEST_MATRIX", 1000)
    assert placement_of_loop(*lstm(), device) == placement.LIGHT_BODY


def programs_of_blocks(executor):
    [stepper] = (each for each in executor.runners if hasattr(each, "bodies"))
    [runner] = (each for each in stepper.bodies["body"].runners if isinstance(each, CudaRunner))
    return [slot.program for slot in runner._slots.values()]


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(loop_blocks, "SMALLEST_MATRIX", 0)
    monkeypatch.setattr(loop_blocks, "ROUNDS", 2)


@on_every_device
def test_one_program_serves_every_length(device, short_blocks):
    graph, _ = lstm(is_fixed=False)
    ours, reference = Executor(graph, open_accelerator(device, "fp32")), Executor(graph, None)
    for shape in [(9, 1, 5), (10, 2, 5), (9, 5, 5), (9, 0, 5)]:
        arrays = [np.random.default_rng(0).standard_normal(shape, np.float32)]
        assert_close(ours(arrays), reference(arrays), "fp32")
    [program] = programs_of_blocks(ours)
    assert program and placement.IN_BLOCKS in ours.plan.placements.values()


def test_no_round_is_run_past_the_end_if_it_could_fail(device, short_blocks):
    def looked_up(op, hidden):
        return op.Gather(np.float32([0.5, -0.5]), op.cast(op.Greater(hidden, 0), np.int64))

    assert placement_of_loop(*lstm(is_fixed=False, after=looked_up), device).why.endswith(unrolling.UNCOUNTED)


def test_a_state_that_grows_is_told_from_one_that_is_masked():
    def changes(following):
        net = Net()
        first, other = (net.input(np.dtype(np.float32), [name, 3]) for name in ("batch", "another"))
        body = loop_body(net, [first], lambda op, state: (op.constant(False), [following(op, *state, other)], []))
        return unrolling.changing_shapes(loop(net, net.constant(True), body)[0][0].producer())

    assert changes(lambda op, state, other: op.Concat(state, other, axis=0))
    assert not changes(lambda op, state, other: op.Mul(state, other))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("device", LIBRARY_DEVICES)
def test_rounds_that_are_counted_from_the_data(tmp_path, device, form, short_blocks):
    tf = pytest.importorskip("tensorflow")
    random = np.random.default_rng(0)
    weights = random.standard_normal((7, 4), np.float32)

    def dynamic_rnn(x, lengths):
        zeros, given = tf.zeros([tf.shape(x)[1], 4]), tf.TensorArray(tf.float32, 6, element_shape=[None, 3]).unstack(x)

        def step(time, rows, state):
            new, is_over = tf.tanh(tf.concat([given.read(time), state], 1) @ weights), (time >= lengths)[:, None]
            return time + 1, rows.write(time, tf.where(is_over, zeros, new)), tf.where(is_over, state, new)

        longest, rows = tf.reduce_max(lengths), tf.TensorArray(tf.float32, 6, element_shape=[None, 4])
        time, rows, state = tf.while_loop(lambda time, *_: time < longest, step, (0, rows, zeros), maximum_iterations=6)
        return time, rows.gather([0, 2]), state

    arrays = [random.standard_normal((6, 3, 3), np.float32), np.int32([2, 5, 0])]
    traced = trace(in_form(form, dynamic_rnn), arrays, [[6, None, 3], [None]])
    executor = traced.load(tmp_path, device=device, precision="fp32").executor
    for got, want in zip(executor(arrays), tensorflow_answers(traced, arrays), strict=True):
        assert_same(got, want)
    [program] = programs_of_blocks(executor)
    assert program


@on_every_device
@pytest.mark.parametrize(
    ("op_type", "gates", "attrs"),
    [
        ("LSTM", 4, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {}),
        ("RNN", 1, {"activations": ["Relu"] * 2}),
    ],
)
def test_cudnns_layers(device, op_type, gates, attrs):
    net = Net()
    x = net.Transpose(net.given(2, 3, 5), perm=[1, 0, 2])
    states = [net.Transpose(net.given(2, 2, 4), perm=[1, 0, 2]) for _ in range(1 + (op_type == "LSTM"))]
    weights = net.weight(2, 4 * gates, 5), net.weight(2, 4 * gates, 4), net.weight(2, 8 * gates)
    inputs = [x, *weights, net.given(2, high=1), *states]
    attrs = attrs | {"hidden_size": 4, "direction": "bidirectional"}
    graph = net.finish(net.emit(op_type, inputs, attrs, outputs=1 + len(states)))
    arrays = [*net.arrays[:-1], np.int32([2, 3])]
    assert_close(run(graph, arrays, device, "fp32"), Executor(graph, None)(arrays), "fp32")
    if op_type == "RNN":
        with pytest.raises(InputError, match="out of range"):
            run(graph, [*arrays[:-1], np.int32([2, 4])], device, "fp32")


@pytest.mark.parametrize("device", LIBRARY_DEVICES)
def test_kerass_layers_go_in_blocks_until_their_length_is_stated(tmp_path, device, short_blocks):
    keras = pytest.importorskip("keras")
    ids = keras.Input([None], dtype="int32", name="ids")
    x = keras.layers.GRU(4, return_sequences=True, go_backwards=True)(keras.layers.Embedding(5, 3, mask_zero=True)(ids))
    (model := keras.Model(ids, keras.layers.LSTM(8)(x))).export(str(tmp_path), verbose=False)
    engine = graphkiln.load(tmp_path, device=device, precision="fp32", shapes={"ids": "1..16x4"})
    [runner], given = engine.executor.runners, np.random.default_rng(0).integers(0, 5, (9, 4), np.int32)
    assert runner.program_for([given])[0], "it ran on the CPU"
    assert_same(*engine.run({"ids": given}).values(), model(given).numpy())
    engine = graphkiln.load(tmp_path, device=device, precision="fp32")
    assert list(engine.executor.plan.placements.values()).count(placement.IN_BLOCKS) == 2
    assert_same(*engine.run({"ids": given[:, :3]}).values(), model(given[:, :3]).numpy())
