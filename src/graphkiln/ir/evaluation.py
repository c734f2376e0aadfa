"""NumPy's answers for the ops that ONNX Runtime gets wrong on some data, for when they are folded.

`runtime.cpu.kernel_gaps` says what is wrong with each, and mends them where they are run.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def _reduction(function: Callable[..., Any], initial: Callable[[np.dtype], Any]) -> Callable[..., Any]:
    def reduce(x: np.ndarray, axes: Any = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        along = tuple(dict.fromkeys(np.lib.array_utils.normalize_axis_index(int(axis), x.ndim) for axis in axes))
        axis = along if along or noop_with_empty_axes else None
        return function(x, axis, keepdims=bool(keepdims), initial=initial(x.dtype))

    return reduce


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _mean(x: np.ndarray, axis: Any, **options: Any) -> Any:
    if x.dtype.kind not in "iu":
        total = np.sum(x, axis, np.float64, **options)
        return total / (x.size // max(total.size, 1))
    total = np.sum(x, axis, **options)
    return _divide(total, np.array(max(x.size // max(total.size, 1), 1), total.dtype))


def _divide(x: np.ndarray, y: np.ndarray) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    return (x - _modulo(x, y, fmod=1)) // y


def _modulo(x: np.ndarray, y: np.ndarray, *, fmod: int = 0) -> Any:
    if x.dtype.kind in "iu" and not y.all():
        raise ValueError("division by zero")
    return np.fmod(x, y) if fmod else np.mod(x, y)


def _clip(x: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None) -> Any:
    return x if low is None and high is None else np.clip(x, low, high)


def _position(find: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def position(x: np.ndarray, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        ranked = x if x.dtype.kind in "iub" else np.where(np.isnan(x), worst, x)
        found = find(np.flip(ranked, axis) if select_last_index else ranked, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return position


def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Any:
    if not delta:
        raise ValueError("a step of zero")
    return start + delta * np.arange(-((start.item() - limit.item()) // delta.item()))


IN_NUMPY: dict[str, Callable[..., Any]] = {
    "ArgMax": _position(np.argmax, -np.inf),
    "ArgMin": _position(np.argmin, np.inf),
    "Clip": _clip,
    "Div": _divide,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Mod": _modulo,
    "Range": _range,
    "ReduceMax": _reduction(np.max, lambda dtype: _extremes(dtype)[0]),
    "ReduceMean": _reduction(_mean, lambda dtype: 0),
    "ReduceMin": _reduction(np.min, lambda dtype: _extremes(dtype)[1]),
    "ReduceProd": _reduction(np.prod, lambda dtype: 1),
    "ReduceSum": _reduction(np.sum, lambda dtype: 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Where": np.where,
}
"""Each takes the node's inputs and attributes, and raises ValueError for data that must fail at run time."""
