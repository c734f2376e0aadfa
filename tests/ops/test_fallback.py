"""Nodes that TensorFlow runs for the engine, and those that nobody may."""

from pathlib import Path

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.ir.effects import IN_TENSORFLOW
from graphkiln.ir.host import HOST_OPS
from graphkiln.ir.values import origin
from graphkiln.ops import LOWERINGS, fallback
from graphkiln.signature import STRING
from tests.ops.table import floats, ints
from tests.support.answers import assert_same
from tests.support.graphs import Traced, tensorflow_answers, trace

tf = pytest.importorskip("tensorflow")

X = floats(3, 3, low=1.5)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(fallback, "is_installed", lambda: True)
    for op_type in ("MatrixSquareRoot", "Polygamma", "QuantizedRelu", "RandomUniform", "StringFormat", "Zeta"):
        monkeypatch.delitem(LOWERINGS, op_type, raising=False)


def in_tensorflow(engine):
    return [origin(node) for node in engine.executor.plan.graph.all_nodes() if fallback.runs_in_tensorflow(node)]


def between_layers(x):
    return tf.math.zeta(tf.exp(x) @ X, 2.0, name="odd") @ X


def lone(op_type, **attrs):
    nodes = [{"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": "DT_STRING"}}}]
    nodes.append({"name": "y", "op": op_type, "input": ["x"], "attr": attrs})
    return Traced(pb.GraphDef(node=nodes).SerializeToString(), ["x"], ["y"])


def test_only_the_one_node_runs_in_tensorflow_also_once_saved(tmp_path, caplog):
    traced = trace(between_layers, [X], [[None, 3]])
    traced.load(tmp_path, device="cpu").save(tmp_path / "saved.engine")
    assert "TensorFlow runs 1 node, so the engine needs it: 'odd'." in caplog.text
    engine = graphkiln.load(tmp_path / "saved.engine", device="cpu")
    assert [segment.where for segment in engine.executor.plan.segments] == ["cpu", "host", "cpu"]
    assert engine.outputs["y0"].shape == (None, 3)
    assert_same(engine.run({"x0": X})["y0"], tensorflow_answers(traced, [X])[0])


def test_without_tensorflow_the_refusal_names_the_extra(tmp_path, monkeypatch):
    traced = trace(between_layers, [X])
    traced.load(tmp_path, device="cpu").save(tmp_path / "saved.engine")
    monkeypatch.setattr(fallback, "is_installed", lambda: False)
    with pytest.raises(UnsupportedError, match=r"Zeta: .* without the `tensorflow` extra, at 'odd'\n.*pip install"):
        traced.load(tmp_path, device="cpu")
    with pytest.raises(UnsupportedError, match=r"'odd' cannot run: it needs TensorFlow; .*pip install .*'tensorflow>="):
        graphkiln.load(tmp_path / "saved.engine", device="cpu")


def through_a_variant(x):
    held = tf.raw_ops.OptionalFromValue(components=[x, tf.shape(x)])
    return tf.raw_ops.OptionalGetValue(optional=held, output_types=[tf.float32, tf.int32], output_shapes=[None, [2]])


def quantized(x):
    levels, low, high = tf.quantization.quantize(x - 1.8, -1.0, 1.0, tf.quint8)
    return tf.quantization.dequantize(*tf.raw_ops.QuantizedRelu(features=levels, min_features=low, max_features=high))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.transpose(x, tf.argsort(x[0, :2])),  # which has a lowering, but for a constant permutation
        lambda x: tf.strings.format("é {} and {}", [x, x[0]], summarize=1),
        lambda x: tf.map_fn(lambda row: tf.math.polygamma(1.0, row), x),
        through_a_variant,
        quantized,
    ],
)
def test_tensorflow_gets_any_kind_of_operand_and_attribute(tmp_path, function):
    traced = trace(function, [X])
    engine = traced.load(tmp_path, device="cpu")
    assert in_tensorflow(engine)
    for got, want in zip(engine.run({"x0": X}).values(), tensorflow_answers(traced, [X]), strict=True):
        assert_same(got, want)


def test_a_node_of_constants_runs_once_and_a_random_one_each_time(tmp_path):
    def function(x):
        return x * tf.math.zeta(3.0, 2.0) + tf.raw_ops.RandomUniform(shape=[3], dtype=tf.float32, name="noise")

    engine = trace(function, [X]).load(tmp_path, device="cpu")
    assert in_tensorflow(engine) == ["noise"]
    assert (engine.run({"x0": X})["y0"] != engine.run({"x0": X})["y0"]).all()


def test_tensorflows_complaint_names_the_models_node(tmp_path):
    engine = trace(lambda x: tf.linalg.sqrtm(x, name="root"), [X], [[None, None]]).load(tmp_path, device="cpu")
    with pytest.raises(InputError, match=r"Node 'root' fails: Input matrix must be square\.$"):
        engine.run({"x0": X[:2]})


def test_a_custom_op_runs_from_its_library(tmp_path):
    (library,) = Path(tf.__file__).parent.glob("lite/**/_audio_microfrontend_op.so")
    graphkiln.load_op_library(library)
    front_end = tf.load_op_library(str(library)).audio_microfrontend
    audio = ints(800, low=-9000, high=9000, dtype=np.int16)
    traced = trace(lambda x: tf.sqrt(front_end(x, out_type=tf.float32)), [audio])
    assert_same(traced.run(tmp_path, [audio], device="cpu")[0], tensorflow_answers(traced, [audio])[0])


@pytest.mark.parametrize("library", ["no/such.so", "no_such_module", __file__])
def test_a_library_that_does_not_load_is_an_input_error(library):
    with pytest.raises(InputError, match="Cannot load the op library"):
        graphkiln.load_op_library(library)


@pytest.mark.parametrize(
    ("op_type", "reason"),
    [
        *((name, "runs Python") for name in ("EagerPyFunc", "PyFunc", "PyFuncStateless")),
        *((name, "writes files") for name in ("DebugIdentityV2", "DumpTensor", "SaveV2", "WriteFile")),
        *((name, "reads files") for name in ("DecodeProtoV2", "ImmutableConst", "MatchingFiles", "RestoreV2")),
        *((name, "the network") for name in ("DataServiceDataset", "RemoteCall", "TFRecordDataset", "_Send")),
        ("Abort", "ends the process"),
        ("FileSystemSetConfiguration", "keeps state"),
        ("FIFOQueueV2", "keeps state"),
        ("SymbolicGradient", "apart from its graph"),
        ("NoSuchOp", "name its --op-library"),
        ("ReadFile", "chosen at run time"),
    ],
)
def test_an_op_that_reaches_outside_is_refused_by_name(tmp_path, op_type, reason):
    with pytest.raises(UnsupportedError, match=f"{op_type}: .*{reason}"):
        lone(op_type).load(tmp_path)


def test_a_saved_engine_is_held_to_the_same_rule():
    packed = np.array(pb.NodeDef(op="WriteFile").SerializeToString(), STRING)
    with pytest.raises(ModelError, match="writes files"):
        HOST_OPS[IN_TENSORFLOW].bound([packed, None, None], {})


def test_no_op_that_tensorflow_may_run_takes_a_path():
    """TensorFlow's own list, searched for the words that it uses for them."""
    allowed = set()
    for op_type in fallback._registered_ops() - fallback._FROM_LIBRARIES - LOWERINGS.keys():
        try:
            op_def = fallback.vetted(op_type)
        except UnsupportedError:
            continue
        words = {word for each in (*op_def.attr, *op_def.input_arg) for word in each.name.split("_")}
        assert not words & {"address", "dir", "file", "filename", "filenames", "path", "prefix", "urls"}, op_type
        allowed.add(op_type)
    assert len(allowed) > 300
