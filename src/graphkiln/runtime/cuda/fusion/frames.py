"""Every kernel works on tiles of a matrix. A frame says how a tensor's axes make up that matrix."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from graphkiln.runtime.cuda.views import dense_strides, reshaped_strides


@dataclass(frozen=True)
class Frame:
    shape: tuple[int, ...]
    rows: tuple[int, ...]
    """The axes that the row number counts through, outermost first. Axes of size 1 are left out."""
    columns: tuple[int, ...]
    window: range | None = None
    """For a tensor that is only some of the kernel's columns."""
    per_row: bool = False
    """For the result of a reduction over the columns."""

    @classmethod
    def of(cls, shape: Sequence[int], rows: Iterable[int], columns: Iterable[int]) -> Self:
        down, across = (tuple(axis for axis in axes if shape[axis] > 1) for axes in (rows, columns))
        return cls(tuple(shape), down, across)

    @classmethod
    def along(cls, shape: Sequence[int], order: Sequence[int]) -> Self:
        """The innermost axis of `order` is the columns."""
        long = [axis for axis in order if shape[axis] > 1]
        return cls.of(shape, long[:-1], long[-1:])

    @property
    def order(self) -> tuple[int, ...]:
        return self.rows + self.columns

    @property
    def height(self) -> int:
        return math.prod(self.shape[axis] for axis in self.rows)

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.columns)

    def transposed(self, permutation: Sequence[int]) -> Self:
        rows, columns = (tuple(map(list(permutation).index, axes)) for axes in (self.rows, self.columns))
        return replace(self, shape=tuple(self.shape[axis] for axis in permutation), rows=rows, columns=columns)

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None if an axis of the result would mix rows with columns, or count through them out of order."""
        gap = self.width + 1  # between rows, so that no axis can span them and the columns
        row_steps, column_steps = dense_strides(self.shape, self.rows), dense_strides(self.shape, self.columns)
        steps = reshaped_strides(self.shape, [a * gap + b for a, b in zip(row_steps, column_steps, strict=True)], shape)
        if steps is None:
            return None
        order = sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: -steps[axis])
        rows = tuple(axis for axis in order if steps[axis] >= gap)
        return replace(self, shape=tuple(shape), rows=rows, columns=tuple(order[len(rows) :]))

    def windowed(self, axis: int, picked: range) -> Self | None:
        if self.columns != (axis,) or self.window or picked.step != 1:
            return None
        shape = (*self.shape[:axis], len(picked), *self.shape[axis + 1 :])
        return replace(self, shape=shape, columns=self.columns if len(picked) > 1 else (), window=picked)

    def reduced(self, axes: Collection[int], shape: Sequence[int]) -> Self | None:
        """After a reduction to `shape`, with or without the reduced axes."""
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        return replace(self, shape=kept, columns=(), per_row=True).reshaped(shape)

    def broadcast(self, shape: Sequence[int], width: int) -> Self | None:
        """As an operand of a result of `shape`. Only a value per row can spread, and only over all `width` columns."""
        shift = len(shape) - len(self.shape)
        rows, columns = (tuple(axis + shift for axis in axes) for axes in (self.rows, self.columns))
        added = tuple(axis for axis, size in enumerate(shape) if size > 1 and axis not in rows + columns)
        if not added:
            return replace(self, shape=tuple(shape), rows=rows, columns=columns)
        if self.per_row and math.prod(shape[axis] for axis in added) == width:
            return replace(self, shape=tuple(shape), rows=rows, columns=added, per_row=False)
        return None
