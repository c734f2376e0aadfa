"""What must stay in FP32 when the layers go to 16 bits."""

import numpy as np
import pytest

import graphkiln
from graphkiln.precision.scheme import layer_precisions
from tests.support.devices import DEVICES
from tests.support.nets import Net, images, relative_error, rows, towers

pytestmark = pytest.mark.parametrize("device", DEVICES)
TOLERANCES = {"fp16": 3e-3, "bf16": 3e-2}


def both(model, device, precision="fp16", **inputs):
    """The narrow engine's answers, and FP32's."""
    engine = graphkiln.load(**model, device=device, precision=precision)
    assert set(layer_precisions(engine.model.graph).values()) == {precision}
    return engine.run(inputs), graphkiln.load(**model, device="cpu").run(inputs)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_layers_are_narrow_and_the_answers_are_not(device, precision, tmp_path):
    got, want = both(towers(tmp_path / "model.pb"), device, precision, image=images(2))
    assert got["y"].dtype == np.float32
    assert 0 < relative_error(got["y"], want["y"]) < TOLERANCES[precision]


def test_a_layer_norm_of_large_values_does_not_overflow(device, tmp_path):
    net = Net()
    x = net.MatMul(net.input("x", None, 8), net.weights(8, 768))
    centred = net.Sub(x, net.Mean(x, [1], keep_dims=True))
    normal = net.Mul(centred, net.Rsqrt(net.AddV2(net.Mean(net.Square(centred), [1], keep_dims=True), 1e-12)))
    model = net.save(tmp_path / "model.pb", y=net.dense(normal, 768, 8))
    got, want = both(model, device, x=300 * rows(2, 8))
    assert relative_error(got["y"], want["y"]) < TOLERANCES["fp16"]


@pytest.mark.parametrize("hidden", [-1e12, -1e4])
def test_attention_keeps_its_mask(device, hidden, tmp_path):
    net = Net()
    scores = net.MatMul(net.input("x", None, 8), net.weights(8, 4))
    attention = net.Softmax(net.AddV2(scores, net.Mul(net.Sub(1.0, net.input("mask", None, 4)), hidden)))
    model = net.save(tmp_path / "model.pb", y=net.MatMul(attention, net.weights(4, 8)), attention=attention)
    got, want = both(model, device, x=rows(3, 8), mask=np.float32([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]]))
    np.testing.assert_allclose(got["y"], want["y"], atol=3e-3)
    assert not got["attention"][1, 2:].any()


def test_clip_bounds_beyond_the_narrow_type_stay_finite(device, tmp_path):
    net = Net()
    clipped = net.Minimum(net.Maximum(net.Mul(net.Tanh(net.dense(net.input("x", None, 8), 8, 8)), 1e6), -1e12), np.inf)
    got, want = both(net.save(tmp_path / "model.pb", y=clipped), device, x=rows(2, 8))
    assert relative_error(got["y"], want["y"]) < TOLERANCES["fp16"]


def test_ids_in_floats_stay_exact_beside_a_layer_that_reads_them(device, tmp_path):
    net, table = Net(), np.arange(5000.0).reshape(-1, 1)
    joined = net.ConcatV2(net.input("ids", None, 1), net.input("x", None, 7), 1, N=2)
    ids = net.Cast(net.Slice(joined, [0, 0], [-1, 1]), DstT=np.dtype("i4"))
    model = net.save(tmp_path / "model.pb", found=net.GatherV2(table, ids, 0), y=net.dense(joined, 8, 8))
    got, _ = both(model, device, ids=np.float32([[2049], [4099]]), x=rows(2, 7))
    assert got["found"].ravel().tolist() == [2049, 4099]


def test_box_coordinates_stay_exact_beside_a_layer_that_reads_them(device, tmp_path):
    net = Net()
    offsets = net.Sigmoid(net.dense(net.input("x", None, 8), 8, 4))
    boxes = net.AddV2(offsets, [3000.0, 3000.0, 4000.0, 4000.0])
    got, want = both(net.save(tmp_path / "model.pb", boxes=boxes, y=net.dense(boxes, 4, 8)), device, x=rows(2, 8))
    np.testing.assert_allclose(got["boxes"], want["boxes"], atol=2e-3, rtol=0)


def test_a_layer_whose_weights_do_not_fit_stays_wide(device, tmp_path):
    net = Net()
    x = net.MatMul(net.dense(net.input("x", None, 8), 8, 8), 1e6 * net.weights(8, 8))
    model, inputs = net.save(tmp_path / "model.pb", y=x), {"x": rows(2, 8)}
    engine = graphkiln.load(**model, device=device, precision="fp16")
    assert list(layer_precisions(engine.model.graph).values()) == ["fp16", "fp32"]
    assert relative_error(engine.run(inputs)["y"], graphkiln.load(**model).run(inputs)["y"]) < TOLERANCES["fp16"]
