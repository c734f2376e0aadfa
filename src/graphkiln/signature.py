"""The names, types and shapes that a model takes and gives, and the check of a call against them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from graphkiln.errors import InputError, listing

Shape = tuple[int | None, ...]
"""None is a free dimension."""

STRING = np.dtype(object)
"""String tensors are object arrays of bytes."""


def zero(dtype: DTypeLike) -> np.ndarray:
    return np.array(b"" if dtype == STRING else 0, dtype)


def type_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OSU" else dtype.name


def shape_text(shape: Sequence[object] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join(str(size) if isinstance(size, int) else "?" for size in shape) + "]"


@dataclass(frozen=True)
class TensorSpec:
    dtype: np.dtype
    shape: Shape | None
    """None where even the rank is free."""

    def __str__(self) -> str:
        return f"{type_name(self.dtype)} {shape_text(self.shape)}"

    def admits(self, shape: Shape) -> bool:
        if self.shape is None or shape == self.shape:
            return True
        return len(shape) == len(self.shape) and self._fixed_sizes(shape) == self._fixed_sizes(self.shape)

    @cached_property
    def _fixed_sizes(self) -> Callable[[Shape], object]:
        """Picks them from a shape. Every call of a model passes here, and a loop would take five times as long."""
        axes = [axis for axis, size in enumerate(self.shape or ()) if size is not None]
        return itemgetter(*axes) if axes else len


@dataclass(frozen=True)
class ShapeRange:
    """The smallest and largest shapes that an engine is built for."""

    smallest: tuple[int, ...]
    largest: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `1..64x299x299x3`."""
        sizes = [re.fullmatch(r"\s*(\d{1,9})(?:\.\.(\d{1,9}))?\s*", part) for part in text.lower().split("x")]
        bounds = [(int(size[1]), int(size[2] or size[1])) for size in sizes if size]
        if len(bounds) < len(sizes) or not all(0 < low <= high for low, high in bounds):
            raise InputError(f"Cannot read the shape {text!r}. Write positive sizes or ranges, as in 1..64x299x299x3.")
        return cls(tuple(low for low, _ in bounds), tuple(high for _, high in bounds))

    def __str__(self) -> str:
        bounds = zip(self.smallest, self.largest, strict=True)
        return "x".join(str(low) if low == high else f"{low}..{high}" for low, high in bounds)


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]

    def arrange(self, given: Mapping[str, Any]) -> list[np.ndarray]:
        """The arrays of a call in the signature's order, each checked against its spec."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InputError(f"Give the inputs as a dict by name. The model takes {listing(self.inputs)}.")
        if given.keys() != self.inputs.keys():
            unknown = [name for name in given if name not in self.inputs]
            missing = [name for name in self.inputs if name not in given]
            fault = f"Unknown input {listing(unknown)}" if unknown else f"Missing input {listing(missing)}"
            raise InputError(f"{fault}. The model takes {listing(self.inputs)}.")
        return [_checked(name, spec, given[name]) for name, spec in self.inputs.items()]


def _checked(name: str, spec: TensorSpec, value: Any) -> np.ndarray:
    if spec.dtype.hasobject:
        array = _strings(name, value)
    else:
        array = value if type(value) is np.ndarray and value.dtype == spec.dtype else _numbers(name, value, spec.dtype)
    if not spec.admits(array.shape):
        raise InputError(f"Input {name!r} has shape {shape_text(array.shape)}, but must be {shape_text(spec.shape)}.")
    return array


def _numbers(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == dtype:
            return array
        # An array has a type of its own, and a silent cast could change the answer. Python's numbers have none.
        untyped = not hasattr(value, "dtype")
        whole = array.dtype.kind in "iu" and dtype.kind in "iu"
        if untyped and (whole or not array.size or np.can_cast(array.dtype, dtype, "same_kind")):
            return np.array(array.tolist(), dtype).reshape(array.shape)
    except (ValueError, OverflowError) as error:
        raise InputError(f"Input {name!r} is not an array of {type_name(dtype)}: {error}") from None
    raise InputError(f"Input {name!r} has type {type_name(array.dtype)}, but must be {type_name(dtype)}.")


def _strings(name: str, value: Any) -> np.ndarray:
    array = np.array(value, dtype=object)
    if {bytes}.issuperset(map(type, array.ravel().tolist())):
        return array
    for index, item in np.ndenumerate(array):
        if isinstance(item, str):
            array[index] = item.encode()
        elif not isinstance(item, bytes):
            found = getattr(value, "dtype", type(item).__name__)
            raise InputError(f"Input {name!r} has type {found}, but must be string.")
    return array
