"""The lowerings' signatures against TensorFlow's own definitions of its ops."""

import inspect
import runpy

import pytest

from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.ops import LOWERINGS
from graphkiln.ops.registry import HINTS, IMPLIED_BY_INPUTS
from graphkiln.tfgraph.attributes import decode_attrs
from tests.ops import table
from tests.ops.test_contrib import CASES as CONTRIB
from tests.support.paths import ROOT

op_def_registry = pytest.importorskip("tensorflow.python.framework.op_def_registry")

READING_ASSETS = {"InitializeTableFromTextFile", "InitializeTableFromTextFileV2", "ReadFile"}
"""These need a whole SavedModel, so test_tables.py has them."""


@pytest.mark.parametrize("op_type", sorted(LOWERINGS.keys() - CONTRIB))
def test_every_attribute_is_read_with_tensorflows_default(op_type):
    definition, keywords = op_def_registry.get(op_type), LOWERINGS[op_type].attributes
    implied = {name for arg in definition.input_arg for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)}
    handle_type = {"dtype"} if any(arg.type == 20 for arg in definition.input_arg) else set()  # a resource
    implied.add("num_args")  # which _FusedConv2D has beside the list of their types
    for attr in definition.attr:
        if attr.name not in keywords:
            assert attr.name in HINTS or attr.name in IMPLIED_BY_INPUTS & (implied | handle_type)
        elif attr.HasField("default_value"):
            encoded = pb.AttrValue.FromString(attr.default_value.SerializeToString())
            default = decode_attrs({attr.name: encoded}, {})[attr.name]
            assert keywords[attr.name].default is not inspect.Parameter.empty
            assert keywords[attr.name].default == (pytest.approx(default) if isinstance(default, float) else default)


def test_every_op_is_in_the_table():
    tested = {*CONTRIB, *READING_ASSETS}
    for name in table.cases():
        graph = pb.GraphDef.FromString(table.record(name).fixed.graph_def)
        bodies = (function.node_def for function in graph.library.function)
        tested.update(node.op for nodes in (graph.node, *bodies) for node in nodes)
    assert sorted(LOWERINGS.keys() - tested) == []


def test_the_docs_list_every_op():
    tool = runpy.run_path(str(ROOT / "tools/list_ops.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "Run `python tools/list_ops.py`."
