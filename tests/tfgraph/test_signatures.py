"""SavedModels, and the tensors that a caller feeds and fetches."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format

import graphkiln
from graphkiln import ModelError
from graphkiln.signature import TensorSpec
from tests.ops.table import floats
from tests.support.answers import assert_same
from tests.support.graphs import trace
from tests.support.sessions import session, weight

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1

X = floats(3, 4)


def signature(inputs, outputs):
    sides = ({key: v1.saved_model.build_tensor_info(each) for key, each in side.items()} for side in (inputs, outputs))
    return v1.saved_model.build_signature_def(*sides)


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Each tag set has a graph that multiplies by a number of its own. Default attributes are stripped."""
    folder = tmp_path_factory.mktemp("tagged") / "model"
    builder = v1.saved_model.Builder(str(folder))
    for factor, tags in enumerate([["train"], ["serve"], ["serve", "gpu"]], 1):
        with session() as opened:
            x = v1.placeholder(tf.float32, [None, 4], "x")
            y = tf.matmul(x, v1.get_variable("w", initializer=np.eye(4, dtype=np.float32))) * factor
            with tf.device("/job:worker/task:3/device:GPU:1"):
                negative = tf.negative(tf.reduce_max(y, 1), "negative")
            signatures = {"plain": signature({"in": x}, {"out": y}), "other": signature({"in": x}, {"out": negative})}
            options = {"signature_def_map": signatures, "strip_default_attrs": True}
            if factor == 1:
                opened.graph.get_operation_by_name("negative")._set_device("")
                for name in ("Max", "Max/reduction_indices"):
                    opened.graph.get_operation_by_name(name)._set_device("")
                opened.run(v1.global_variables_initializer())
                builder.add_meta_graph_and_variables(opened, tags, **options)
            else:
                builder.add_meta_graph(tags, **options)
    builder.save()
    return folder


@pytest.mark.parametrize(("tags", "factor"), [(None, 2), ("train", 1), (["gpu", "serve"], 3), ("serve,gpu", 3)])
def test_tag_sets_and_signatures(tagged, tags, factor):
    plain, other = (graphkiln.load(tagged, tags=tags, signature=name, device="cpu") for name in ("plain", "other"))
    assert_same(plain.run({"in": X})["out"], X * factor)
    assert_same(other.run({"in": X})["out"], -X.max(1) * factor)
    assert (plain.inputs["in"].shape, other.outputs["out"].shape) == ((None, 4), (None,))


def test_with_no_default_signature_one_must_be_chosen(tagged):
    with pytest.raises(ModelError, match="Choose one of 'other', 'plain' with --signature"):
        graphkiln.load(tagged)
    assert_same(graphkiln.load(tagged, outputs="negative", device="cpu").run({"x": X})["negative"], -X.max(1) * 2)


def test_a_hub_module(tmp_path):
    """It has an untagged graph beside one for training, no saver, and here a partitioned variable."""
    model = v1.saved_model.Builder(str(tmp_path / "unused"))._saved_model
    for tags in (["train"], []):
        with session() as opened:
            table = v1.get_variable("table", [7, 4], partitioner=v1.fixed_size_partitioner(3))
            x = v1.placeholder(tf.float32, [None, 4])
            y = tf.matmul(x + weight("shift", 4), tf.convert_to_tensor(table), transpose_b=True) * (1 - len(tags))
            meta_graph = v1.train.export_meta_graph()
            meta_graph.meta_info_def.tags.extend(tags)
            for name in ("default", "tokens"):
                meta_graph.signature_def[name].CopyFrom(signature({"default": x}, {"default": y}))
            model.meta_graphs.append(meta_graph)
            opened.run(v1.global_variables_initializer())
            saver = v1.train.Saver()
            saver.save(opened, str(tmp_path / "variables/variables"), write_meta_graph=False, write_state=False)
            want = opened.run(y, {x: X})
    (tmp_path / "saved_model.pb").write_bytes(model.SerializeToString())
    assert_same(graphkiln.load(tmp_path, device="cpu").run({"default": X})["default"], want)


class Three(tf.Module):
    def __init__(self):
        self.factors = [tf.Variable(float(factor)) for factor in (2, 3, 5)]

    @tf.function
    def scaled(self, x):
        return [x * factor for factor in self.factors]

    @tf.function(input_signature=[tf.TensorSpec([None, 4]), tf.TensorSpec([], tf.int64)])
    def serve(self, x, unused):
        return dict(zip("zam", self.scaled(x), strict=True))


def test_outputs_keep_their_names_and_order_in_every_process(tmp_path):
    tf.saved_model.save(model := Three(), str(tmp_path), model.serve)
    script = (
        "import graphkiln, json, sys; answers = graphkiln.load(sys.argv[1], device='cpu').run({'x': [[1.0] * 4], "
        "'unused': 0}); print(json.dumps([[[k, v.item(0)] for k, v in answers.items()], 'tensorflow' in sys.modules]))"
    )
    for seed in "12":
        printed = subprocess.check_output(
            [sys.executable, "-c", script, tmp_path], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        assert json.loads(printed) == [[["a", 3], ["m", 5], ["z", 2]], False]
    chosen = graphkiln.load(tmp_path, inputs="x", outputs=["z", "a"], device="cpu").run({"x": X})
    assert list(chosen) == ["z", "a"]
    assert_same(chosen["z"], X * 2)


def test_a_module_with_no_signature_is_not_guessed_at(tmp_path):
    model = tf.Module()
    model.factor = tf.Variable(2.0)
    tf.saved_model.save(model, str(tmp_path))
    with pytest.raises(ModelError, match=r"has no signature.*signatures="):
        graphkiln.load(tmp_path)


def test_a_text_saved_model_lists_its_assets_in_expanded_form(tmp_path):
    (tmp_path / "words.txt").write_text("cat\ndog\n")
    with session() as opened:
        path = tf.constant(str(tmp_path / "words.txt"))
        table = v1.lookup.StaticHashTable(tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1), -1)
        x = v1.placeholder(tf.string, [None])
        signatures = {"serving_default": signature({"words": x}, {"ids": table.lookup(x)})}
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(opened, ["serve"], signatures, [path], main_op=table.initializer)
    text = text_format.MessageToString(builder._saved_model)
    assert "[type.googleapis.com/tensorflow.AssetFileDef]" in text
    (tmp_path / "model/saved_model.pbtxt").write_text(text)
    script = "import graphkiln, sys; print(graphkiln.load(sys.argv[1], device='cpu').run({'words': ['dog']})['ids'])"
    # With TensorFlow imported, protobuf would find the type among TensorFlow's own.
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"]).split() == [b"[1]"]


def test_a_sparse_input_goes_as_its_parts(tmp_path):
    with session() as opened:
        x = v1.sparse_placeholder(tf.float32)
        signatures = {"serving_default": signature({"x": x}, {"twice": x.values * 2})}
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(opened, ["serve"], signatures)
        builder.save()
    engine = graphkiln.load(tmp_path / "model", device="cpu")
    assert engine.run({"x/indices": [[0, 1]], "x/values": [4.0], "x/dense_shape": [1, 2]})["twice"].tolist() == [8]


def test_any_tensor_can_be_fed(tmp_path):
    def function(x):
        hidden = tf.raw_ops.PyFunc(input=[x], token="pyfunc_0", Tout=[tf.int32, tf.float32], name="python")[1]
        values, indices = tf.math.top_k(hidden, 2, name="top")
        return values + tf.constant(1.0, name="one"), indices * 2, tf.cast(tf.greater(x, 0, name="positive"), tf.int32)

    (tmp_path / "model.pb").write_bytes(trace(function, [X]).graph_def)

    def run(feeds, output):
        engine = graphkiln.load(tmp_path / "model.pb", inputs=list(feeds), outputs=output, device="cpu")
        return engine.run(feeds)[output]

    assert_same(run({"python:1": X}, "y0"), np.sort(X)[:, :-3:-1] + 1)
    assert_same(run({"top": X, "one": np.float32(5)}, "y0"), X + 5)
    assert_same(run({"top:1": np.int32([3])}, "y1"), np.int32([6]))
    assert_same(run({"positive:0": X > 1}, "y2"), np.int32(X > 1))
    with pytest.raises(ModelError, match="also depend on 'x0'"):
        run({"top": X}, "y2")


def test_an_old_placeholder_has_no_scalar_shape(tmp_path):
    graph_def = v1.GraphDef.FromString(trace(lambda x: x * 2, [np.float32(1)]).graph_def)
    for version, shape in [(22, ()), (21, None)]:
        graph_def.versions.producer = version
        (tmp_path / "model.pb").write_bytes(graph_def.SerializeToString())
        assert graphkiln.load(tmp_path / "model.pb", device="cpu").inputs["x0"] == TensorSpec(np.dtype("f4"), shape)
