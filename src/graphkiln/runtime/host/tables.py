"""Lookup tables. A whole table is one string, so it can be a constant, be saved, and pass into a loop's body."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, Self

import numpy as np

from graphkiln.errors import InputError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.tensors import decode_tensor, encode_tensor
from graphkiln.ir.host import computes, runs
from graphkiln.runtime.host.arrays import items, quoted
from graphkiln.runtime.host.numbers import parser
from graphkiln.signature import type_name

_LINE_NUMBER = -1  # as a column; any other negative one is the whole line


@dataclass(frozen=True, eq=False)
class _Table:
    keys: np.ndarray
    values: np.ndarray
    markers: np.ndarray
    """The keys that mark a dense table's empty and deleted buckets."""

    @cached_property
    def rows(self) -> dict[Any, int]:
        return dict(zip(items(self.keys), range(len(self.keys)), strict=True))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(*map(decode_tensor, pb.AttrValue.FromString(packed).list.tensor))

    def pack(self) -> bytes:
        tensors = map(encode_tensor, (self.keys, self.values, self.markers))
        return pb.AttrValue(list={"tensor": tensors}).SerializeToString()

    def only(self, rows: Any) -> Self:
        return replace(self, keys=self.keys[rows], values=self.values[rows])

    def with_entries(self, keys: np.ndarray, values: np.ndarray) -> Self:
        """The last value for a key is the one that counts."""
        if (keys.dtype, values.dtype) != (self.keys.dtype, self.values.dtype):
            raise InputError(f"the table maps {type_name(self.keys.dtype)} to {type_name(self.values.dtype)}")
        values = np.concatenate([self.values, values.reshape(keys.size, *self.values.shape[1:])])
        both = replace(self, keys=np.concatenate([self.keys, keys.reshape(-1)]), values=values)
        markers = items(self.markers)
        return both.only([row for key, row in both.rows.items() if key not in markers])


# Nodes that read one table share one index, which goes when the last of them does.
_IN_USE: weakref.WeakValueDictionary[bytes, _Table] = weakref.WeakValueDictionary()


def _opened(table: np.ndarray) -> _Table:
    packed = table.item()
    return _IN_USE.get(packed) or _IN_USE.setdefault(packed, _Table.unpack(packed))


def _reads_table(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The node keeps the table that it saw last. One that is constant is indexed before the first call."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def prepare(known: np.ndarray | None, *_: object) -> Callable[..., Any]:
            if known is not None:
                (constant := _opened(known)).rows  # noqa: B018
                return lambda _, *operands: function(constant, *operands)
            kept: list[_Table] = []

            def run(packed: np.ndarray, *operands: np.ndarray) -> Any:
                kept[:] = [table := _opened(packed)]
                return function(table, *operands)

            return run

        return runs(op_type, folds=True, prepares=True)(prepare)

    return register


@computes("NewTable")
def new_table(keys: np.ndarray, values: np.ndarray, *markers: np.ndarray) -> bytes:
    return _Table(keys, values, np.concatenate([keys[:0], *map(np.ravel, markers)])).pack()


@_reads_table("TableFind")
def find(table: _Table, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
    rows = np.fromiter(map(table.rows.get, items(keys), repeat(-1)), np.int64, keys.size).reshape(keys.shape)
    results, found = np.empty(keys.shape + table.values.shape[1:], table.values.dtype), rows >= 0
    results[...] = default
    results[found] = table.values[rows[found]]
    return results


@_reads_table("TableSize")
def size(table: _Table) -> int:
    return len(table.keys)


@_reads_table("TableExport")
def export(table: _Table) -> tuple[np.ndarray, np.ndarray]:
    if table.markers.size:
        raise InputError("the buckets of a dense table cannot be exported")
    return table.keys.copy(), table.values.copy()


@computes("TableInsert")
def insert(table: np.ndarray, keys: np.ndarray, values: np.ndarray) -> bytes:
    return _opened(table).with_entries(keys, values).pack()


@computes("TableRemove")
def remove(table: np.ndarray, keys: np.ndarray) -> bytes:
    opened, gone = _opened(table), set(items(keys))
    return opened.only([row for key, row in opened.rows.items() if key not in gone]).pack()


@computes("TableFill")
def fill(table: np.ndarray, keys: np.ndarray, values: np.ndarray, *, strict: bool) -> bytes:
    """If `strict`, a key may come again only with the same value."""
    filled = _opened(table).only([]).with_entries(keys, values)
    if strict and len(filled.keys) < keys.size:
        kept = filled.values[[filled.rows[key] for key in items(keys)]]
        differs = (kept != values.reshape(kept.shape)).reshape(keys.size, -1).any(1)
        for key in keys.reshape(-1)[differs]:
            raise InputError(f"the table has two values for the key {quoted(key) if isinstance(key, bytes) else key}")
    return filled.pack()


@computes("TableFromText")
def from_text(
    table: np.ndarray, text: np.ndarray, delimiter: np.ndarray, *, key: int, value: int, lines: int, offset: int
) -> bytes:
    """`key` and `value` are columns. As in TensorFlow, every carriage return is dropped, and no other byte."""
    rows = text.item().replace(b"\r", b"").split(b"\n")
    rows = rows if rows[-1] else rows[:-1]
    if len(rows) < lines:
        raise InputError(f"its file has {len(rows)} lines, and the model expects {lines}")
    rows, mark = rows if lines < 0 else rows[:lines], delimiter.item()

    def column(index: int, dtype: np.dtype) -> Iterator[Any]:
        parse = parser(dtype)
        for number, row in enumerate(rows):
            try:
                if not row or (index > 0 and row.count(mark) < index):
                    raise InputError(f"it has no column {index}" if row else "it is empty")
                field = row if index < 0 else row.split(mark)[index]
                found = number if index == _LINE_NUMBER else parse(field)
            except InputError as error:
                raise InputError(f"line {number + 1} of its file cannot be read: {error}") from None
            yield found + offset if index == _LINE_NUMBER or dtype == np.int32 else found

    empty = _opened(table)
    columns = ((key, empty.keys.dtype), (value, empty.values.dtype))
    return fill(table, *(np.fromiter(column(index, dtype), dtype) for index, dtype in columns), strict=True)
