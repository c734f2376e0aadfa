"""Calibrators, and the file that carries their work to a later build."""

import json
import tracemalloc

import numpy as np
import pytest

import graphkiln
from graphkiln.precision import Calibration
from graphkiln.precision.histogram import CALIBRATORS, Histogram
from tests.support.nets import Net, images, rows, towers

ON_THE_CPU = {"device": "cpu", "reference": "graph"}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model, its 8-bit engine, and that one's calibration file."""
    folder = tmp_path_factory.mktemp("calibration")
    model = towers(folder / "model.pb")
    engine = graphkiln.build(**model, **ON_THE_CPU, precision="int8", samples=images(64))
    engine.calibration.save(folder / "calibration.json")
    return model, engine, folder / "calibration.json"


def histogram_of(*arrays):
    histogram = Histogram()
    for array in arrays:
        histogram.add(np.asarray(array, np.float32))
    return histogram


def test_max_keeps_an_outlier_and_the_others_clip_it():
    histogram = histogram_of(*rows(10, 100_000), [12])
    ranges = {name: find(histogram) for name, find in CALIBRATORS.items()}
    assert ranges["max"][1] == 12
    assert ranges["percentile"] == pytest.approx((-4.26, 4.26), abs=0.3)  # the normal distribution's own
    assert 3 < ranges["entropy"][1] < 6


def test_the_order_of_the_samples_does_not_matter():
    arrays = [rows(1, 1000, seed) * 3**seed for seed in range(5)]
    up, down = histogram_of(*arrays), histogram_of(*arrays[::-1])
    assert [find(up) for find in CALIBRATORS.values()] == [find(down) for find in CALIBRATORS.values()]


@pytest.mark.parametrize("values", [[5, 5], [-3], [1e-30, 2e-30], [1e30, -1], 100 + rows(1, 9999), [0, 0, 1]])
def test_every_range_is_within_what_was_seen(values):
    histogram = histogram_of(values)
    for find in CALIBRATORS.values():
        low, high = find(histogram)
        assert histogram.low <= low <= high <= histogram.high


@pytest.mark.parametrize("values", [[0, 0], [1, np.inf], [np.nan, 1], []])
def test_some_tensors_give_no_range(values):
    assert not histogram_of(values).is_usable


def test_the_file_has_tensorflows_names_and_the_plan(first):
    content = json.loads(first[2].read_text())
    assert {"image:0", "stem_relu:0", "joined:0", "sum:0"} < content["tensors"].keys()
    assert content["tensors"]["image:0"]["max"] == pytest.approx([-1, 1], abs=0.01)
    assert (content["samples"], [plan["precision"] for plan in content["plans"]]) == (32, ["int8"])


def test_a_layer_is_named_for_the_last_node_that_it_absorbed(first):
    assert any(name.startswith("BiasAdd") for name in first[1].calibration.ranges)
    assert "branch:0" not in first[1].calibration.ranges


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_a_later_build_needs_no_samples_and_gives_the_same_bits(first, precision, tmp_path):
    model, engine, calibration = first
    (moved := tmp_path / "renamed.graphdef").write_bytes(model["path"].read_bytes())
    later = graphkiln.build(moved, **ON_THE_CPU, precision=precision, calibration=calibration)
    assert later.precision == "int8"
    np.testing.assert_array_equal(later.run({"image": images(3)})["y"], engine.run({"image": images(3)})["y"])


def test_a_forced_build_is_repeated_from_its_calibration(first):
    options = {**first[0], **ON_THE_CPU, "precision": "int8", "force": True}
    thresholds = graphkiln.Thresholds(max_error=0)
    forced = graphkiln.build(**options, samples=images(64), calibrator="entropy", thresholds=thresholds)
    assert graphkiln.build(**options, calibration=forced.calibration).report.calibrator == "entropy"


def test_an_engine_carries_its_calibration_to_a_build_for_another_device(first, tmp_path):
    model, engine, _ = first
    engine.save(tmp_path / "engine")
    later = graphkiln.build(**model, **ON_THE_CPU, precision="int8", target="cuda", calibration=tmp_path / "engine")
    assert {layer.precision for layer in later.report.layers} == {"int8"}


def test_a_calibration_of_another_model_is_refused(first, tmp_path):
    net = Net()
    other = net.save(tmp_path / "model.pb", y=net.conv(net.input("image", None, 8, 8, 3), 3, 4))
    with pytest.raises(graphkiln.InputError, match="made for another model"):
        graphkiln.build(**other, **ON_THE_CPU, precision="int8", calibration=first[2])


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("function", [graphkiln.load, graphkiln.build])
def test_8_bits_with_no_calibration_is_an_error(first, function, precision):
    with pytest.raises(graphkiln.InputError, match=f"{precision} needs calibration"):
        function(**first[0], precision=precision, device="cpu")


def test_8_bits_for_a_model_with_no_layer_is_an_error(tmp_path):
    net = Net()
    model = net.save(tmp_path / "model.pb", y=net.Tanh(net.input("x", None, 4)))
    with pytest.raises(graphkiln.InputError, match="No layer of this model can run in int8"):
        graphkiln.build(**model, **ON_THE_CPU, precision="int8", samples=rows(8, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "[]", "not a graphkiln calibration"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade graphkiln"),
        (lambda text: text.replace('"max": [', '"max": [NaN, 1], "was": [', 1), "the range of 'image:0'"),
    ],
)
def test_a_bad_file_names_its_fault(first, change, message, tmp_path):
    (tmp_path / "bad.json").write_text(change(first[2].read_text()))
    with pytest.raises(graphkiln.InputError, match=message):
        Calibration.read(tmp_path / "bad.json")


def test_a_file_from_an_editor_or_a_later_version_reads_the_same(first, tmp_path):
    text = (
        first[2].read_text().replace('"samples"', '"novelty": 1, "samples"').replace('"max": [', '"mse": 1, "max": [')
    )
    (tmp_path / "edited.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert Calibration.read(tmp_path / "edited.json") == first[1].calibration


def test_memory_does_not_grow_with_the_samples(tmp_path):
    net = Net()
    model = net.save(
        tmp_path / "model.pb", y=net.dense(net.Relu(net.dense(net.input("x", None, 2**15), 2**15, 4)), 4, 4)
    )

    def peak(count):
        samples = (rows(1, 2**15, seed) for seed in range(count))
        tracemalloc.start()
        graphkiln.build(**model, **ON_THE_CPU, precision="int8", samples=samples, force=True)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(320)[0] - peak(80)[0] < 240 * 2**17 / 10
