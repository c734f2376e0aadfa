"""Lists of tensors, for the uses of TensorArray and TensorList that no single tensor can stand in for."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import runs
from graphkiln.signature import STRING, shape_text

Sizes = tuple[int, ...] | None
"""A shape with -1 for a free size, or None for a free rank."""


class _Written:
    """One version of a mapping from index to element.

    A new version takes over the dictionary, and leaves the old one with what undoes the change. So a write costs
    the same however long the list is, and only going back to an old version, which is rare, costs a copy.
    """

    def __init__(self, items: dict[int, np.ndarray]) -> None:
        self._items: dict[int, np.ndarray] | None = items
        self._newer: _Written
        self._undo: Mapping[int, np.ndarray | None] = {}

    @property
    def items(self) -> dict[int, np.ndarray]:
        if self._items is None:
            version, undos = self, []
            while version._items is None:
                undos.append(version._undo)
                version = version._newer
            items = dict(version._items)
            for undo in reversed(undos):
                _apply(items, undo)
            self._items = items  # last, since rounds on several threads may read one list
        return self._items

    def changed(self, changes: Mapping[int, np.ndarray | None]) -> "_Written":
        items = self.items
        self._undo = {index: items.get(index) for index in changes}
        self._newer, self._items = _Written(items), None
        _apply(items, changes)
        return self._newer


def _apply(items: dict[int, np.ndarray], changes: Mapping[int, np.ndarray | None]) -> None:
    for index, item in changes.items():
        if item is None:
            items.pop(index, None)
        else:
            items[index] = item


class TensorList:
    def __init__(self, shape: Sizes, zero: np.ndarray, limit: int) -> None:
        self.shape, self.zero, self.limit = shape, zero, limit
        self.length = 0
        self.written = _Written({})

    def changed(self, length: int, changes: Mapping[int, np.ndarray | None]) -> "TensorList":
        if length < 0 or length > self.limit >= 0:
            raise InputError(f"the list cannot have {length} elements")
        other = copy.copy(self)
        other.length, other.written = length, self.written.changed(changes)
        return other

    def having(self, writes: Iterable[tuple[int, np.ndarray]], *, grows: bool, once: bool = False) -> "TensorList":
        length, changes = self.length, {}
        for index, item in writes:
            length = max(length, index + 1) if grows else length
            _check_index(index, length)
            if once and (index in changes or index in self.written.items):
                raise InputError(f"element {index} is written twice")
            _merged(self.shape, item.shape)
            changes[index] = item
        return self.changed(length, changes)

    def shape_with(self, hints: Sequence[np.ndarray]) -> Sizes:
        return reduce(_merged, map(_sizes, hints), self.shape)

    def zeros(self, shape: Sizes) -> np.ndarray:
        if shape is None or -1 in shape:
            raise InputError(f"it reads elements that were never written, and their shape is only {_text(shape)}")
        return np.full(shape, self.zero)


def _list(array: np.ndarray | object) -> TensorList:
    found = array.item() if isinstance(array, np.ndarray) else array
    if not isinstance(found, TensorList):
        raise InputError("its input is not a list of tensors")
    return found


def _check_index(index: int, length: int) -> None:
    if not 0 <= index < length:
        raise InputError(f"index {index} is out of range for a list of {length}")


def _sizes(shape: np.ndarray) -> Sizes:
    return tuple(shape.tolist()) if shape.ndim else None


def _text(shape: Sizes) -> str:
    return shape_text(shape and tuple(None if size < 0 else size for size in shape))


def _merged(first: Sizes, second: Sizes) -> Sizes:
    if first is None or second is None or first == second:
        return second if first is None else first
    if len(first) != len(second) or any(a != b and min(a, b) >= 0 for a, b in zip(first, second, strict=True)):
        raise InputError(f"the element shapes {_text(first)} and {_text(second)} disagree")
    return tuple(map(max, first, second))


def _rows(array: np.ndarray) -> list[np.ndarray]:
    return [array[index, ...] for index in range(array.shape[0])]


@runs("ListNew")
def new(length: np.ndarray, shape: np.ndarray, zero: np.ndarray, limit: np.ndarray) -> TensorList:
    return TensorList(_sizes(shape), zero, int(limit)).changed(int(length), {})


@runs("ListLength")
def length_of(items: np.ndarray) -> int:
    return _list(items).length


@runs("ListShape")
def shape_of(items: np.ndarray) -> np.ndarray:
    shape = _list(items).shape
    return np.array(-1 if shape is None else shape)


@runs("ListPut")
def put(items: np.ndarray, index: np.ndarray, item: np.ndarray, *, grows: bool, once: bool) -> TensorList:
    return _list(items).having([(int(index), item)], grows=grows, once=once)


@runs("ListScatter")
def scatter(items: np.ndarray, indices: np.ndarray, rows: np.ndarray, *, grows: bool, once: bool) -> TensorList:
    if indices.shape != rows.shape[:1]:
        raise InputError(f"there are {indices.size} indices for a tensor of shape {shape_text(rows.shape)}")
    return _list(items).having(zip(indices.tolist(), _rows(rows), strict=True), grows=grows, once=once)


@runs("ListPush")
def push(items: np.ndarray | TensorList, item: np.ndarray) -> TensorList:
    return _list(items).having([(_list(items).length, item)], grows=True)


@runs("ListPushEach")
def push_to_each(batch: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.fromiter((push(items, row) for items, row in zip(batch, _rows(rows), strict=True)), STRING)


@runs("ListJoinEach")
def join_each(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    def join(first: TensorList, second: TensorList) -> TensorList:
        if first.shape != second.shape:
            raise InputError(f"the element shapes {_text(first.shape)} and {_text(second.shape)} differ")
        moved = {first.length + index: item for index, item in second.written.items.items()}
        return first.changed(first.length + second.length, moved)

    pairs = zip(map(_list, firsts.flat), map(_list, seconds.flat), strict=True)
    return np.fromiter((join(*pair) for pair in pairs), STRING).reshape(firsts.shape)


@runs("ListResize")
def resize(items: np.ndarray, length: np.ndarray) -> TensorList:
    old = _list(items)
    dropped, written = range(int(length), old.length), old.written.items
    return old.changed(int(length), {index: None for index in min(dropped, written, key=len) if index in dropped})


@runs("ListSplit")
def split(items: np.ndarray, whole: np.ndarray, lengths: np.ndarray, *, grows: bool) -> TensorList:
    if (lengths < 0).any() or lengths.sum() != whole.shape[0]:
        raise InputError(f"its lengths do not divide the {whole.shape[0]} rows")
    if not grows and len(lengths) != _list(items).length:
        raise InputError(f"there are {len(lengths)} lengths for a list of {_list(items).length}")
    return _list(items).having(enumerate(np.split(whole, np.cumsum(lengths))[:-1]), grows=grows)


@runs("ListGet")
def get(items: np.ndarray, index: np.ndarray, *hints: np.ndarray) -> np.ndarray:
    found = _list(items)
    _check_index(int(index), found.length)
    shape, written = found.shape_with(hints), found.written.items
    if (item := written.get(int(index))) is not None:
        _merged(shape, item.shape)
        return item.copy()
    return found.zeros(reduce(_merged, map(np.shape, written.values() if shape is None or -1 in shape else ()), shape))


@runs("ListGather")
def gather(items: np.ndarray, indices: np.ndarray, *hints: np.ndarray) -> np.ndarray:
    found = _list(items)
    for index in indices.tolist():
        _check_index(index, found.length)
    rows = list(map(found.written.items.get, indices.tolist()))
    shape = reduce(_merged, (row.shape for row in rows if row is not None), found.shape_with(hints))
    if not rows:
        return found.zeros(None if shape is None else (0, *shape))
    return np.stack([found.zeros(shape) if row is None else row for row in rows])


@runs("ListConcat")
def concat(items: np.ndarray, leading: np.ndarray, *hints: np.ndarray) -> tuple[np.ndarray, list[int]]:
    found = _list(items)
    shape, written = found.shape_with(hints), found.written.items
    if shape == () or any(item.ndim == 0 for item in written.values()):
        raise InputError("scalars cannot be joined end to end")
    inner = reduce(_merged, (item.shape[1:] for item in written.values()), shape and shape[1:])
    lengths = {shape[0]} if shape and shape[0] >= 0 else {len(item) for item in written.values()}

    def zeros(length: int) -> np.ndarray:
        return found.zeros(None if inner is None else (length, *inner))

    def part(index: int) -> np.ndarray:
        if index in written:
            return written[index]
        return zeros(int(leading[index]) if index < leading.size else min(lengths) if len(lengths) == 1 else -1)

    parts = list(map(part, range(found.length)))
    return np.concatenate(parts or [zeros(0)]), list(map(len, parts))
