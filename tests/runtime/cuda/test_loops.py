"""Loops of a fixed number of rounds are part of one CUDA graph, and the others say why they are not."""

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError
from graphkiln.ir.control import loop, loop_body
from graphkiln.precision import Scheme
from graphkiln.runtime import placement, unrolling
from graphkiln.runtime.cuda.kernels import tactics_for
from graphkiln.runtime.devices import open_accelerator
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.rows import rows_stay_apart
from tests.runtime.cuda.blocks import Net
from tests.runtime.cuda.test_kernels import AMPERE, assert_close, groups_of, run
from tests.support.answers import assert_same
from tests.support.devices import CUDA_DEVICES, LIBRARY_DEVICES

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
def test_kerass_layers_are_one_segment_once_their_length_is_stated(tmp_path, device):
    keras = pytest.importorskip("keras")
    ids = keras.Input([None], dtype="int32", name="ids")
    x = keras.layers.GRU(4, return_sequences=True, go_backwards=True)(keras.layers.Embedding(5, 3, mask_zero=True)(ids))
    (model := keras.Model(ids, keras.layers.LSTM(8)(x))).export(str(tmp_path), verbose=False)
    engine = graphkiln.load(tmp_path, device=device, precision="fp32", shapes={"ids": "1..16x4"})
    [runner], given = engine.executor.runners, np.random.default_rng(0).integers(0, 5, (9, 4), np.int32)
    assert runner.program_for([given])[0], "it ran on the CPU"
    assert_same(*engine.run({"ids": given}).values(), model(given).numpy())
