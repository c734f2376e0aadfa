"""Scripts as TF-TRT's users wrote them, with only the import and the line that loads the result changed."""

import numpy as np
import pytest

import graphkiln
from graphkiln import trt_convert as trt
from tests.export import models
from tests.serve.launch import Server
from tests.support import nets
from tests.support.commands import run_command

X = models.pictures(3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import tensorflow as tf

    folder = tmp_path_factory.mktemp("saved")
    spec = tf.TensorSpec([None, 8, 8, 3], name="input_1")
    function = tf.function(lambda x: {"y": models.convolutional(x)}, input_signature=[spec], autograph=False)
    tf.saved_model.save(tf.Module(), str(folder), function)
    return str(folder)


@pytest.fixture
def graph_def(tmp_path):
    import tensorflow as tf

    return tf.compat.v1.GraphDef.FromString(models.written(tmp_path, models.convolutional, [X])[1].graph_def)


def error_of(answers):
    return nets.relative_error(answers, models.convolutional(X).numpy())


def saved_and_loaded(converter, folder):
    import tensorflow as tf

    converter.save(str(folder))
    engine = graphkiln.load(folder)
    return engine, engine.signatures["serving_default"](input_1=tf.constant(X))["y"].numpy()


def test_fp16_with_replaced_parameters(saved, tmp_path, caplog):
    params = trt.DEFAULT_TRT_CONVERSION_PARAMS._replace(precision_mode="FP16", is_dynamic_op=True)
    converter = trt.TrtGraphConverterV2(input_saved_model_dir=saved, conversion_params=params)
    function = converter.convert()
    engine, answers = saved_and_loaded(converter, tmp_path / "a/b")
    assert engine.precision == "fp16" and error_of(answers) < 2e-3 and type(answers) is np.ndarray
    np.testing.assert_array_equal(function(X)["y"], answers)
    assert [line.split()[0] for line in caplog.messages if "no effect" in line] == ["is_dynamic_op"]


def test_parameters_that_have_lost_their_meaning(saved, tmp_path, caplog):
    given = {"max_workspace_size_bytes": 1 << 32, "minimum_segment_size": 50, "maximum_cached_engines": 100}
    converter = trt.TrtGraphConverterV2(saved, **given)
    converter.convert()
    assert error_of(saved_and_loaded(converter, tmp_path)[1]) < 2e-3
    assert [line.split()[0] for line in caplog.messages if "no effect" in line] == list(given)


def test_int8_keeps_its_calibration_through_build_and_save(saved, tmp_path):
    import tensorflow as tf

    def calibration_input_fn():
        for batch in np.split(models.pictures(16), 4):
            yield (tf.constant(batch),)

    def input_fn():
        yield [np.zeros((12, 8, 8, 3), np.float32)]

    converter = trt.TrtGraphConverterV2(saved, precision_mode=trt.TrtPrecisionMode.INT8, use_dynamic_shape=True)
    with pytest.raises(ValueError, match="calibration_input_fn"):
        converter.convert()
    before = converter.convert(calibration_input_fn=calibration_input_fn)(X)["y"]
    converter.build(input_fn=input_fn)
    engine, answers = saved_and_loaded(converter, tmp_path)
    assert (engine.precision, str(engine.ranges["input_1"])) == ("int8", "1..12x8x8x3") and error_of(answers) < 5e-2
    np.testing.assert_array_equal(answers, before)
    lines = []
    converter.summary(print_fn=lines.append)
    assert "'input_1': float32 [?, 8, 8, 3]" in lines[0] and lines[-1].endswith("int8")


def test_command_and_then_serving(saved, tmp_path, capsys):
    flags = "--tag_set serve tensorrt --precision_mode FP32 --max_batch_size 16 --is_dynamic_op True".split()
    assert run_command(capsys, "convert", "--dir", saved, "--output_dir", tmp_path / "out", *flags)[0] == 0
    assert str(graphkiln.load(tmp_path / "out").ranges["input_1"]) == "1..16x8x8x3"
    with Server(tmp_path / "out") as server:
        assert error_of(server.infer("out", {"input_1": X})["y"]) < 2e-3
        assert error_of(server.post("/v1/models/out:predict", {"instances": X.tolist()})[1]["predictions"]) < 2e-3


def test_create_inference_graph(graph_def):
    engine = trt.create_inference_graph(graph_def, ["y0"], max_batch_size=4, precision_mode="fp16")
    assert engine.precision == "fp16" and error_of(engine.run({"x0": X})["y0"]) < 2e-3


@pytest.mark.parametrize("feeder", ["feed_dict_fn", "input_map_fn"])
def test_calibration_in_tensorflow_1(graph_def, feeder):
    import tensorflow as tf

    batch = models.pictures(8)
    feed = {"feed_dict_fn": lambda: {"x0:0": batch.astype(float)}, "input_map_fn": lambda: {"x0:0": tf.constant(batch)}}
    converter = trt.TrtGraphConverter(input_graph_def=graph_def, nodes_blacklist=["y0"], precision_mode="INT8")
    converter.convert()
    engine = converter.calibrate(fetch_names=["y0:0"], num_runs=2, **{feeder: feed[feeder]})
    assert engine.precision == "int8" and error_of(engine.run({"x0": X})["y0"]) < 5e-2


def test_mistakes(saved):
    with pytest.raises(ValueError, match="Unknown precision_mode"):
        trt.TrtGraphConverterV2(saved, precision_mode="FP4")
    converter = trt.TrtGraphConverter(input_saved_model_dir=saved)
    with pytest.raises(RuntimeError, match=r"Call convert\(\) first"):
        converter.save(saved)
    function = converter.convert().signatures["serving_default"]
    with pytest.raises(graphkiln.InputError, match="holds a SavedModel"):
        converter.save(saved)
    with pytest.raises(graphkiln.InputError, match="Too many inputs"):
        function(X, input_1=X)
