"""What host ops share: ways to build results, and checks of their inputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.signature import STRING

MAX_ELEMENTS = 2**29
"""Of a result whose size comes from the data, since a few bytes of a request can ask for any size."""

_LONGEST_QUOTED = 60


def items(array: np.ndarray) -> list[Any]:
    return array.reshape(-1).tolist()


def each(function: Callable[[Any], Any], array: np.ndarray, dtype: Any = STRING) -> np.ndarray:
    return np.fromiter(map(function, items(array)), dtype, array.size).reshape(array.shape)


def strings(values: Iterable[bytes]) -> np.ndarray:
    """NumPy's own type for bytes would drop trailing zeros."""
    return np.fromiter(values, STRING)


def scalar(array: np.ndarray, role: str) -> Any:
    if array.size != 1 or array.ndim > 1:
        raise InputError(f"its {role} must be a scalar, but has the shape {list(array.shape)}")
    return array.item()


def check_rank(array: np.ndarray, rank: int, role: str) -> None:
    if array.ndim != rank:
        raise InputError(f"its {role} must have {rank} dimensions, but has the shape {list(array.shape)}")


def check_size(shape: Iterable[Any]) -> tuple[int, ...]:
    sizes = tuple(map(int, shape))
    if min(sizes, default=0) < 0:
        raise InputError(f"its result would have the impossible shape {list(sizes)}")
    if math.prod(sizes) > MAX_ELEMENTS:
        raise InputError(f"its result of shape {list(sizes)} would be over the limit of {MAX_ELEMENTS:,} elements")
    return sizes


def filled(shape: Iterable[Any], fill: np.ndarray) -> np.ndarray:
    return np.full(check_size(shape), fill, fill.dtype)


def splits_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each row of these `lengths` starts, and where the last one ends."""
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=splits[1:])
    return splits


def lengths_of(splits: np.ndarray, total: int) -> np.ndarray:
    check_rank(splits, 1, "row splits")
    lengths = np.diff(splits).astype(np.int64)
    if not splits.size or splits[0] != 0 or splits[-1] != total or (lengths < 0).any():
        raise InputError(f"its row splits must rise from 0 to {total}, the number of values")
    return lengths


def places(lengths: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows of these `lengths` laid end to end: each value's row, and its place in that row."""
    splits = splits_of(lengths)
    check_size(splits[-1:])
    rows = np.arange(len(lengths)).repeat(np.asarray(lengths, np.int64))
    return rows, np.arange(len(rows)) - splits[rows]


def as_sparse(lengths: Sequence[int] | np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices, values and shape of a sparse matrix whose rows have these `lengths`."""
    lengths = np.asarray(lengths, np.int64)
    indices, width = np.zeros((len(values), 2), np.int64), int(lengths[lengths.argmax()]) if len(lengths) else 0
    if width > 1:
        indices[:, 0], indices[:, 1] = places(lengths)
    else:  # as for most features
        (indices[:, 0],) = lengths.nonzero()
    return indices, values, np.array([len(lengths), width], np.int64)


def quoted(text: bytes) -> str:
    return repr(text[:_LONGEST_QUOTED].decode(errors="replace")) + ("..." if len(text) > _LONGEST_QUOTED else "")
