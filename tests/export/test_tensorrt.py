"""Real plans, from TensorRT-RTX, which builds them with no GPU."""

import numpy as np
import pytest

import graphkiln
from graphkiln.export import export
from graphkiln.runtime.devices import has_driver
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.tensorrt import compiler, library
from graphkiln.runtime.tensorrt.dialect import in_dialect
from graphkiln.signature import ShapeRange
from tests.export import models
from tests.support import nets
from tests.support.commands import run_command
from tests.support.graphs import tensorflow_answers


@pytest.fixture
def given_to_builder(monkeypatch):
    """With no GPU a plan cannot be opened, so this keeps what TensorRT says of the network that it builds."""
    seen = {}

    def configured(builder, network, *arguments, configure=compiler.configured, **options):
        bounds = builder.create_optimization_profile()
        spy = type("Spy", (), {"create_optimization_profile": lambda _: bounds})()
        spy.create_builder_config = builder.create_builder_config
        config = configure(spy, network, *arguments, **options)
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        seen["ends"] = {
            each.name: (library.module().nptype(each.dtype), tuple(each.shape)) for each in inputs + outputs
        }
        seen["profile"] = {each.name: list(map(tuple, bounds.get_shape(each.name))) for each in inputs}
        seen["layers"] = {network.get_layer(index).type.name for index in range(network.num_layers)}
        seen["tf32"] = config.get_flag(library.module().BuilderFlag.TF32)
        return config

    monkeypatch.setattr(compiler, "configured", configured)
    return seen


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("function", "make"), models.FAMILIES)
def test_builds_real_plans(tmp_path, given_to_builder, function, make, precision):
    model, traced = models.written(tmp_path, function, [x := make(16)])
    card = "8.6" if (function, precision) == (models.transformer, "fp32") else "7.5"
    shapes = {"x0": ShapeRange((1, *x.shape[1:]), x.shape)}
    options = {"precision": precision, "samples": x, "shapes": shapes, "compute_capability": card}
    export(output=tmp_path / "m.plan", format="tensorrt", **model, **options)
    assert (tmp_path / "m.plan").read_bytes()[1:4] == b"trt"
    ends = {"x0": x} | dict(zip(traced.outputs, tensorflow_answers(traced, [x]), strict=True))
    assert given_to_builder["ends"] == {name: (each.dtype, (-1, *each.shape[1:])) for name, each in ends.items()}
    assert given_to_builder["profile"] == {"x0": [(1, *x.shape[1:]), x.shape, x.shape]}
    assert ("QUANTIZE" in given_to_builder["layers"]) == (precision == "int8")
    assert not given_to_builder["tf32"]


def test_the_profile_spans_the_samples(tmp_path, given_to_builder):
    import tensorflow as tf

    model, _ = models.written(tmp_path, tf.tanh, [nets.rows(1, 4)], [(None, None)])
    export(output=tmp_path / "m.plan", format="tensorrt", samples=[nets.rows(3, 4), nets.rows(1, 9)], **model)
    assert given_to_builder["profile"] == {"x0": [(1, 4), (2, 9), (2, 9)]}
    with pytest.raises(graphkiln.InputError, match="Give the range with --shape"):
        export(output=tmp_path / "m.plan", format="tensorrt", **model)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(("function", "make"), models.FAMILIES[:2])
def test_the_dialect_keeps_the_answers(tmp_path, function, make, precision):
    model, _ = models.written(tmp_path, function, [make(1)])
    engine = graphkiln.build(**model, device="cpu", target="cuda", precision=precision, samples=make(16))
    graph = in_dialect(engine.model.graph, "7.5")
    assert nets.relative_error(Executor(graph, None)([make(3)])[0], engine.run({"x0": make(3)})["y0"]) < 1e-5


@pytest.mark.parametrize(
    ("count", "lists", "per_class", "total", "options"),
    [
        (40, 1, 40, 100, {"score_threshold": 0.6}),
        (40, 3, 2, 10, {"clip_boxes": False}),
        (40, 1, 3, 100, {"pad_per_class": True, "iou_threshold": 0.1}),
        (40, 1, 3, 5, {"score_threshold": 2.0}),
        (6000, 1, 30, 60, {"iou_threshold": 0.0}),
    ],
)
def test_suppression_in_fixed_shapes_is_tensorflows(tmp_path, count, lists, per_class, total, options):
    import tensorflow as tf

    random = np.random.default_rng(0)
    boxes = random.uniform(-0.1, 1.1, (2, count, lists, 4)).astype(np.float32)
    boxes[:, 0, :, 2:] = boxes[:, 0, :, :2]
    arrays = [boxes, np.float32(random.permutation(6 * count).reshape(2, count, 3) / (6 * count))]
    model, traced = models.written(
        tmp_path, lambda *x: tf.image.combined_non_max_suppression(*x, per_class, total, **options), arrays
    )
    wanted = tensorflow_answers(traced, arrays)
    for outputs in (slice(None), slice(3, None), slice(1, 2)):
        graph = in_dialect(graphkiln.load(**model | {"outputs": traced.outputs[outputs]}, device="cpu").model.graph)
        assert not {"NonMaxSuppression", "TopK"}.intersection(node.op_type for node in graph)
        for got, want in zip(Executor(graph, None)(arrays), wanted[outputs], strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.skipif(has_driver(), reason="this machine may run the plan")
def test_a_plan_that_cannot_run_here_is_not_called_verified(tmp_path, capsys):
    path = nets.towers(tmp_path / "model.pb")["path"]
    command = ["export", str(path), "--format=tensorrt", "-o", str(tmp_path / "m.plan"), "--shape=image=1..4x8x8x3"]
    status, out, _ = run_command(capsys, *command)
    assert status == 0 and "NOT VERIFIED in TensorRT" in out
    assert "does give the engine's answers on the CPU" in out
    assert out.split()[-len(command) - 2 :] == ["graphkiln", *command, "--verify"]
    status, _, err = run_command(capsys, *command, "--verify")
    assert status == 2 and "No NVIDIA GPU" in err


def test_refusals_name_tensorflows_node(tmp_path):
    import tensorflow as tf

    def refusal(function, x, **options):
        model, _ = models.written(tmp_path, function, [x])
        with pytest.raises(graphkiln.GraphkilnError) as caught:
            export(output=tmp_path / "m.plan", format="tensorrt", samples=x, **model, **options)
        assert not (tmp_path / "m.plan").exists()
        return str(caught.value)

    rows = nets.rows(4, 4)
    assert "refuses node 'positive'" in refusal(lambda x: tf.where(x > 0, name="positive"), rows)
    matrices, turing = nets.rows(4, 1024).reshape(4, 32, 32), {"precision": "fp32", "compute_capability": "7.5"}
    assert "cannot build node 'square'" in refusal(lambda x: tf.matmul(x, x, name="square"), matrices, **turing)
    assert "'7.5'" in refusal(tf.tanh, rows, compute_capability="6.1")


def test_an_engine_for_the_cpus_8_bits_is_refused(tmp_path):
    model = nets.towers(tmp_path / "model.pb")
    graphkiln.build(**model, device="cpu", precision="int8", samples=nets.images(64)).save(tmp_path / "m.engine")
    with pytest.raises(graphkiln.UnsupportedError, match="--target cuda"):
        export(tmp_path / "m.engine", tmp_path / "m.plan", "tensorrt", samples=nets.images(2))
