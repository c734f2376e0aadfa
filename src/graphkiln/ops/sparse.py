"""Sparse tensors, and sets. How many values they hold depends on the data, so they are host ops."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from onnx_ir import Value

from graphkiln.errors import UnsupportedError
from graphkiln.ir.sizes import holds_only_sizes
from graphkiln.ir.values import constant_of, dtype_of, made_by, shape_of
from graphkiln.ops.embeddings import bags_in
from graphkiln.ops.hosting import INDEX, hosted, shape_in, size_at, sparse_types
from graphkiln.ops.operands import sizes_in
from graphkiln.ops.registry import Op, lowers

Values = Sequence[Value]

_FUNCTIONS = {"Add": "add", "Sum": "add", "Mul": "multiply", "Div": "divide", "Max": "maximum", "Min": "minimum"}


def _function(op: Op) -> str:
    """NumPy's name for the arithmetic that the op's name tells of."""
    return next(function for word, function in _FUNCTIONS.items() if word in op.node.op)


def _rank(indices: Value, shape: Value) -> int | str:
    return size_at(shape) if isinstance(size_at(shape), int) else size_at(indices, 1)


@lowers("SparseToDense")
def to_dense(
    op: Op, indices: Value, shape: Value, values: Value, default: Value, *, validate_indices: bool = True
) -> Value:
    match sizes_in(shape), _shape_as_parsed(indices, values):
        case (rows, int(width)), Value() as parsed if width >= 0 and (sizes_in(parsed) or ())[:-1] == (rows,):
            inputs = [indices, values, parsed, default]
            return hosted(op, "PadRows", inputs, dtype_of(values), (rows, width), width=width)
    inputs = [indices, shape, values, default]
    return hosted(op, "SparseToDense", inputs, dtype_of(values), shape_in(shape), validate=validate_indices)


def _shape_as_parsed(indices: Value, values: Value) -> Value | None:
    """That of a sparse tensor straight from tf.Example, whose indices need no check."""
    parser = made_by(indices, "ParseExample")
    match list(parser.outputs[indices.index() :]) if parser else None:
        case [_, own, shape, *_] if own is values and holds_only_sizes(shape):
            return shape
    return None


@lowers("SparseReshape")
def reshape(op: Op, indices: Value, shape: Value, target: Value) -> Values:
    old, new = (sizes_in(each) or () for each in (shape, target))
    changes = [wanted for size, wanted in zip(old, new, strict=False) if wanted != size]
    if old and len(old) == len(new) and holds_only_sizes(shape) and changes in ([], [-1]):
        return indices, shape
    rank = size_at(target)
    return op.host("SparseReshape", [indices, shape, target], [(INDEX, (size_at(indices), rank)), (INDEX, (rank,))])


@lowers("SparseFillEmptyRows", "RaggedFillEmptyRows")
def fill_empty_rows(op: Op, indices: Value, values: Value, shape: Value, default: Value) -> Values:
    types = sparse_types(dtype_of(values), _rank(indices, shape))[:2]
    if op.node.op == "RaggedFillEmptyRows":
        types[0] = INDEX, types[1][1]
    types += [(np.dtype(bool), (None,)), (INDEX, (size_at(values),))]
    results = list(op.host("FillEmptyRows", [indices, values, shape, default], types))
    if bags := bags_in(op, indices, values, shape, default):  # a lookup needs no more than this of the op
        results[2] = bags.empty(op)
    return results


@lowers("SparseReorder")
def reorder(op: Op, indices: Value, values: Value, shape: Value) -> Values:
    types = [(dtype_of(each), shape_of(each)) for each in (indices, values)]
    return op.host("SparseReorder", [indices, values, shape], types)


@lowers("SparseConcat")
def concat(op: Op, *operands: Value, concat_dim: int) -> Values:
    indices, values, shape = operands[:: len(operands) // 3]
    return op.host("SparseConcat", operands, sparse_types(dtype_of(values), _rank(indices, shape)), axis=concat_dim)


@lowers("SparseSlice")
def slice_of(op: Op, indices: Value, values: Value, shape: Value, start: Value, size: Value) -> Values:
    types = sparse_types(dtype_of(values), _rank(indices, shape))
    return op.host("SparseSlice", [indices, values, shape, start, size], types)


@lowers("SparseSplit")
def split(op: Op, axis: Value, indices: Value, values: Value, shape: Value, *, num_split: int) -> Values:
    parts = [sparse_types(dtype_of(values), _rank(indices, shape)) for _ in range(num_split)]
    types = [part[member] for member in range(3) for part in parts]
    return op.host("SparseSplit", [axis, indices, values, shape], types, count=num_split)


@lowers("SparseAdd", "SparseSparseMaximum", "SparseSparseMinimum")
def with_sparse(op: Op, indices: Value, values: Value, shape: Value, *rest: Value, Treal: object = None) -> Values:
    types = sparse_types(dtype_of(values), _rank(indices, shape))
    return op.host("SparseWithSparse", [indices, values, shape, *rest], types, function=_function(op))


@lowers("SparseDenseCwiseAdd", "SparseDenseCwiseDiv", "SparseDenseCwiseMul")
def with_dense(op: Op, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    inputs = [indices, values, shape, dense]
    return hosted(op, "SparseWithDense", inputs, dtype_of(values), (size_at(values),), function=_function(op))


@lowers("SparseTensorDenseAdd")
def add_to_dense(op: Op, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
    return hosted(op, "SparseAddToDense", [indices, values, shape, dense], dtype_of(dense), shape_of(dense))


@lowers("SparseTensorDenseMatMul")
def matmul(
    op: Op, indices: Value, values: Value, shape: Value, b: Value, *, adjoint_a: bool = False, adjoint_b: bool = False
) -> Value:
    sizes = (None, size_at(b, 0 if adjoint_b else 1))
    inputs = [indices, values, shape, b]
    return hosted(op, "SparseMatMul", inputs, dtype_of(b), sizes, adjoint_a=adjoint_a, adjoint_b=adjoint_b)


@lowers("SparseReduceMaxSparse", "SparseReduceSumSparse")
def reduce(op: Op, indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool = False) -> Values:
    rank, known = _rank(indices, shape), constant_of(axes)
    left = len({axis % rank for axis in known.flat}) if known is not None and isinstance(rank, int) and rank else None
    types = sparse_types(dtype_of(values), rank if keep_dims else None if left is None else int(rank) - left)
    return op.host("SparseReduce", [indices, values, shape, axes], types, function=_function(op), keep_dims=keep_dims)


@lowers("SparseReduceMax", "SparseReduceSum")
def reduce_to_dense(op: Op, *operands: Value, keep_dims: bool = False) -> Value:
    indices, values, shape = reduce(op, *operands, keep_dims=keep_dims)
    return to_dense(op, indices, shape, values, op.constant(0, dtype_of(values)), validate_indices=False)


@lowers("SparseSoftmax")
def softmax(op: Op, indices: Value, values: Value, shape: Value) -> Value:
    return hosted(op, "SparseSoftmax", [indices, values, shape], dtype_of(values), (size_at(values),))


def row_lengths(op: Op, indices: Value, shape: Value) -> Value:
    return hosted(op, "RowLengths", [indices, shape], INDEX, (None,))


def count_in_rows(op: Op, lengths: Value, values: Value, size: Value, weights: Value, binary: bool) -> Value:
    inputs, sizes = [lengths, values, size, weights], (None, *(shape_in(size) or [None]))
    return hosted(op, "CountInRows", inputs, dtype_of(weights), sizes, binary=binary)


@lowers("SparseBincount")
def bincount(
    op: Op, indices: Value, values: Value, shape: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> Value:
    if _known_rank(indices, shape) == 1:
        return op.Squeeze(count_in_rows(op, op.Shape(values), values, size, weights, binary_output), [0])
    return count_in_rows(op, row_lengths(op, indices, shape), values, size, weights, binary_output)


def _known_rank(indices: Value, shape: Value) -> int:
    if isinstance(rank := _rank(indices, shape), int):
        return rank
    raise UnsupportedError("the rank of its sparse input is not known")


@lowers("DenseToDenseSetOperation", "DenseToSparseSetOperation", "SparseToSparseSetOperation")
def set_operation(
    op: Op,
    *operands: Value,
    set_operation: Literal["a-b", "b-a", "intersection", "union"],
    validate_indices: bool = True,
) -> Values:
    if len(operands) == 6:
        types = sparse_types(dtype_of(operands[1]), _rank(operands[0], operands[2]))
    else:
        types = sparse_types(dtype_of(operands[0]), len(shape_of(operands[0]) or ()) or None)
    return op.host("SetOperation", operands, types, operation=set_operation, validate=validate_indices)


@lowers("SetSize")
def set_size(op: Op, indices: Value, values: Value, shape: Value, *, validate_indices: bool = True) -> Value:
    sizes = shape_in(shape)
    return hosted(op, "SetSize", [indices, values, shape], np.int32, sizes and sizes[:-1], validate=validate_indices)
