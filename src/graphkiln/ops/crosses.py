"""Crosses of features. Dense, sparse and ragged ones all become a column: values, and the length of each row."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.errors import ModelError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.inference import TypeAndShape
from graphkiln.ir.values import assume_rank
from graphkiln.ops.hosting import INDEX, grouped, sparse_types, text
from graphkiln.ops.ragged import lengths_between
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.sparse import row_lengths
from graphkiln.signature import STRING

Types = tuple[TfType, ...]
Column = tuple[Value, Value]

_SEPARATOR = "_X_"


def _columns(op: Op, operands: Sequence[Value], sparse: int) -> list[Column]:
    """Of that many sparse tensors, and then of the dense ones."""
    *parts, dense = grouped(operands, sparse, sparse, sparse)
    columns = [(values, row_lengths(op, indices, shape)) for indices, values, shape in zip(*parts, strict=True)]
    for matrix in dense:
        assume_rank(matrix, 2)
        columns.append((matrix, op.Expand(op.Shape(matrix, start=1), op.Shape(matrix, end=1))))
    return columns


def _flat(columns: Sequence[Column]) -> list[Value]:
    return [value for column in columns for value in column]


def _types(dtype: np.dtype) -> list[TypeAndShape]:
    """A sparse matrix, and the lengths of its rows."""
    return [*sparse_types(dtype, 2), (INDEX, (None,))]


def _cross(op: Op, columns: Sequence[Column], hashed: bool, buckets: int, seed: int) -> Sequence[Value]:
    if hashed:
        return op.host("CrossHashes", _flat(columns), _types(INDEX), buckets=buckets, seed=seed)
    return op.host("CrossStrings", [text(op, _SEPARATOR), *_flat(columns)], _types(STRING))


@lowers("SparseCross")
def cross(
    op: Op,
    *operands: Value,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    sparse_types: Types,
    dense_types: Types,
    out_type: TfType,
    internal_type: TfType,
) -> Sequence[Value]:
    return _cross(op, _columns(op, operands, len(sparse_types)), hashed_output, num_buckets, hash_key)[:3]


@lowers("SparseCrossV2")
def cross_with_separator(op: Op, *operands: Value, sparse_types: Types, dense_types: Types) -> Sequence[Value]:
    columns = _columns(op, operands[:-1], len(sparse_types))
    return op.host("CrossStrings", [operands[-1], *_flat(columns)], _types(STRING))[:3]


@lowers("SparseCrossHashed")
def cross_with_salt(op: Op, *operands: Value, sparse_types: Types, dense_types: Types) -> Sequence[Value]:
    columns = _columns(op, operands[:-3], len(sparse_types))
    return op.host("CrossKeyedHashes", [*operands[-3:], *_flat(columns)], _types(INDEX), sparse=len(sparse_types))[:3]


@lowers("RaggedCross")
def ragged_cross(
    op: Op,
    *operands: Value,
    Nsparse: int,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    ragged_values_types: Types,
    ragged_splits_types: Types,
    sparse_values_types: Types,
    dense_types: Types,
    out_values_type: TfType,
    out_row_splits_type: TfType,
) -> Sequence[Value]:
    values, splits, rest = grouped(operands, len(ragged_values_types), len(ragged_splits_types))
    others = _columns(op, rest, Nsparse)
    ragged = [(each, lengths_between(op, bounds)) for each, bounds in zip(values, splits, strict=True)]
    kinds = {"R": ragged, "S": others[:Nsparse], "D": others[Nsparse:]}
    if sorted(input_order) != sorted(kind for kind, columns in kinds.items() for _ in columns):
        raise ModelError("its input order does not match its inputs")
    _, crosses, _, lengths = _cross(
        op, [kinds[kind].pop(0) for kind in input_order], hashed_output, num_buckets, hash_key
    )
    return crosses, op.cast(op.Pad(op.CumSum(lengths, np.array(0)), [1, 0]), out_row_splits_type.numpy)
