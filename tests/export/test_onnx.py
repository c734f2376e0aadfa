import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.export import export
from tests.export import models
from tests.support import nets
from tests.support.commands import run_command
from tests.support.graphs import tensorflow_answers
from tests.support.paths import SAVED_MODEL


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("function", "make"), models.FAMILIES)
def test_gives_tensorflows_answers(tmp_path, function, make, precision):
    model, traced = models.written(tmp_path, function, [make(1)])
    result = export(output=tmp_path / "m.onnx", format="onnx", precision=precision, samples=make(16), **model)
    assert result.is_verified
    got = models.in_onnx_runtime(tmp_path / "m.onnx", {"x0": make(3)})
    assert list(got) == traced.outputs
    for ours, theirs in zip(got.values(), tensorflow_answers(traced, [make(3)]), strict=True):
        assert ours.dtype == theirs.dtype
        assert nets.relative_error(ours, theirs) < {"fp32": 1e-5, "fp16": 2e-3, "int8": 5e-2}[precision]


def test_8_bits_follow_tensorrts_rules(tmp_path):
    model = nets.towers(tmp_path / "model.pb")
    export(output=tmp_path / "m.onnx", format="onnx", precision="int8", samples=iter(nets.images(64)), **model)
    proto = onnx.load(tmp_path / "m.onnx")
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in proto.graph.initializer}
    pairs = [node for node in proto.graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(pairs) > 12
    assert [each.domain for each in proto.opset_import] == [""]
    for node in pairs:
        scale, zero = (constants[name] for name in node.input[1:])
        assert (scale > 0).all() and zero.dtype == np.int8 and not zero.any()
        assert scale.ndim == (node.input[0] in constants)


def test_bfloat16_stays_in_the_file(tmp_path):
    model, _ = models.written(tmp_path, models.convolutional, [models.pictures(1)])
    assert export(output=tmp_path / "m.onnx", format="onnx", precision="bf16", **model).is_verified
    assert onnx.TensorProto.BFLOAT16 in {each.data_type for each in onnx.load(tmp_path / "m.onnx").graph.initializer}


def test_command_keeps_the_signature(tmp_path, capsys):
    status, out, _ = run_command(capsys, "export", SAVED_MODEL, "--format", "onnx", "-o", tmp_path / "m.onnx")
    assert status == 0 and "Verified in ONNX Runtime" in out
    engine, graph = graphkiln.load(SAVED_MODEL, device="cpu"), onnx.load(tmp_path / "m.onnx").graph
    for specs, values in ((engine.inputs, graph.input), (engine.outputs, graph.output)):
        shapes = {each.name: tuple(dim.dim_value or None for dim in each.type.tensor_type.shape.dim) for each in values}
        assert shapes == {name: spec.shape for name, spec in specs.items()}
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_an_engine_exports_as_its_model_does(tmp_path):
    model, options = nets.towers(tmp_path / "model.pb"), {"precision": "int8", "samples": nets.images(64)}
    graphkiln.build(device="cpu", **model, **options).save(tmp_path / "m.engine")
    export(tmp_path / "m.engine", tmp_path / "a.onnx", "onnx")
    export(output=tmp_path / "b.onnx", format="onnx", target="cpu", **model, **options)
    first, second = (
        models.in_onnx_runtime(tmp_path / each, {"image": nets.images(2)}) for each in ("a.onnx", "b.onnx")
    )
    np.testing.assert_array_equal(first["y"], second["y"])


def test_large_weights_lie_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("graphkiln.ir.standard.LARGEST_WHOLE", 1000)
    model = nets.towers(tmp_path / "model.pb")
    export(output=tmp_path / "m.onnx", format="onnx", **model)
    assert (tmp_path / "m.onnx.data").is_file()
    want = graphkiln.load(**model, device="cpu").run({"image": nets.images(2)})["y"]
    np.testing.assert_allclose(models.in_onnx_runtime(tmp_path / "m.onnx", {"image": nets.images(2)})["y"], want, 1e-4)


def test_loops_checks_and_clashing_names(tmp_path):
    import tensorflow as tf

    def function(x):
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_max(x) < 1e3, [x], name="small")]):
            return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(y + x)), (0, x))[1]

    x = nets.rows(2, 4)
    model, traced = models.written(tmp_path, function, [x])
    result = export(model["path"], tmp_path / "m.onnx", "onnx", outputs=["y0", "x0"])
    assert "Left out 1 check" in result.notes[0] and "'x0' is named 'x0_'" in result.notes[1]
    got = models.in_onnx_runtime(tmp_path / "m.onnx", {"x0": x})
    np.testing.assert_allclose(got["y0"], tensorflow_answers(traced, [x])[0], 1e-5)
    np.testing.assert_array_equal(got["x0_"], x)


def test_host_ops_are_named_and_can_be_left_out(tmp_path):
    import tensorflow as tf

    def function(text):
        scores = tf.tanh(tf.strings.to_number(text, name="parse") @ models.weights(4, 3), name="scores")
        return scores, tf.strings.as_string(scores, name="print")

    text = np.array([[b"1", b"2", b"-1", b"0.5"]], object)
    model, traced = models.written(tmp_path, function, [text])
    with pytest.raises(graphkiln.UnsupportedError, match=r"StringToNumber \(at 'parse'\).*'parse:0' float32 \[\?, 4\]"):
        export(output=tmp_path / "m.onnx", format="onnx", **model)
    assert not (tmp_path / "m.onnx").exists()
    assert export(output=tmp_path / "m.onnx", format="onnx", largest_part=True, **model).is_verified
    got = models.in_onnx_runtime(tmp_path / "m.onnx", {"parse:0": np.float32([[1, 2, -1, 0.5]])})
    np.testing.assert_allclose(got["y0"], tensorflow_answers(traced, [text])[0], 1e-5)


def test_a_wrong_export_is_not_written(tmp_path, monkeypatch):
    from graphkiln.export import as_onnx

    def write_wrongly(model, path, write=as_onnx.write_onnx):
        write(model, path)
        proto = onnx.load(path)
        next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Abs"
        onnx.save(proto, path)

    monkeypatch.setattr(as_onnx, "write_onnx", write_wrongly)
    model = nets.towers(tmp_path / "model.pb")
    (output := tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(graphkiln.VerificationError, match="does not give the engine's answers"):
        export(output=output, format="onnx", **model)
    assert output.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2
    assert not export(output=output, format="onnx", force=True, **model).is_verified


@pytest.mark.parametrize(
    ("form", "output", "options", "message"),
    [
        ("onnx", "model.pb", {}, "would destroy the model"),
        ("onnx", ".", {}, "it is a folder"),
        ("onnx", "absent/m.onnx", {}, "there is no folder"),
        ("onnx", "m.onnx", {"compute_capability": "7.5"}, "are for TensorRT plans"),
        ("triton", ".", {}, "something is already there"),
        ("savedmodel", "out", {"precision": "fp16"}, "no precision"),
        ("tflite", "out", {}, "Unknown format"),
    ],
)
def test_refusals(tmp_path, form, output, options, message):
    with pytest.raises(graphkiln.InputError, match=message):
        export(output=tmp_path / output, format=form, **nets.towers(tmp_path / "model.pb"), **options)
