"""Ragged tensors: flat values, and for each ragged dimension the way in which they are split into rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes, runs
from graphkiln.runtime.host.arrays import check_size, filled, items, lengths_of, places, scalar, splits_of
from graphkiln.signature import STRING

Arrays = tuple[np.ndarray, ...]


def _nested_lengths(splits: Sequence[np.ndarray], values: np.ndarray) -> list[np.ndarray]:
    totals = [*(each.size - 1 for each in splits[1:]), len(values)]
    return [lengths_of(*pair) for pair in zip(splits, totals, strict=True)]


def _coordinates(levels: Sequence[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """Given the row lengths at each level: the index of each flat value, and the shape that bounds them."""
    indices = np.arange(len(levels[0]))[:, None]
    for lengths in levels:
        rows, columns = places(lengths)
        indices = np.column_stack([indices[rows], columns])
    return indices, [len(levels[0]), *(int(lengths.max(initial=0)) for lengths in levels)]


def _levels(partitions: Sequence[np.ndarray], kinds: Sequence[str]) -> Iterator[np.ndarray]:
    count = 0
    for kind, partition in zip(kinds, partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            (count,) = check_size([scalar(partition, "number of rows")])
        elif kind == "ROW_SPLITS":
            count = int(partition[-1])
            yield lengths_of(partition, count)
        elif (np.diff(partition) < 0).any() or partition.max(initial=-1) >= count:
            raise InputError(f"its row ids must be in order, and from 0 to {count - 1}")
        else:
            yield np.bincount(partition, minlength=count)
            count = len(partition)


@computes("RaggedToDense")
def to_dense(
    shape: np.ndarray, values: np.ndarray, default: np.ndarray, *partitions: np.ndarray, kinds: str
) -> np.ndarray:
    """Rows are cut or padded to `shape`. A size of -1, or a scalar for all sizes, leaves it to the data."""
    indices, bounds = _coordinates(list(_levels(partitions, kinds.split())))
    if len(indices) != len(values):
        raise InputError(f"its rows hold {len(indices)} values, but it has {len(values)}")
    ragged, sizes = len(bounds), [*bounds, *values.shape[1:]]
    if shape.ndim:
        sizes = [found if stated < 0 else stated for found, stated in zip(sizes, items(shape), strict=True)]
    dense, inside = filled(sizes, default), (indices < sizes[:ragged]).all(1)
    dense[tuple(indices[inside].T)] = values[inside].reshape(inside.sum(), *sizes[ragged:])
    return dense


@computes("RaggedToSparse")
def to_sparse(*operands: np.ndarray) -> Arrays:
    *splits, values = operands
    indices, bounds = _coordinates(_nested_lengths(splits, values))
    rows, *within = np.indices(values.shape).reshape(values.ndim, -1)
    return np.column_stack([indices[rows], *within]), values.reshape(-1), np.array([*bounds, *values.shape[1:]])


@computes("RaggedGather")
def gather(*operands: np.ndarray) -> Arrays:
    *splits, values, indices = operands
    rows, levels = indices.reshape(-1), _nested_lengths(splits, values)
    for row in rows[(rows < 0) | (rows >= len(levels[0]))]:
        raise InputError(f"the index {row} is out of range for {len(levels[0])} rows")
    results = [np.arange(np.prod(indices.shape[:axis]) + 1) * indices.shape[axis] for axis in range(1, indices.ndim)]
    for starts, lengths in zip(splits, levels, strict=True):
        results.append(splits_of(lengths[rows]))
        which, offsets = places(lengths[rows])
        rows = starts[rows][which] + offsets
    return *results, values[rows]


@computes("RaggedRange")
def ranges(*operands: np.ndarray) -> Arrays:
    starts, limits, steps = np.broadcast_arrays(*map(np.atleast_1d, operands))
    if not steps.all():
        raise InputError("its step must not be zero")
    if starts.dtype.kind == "f":
        counts = np.ceil((limits - starts) / steps)
    else:
        counts = -((starts.astype(object) - limits) // steps)  # exact, however far apart they are
    check_size([counts.clip(0).sum()])
    lengths = counts.clip(0).astype(np.int64)
    rows, columns = places(lengths)
    values, splits = starts[rows] + columns.astype(starts.dtype) * steps[rows], splits_of(lengths)
    if starts.dtype.kind == "f":  # TensorFlow adds step by step, and rounds each time
        for row in np.flatnonzero(lengths > 2):
            increments = np.concatenate([starts[row : row + 1], np.full(lengths[row] - 1, steps[row])])
            values[splits[row] : splits[row + 1]] = increments.cumsum()
    return splits, values


@dataclass(frozen=True, eq=False)
class _Variant:
    """A whole ragged tensor as one element, which is how a map takes and gives its rows."""

    splits: Sequence[np.ndarray]
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.splits[0]) - 1 if self.splits else len(self.values)

    def row(self, index: int) -> "_Variant":
        if not self.splits:
            return _Variant([], self.values[index, ...])
        (start, end), inner = self.splits[0][index : index + 2], []
        for splits in self.splits[1:]:
            inner.append(splits[start : end + 1] - splits[start])
            start, end = splits[start], splits[end]
        return _Variant(inner, self.values[start:end])


@runs("RaggedToVariant")
def to_variant(*operands: np.ndarray, batched: int) -> np.ndarray:
    whole = _Variant(operands[:-1], operands[-1])
    if whole.splits:
        _nested_lengths(whole.splits, whole.values)
    return np.fromiter(map(whole.row, range(len(whole))) if batched else [whole], STRING).reshape(-1 if batched else ())


@runs("RaggedFromVariant")
def from_variant(variants: np.ndarray, *, rank: int) -> Arrays:
    """Stacks them into one tensor with `rank` ragged dimensions."""
    parts, inner = items(variants), max(rank - variants.ndim, 0)
    if not all(isinstance(part, _Variant) and len(part.splits) == inner for part in parts):
        raise InputError(f"its elements must be ragged tensors with {inner} ragged dimensions")
    if not variants.ndim:
        return *parts[0].splits, parts[0].values
    if not rank:
        return (np.stack([part.values for part in parts]) if parts else np.zeros(0),)
    sizes = variants.shape
    levels = [np.full(math.prod(sizes[:axis]), sizes[axis]) for axis in range(1, len(sizes))]
    levels.append(np.array(list(map(len, parts)), np.int64))
    levels += [np.concatenate([[], *(np.diff(part.splits[level]) for part in parts)]) for level in range(inner)]
    values = np.concatenate([part.values for part in parts]) if parts else np.zeros(0)
    return *(splits_of(lengths.astype(np.int64)) for lengths in levels), values
