"""A build ends in an engine that was shown to be right, or in a refusal that says why."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import graphkiln
from examples.training.shapes import draw
from graphkiln.ops.registry import LOWERINGS, Lowering
from graphkiln.runtime.executor import Executor
from graphkiln.verify import build, choice
from tests.support.graphs import trace
from tests.support.nets import Net, images, relative_error, rows, towers
from tests.support.paths import GRAPH_DEF, SAVED_MODEL

PICTURES, LABELS = draw(np.random.RandomState(2), 400)
QUICK = {"device": "cpu", "reference": "graph"}


@pytest.fixture
def timed(monkeypatch):
    """Sets what each thing that is timed seems to take, in order."""

    def timed(*times):
        for module in (build, choice):
            monkeypatch.setattr(module, "median_ms", lambda timers: list(times[: len(timers)]))

    return timed


def sensitive(path):
    """One layer's input has a column so large that the others vanish in 8 bits."""
    net = Net()
    x = net.Relu(net.dense(net.Relu(net.dense(net.input("x", None, 32), 32, 32, "a")), 32, 32, "b"))
    kernel = net.weights(32, 32) * (np.arange(32) > 0)[:, np.newaxis]
    x = net.Relu(net.MatMul(net.AddV2(x, 3000.0 * (np.arange(32) == 0)), kernel, name="fragile"))
    return net.save(path, y=net.Sin(net.Mul(net.dense(x, 32, 8, "c"), 0.1)))


def traced_model(path, function, array):
    traced = trace(function, [array], [(None, *array.shape[1:])])
    path.write_bytes(traced.graph_def)
    return {"path": path, "inputs": traced.inputs, "outputs": traced.outputs}


@pytest.mark.parametrize("path", [GRAPH_DEF, SAVED_MODEL])
def test_tensorflow_is_the_reference_where_it_is_installed(path):
    report = graphkiln.build(path, device="cpu").report
    assert (report.reference, report.verified_on, report.forced) == (f"TensorFlow {tf.__version__}", "11 probes", False)
    assert report.measures[0].value < 1e-5 < report.speed_up


def test_tensorflow_runs_in_its_own_process_unless_it_is_imported():
    code = "import graphkiln, sys; print(graphkiln.build(sys.argv[1]).report.reference, 'tensorflow' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, GRAPH_DEF], text=True)
    assert printed == f"TensorFlow {tf.__version__} False\n"


def test_with_no_tensorflow_the_report_says_what_the_reference_shares(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    report = graphkiln.build(GRAPH_DEF, device="cpu", precision="fp16").report
    assert report.measures
    assert report.notes == [
        "TensorFlow is not installed, so the reference is the unrewritten FP32 graph, which shares graphkiln's "
        "lowering of each op."
    ]
    with pytest.raises(graphkiln.InputError, match="not installed, so it cannot be the reference"):
        graphkiln.build(GRAPH_DEF, device="cpu", reference="tensorflow")


def test_a_model_that_tensorflow_refuses_is_compared_with_its_graph(tmp_path):
    net = Net()
    model = net.save(tmp_path / "model.pb", y=net.Tanh(net.input("x", None, 4), T=np.dtype("i4")))
    assert "TensorFlow cannot load the model" in graphkiln.build(**model, device="cpu").report.notes[0]


def test_a_wrong_lowering_is_caught_and_its_node_named(tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Relu6", Lowering(lambda op, x: op.Tanh(x)))
    with pytest.raises(graphkiln.VerificationError, match=r"first node that diverges is 'Relu6_\d+'"):
        graphkiln.build(**towers(tmp_path / "model.pb"), device="cpu")


def test_a_wrong_rewrite_is_caught_with_no_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr("graphkiln.rewrite.affine._scaled", lambda weights, scale: weights.const_value.numpy())
    with pytest.raises(graphkiln.VerificationError, match=r"first node that diverges is 'Mul_\d+'"):
        graphkiln.build(**towers(tmp_path / "model.pb"), **QUICK)


@pytest.mark.parametrize(("size", "shapes"), [(2, None), (40, {"picture": "1..40x8x8"})])
def test_an_engine_that_is_wrong_at_one_batch_size_is_caught(size, shapes, monkeypatch):
    class Faulty(Executor):
        def __call__(self, arrays):
            return [each[::-1] if len(each) == size else each for each in super().__call__(arrays)]

    monkeypatch.setattr("graphkiln.engine.engine.Executor", Faulty)
    with pytest.raises(graphkiln.VerificationError, match="does not give the answers"):
        graphkiln.build(GRAPH_DEF, **QUICK, samples=PICTURES[:20], shapes=shapes)


def test_a_finding_stops_a_build_and_force_is_recorded(tmp_path, caplog):
    model = traced_model(tmp_path / "model.pb", lambda x: tf.nn.dropout(x, rate=0.5), rows(1, 64))
    with pytest.raises(graphkiln.VerificationError, match="dropout at 'dropout/SelectV2'"):
        graphkiln.build(**model, device="cpu")
    graphkiln.build(**model, device="cpu", force=True).save(tmp_path / "engine")
    report = graphkiln.load(tmp_path / "engine").report
    assert (report.forced, report.findings[0].kind, "--force" in caplog.text) == (True, "dropout", True)
    assert "Output 'y0' is random, and was not compared." in report.notes


def test_fp16_that_overflows_is_refused_with_what_would_pass(tmp_path):
    net = Net()
    large = net.MatMul(net.Mul(net.Tanh(net.input("x", None, 8)), 1e3), 1e3 * net.weights(8, 8), name="large")
    model = net.save(tmp_path / "model.pb", y=net.dense(net.Tanh(net.dense(net.Abs(large), 8, 8)), 8, 8))
    with pytest.raises(graphkiln.VerificationError, match=r"(?s)'large', with NaN or infinity.*fp32 would pass"):
        graphkiln.build(**model, **QUICK, precision="fp16")


def test_int8_that_cannot_pass_is_refused_unless_forced(tmp_path):
    options = {**sensitive(tmp_path / "model.pb"), **QUICK, "precision": "int8", "samples": rows(128, 32)}
    with pytest.raises(graphkiln.VerificationError, match=r"(?s)diverges is 'fragile'.*fp32 would pass"):
        graphkiln.build(**options)
    forced = graphkiln.build(**options, force=True)
    assert forced.report.forced
    assert not forced.calibration.plans
    with pytest.raises(graphkiln.VerificationError):
        graphkiln.build(**options | {"samples": None}, calibration=forced.calibration)
    assert not graphkiln.build(**options, thresholds=graphkiln.Thresholds(max_error=9)).report.forced


@pytest.mark.parametrize(("target", "raised"), [("cpu", "fp32"), ("cuda", "fp16")])
def test_auto_moves_only_the_sensitive_layer_up(target, raised, tmp_path, timed):
    timed(2, 1)
    model, unseen = sensitive(tmp_path / "model.pb"), {"x": rows(64, 32, seed=1)}
    engine = graphkiln.build(**model, **QUICK, target=target, samples=rows(256, 32))
    layers = {layer.node: layer.precision for layer in engine.report.layers}
    assert layers == {"a": "int8", "b": "int8", "fragile": raised, "c": "int8"}
    assert relative_error(engine.run(unseen)["y"], graphkiln.load(**model).run(unseen)["y"]) < 0.05
    later = graphkiln.build(**model, **QUICK, target=target, calibration=engine.calibration)
    assert later.report.layers == engine.report.layers


@pytest.mark.parametrize(
    ("times", "count", "chosen"), [((2, 1), 400, "int8"), ((1, 1), 400, "fp32"), ((2, 1), 20, "fp32")]
)
def test_auto_takes_8_bits_if_they_are_faster_and_there_are_samples_enough(times, count, chosen, timed):
    timed(*times)
    engine = graphkiln.build(GRAPH_DEF, **QUICK, samples=PICTURES[:count], labels=LABELS[:count])
    assert engine.precision == chosen
    assert np.mean(engine.run({"picture": PICTURES})["probabilities"].argmax(1) == LABELS) > 0.98
    assert any("accuracy" in each.name for each in engine.report.measures)


def test_a_range_that_only_a_held_out_sample_has_is_not_calibrated_on(tmp_path):
    samples = images(2) * np.float32([1, 100]).reshape(2, 1, 1, 1)
    for order in (samples, samples[::-1]):
        engine = graphkiln.build(**towers(tmp_path / "model.pb"), **QUICK, precision="int8", samples=order, force=True)
        assert (engine.calibration.samples, engine.report.verified_on) == (1, "1 held-out sample")
        assert engine.report.forced


def test_labels_must_fit_the_samples():
    with pytest.raises(graphkiln.InputError, match="3 labels for 8 samples"):
        graphkiln.build(GRAPH_DEF, **QUICK, samples=PICTURES[:8], labels=[0, 1, 2])


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_detector_is_judged_by_its_matched_detections(precision, tmp_path):
    random = np.random.default_rng(0)
    anchors = np.float32([[[200 * row, 0, 200 * row + 150, 3000]] for row in range(12)])

    def detector(x):
        found = tf.reshape(x @ random.normal(size=(16, 12 * 7)).astype("f") / 4, [-1, 12, 7])
        boxes, scores = found[:, :, None, :4] + anchors, tf.sigmoid(found[..., 4:])
        return tf.image.combined_non_max_suppression(boxes, scores, 5, 20, 0.5, 0.7, clip_boxes=False)

    model = traced_model(tmp_path / "model.pb", detector, rows(1, 16))
    graphkiln.build(**model, device="cpu", precision=precision, samples=rows(80, 16)).save(tmp_path / "model.engine")
    [matched, *_] = graphkiln.load(tmp_path / "model.engine", device="cpu").report.measures
    assert (matched.name, matched.value > 0.95) == ("matched detections", True)


def test_a_build_leaves_a_models_state_as_it_was(tmp_path):
    class Total(tf.Module):
        def __init__(self):
            self.total = tf.Variable(0.0)

        @tf.function(input_signature=[tf.TensorSpec([], tf.float32, "x")])
        def __call__(self, x):
            return {"y": self.total.assign_add(x)}

    tf.saved_model.save(module := Total(), str(tmp_path), module.__call__)
    engine = graphkiln.build(tmp_path, device="cpu")
    assert [engine.run({"x": 2.0})["y"] for _ in range(2)] == [2, 4]


def test_building_from_an_engine_keeps_its_record(tmp_path):
    options = {**sensitive(tmp_path / "model.pb"), **QUICK}
    graphkiln.build(**options, precision="int8", samples=rows(8, 32), force=True).save(tmp_path / "engine")
    again = graphkiln.build(tmp_path / "engine", device="cpu", shapes={"x": "1..4x32"})
    assert (again.precision, again.report.forced, bool(again.calibration)) == ("int8", True, True)


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    net, name = Net(), "<script>&"
    model = net.save(
        tmp_path / "model.pb", y=net.dense(net.Relu(net.dense(net.input("x", None, 16), 16, 16, name)), 16, 8)
    )
    engine = graphkiln.build(**model, **QUICK, precision="int8", samples=rows(64, 16), report=tmp_path / "report.html")
    parser, tags, texts = HTMLParser(), {}, []
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.setdefault(tag, dict(attrs)), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert {"meter", "svg"} < tags.keys() and "script" not in tags
    assert not any({"src", "href"} & attrs.keys() for attrs in tags.values())
    assert {name, "Segments", "Layers", "Calibration", "x:0"} < set(texts)
    assert json.loads(engine.report.to_json())["layers"][0] == {"node": name, "op": "MatMul", "precision": "int8"}
