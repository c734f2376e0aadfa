"""Lookup tables, and the reading of a model's own files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.host import fold_host_op
from graphkiln.ir.values import constant_of, dtype_of, fresh_name, shape_of
from graphkiln.ops.handles import load, maker_of, new_handle, store
from graphkiln.ops.hosting import extended, hosted, raw, text
from graphkiln.ops.registry import Op, lowers
from graphkiln.signature import STRING, Shape, type_name
from graphkiln.tfgraph import Node
from graphkiln.tfgraph.resources import TABLES, both_versions


@lowers(*TABLES)
def table(
    op: Op,
    *markers: Value,
    key_dtype: TfType,
    value_dtype: TfType,
    value_shape: Shape | None = (),
    container: str = "",
    shared_name: str = "",
    use_node_name_sharing: bool = False,
    initial_num_buckets: int = 131072,
    max_load_factor: float = 0.8,
) -> Value:
    """`markers` are the keys that a dense table keeps for its empty and its deleted buckets."""
    if value_shape is None or None in value_shape:
        raise ModelError("the shape of its values is not stated")
    if any(shape_of(marker) not in ((), (1,)) for marker in markers):
        raise UnsupportedError("keys of several elements are not supported")
    return new_handle(op, _empty(op, op.node, *markers), is_set=op.node.op.startswith("Mutable"))


@lowers(*both_versions("LookupTableFind"))
def find(op: Op, handle: Value, keys: Value, default: Value, *, Tout: TfType) -> Value:
    maker = _checked(handle, keys, default)
    shape = extended(shape_of(keys), *maker.attrs.get("value_shape", ()))
    return hosted(op, "TableFind", [load(op, handle), keys, default], dtype_of(default), shape)


@lowers(*both_versions("LookupTableSize"))
def size(op: Op, handle: Value) -> Value:
    _checked(handle)
    return hosted(op, "TableSize", [load(op, handle)], np.int64, ())


@lowers(*both_versions("LookupTableExport"))
def export(op: Op, handle: Value, *, Tkeys: TfType, Tvalues: TfType) -> Sequence[Value]:
    maker, count = _checked(handle), fresh_name("n")
    key, value = _types(maker)
    types = [(key, (count,)), (value, (count, *maker.attrs.get("value_shape", ())))]
    return op.host("TableExport", [load(op, handle)], types)


@lowers(*both_versions("LookupTableInsert"))
def insert(op: Op, handle: Value, keys: Value, values: Value, *, Tout: TfType | None = None) -> None:
    _checked(handle, keys, values)
    store(op, handle, _built(op, "TableInsert", load(op, handle), keys, values))


@lowers("LookupTableRemoveV2")
def remove(op: Op, handle: Value, keys: Value) -> None:
    _checked(handle, keys)
    store(op, handle, _built(op, "TableRemove", load(op, handle), keys))


@lowers(*both_versions("InitializeTable", "LookupTableImport"))
def fill(
    op: Op,
    handle: Value,
    keys: Value,
    values: Value,
    *,
    Tkey: TfType | None = None,
    Tval: TfType | None = None,
    Tout: TfType | None = None,
) -> None:
    maker = _checked(handle, keys, values)
    old = load(op, handle) if maker.inputs else _empty(op, maker)  # a dense table keeps its markers
    store(op, handle, _built(op, "TableFill", old, keys, values, strict=not maker.op.startswith("Mutable")))


@lowers(*both_versions("InitializeTableFromTextFile"))
def fill_from_file(
    op: Op,
    handle: Value,
    name: Value,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int = -1,
    delimiter: str = "\t",
    offset: int = 0,
) -> None:
    if len(raw(delimiter)) != 1:
        raise ModelError("its delimiter must be one byte")
    inputs = _empty(op, _checked(handle)), read_file(op, name), text(op, delimiter)
    options = {"key": key_index, "value": value_index, "lines": vocab_size, "offset": offset}
    store(op, handle, _built(op, "TableFromText", *inputs, **options))


@lowers("ReadFile")
def read_file(op: Op, name: Value) -> Value:
    """The file is read now, so the engine holds all that it needs, and reads nothing as it runs."""
    known = constant_of(name)
    if known is None or known.size != 1 or known.dtype != STRING:
        raise UnsupportedError("a model may not read a file that is chosen at run time; feed the bytes with --inputs")
    assert op.resources.assets is not None
    return op.constant(op.resources.assets.read(known.item().decode(errors="surrogateescape")), STRING)


def _types(maker: Node) -> tuple[np.dtype, np.dtype]:
    return maker.attrs["key_dtype"].numpy, maker.attrs["value_dtype"].numpy


def _checked(handle: Value, *keys_and_values: Value) -> Node:
    """The node that makes the table."""
    maker = maker_of(handle)
    if "HashTable" not in maker.op:
        raise ModelError(f"{maker.name!r} is not a table")
    if any(dtype_of(value) != dtype for value, dtype in zip(keys_and_values, _types(maker), strict=False)):
        raise ModelError("its table maps {} to {}".format(*map(type_name, _types(maker))))
    return maker


def _empty(op: Op, maker: Node, *markers: Value) -> Value:
    key, value = _types(maker)
    no_values = np.empty((0, *maker.attrs.get("value_shape", ())), value)
    return _built(op, "NewTable", op.constant([], key), op.constant(no_values), *markers)


def _built(op: Op, op_type: str, *inputs: Value, **attrs: Any) -> Value:
    """A table of constants is built once, now, however large it is."""
    folded = fold_host_op(op_type, inputs, [(STRING, ())], attrs, insist=True)
    return folded[0] if folded else hosted(op, op_type, inputs, STRING, (), **attrs)
