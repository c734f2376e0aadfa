"""Damaged and absurd files load or raise a GraphkilnError: they never crash, hang or exhaust memory.

Set FUZZ_ROUNDS to try more than the suite has time for.
"""

import os
import random
import shutil

import pytest
from google.protobuf import text_format

import graphkiln
from graphkiln import GraphkilnError, ModelError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.table import read_table
from tests.formats.tables import block_of, sealed, table_around, table_of, varint
from tests.support.paths import GRAPH_DEF, SAVED_MODEL
from tests.support.sessions import save_checkpoint, session, weight

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
GRAPH = GRAPH_DEF.read_bytes()
NUMBERS = [0, 1, -1, -2, 3, 64, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]


def damaged_bytes(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at, size = chance.randrange(len(content) + 1), chance.choice([1, 1, 1, 4, 50])
        patches = [b"", chance.randbytes(size), b"\xff" * size, bytes(size), content[at : at + size] * 2]
        content[at : at + size] = chance.choice(patches)
    return bytes(content[: chance.randrange(len(content) + 1)] if chance.random() < 0.1 else content)


def damage_nodes(nodes, chance):
    """Damage that still parses, and so reaches the later stages."""
    node, other = chance.choice(nodes), chance.choice(nodes)
    key = chance.choice(sorted(node.attr) or ["T"])
    number = chance.choice(NUMBERS)
    edits = [
        lambda: setattr(node, "op", other.op),
        lambda: setattr(node, "name", other.name),
        lambda: node.input.append(other.name),
        lambda: node.input.reverse(),
        lambda: node.input.__delitem__(slice(-1, None)),
        lambda: node.input.__setitem__(slice(1), [chance.choice(["{}", "^{}", "{}:1", "{}:x:9"]).format(other.name)]),
        lambda: node.attr.pop(key, None),
        lambda: node.attr[key].CopyFrom(other.attr[chance.choice(sorted(other.attr) or ["T"])]),
        lambda: setattr(node.attr[key], "i", number),
        lambda: setattr(node.attr[key], "type", chance.randrange(26)),
        lambda: node.attr[key].list.i.append(number),
        lambda: node.attr[key].list.i.__setitem__(slice(1, 2), [number]),
        lambda: node.attr[key].shape.dim.add(size=number),
        lambda: node.attr[key].tensor.tensor_shape.dim.add(size=number),
        lambda: setattr(node.attr[key].tensor, "dtype", chance.randrange(26)),
    ]
    chance.choice(edits)()


def survive(path, write):
    """`write` damages the model afresh from a seed."""
    refused = 0
    for seed in range(ROUNDS):
        write(random.Random(seed))
        try:
            graphkiln.load(path, device="cpu")
        except GraphkilnError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert refused


def without_weights(graph_def):
    """Zeros of the same shapes, so that damage falls on the graph."""
    for node in graph_def.node:
        if "value" in node.attr and node.attr["value"].tensor.dtype == 1:
            node.attr["value"].tensor.ClearField("tensor_content")
    return graph_def


@pytest.mark.parametrize("write", [pb.GraphDef.SerializeToString, lambda g: text_format.MessageToString(g).encode()])
def test_damaged_bytes_of_a_graph(tmp_path, write):
    path, content = tmp_path / "model.pb", write(without_weights(pb.GraphDef.FromString(GRAPH)))
    survive(path, lambda chance: path.write_bytes(damaged_bytes(content, chance)))


def test_damaged_nodes_of_a_graph(tmp_path):
    def write(chance):
        damage_nodes((graph_def := pb.GraphDef.FromString(GRAPH)).node, chance)
        (tmp_path / "model.pb").write_bytes(graph_def.SerializeToString())

    survive(tmp_path / "model.pb", write)


def test_damaged_functions_of_a_saved_model(tmp_path):
    folder = shutil.copytree(SAVED_MODEL, tmp_path / "model")

    def write(chance):
        model = pb.SavedModel.FromString((SAVED_MODEL / "saved_model.pb").read_bytes())
        graph_def = model.meta_graphs[0].graph_def
        bodies = [each.node_def for each in sorted(graph_def.library.function, key=lambda f: f.signature.name)]
        for _ in range(2):
            damage_nodes(chance.choice([graph_def.node, *filter(None, bodies)]), chance)
        (folder / "saved_model.pb").write_bytes(model.SerializeToString())

    survive(folder, write)


def write_checkpoint(folder, version):
    tf = pytest.importorskip("tensorflow.compat.v1")
    with session() as opened:
        x = tf.placeholder(tf.float32, [2, 1, 1, 3], "x")
        scale = tf.get_variable("scale", [3], partitioner=tf.fixed_size_partitioner(2))
        y, *statistics = tf.nn.fused_batch_norm(x, tf.convert_to_tensor(scale), weight("offset", 3))
        for name, statistic in zip(["mean", "variance"], statistics, strict=True):
            moving = weight(name, 3, low=0.5)
            moving.assign_sub((moving - statistic) * 0.1)
        tf.reshape(tf.nn.dropout(y, rate=0.5), [2, 3], "y")
        save_checkpoint(opened, folder, write_version=version)


def test_damaged_nodes_of_a_training_graph(tmp_path):
    write_checkpoint(tmp_path, 2)
    sound = (tmp_path / "model.ckpt.meta").read_bytes()

    def write(chance):
        meta_graph = pb.MetaGraphDef.FromString(sound)
        for _ in range(2):
            damage_nodes(meta_graph.graph_def.node, chance)
        (tmp_path / "model.ckpt.meta").write_bytes(meta_graph.SerializeToString())

    survive(tmp_path, write)


@pytest.mark.parametrize(("version", "name"), [(1, "model.ckpt"), (2, "model.ckpt.index")])
def test_damaged_tables(tmp_path, version, name):
    write_checkpoint(tmp_path, version)
    sound = (tmp_path / name).read_bytes()
    entries = read_table(sound)

    def write(chance):
        """Mostly with checksums that fit the damage, so that it gets past them."""
        key, block = chance.choice(sorted(entries)), block_of(sorted(entries.items()))
        tables = [
            damaged_bytes(sound, chance),
            table_around(sealed(damaged_bytes(block, chance), chance.choice([0, 0, 1]))),
            *[table_of(entries | {key: damaged_bytes(entries[key], chance)})] * 2,
        ]
        (tmp_path / name).write_bytes(chance.choice(tables))

    survive(tmp_path, write)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (table_around(sealed(block_of([(b"k", b"v" * 10_000)])), repeats=10_000), "overlap"),
        (table_around(sealed(varint(2**32 - 1) + b"\0x", 1)), "compressed block of its table is damaged"),
        (table_of({b"k" * 5000: b""}), "over 4096 bytes"),
    ],
    ids=["one block many times", "a block of 4 GB", "a long key"],
)
def test_a_table_that_would_swell(table, cause):
    with pytest.raises(ModelError, match=cause):
        read_table(table)


@pytest.mark.parametrize("name", ["dtype", "shape"])
@pytest.mark.parametrize("value", [{"tensor": {"dtype": 1, "tensor_shape": {"dim": [{"size": 2}]}}}, {"s": b"?"}])
def test_an_attribute_of_another_kind(tmp_path, name, value):
    nodes = [{"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": 1}, name: value}}]
    (tmp_path / "model.pb").write_bytes(pb.GraphDef(node=nodes).SerializeToString())
    with pytest.raises(ModelError, match="'x'"):
        graphkiln.load(tmp_path / "model.pb", outputs="x")


def _field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def test_nested_attributes(tmp_path):
    value = b""
    for _ in range(2000):
        value = _field(10, _field(2, _field(1, b"f") + _field(2, value)))
    node = _field(1, b"x") + _field(2, b"NoOp") + _field(5, _field(1, b"f") + _field(2, value))
    (tmp_path / "binary").write_bytes(_field(1, node))
    with pytest.raises(ModelError, match="damaged"):
        graphkiln.load(tmp_path / "binary")
    for level in ('attr { key: "f" value { func {', "unknown { unknown { unknown {"):
        (tmp_path / "text").write_text('node { name: "x" op: "NoOp" ' + level * 2000 + "}}}" * 2000 + "}")
        with pytest.raises(ModelError, match="nested too deeply"):
            graphkiln.load(tmp_path / "text")


def _calls(callees):
    """A graph in which function `i` calls those in `callees[i]`, one after the other."""
    graph_def = pb.GraphDef(node=[{"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": 1}}}])
    graph_def.node.add(name="y", op="f0", input=["x"])
    for index, called in enumerate(callees):
        signature = {"name": f"f{index}", "input_arg": [{"name": "a"}], "output_arg": [{"name": "b"}]}
        function, last = graph_def.library.function.add(signature=signature), "a"
        for at, callee in enumerate(called):
            last = function.node_def.add(name=f"call{at}", op=f"f{callee}", input=[last]).name + ":b:0"
        function.ret["b"] = last
    return graph_def.SerializeToString()


@pytest.mark.parametrize(
    "callees",
    [[[0]], [[1], [0]], [[n + 1] for n in range(5000)] + [[]], [[n + 1] * 2 for n in range(60)] + [[]]],
    ids=["itself", "each other", "a long chain", "doubling"],
)
def test_calls_without_end(tmp_path, callees):
    (tmp_path / "model.pb").write_bytes(_calls(callees))
    with pytest.raises(ModelError, match=r"recursive|nested too deeply|nodes"):
        graphkiln.load(tmp_path / "model.pb")


def test_a_cycle_and_a_very_long_chain(tmp_path):
    def chain(first):
        nodes = [{"name": f"n{n}", "op": "Identity", "input": [f"n{n - 1}" if n else first]} for n in range(5000)]
        source = {"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": 1}}}
        (tmp_path / "model.pb").write_bytes(pb.GraphDef(node=[source, *nodes]).SerializeToString())
        return graphkiln.load(tmp_path / "model.pb", outputs="n4999", device="cpu")

    assert chain("x").run({"x": [2.0]})["n4999"].tolist() == [2.0]
    with pytest.raises(ModelError):
        chain("n4999")
