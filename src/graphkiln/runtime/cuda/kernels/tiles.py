"""Addresses and masks for the tile that a block works on. Its row numbers are `m`, and its column numbers `n`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphkiln.runtime.cuda.fusion import Frame


@dataclass(frozen=True)
class Tile:
    shape: str
    row_mask: str
    column_mask: str | None = None
    """None if no column is past the edge."""
    is_flat: bool = False
    """A flat tile is a run of elements, numbered `i`, that pays no heed to where rows end."""

    def offset(self, frame: Frame, strides: Sequence[int]) -> str:
        return added(self._terms(frame, strides))

    def place(self, pointer: str, frame: Frame, strides: Sequence[int]) -> str:
        """The address and the mask for a load. Along an axis that the tensor is broadcast over, it is read once."""
        by_row, by_column = (any(strides[axis] for axis in axes) for axes in (frame.rows, frame.columns))
        if not by_row and not by_column:
            return pointer
        masks = [self.row_mask if by_row or self.is_flat else None, self.in_window(frame) if by_column else None]
        return f"{pointer} + ({self.offset(frame, strides)}), mask={all_of(masks)}"

    def mask(self, frame: Frame) -> str:
        return all_of([self.row_mask, None if frame.per_row else self.in_window(frame)])

    def zeros(self, frame: Frame) -> str:
        """Added to an offset, it gives it the shape of the whole tile."""
        return "i * 0" if self.is_flat else "m * 0" if frame.per_row else "m * 0 + n * 0"

    def coordinate(self, frame: Frame, axis: int) -> str:
        return f"({self.offset(frame, [int(each == axis) for each in range(len(frame.shape))])})"

    def in_window(self, frame: Frame) -> str | None:
        # The compiler sees that `<` is the same for a whole vector of columns, and misses it for `>=`.
        window = frame.window
        return f"((n < {window.start}) == 0) & (n < {window.stop})" if window else self.column_mask

    def _terms(self, frame: Frame, strides: Sequence[int]) -> list[str]:
        def runs_of(axes: Iterable[int]) -> list[tuple[int, int]]:
            return runs((frame.shape[axis], strides[axis]) for axis in axes)

        if self.is_flat and not frame.window:
            return terms("i", runs_of(frame.order))
        column = f"(n - {frame.window.start})" if frame.window else "n"
        return terms("m", runs_of(frame.rows)) + terms(column, runs_of(frame.columns))


def runs(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, with the neighbours merged that step through memory as one axis would."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged


def terms(index: str, axes: Sequence[tuple[int, int]]) -> list[str]:
    """The parts of the offset of element number `index`. The outermost size, which holds the batch, is never used."""
    parts = []
    for position, (size, stride) in enumerate(axes):
        inner = math.prod(size for size, _ in axes[position + 1 :])
        if stride:
            steps = (f" // {inner}" * (inner > 1), f" % {size}" * (position > 0), f" * {stride}" * (stride != 1))
            parts.append(index + "".join(steps))
    return parts


def added(parts: Iterable[str]) -> str:
    return " + ".join(parts) or "0"


def all_of(masks: Iterable[str | None]) -> str:
    return " & ".join(f"({mask})" for mask in masks if mask) or "None"
