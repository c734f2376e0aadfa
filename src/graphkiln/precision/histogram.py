"""The distribution of a tensor's values, gathered in one pass, and the ranges that calibrators take from it."""

import math
from collections.abc import Callable

import numpy as np

from graphkiln.precision.quantize import Range

PERCENTILE = 99.999

_BINS = 8192
_MOST_COUNTED = 2**17  # elements of each array
_LEVELS = 128
_LEAST_KEPT = 0.99  # of the values; a distribution that is clipped to one level would seem to lose nothing
_SKETCH_BINS = 32


class Histogram:
    """Its bins span a power of two on either side of zero, and merge in pairs when a larger value comes."""

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self._limit = 0.0
        self._counts = np.zeros(_BINS, np.int64)
        self._is_finite = True

    @property
    def is_usable(self) -> bool:
        """A tensor that was always zero tells nothing of the values that it may have."""
        return self._is_finite and self._limit > 0

    def add(self, array: np.ndarray) -> None:
        if not array.size or not self._is_finite:
            return
        low, high = float(array.min()), float(array.max())
        self._is_finite = math.isfinite(low + high)
        self.low, self.high = min(self.low, low), max(self.high, high)
        if not self._is_finite or not (peak := max(high, -low)):
            return
        self._limit = self._limit or 2.0 ** math.ceil(math.log2(peak))
        while self._limit < peak:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
            self._limit *= 2
        values = array.reshape(-1)
        stride = next(
            step for step in range(len(values) // _MOST_COUNTED + 1, 2**40) if math.gcd(step, len(values)) == 1
        )
        values = values[::stride]  # a stride that shares no factor with the shape visits every channel
        places = (values[values != 0].astype(np.float64) / self._limit + 1) * (_BINS // 2)  # zero is exact at any scale
        self._counts += np.bincount(places.astype(np.int64).clip(0, _BINS - 1), minlength=_BINS)

    def sketch(self) -> list[int]:
        """Counts in a few equal bins from the lowest value to the highest."""
        centres = (self._edges[:-1] + self._limit / _BINS).clip(self.low, self.high)
        places = (centres - self.low) / (self.high - self.low or 1) * _SKETCH_BINS
        return (
            np.bincount(places.astype(int).clip(0, _SKETCH_BINS - 1), self._counts, _SKETCH_BINS).astype(int).tolist()
        )

    def by_max(self) -> Range:
        return self.low, self.high

    def by_percentile(self) -> Range:
        running = np.cumsum(self._counts)
        tail = running[-1] * (1 - PERCENTILE / 100)
        first, last = np.searchsorted(running, tail, "right"), np.searchsorted(running, running[-1] - tail)
        return self._within(self._edges[first], self._edges[last + 1]) if running[-1] else self.by_max()

    def by_entropy(self) -> Range:
        """The magnitude at which clipping and rounding lose the least information."""
        counts = np.trim_zeros(self._counts[_BINS // 2 :] + self._counts[: _BINS // 2][::-1], "b").astype(np.float64)
        if np.count_nonzero(counts) <= 2 * _LEVELS:  # so few values need no clipping
            return self.by_max()
        counts[0] = counts[1]  # a spike at zero would favour the narrowest range, and costs nothing in any
        fewest = max(2 * _LEVELS, int(np.searchsorted(counts.cumsum(), counts.sum() * _LEAST_KEPT)) + 1)
        best = min(range(len(counts), fewest - 1, -32), key=lambda kept: _divergence(counts, kept))
        return self._within(*(sign * best * 2 * self._limit / _BINS for sign in (-1, 1)))

    @property
    def _edges(self) -> np.ndarray:
        return np.linspace(-self._limit, self._limit, _BINS + 1)

    def _within(self, low: float, high: float) -> Range:
        return max(float(low), self.low), min(float(high), self.high)


def _divergence(counts: np.ndarray, kept: int) -> float:
    """Kullback and Leibler's, of the distribution that is clipped to `kept` bins from its rounded form."""
    clipped = counts[:kept].copy()
    clipped[-1] += counts[kept:].sum()
    level, filled = np.arange(kept) * _LEVELS // kept, clipped > 0
    rounded = (np.bincount(level, counts[:kept]) / np.bincount(level, filled).clip(1))[level][filled].clip(1e-3)
    p, q = clipped[filled] / clipped.sum(), rounded / rounded.sum()
    return float(np.sum(p * np.log(p / q)))


CALIBRATORS: dict[str, Callable[[Histogram], Range]] = {
    "max": Histogram.by_max,
    "percentile": Histogram.by_percentile,
    "entropy": Histogram.by_entropy,
}
