"""Ragged tensors. How many values they hold depends on the data, so they are host ops."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.formats.tensors import TfType
from graphkiln.ir.values import dtype_of, shape_of
from graphkiln.ops.hosting import hosted, inner, shape_in, sparse_types, stacked
from graphkiln.ops.operands import INT64, part
from graphkiln.ops.registry import Op, lowers
from graphkiln.ops.sparse import count_in_rows
from graphkiln.signature import STRING

_PARTITIONS = {"FIRST_DIM_SIZE", "ROW_SPLITS", "VALUE_ROWIDS"}


def lengths_between(op: Op, splits: Value) -> Value:
    splits = op.cast(splits, np.int64)
    return op.Sub(part(op, splits, 1), part(op, splits, 0, -1))


@lowers("RaggedTensorToTensor")
def to_dense(
    op: Op,
    shape: Value,
    values: Value,
    default: Value,
    *partitions: Value,
    num_row_partition_tensors: int,
    row_partition_types: tuple[str, ...],
) -> Value:
    if not _PARTITIONS.issuperset(row_partition_types):
        raise UnsupportedError(f"rows that are given as {', '.join(row_partition_types)} are not supported")
    ragged = 1 + sum(kind != "FIRST_DIM_SIZE" for kind in row_partition_types)
    sizes = stacked([None] * ragged, inner(values))
    if shape_of(shape) != () and (stated := shape_in(shape)) is not None:
        # A size that is given at run time may cut or pad any dimension but the values' own.
        found = sizes if sizes is not None and len(sizes) == len(stated) else stated
        sizes = tuple(b if a is None else a for a, b in zip(stated, found, strict=True))
    inputs = [shape, values, default, *partitions]
    return hosted(op, "RaggedToDense", inputs, dtype_of(values), sizes, kinds=" ".join(row_partition_types))


@lowers("RaggedTensorToSparse")
def to_sparse(op: Op, *operands: Value, RAGGED_RANK: int, Tsplits: TfType = INT64) -> Sequence[Value]:
    sizes = shape_of(operands[-1])
    rank = None if sizes is None else RAGGED_RANK + len(sizes)
    return op.host("RaggedToSparse", operands, sparse_types(dtype_of(operands[-1]), rank))


@lowers("RaggedGather")
def gather(
    op: Op, *operands: Value, PARAMS_RAGGED_RANK: int, OUTPUT_RAGGED_RANK: int, Tvalues: TfType, Tsplits: TfType = INT64
) -> Sequence[Value]:
    values = (Tvalues.numpy, stacked([None], inner(operands[-2])))
    return op.host("RaggedGather", operands, [*[(Tsplits.numpy, (None,))] * OUTPUT_RAGGED_RANK, values])


@lowers("RaggedRange")
def ranges(op: Op, starts: Value, limits: Value, steps: Value, *, Tsplits: TfType = INT64) -> Sequence[Value]:
    return op.host("RaggedRange", [starts, limits, steps], [(Tsplits.numpy, (None,)), (dtype_of(starts), (None,))])


@lowers("RaggedBincount")
def bincount(
    op: Op, splits: Value, values: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> Value:
    return count_in_rows(op, lengths_between(op, splits), values, size, weights, binary_output)


@lowers("RaggedTensorToVariant")
def to_variant(
    op: Op, *operands: Value, RAGGED_RANK: int, batched_input: bool, Tvalues: TfType, Tsplits: TfType = INT64
) -> Value:
    """To the graph, a variant is an opaque string, as a list is."""
    return hosted(op, "RaggedToVariant", operands, STRING, (None,) if batched_input else (), batched=batched_input)


@lowers("RaggedTensorFromVariant")
def from_variant(
    op: Op,
    variants: Value,
    *,
    input_ragged_rank: int,
    output_ragged_rank: int,
    Tvalues: TfType,
    Tsplits: TfType = INT64,
) -> Sequence[Value]:
    types = [*[(Tsplits.numpy, (None,))] * output_ragged_rank, (Tvalues.numpy, None)]
    return op.host("RaggedFromVariant", [variants], types, rank=output_ragged_rank)
