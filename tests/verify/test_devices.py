"""Builds on each device. They need no TensorFlow, which a machine with a GPU may lack."""

import numpy as np
import pytest

import graphkiln
from examples.training.shapes import draw
from tests.support.devices import DEVICES
from tests.support.nets import Net
from tests.support.paths import GRAPH_DEF


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_build_on_probes_passes_on_every_device(precision, device, tmp_path):
    net = Net()
    model = net.save(tmp_path / "model.pb", y=net.Softmax(net.dense(net.input("x", None, 16), 16, 4)))
    report = graphkiln.build(
        **model, device=device, precision=precision, reference="graph", shapes={"x": "1..2x16"}
    ).report
    assert report.measures and not report.forced


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "int8", "fp8"])
def test_a_trained_model_keeps_its_answers_on_the_gpu_and_when_saved(precision, tmp_path):
    pictures, _ = draw(np.random.RandomState(2), 400)
    built = graphkiln.build(
        GRAPH_DEF, device="cuda", precision=precision, samples={"picture": pictures}, reference="graph"
    )
    built.save(tmp_path / "model.engine")
    assert precision in ("auto", built.precision) and not built.report.forced

    unseen, labels = draw(np.random.RandomState(3), 32)
    engines = built, graphkiln.load(tmp_path / "model.engine", device="cuda")
    for engine in engines:
        engine.prepare_for({"picture": unseen})
    first, second = (engine.run({"picture": unseen})["probabilities"] for engine in engines)
    np.testing.assert_array_equal(first, second)
    assert np.mean(first.argmax(1) == labels) > 0.9
