"""Models that TF-TRT converted. No TensorFlow that runs here can write one, so each is put together as it would be."""

import numpy as np
import pytest

import graphkiln
from graphkiln import UnsupportedError
from tests.ops.table import floats
from tests.support.answers import assert_same

tf = pytest.importorskip("tensorflow")
saved_model_pb2 = pytest.importorskip("tensorflow.core.protobuf.saved_model_pb2")
v1 = tf.compat.v1

X, W = floats(3, 4), floats(4, 2)
SPEC = tf.TensorSpec([None, 4])
ANSWERS = {"left": np.maximum(X @ W, 0), "right": X[:, 2:] - 2 * X[:, :2]}
PLAN = b"ftrt\0\0\0\xff"


def segment(x, twice):
    return tf.nn.relu(x @ W), tf.split(x, 2, 1)[1] - twice[:, :2]


@tf.function(input_signature=[SPEC])
def serve(x):
    return dict(zip(ANSWERS, tf.function(segment)(x, x * 2), strict=True))


def convert(nodes, **attrs):
    """Turn the call of `segment` into an engine. `attrs` may refer to the function by NAME."""
    calls = (node for node in nodes if "f" in node.attr and "segment" in node.attr["f"].func.name)
    for node in calls:
        name, types = node.attr["f"].func.name, node.attr["Tin"].list
        stated = {"InT": {"list": types}, "OutT": {"list": types}, "serialized_segment": {"s": PLAN}}
        stated |= {key: make(name) for key, make in attrs.items()}
        node.CopyFrom(v1.NodeDef(name=node.name, op="TRTEngineOp", input=node.input, attr=stated))


def segment_graph(_):
    with tf.Graph().as_default() as graph:
        inputs = [v1.placeholder(tf.float32, name=f"TensorRTInputPH_{index}") for index in (1, 0)]
        for index, result in enumerate(segment(*inputs[::-1])):
            tf.identity(result, f"TensorRTOutputPH_{index}")
    return {"s": graph.as_graph_def().SerializeToString()}


def write_graph(folder, **attrs):
    graph_def = serve.get_concrete_function().graph.as_graph_def()
    convert(graph_def.node, **attrs)
    (folder / "model.pb").write_bytes(graph_def.SerializeToString())
    return folder / "model.pb"


@pytest.mark.parametrize(
    "attrs",
    [
        {"segment_func": lambda name: {"func": {"name": name}}},
        {"segment_funcdef_name": lambda name: {"s": name.encode()}},
        {"serialized_segment": segment_graph, "static_engine": lambda _: {"b": False}},
    ],
    ids=lambda attrs: next(iter(attrs)),
)
def test_a_graph_is_recovered(tmp_path, attrs):
    engine = graphkiln.load(write_graph(tmp_path, **attrs), device="cpu")
    for got, want in zip(engine.run({"x": X}).values(), ANSWERS.values(), strict=True):
        assert_same(got, want)
    assert engine.changes[0].startswith("Recovered the graph from 1 TF-TRT engine")


def test_a_saved_model_is_recovered_without_its_plans(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path), serve)
    model = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    meta_graph = model.meta_graphs[0]
    for function in meta_graph.graph_def.library.function:
        for call in (node for node in function.node_def if "f" in node.attr and "segment" in node.attr["f"].func.name):
            for texts in (each.input for each in function.node_def):
                texts[:] = [text.replace(f"{call.name}:output:", f"{call.name}:out_tensor:") for text in texts]
        convert(function.node_def, segment_func=lambda name: {"func": {"name": name}})
    nodes = meta_graph.graph_def.node
    nodes.add(name="plans", op="Placeholder", attr={"dtype": {"type": "DT_STRING"}})
    nodes.add(name="cache", op="CreateTRTResourceHandle", attr={"resource_name": {"s": b"TRTEngineOp_0"}})
    nodes.add(name="fill", op="InitializeTRTResource", input=["cache", "plans"])
    meta_graph.asset_file_def.add(tensor_info={"name": "plans:0"}, filename="trt-serialized-engine.TRTEngineOp_0")
    [init] = meta_graph.signature_def["__saved_model_init_op"].outputs.values()
    next(node for node in nodes if node.name == init.name).input.append("^fill")
    (tmp_path / "saved_model.pb").write_bytes(model.SerializeToString())
    answers = graphkiln.load(tmp_path, device="cpu").run({"x": X})
    for name, want in ANSWERS.items():
        assert_same(answers[name], want)


@pytest.mark.parametrize("attrs", [{}, {"static_engine": lambda _: {"b": False}}])
def test_an_engine_with_no_native_segment_is_refused_by_name(tmp_path, attrs):
    with pytest.raises(UnsupportedError, match="engine 'PartitionedCall' without its native segment"):
        graphkiln.load(write_graph(tmp_path, **attrs))
