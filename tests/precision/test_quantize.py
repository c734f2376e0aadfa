"""8-bit graphs: their form, and that every back end gives the answer that they spell out."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphkiln
from graphkiln.ir.serialize import to_proto
from graphkiln.ir.values import constant_of, dtype_of, made_by, origin
from graphkiln.precision.scheme import layer_precisions
from graphkiln.runtime.cpu.integers import with_integer_kernels
from tests.support.devices import DEVICES
from tests.support.nets import Net, images, relative_error, rows, towers

FORMS = {"uint8": ("int8", "cpu"), "int8": ("int8", "cuda"), "float8_e4m3fn": ("fp8", "cuda")}
ON_THE_CPU = {"device": "cpu", "reference": "graph"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The file of an engine in each form."""
    folder = tmp_path_factory.mktemp("quantize")
    model = towers(folder / "model.pb")
    for form, (precision, target) in FORMS.items():
        options = {"precision": precision, "target": target, "calibrator": "max", "force": precision == "fp8"}
        graphkiln.build(**model, **options, **ON_THE_CPU, samples=images(64)).save(folder / form)
    return folder


def as_written(graph, *arrays):
    """By ONNX's own evaluator, in NumPy."""
    proto, weights = to_proto(graph)
    for tensor in proto.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    return ReferenceEvaluator(proto).run(None, dict(zip((each.name for each in graph.inputs), arrays, strict=True)))


@pytest.mark.parametrize("form", FORMS)
def test_each_layer_reads_one_scale_for_its_input_and_one_for_each_channel(built, form):
    layers = layer_precisions(graphkiln.load(built / form, device="cpu").model.graph)
    assert set(layers.values()) == {FORMS[form][0]}
    for layer in layers:
        x, weights = (made_by(value, "DequantizeLinear") for value in layer.inputs[:2])
        assert dtype_of(made_by(x.inputs[0], "QuantizeLinear").outputs[0]).name == form
        assert constant_of(x.inputs[1]).shape == ()
        assert form == "uint8" or constant_of(x.inputs[2]) == 0
        levels, scales, zeros = map(constant_of, weights.inputs)
        assert scales.shape == (levels.shape[layer.op_type == "MatMul"],)
        assert not zeros.astype(float).any()
        assert all(constant_of(bias).dtype == np.float32 for bias in layer.inputs[2:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_a_back_end_gives_the_answer_of_the_graph_as_written(built, form, device):
    engine, x = graphkiln.load(built / form, device=device), images(2, seed=1)
    [want] = as_written(engine.model.graph, x)
    exact = graphkiln.load(built / "model.pb", device="cpu").run({"image": x})["y"]
    # A sum that is rounded another way may cross to the next level, which is rare beside the rounding itself.
    assert relative_error(engine.run({"image": x})["y"], want) < relative_error(want, exact) / 2
    assert engine.runs_rows_apart


def test_on_the_cpu_tensors_stay_in_8_bits_from_the_input_to_the_last_convolution(built):
    graph = with_integer_kernels(graphkiln.load(built / "uint8", device="cpu").model.graph)
    ops = [node.op_type for node in graph]
    assert (ops.count("QLinearConv"), ops.count("MatMulIntegerToFloat")) == (6, 1)
    assert (ops.count("QuantizeLinear"), ops.count("DequantizeLinear")) == (2, 1)
    assert {"QLinearAdd", "QLinearAveragePool", "QLinearConcat"} < set(ops)


def test_for_a_gpu_pools_concatenations_and_skips_read_8_bits(built):
    graph = graphkiln.load(built / "int8", device="cpu").model.graph
    reads = {
        node.op_type: [bool(made_by(value, "DequantizeLinear")) for value in node.inputs]
        for node in graph
        if node.op_type in ("AveragePool", "Concat", "MaxPool") or (node.op_type, origin(node)) == ("Add", "sum")
    }
    assert reads == {"MaxPool": [True], "AveragePool": [True], "Concat": [True, True], "Add": [False, True]}


def test_an_empty_batch_gives_an_empty_answer(built):
    assert graphkiln.load(built / "uint8", device="cpu").run({"image": images(0)})["y"].shape == (0, 10)


def test_layers_stay_in_8_bits_when_a_host_op_cuts_the_plan(tmp_path):
    net = Net()
    x = net.AddV2(net.input("x", None, 16), net.RandomUniform([16], dtype=np.dtype("f4"), T=np.dtype("i4")))
    model = net.save(tmp_path / "model.pb", y=net.dense(net.Softplus(x), 16, 8))
    engine = graphkiln.build(**model, **ON_THE_CPU, precision="int8", samples=rows(8, 16), force=True)
    ops = [node.op_type for each in engine.executor.plan.segments for node in with_integer_kernels(each.graph)]
    assert "MatMulIntegerToFloat" in ops


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_outputs_near_one_keep_their_signs_after_saving(target, device, tmp_path):
    net = Net()
    hidden = net.Relu(net.dense(net.input("x", None, 16), 16, 32))
    model = net.save(tmp_path / "model.pb", y=net.Tanh(net.Mul(net.dense(hidden, 32, 4), 2.0)))
    graphkiln.build(**model, **ON_THE_CPU, precision="int8", target=target, samples=rows(256, 16)).save(tmp_path / "e")
    inputs = {"x": rows(16, 16, seed=1)}
    got, want = graphkiln.load(tmp_path / "e", device=device).run(inputs)["y"], graphkiln.load(**model).run(inputs)["y"]
    near_one = np.abs(want) > 0.9
    assert near_one.sum() > 16
    np.testing.assert_allclose(got[near_one], want[near_one], atol=0.05)


def test_a_channel_that_is_all_bias_keeps_it(tmp_path):
    net = Net()
    kernel = net.weights(1, 1, 3, 4) * [1, 1, 1e-12, 0]
    x = net.Conv2D(net.input("image", None, 8, 8, 3), kernel, strides=[1] * 4, padding="SAME")
    model = net.save(tmp_path / "model.pb", y=net.conv(net.BiasAdd(x, [0.0, 0.0, 2.0, -2.0]), 4, 4, 1))
    engine, inputs = graphkiln.build(**model, **ON_THE_CPU, precision="int8", samples=images(16)), {"image": images(2)}
    assert relative_error(engine.run(inputs)["y"], graphkiln.load(**model).run(inputs)["y"]) < 0.02


def test_the_largest_products_do_not_saturate(tmp_path):
    """Without VNNI, a pair of 255 * 127 overflows 16 bits. docs/precision.md says how to run this on such a CPU."""
    net = Net()
    x = net.Conv2D(net.input("x", None, 4, 4, 64), np.ones((1, 1, 64, 32)), strides=[1] * 4, padding="SAME")
    model = net.save(tmp_path / "model.pb", y=net.MatMul(net.Mean(x, [1, 2]), np.ones((32, 16))))
    samples = np.linspace(0.1, 1, 8, dtype=np.float32).repeat(2).reshape(-1, 1, 1, 1) * np.ones((4, 4, 64), np.float32)
    engine = graphkiln.build(**model, **ON_THE_CPU, precision="int8", calibrator="max", samples=samples)
    np.testing.assert_allclose(engine.run({"x": samples[-1:]})["y"], 64 * 32, rtol=1e-3)


def test_another_process_gives_the_same_bits_with_no_samples(built, tmp_path):
    np.save(tmp_path / "x.npy", images(5, seed=2))
    command = ["run", built / "uint8", "--device", "cpu", "--samples", tmp_path / "x.npy", "-o", tmp_path / "y.npz"]
    subprocess.run([sys.executable, "-m", "graphkiln.cli", *command], check=True)
    want = graphkiln.load(built / "uint8", device="cpu").run({"image": images(5, seed=2)})["y"]
    assert np.load(tmp_path / "y.npz")["y"].tobytes() == want.tobytes()


def test_ranges_come_from_fake_quantisation_with_no_samples(tmp_path):
    net = Net()
    x = net.FakeQuantWithMinMaxArgs(net.input("image", None, 8, 8, 3), min=-1.0, max=1.0, name="first")
    x = net.FakeQuantWithMinMaxVars(net.Relu(net.conv(x, 3, 8)), 0.0, 3.0, name="second")
    model = net.save(
        tmp_path / "model.pb", y=net.conv(net.MaxPool(x, ksize=[1, 2, 2, 1], strides=[1] * 4, padding="VALID"), 8, 4)
    )
    engine, inputs = graphkiln.build(**model, **ON_THE_CPU, precision="int8"), {"image": images(2)}
    assert [layer.precision for layer in engine.report.layers] == ["int8", "int8"]
    assert engine.calibration.by("max")["second:0"] == pytest.approx((0, 3))
    assert "Floor" not in {node.op_type for node in engine.model.graph}
    assert relative_error(engine.run(inputs)["y"], graphkiln.load(**model).run(inputs)["y"]) < 0.02
