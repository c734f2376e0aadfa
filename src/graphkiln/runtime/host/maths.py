"""The arithmetic that ONNX Runtime lacks, or does inexactly."""

import math
import statistics
from collections.abc import Callable

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes


def _each(function: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    return np.vectorize(function, otypes=[np.float64])


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # a pole
        return math.inf


def _digamma(x: np.ndarray) -> np.ndarray:
    """Reflected to the right, moved ten places out, and there summed as its asymptotic series."""
    right = np.where(x < 0, 1 - x, x)
    far = right + 10
    terms = [0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760]
    value = np.log(far) - 0.5 / far - np.polynomial.polynomial.polyval(far**-2, terms)
    value -= sum(1 / (right + step) for step in range(10))
    return np.where(x <= 0, np.where(x == np.floor(x), np.nan, value - np.pi / np.tan(np.pi * (x % 1))), value)


def _scaled_bessel(x: np.ndarray) -> np.ndarray:
    """`exp(-|x|) I0(x)`, by its asymptotic series where I0 alone would overflow."""
    x = np.abs(x)
    series = np.polynomial.polynomial.polyval(1 / x, [1, 1 / 8, 9 / 128, 75 / 1024]) / np.sqrt(2 * np.pi * x)
    return np.where(x < 700, np.i0(x) * np.exp(-x), series)


def _quantile(p: float) -> float:
    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return math.copysign(math.inf, p - 0.5) if p in (0, 1) else math.nan


def _inverse_erf(x: np.ndarray) -> np.ndarray:
    return _each(_quantile)(x / 2 + 0.5) * math.sqrt(0.5)


_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **{name: getattr(np, name.lower()) for name in "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan".split()},
    "BesselI0": np.i0,
    "BesselI0e": _scaled_bessel,
    "Digamma": _digamma,
    "Erf": _each(math.erf),
    "Erfc": _each(math.erfc),
    "Erfinv": _inverse_erf,
    "Lgamma": _each(_log_gamma),
    "Ndtri": _each(_quantile),
}


@computes("RealFunction")
@np.errstate(all="ignore")
def real_function(x: np.ndarray, *, name: str) -> np.ndarray:
    return _FUNCTIONS[name](x.astype(np.float64)).astype(x.dtype)


@computes("NextAfter")
@np.errstate(all="ignore")
def next_after(x: np.ndarray, towards: np.ndarray) -> np.ndarray:
    return np.nextafter(x, towards)


@computes("IntegerPower")
def power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.power(x, y)


@computes("IntegerProduct")
def product(x: np.ndarray, axes: np.ndarray, *, keepdims: int) -> np.ndarray:
    along = tuple(axes.tolist())
    result = np.prod(x, along, x.dtype)
    return np.expand_dims(result, along) if keepdims else result


@computes("Accumulate")
@np.errstate(all="ignore")
def accumulate(x: np.ndarray, axis: np.ndarray, *, function: str, exclusive: int, reverse: int) -> np.ndarray:
    combine = {"product": np.multiply, "log of sum": np.logaddexp}[function]
    step = -1 if reverse else 1
    rows = np.moveaxis(x, axis.item(), 0)[::step]
    if exclusive:
        rows = np.concatenate([np.full_like(rows[:1], combine.identity), rows[:-1]])
    return np.moveaxis(combine.accumulate(rows, dtype=x.dtype)[::step], 0, axis.item())


@computes("PopulationCount")
def population_count(x: np.ndarray) -> np.ndarray:
    return np.bitwise_count(x.view(f"u{x.itemsize}"))


@computes("Bitcast")
def bitcast(x: np.ndarray, *, to: str) -> np.ndarray:
    """Wider elements gain a last axis, and narrower ones lose theirs."""
    pieces = np.dtype(to).itemsize // x.itemsize
    if pieces > 1 and x.shape[-1:] != (pieces,):
        raise InputError(f"its last size must be {pieces}")
    shape = x.shape[:-1] if pieces > 1 else x.shape if pieces else (*x.shape, x.itemsize // np.dtype(to).itemsize)
    return x.flatten().view(to).reshape(shape)


@computes("BroadcastAxes")
def broadcast_axes(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
    """The axes along which each of two shapes is stretched to meet the other."""
    if np.array_equal(first, second):
        return np.zeros(0), np.zeros(0)
    rank = len(np.broadcast_shapes(first.tolist(), second.tolist()))
    return tuple(
        np.flatnonzero(np.pad(each, (rank - len(each), 0), constant_values=1) == 1) for each in (first, second)
    )
