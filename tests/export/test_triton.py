import numpy as np
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import TYPE_FP32, TYPE_INT64, ModelConfig

from graphkiln.export import export
from tests.export import models
from tests.support import nets
from tests.support.commands import run_command


def config_in(folder):
    """Read with Triton's own schema."""
    return text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())


def test_a_classifier_is_batched(tmp_path):
    import tensorflow as tf

    model, _ = models.written(tmp_path, lambda x: (y := x @ models.weights(4, 3), tf.argmax(y, 1)), [nets.rows(1, 4)])
    result = export(output=tmp_path / "out", format="triton", shapes={"x0": "1..16x4"}, **model)
    assert config_in(tmp_path / "out") == ModelConfig(
        platform="onnxruntime_onnx",
        max_batch_size=16,
        input=[{"name": "x0", "data_type": TYPE_FP32, "dims": [4]}],
        output=[
            {"name": "y0", "data_type": TYPE_FP32, "dims": [3]},
            {"name": "y1", "data_type": TYPE_INT64, "dims": [1], "reshape": {}},
        ],
        dynamic_batching={},
    )
    assert "'y1' with a last dimension of 1" in result.notes[0]
    got = models.in_onnx_runtime(tmp_path / "out/1/model.onnx", {"x0": nets.rows(2, 4)})
    np.testing.assert_allclose(got["y0"], nets.rows(2, 4) @ models.weights(4, 3), 1e-5)


def test_rows_that_mix_are_not_batched(tmp_path):
    import tensorflow as tf

    model, _ = models.written(tmp_path, lambda x: tf.cumsum(x), [nets.rows(1, 4)])
    export(output=tmp_path / "out", format="triton", **model)
    config = config_in(tmp_path / "out")
    assert (config.max_batch_size, config.input[0].dims, config.HasField("dynamic_batching")) == (0, [-1, 4], False)


def test_around_a_plan(tmp_path, capsys):
    path, out = nets.towers(tmp_path / "model.pb")["path"], tmp_path / "out"
    options = ["--format=triton", "--backend=tensorrt", "--shape=image=1..4x8x8x3", "--compute-capability=8.6"]
    assert run_command(capsys, "export", path, "-o", out, *options)[0] == 0
    assert (config_in(out).platform, config_in(out).max_batch_size) == ("tensorrt_plan", 4)
    assert (out / "1/model.plan").stat().st_size
