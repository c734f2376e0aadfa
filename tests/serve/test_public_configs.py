"""Config files from other projects. Each valid one is served, over a stand-in for its model."""

import shutil

import pytest

from graphkiln.errors import ModelError
from graphkiln.serve.core.interface import blank_inputs
from graphkiln.serve.core.version import load_version
from graphkiln.serve.files import models_config
from graphkiln.serve.files.completion import full_shape, model_dims, stated_specs
from graphkiln.serve.files.config import gpu_precision, read_config, read_message
from graphkiln.serve.files.layout import Home, read_sources
from graphkiln.serve.settings import Settings
from tests.serve import models
from tests.support.paths import SHARED, needs_shared

pytestmark = needs_shared

CONFIGS = SHARED / "corpus/_configs"
REFUSED_CONFIGS = {
    **dict.fromkeys(["simple_sequence", "simple_dyna_sequence"], "sequence_batching"),
    **dict.fromkeys(["invalid_control_kind_end_multiple", "invalid_control_tensor_no_value"], "sequence_batching"),
    "invalid_default_priority_level0": "default_priority_level",
    "invalid_preserve_ordering0": "preserve_ordering",
    "invalid_priority_level0": "priority_queue_policy",
}
VALID = sorted(folder.name for folder in CONFIGS.glob("triton/*") if folder.name not in REFUSED_CONFIGS)


@pytest.mark.parametrize("name", REFUSED_CONFIGS)
def test_triton_configs_that_are_refused_by_name(name):
    with pytest.raises(ModelError, match=REFUSED_CONFIGS[name]):
        read_config(CONFIGS / "triton" / name)


def tensors(config):
    """The types and shapes that the config states. One that leaves some out is for Triton's own test model."""
    if not (config.platform or "reshape" in config.name) or not config.input:
        sides = {"INPUT": "int32", "OUTPUT": "int8"}
        return [{f"{side}{index}": (dtype, [None, 16]) for index in (0, 1)} for side, dtype in sides.items()]
    return [
        {
            entry.name: (stated_specs(side)[entry.name].dtype, full_shape(model_dims(entry), config.max_batch_size > 0))
            for entry in side
        }
        for side in (config.input, config.output)
    ]


def write_stand_in(folder, config):
    inputs, outputs = tensors(config)

    def compute(tf, **given):
        first = next(iter(given.values()))
        if first.dtype == tf.string:
            return dict.fromkeys(outputs, first)
        totals = tf.reduce_sum(tf.cast(first, "float32"), list(range(1, len(first.shape))))
        return {
            name: tf.cast(tf.tensordot(totals, tf.ones(shape[1:]), axes=0), dtype)
            for name, (dtype, shape) in outputs.items()
        }

    def signatures(tf):
        given = models.placeholders(tf, inputs)
        return {"serving_default": tf.saved_model.predict_signature_def(given, compute(tf, **given))}

    if config.platform == "tensorflow_graphdef":
        written = models.write_graph(folder.parent, folder.name, inputs, compute)
        written.rename(written.with_name(config.default_model_filename or written.name))
    else:
        models.write_saved_model(folder / "1/model.savedmodel", signatures)
    for output in config.output:
        if output.label_filename:
            (folder / output.label_filename).write_text("a\n")
    return outputs


@pytest.mark.parametrize("name", VALID)
def test_triton_configs_that_are_served(tmp_path, name):
    config = read_config(CONFIGS / "triton" / name)
    assert gpu_precision(config) == ("fp16" if name.startswith("automl") else "auto")
    folder = shutil.copytree(CONFIGS / "triton" / name, tmp_path / (config.name or name))
    folder.chmod(0o700)
    outputs = write_stand_in(folder, config)

    settings = Settings(load_options={"device": "cpu"})
    [source] = read_sources(Home(folder.name, folder, "repository"), settings)
    interface = load_version(0, source, settings, print).servable.interface
    states_the_batch_axis = "hint_for_no_batch" in name or name in ("tftrt_resnet50", "tutorial_resnet50")
    assert interface.max_batch_size == (0 if states_the_batch_axis else config.max_batch_size or 4)
    assert set(interface.signature.outputs) == ({output.name for output in config.output} or set(outputs))
    assert interface.to_model(blank_inputs(interface.signature.inputs)).keys() == tensors(config)[0].keys()


def test_tensorflow_serving_configs():
    folder = CONFIGS / "tf_serving"
    homes = models_config.configured_homes(Settings(model_config_file=folder / "good_model_config.txt"))
    assert [home.name for home in homes] == ["half_plus_two", "half_plus_three"]
    with pytest.raises(ModelError, match=r"Cannot parse .*bad_model_config"):
        models_config.configured_homes(Settings(model_config_file=folder / "bad_model_config.txt"))
    for name, size in [("batching_config.txt", 128), ("batching_parameters.txt", 10_000)]:
        assert read_message(folder / name, models_config.serving.BatchingParameters()).max_batch_size.value == size
    settings = Settings(monitoring_config_file=folder / "monitoring_config.txt")
    assert "/monitoring/prometheus/metrics" in models_config.metrics_paths(settings)
