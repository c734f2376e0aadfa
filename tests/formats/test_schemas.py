"""Our statements of TensorFlow's formats against its own."""

import importlib
import json

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from graphkiln.formats.schemas import tensorflow as pb
from tests.support.paths import ROOT

pytest.importorskip("tensorflow")

SCHEMAS = ROOT / "src/graphkiln/formats/schemas"
# The wheel has no Python form of these. tests/formats/test_checkpoints.py reads what TensorFlow writes with them.
ONLY_IN_CPP = {"SavedSlice", "SavedSliceMeta", "SavedTensorSliceMeta", "SavedTensorSlices"}


def _messages(declared):
    for message in declared:
        yield message
        yield from _messages(message.nested_types)


OURS = pb.pool.FindFileByName("tensorflow.proto")
MESSAGES = list(_messages(OURS.message_types_by_name.values()))


def _form(field):
    kind = field.message_type or field.enum_type
    return field.number, field.type, field.is_repeated, kind and kind.full_name, bool(field.containing_oneof)


def test_every_field_is_tensorflows():
    importlib.import_module("tensorflow.core.protobuf.tensor_bundle_pb2")
    importlib.import_module("tensorflow.python.training.checkpoint_state_pb2")
    for ours in (message for message in MESSAGES if message.name not in ONLY_IN_CPP):
        theirs = descriptor_pool.Default().FindMessageTypeByName(ours.full_name)
        for field in ours.fields:
            assert _form(field) == _form(theirs.fields_by_name[field.name]), field.full_name


def test_every_enum_value_is_tensorflows():
    importlib.import_module("tensorflow.core.protobuf.tensor_bundle_pb2")
    for ours in [*OURS.enum_types_by_name.values(), *(enum for message in MESSAGES for enum in message.enum_types)]:
        theirs = descriptor_pool.Default().FindEnumTypeByName(ours.full_name)
        assert {(v.name, v.number) for v in ours.values} <= {(v.name, v.number) for v in theirs.values}


def test_no_kind_of_attribute_is_left_out():
    theirs = descriptor_pool.Default().FindMessageTypeByName("tensorflow.AttrValue")
    assert set(pb.AttrValue.DESCRIPTOR.fields_by_name) == set(theirs.fields_by_name)


def test_the_compiled_schema_is_current(tmp_path):
    pytest.importorskip("grpc_tools")
    from tools.compile_schemas import compile_schema

    compile_schema(SCHEMAS / "tensorflow.proto", tmp_path / "fresh")
    fresh, kept = (path.read_bytes() for path in (tmp_path / "fresh", SCHEMAS / "tensorflow.binpb"))
    assert descriptor_pb2.FileDescriptorSet.FromString(fresh) == descriptor_pb2.FileDescriptorSet.FromString(kept)


@pytest.mark.parametrize("table", ["op_outputs", "output_types"])
def test_the_tables_of_outputs_agree_with_tensorflow(table):
    from tools import list_op_outputs

    kept, fresh = json.loads((list_op_outputs.FOLDER / f"{table}.json").read_bytes()), getattr(list_op_outputs, table)()
    shared = kept.keys() & fresh.keys()  # each release adds and drops a few ops
    assert len(shared) > 0.95 * len(fresh)
    assert {op: kept[op] for op in shared} == {op: fresh[op] for op in shared}
