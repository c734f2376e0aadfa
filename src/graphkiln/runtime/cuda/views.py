"""Tensors as strided windows on buffers, so that transposes, slices and most reshapes move nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import as_strided


@dataclass(eq=False)
class Buffer:
    """Device memory that has no address yet."""

    nbytes: int
    content: np.ndarray | None = None
    """For a constant, its elements in the order in which they are stored."""


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, as is the offset."""
    offset: int = 0
    scale: float | None = None
    """For 8-bit levels that are read as the float32 values that they stand for."""

    @classmethod
    def allocate(cls, dtype: np.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> Self:
        """`order` lists axes from the outermost to the innermost. It may leave out those of size 1."""
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), dense_strides(shape, order))

    @classmethod
    def of_constant(cls, array: np.ndarray, order: Sequence[int] | None = None) -> Self:
        buffer = Buffer(array.nbytes, array if order is None else array.transpose(order))
        return cls(buffer, array.dtype, array.shape, dense_strides(array.shape, order))

    @property
    def order(self) -> list[int]:
        """The axes that are longer than 1, from the outermost to the innermost."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1)
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]) or -math.inf)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense_strides(self.shape, order)
        return all(self.strides[axis] == wanted[axis] for axis in self.order)

    def transposed(self, permutation: Sequence[int]) -> Self:
        shape, strides = (tuple(each[axis] for axis in permutation) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, picked: range) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(picked), strides[axis] * picked.step
        offset = self.offset + picked.start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Sequence[int]) -> Self:
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + tuple(own))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None if the elements would have to move."""
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else replace(self, shape=tuple(shape), strides=strides)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


def reshaped_strides(shape: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> tuple[int, ...] | None:
    try:
        found = as_strided(np.empty(1, np.int8), shape, strides).reshape(new, copy=False).strides
    except ValueError:
        return None
    return tuple(stride if size > 1 else 0 for size, stride in zip(new, found, strict=True))


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]
