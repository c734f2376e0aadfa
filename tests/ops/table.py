"""The table of cases that every back end must answer as TensorFlow does. Each module in `cases/` adds a family."""

import functools
import importlib
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.graphs import Traced, tensorflow_answers, trace


@dataclass(frozen=True)
class Case:
    function: Callable
    arrays: list[np.ndarray]
    free: list | None
    reference: Callable | None


@dataclass
class Recording:
    """A case with TensorFlow's part done."""

    fixed: Traced
    free: Traced | None
    arrays: list[np.ndarray]
    answers: list[np.ndarray]


_CASES = {}


def case(name, function, *arrays, free=True, reference=None):
    """Add `function` of `arrays` to the table.

    It is traced twice: with the arrays' shapes, and with every size free. `free` may give other shapes for the
    second, or be False. `reference` gives the answers where TensorFlow has no CPU kernel for `function` itself.
    """
    assert name not in _CASES, name
    arrays = [np.asarray(array) for array in arrays]
    shapes = [[None] * array.ndim for array in arrays] if free is True else free or None
    _CASES[name] = Case(function, arrays, shapes, reference)


def floats(*shape, low=-2.0, high=2.0, dtype=np.float32, seed=0):
    return _random(shape, seed).uniform(low, high, shape).astype(dtype)


def ints(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    return _random(shape, seed).integers(low, high, shape).astype(dtype)


def bools(*shape, seed=0):
    return ints(*shape, low=0, high=2, dtype=bool, seed=seed)


def _random(shape, seed):
    return np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])


@functools.cache
def cases():
    package = importlib.import_module("tests.ops.cases")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _CASES


@functools.cache
def record(name):
    each = cases()[name]
    fixed = trace(each.function, each.arrays)
    free = trace(each.function, each.arrays, each.free) if each.free else None
    answers = tensorflow_answers(trace(each.reference, each.arrays) if each.reference else fixed, each.arrays)
    return Recording(fixed, free, each.arrays, answers)
