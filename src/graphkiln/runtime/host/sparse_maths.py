"""Arithmetic on sparse tensors, and sets in their last dimension."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import check_rank, check_size, filled, items, places, scalar
from graphkiln.runtime.host.sparse import Arrays, check_order, check_sparse, flattened, order_of
from graphkiln.signature import zero

_SET_OPERATIONS = {"a-b": operator.sub, "b-a": lambda a, b: b - a, "intersection": operator.and_, "union": operator.or_}


def _check_same_shape(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> None:
    if not np.array_equal(first, second):
        raise InputError(f"its operands' shapes {list(map(int, first))} and {list(map(int, second))} must be equal")


def _groups(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in order, and which of them each row is."""
    distinct, which = np.unique(indices, axis=0, return_inverse=True)
    return distinct, which.reshape(-1)


def _reduced(function: str, values: np.ndarray, which: np.ndarray, count: int) -> np.ndarray:
    results = np.zeros(count, values.dtype)
    if function != "add":
        results[which] = values
    with np.errstate(all="ignore"):
        getattr(np, function).at(results, which, values)
    return results


@computes("SparseWithSparse")
def with_sparse(*operands: np.ndarray, function: str) -> Arrays:
    """A seventh operand is a threshold: a result that comes from both sides and is smaller than it is dropped."""
    first, second = operands[:3], operands[3:6]
    _check_same_shape(first[2], second[2])
    indices, which = _groups(np.concatenate([first[0], second[0]]))
    sides = np.zeros((2, len(indices)), first[1].dtype)
    sides[0, which[: len(first[0])]], sides[1, which[len(first[0]) :]] = first[1], second[1]
    values = getattr(np, function)(*sides)
    kept = (np.bincount(which) < 2) | (operands[6] <= abs(values)) if len(operands) > 6 else slice(None)
    return indices[kept], values[kept], first[2]


@computes("SparseWithDense")
def with_dense(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, dense: np.ndarray, *, function: str
) -> np.ndarray:
    check_sparse(indices, values, shape)
    others = np.broadcast_to(dense, items(shape))[tuple(indices.T)]
    if function == "divide" and values.dtype.kind in "iu":
        if not others.all():
            raise InputError("it divides an integer by zero")
        return (values - np.fmod(values, others)) // others
    with np.errstate(all="ignore"):
        return getattr(np, function)(values, others)


@computes("SparseAddToDense")
def add_to_dense(indices: np.ndarray, values: np.ndarray, shape: np.ndarray, dense: np.ndarray) -> np.ndarray:
    _check_same_shape(shape, dense.shape)
    check_sparse(indices, values, shape)
    total = dense.copy()
    np.add.at(total.reshape(-1), flattened(indices, shape), values)
    return total


@computes("SparseMatMul")
def matmul(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, dense: np.ndarray, *, adjoint_a: int, adjoint_b: int
) -> np.ndarray:
    check_sparse(indices, values, shape)
    check_rank(dense, 2, "dense operand")
    if adjoint_a:
        indices, values, shape = indices[:, ::-1], values.conj(), shape[::-1]
    dense = dense.T if adjoint_b else dense
    if shape[1:].tolist() != [len(dense)]:
        raise InputError(f"matrices of shapes {items(shape)} and {list(dense.shape)} cannot be multiplied")
    product, rows = filled([shape[0], dense.shape[1]], zero(values.dtype)), dense[indices[:, 1]]
    np.add.at(product, indices[:, 0], values[:, None] * (rows.conj() if adjoint_b else rows))
    return product


@computes("SparseReduce")
def reduce(
    indices: np.ndarray, values: np.ndarray, shape: np.ndarray, axes: np.ndarray, *, function: str, keep_dims: int
) -> Arrays:
    """Only the values that are present take part."""
    check_sparse(indices, values, shape)
    kept = np.ones(len(shape), bool)
    kept[axes] = False
    distinct, which = _groups(indices * kept)
    results = _reduced(function, values, which, len(distinct))
    return (distinct, results, np.where(kept, shape, 1)) if keep_dims else (distinct[:, kept], results, shape[kept])


@computes("SparseSoftmax")
def softmax(indices: np.ndarray, values: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """TensorFlow gives the results in row-major order, whatever the order of `indices`."""
    check_sparse(indices, values, shape)
    order = order_of(indices)
    (rows, which), values = _groups(indices[order, :-1]), values[order]
    with np.errstate(all="ignore"):
        powers = np.exp(values - _reduced("maximum", values, which, len(rows))[which])
        return powers / _reduced("add", powers, which, len(rows))[which]


@computes("CountInRows")
def count_in_rows(
    lengths: np.ndarray, values: np.ndarray, size: np.ndarray, weights: np.ndarray, *, binary: int
) -> np.ndarray:
    if (values < 0).any():
        raise InputError("it counts only values that are not negative")
    counts = filled([len(lengths), scalar(size, "size")], zero(weights.dtype))
    inside = values < size
    amounts = weights.reshape(values.shape)[inside] if weights.size and not binary else 1
    np.add.at(counts, (places(lengths)[0][inside], values[inside]), amounts)
    return counts != 0 if binary else counts


def _sets(operands: Sequence[np.ndarray], validate: int) -> tuple[dict[tuple[int, ...], set[Any]], list[int]]:
    """Of a dense or a sparse tensor: the sets by their place, and the shape that they lie in."""
    sets = defaultdict(set)
    if len(operands) == 1:
        shape, pairs = list(operands[0].shape), np.ndenumerate(operands[0].astype(object))
    else:
        shape, pairs = items(operands[2]), zip(operands[0].tolist(), items(operands[1]), strict=True)  # type: ignore[assignment]
        check_sparse(operands[0], operands[1], shape)
        if validate:
            check_order(operands[0], shape)
    if len(shape) < 2:
        raise InputError("its sets must have at least 2 dimensions")
    for index, value in pairs:
        sets[tuple(index[:-1])].add(value)
    return sets, shape[:-1]


@computes("SetOperation")
def set_operation(*operands: np.ndarray, operation: str, validate: int) -> Arrays:
    middle = 3 if len(operands) == 6 else 1
    (first, shape), (second, other_shape) = _sets(operands[:middle], validate), _sets(operands[middle:], validate)
    _check_same_shape(shape, other_shape)
    results = {at: sorted(_SET_OPERATIONS[operation](first[at], second[at])) for at in sorted({*first, *second})}
    indices = [(*at, place) for at, members in results.items() for place in range(len(members))]
    values = np.fromiter((member for members in results.values() for member in members), operands[middle // 2].dtype)
    longest = max(map(len, results.values()), default=0)
    return np.array(indices, np.int64).reshape(-1, len(shape) + 1), values, np.array([*shape, longest])


@computes("SetSize")
def set_size(*operands: np.ndarray, validate: int) -> np.ndarray:
    sets, shape = _sets(operands, validate)
    sizes = np.zeros(check_size(shape), np.int32)
    for at, members in sets.items():
        sizes[at] = len(members)
    return sizes
