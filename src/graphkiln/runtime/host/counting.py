"""Searching, counting and telling elements apart."""

import math
from typing import Literal

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import check_size, scalar


@computes("SearchSorted")
def search(ordered: np.ndarray, values: np.ndarray, *, side: Literal["left", "right"]) -> np.ndarray:
    if ordered.ndim != 2 or len(ordered) != len(values):
        raise InputError("it takes two matrices with equally many rows")
    found = np.array([ordered[row].searchsorted(values[row], side) for row in range(len(values))]).reshape(values.shape)
    # Nothing is less than NaN, so its lower bound is 0. NumPy would rank it last.
    return np.where(values != values, 0, found) if side == "left" else found


@computes("Unique")
def unique(x: np.ndarray, *, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each distinct slice first appears, which of those each slice is, and how often each appears."""
    slices = np.moveaxis(x, axis, 0)
    numbers: dict[tuple, int] = {}
    # Each NaN is an object of its own, and so a key of its own.
    rows = slices.reshape(len(slices), math.prod(slices.shape[1:])).tolist()
    places = np.array([numbers.setdefault(tuple(row), len(numbers)) for row in rows], np.int64)
    _, firsts, counts = np.unique(places, return_index=True, return_counts=True)
    return firsts, places, counts


@computes("PlacesNotIn")
def places_not_in(x: np.ndarray, others: np.ndarray) -> list[int]:
    unwanted = set(others.tolist())
    return [place for place, item in enumerate(x.tolist()) if item not in unwanted]


@computes("UnravelIndex")
def unravel(indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.stack(np.unravel_index(indices, sizes.tolist()))


@computes("Bincount")
def bincount(values: np.ndarray, size: np.ndarray, weights: np.ndarray, *, binary: int) -> np.ndarray:
    """Values that have no bin are left out."""
    if (values < 0).any() or (weights.size and weights.shape != values.shape):
        raise InputError("its values must not be negative, and its weights must have their shape")
    values = np.atleast_1d(values)
    bins = np.zeros(check_size((*values.shape[:-1], scalar(size, "size"))), weights.dtype)
    kept = values < bins.shape[-1]
    places = (*np.nonzero(kept)[:-1], values[kept])
    if binary:
        bins[places] = 1
    else:
        np.add.at(bins, places, weights.reshape(values.shape)[kept] if weights.size else 1)
    return bins


@computes("Histogram")
def histogram(values: np.ndarray, bounds: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Values outside the bounds count towards the first or the last bin."""
    (low, high), (count,) = bounds, check_size([scalar(bins, "number of bins")])
    if not low < high or not count or np.isnan(values).any():
        raise InputError("it needs a bin, bounds in rising order, and no NaN")
    step = float(high) / count - float(low) / count
    places = np.minimum((np.maximum(values, low) - low).astype(np.float64) / step, count - 1)
    return np.bincount(places.astype(np.int64).reshape(-1), minlength=count)
