"""Joining, splitting and trimming strings."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import (
    as_sparse,
    check_rank,
    check_size,
    each,
    items,
    lengths_of,
    quoted,
    scalar,
    splits_of,
    strings,
)

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)


@computes("StringJoin")
def join(separator: np.ndarray, *parts: np.ndarray) -> np.ndarray:
    broadcast = np.broadcast_arrays(*parts)
    return strings(map(separator.item().join, zip(*map(items, broadcast), strict=True))).reshape(broadcast[0].shape)


@computes("ReduceJoin")
def reduce_join(x: np.ndarray, axes: np.ndarray, separator: np.ndarray, *, keep_dims: int) -> np.ndarray:
    joined = np.lib.array_utils.normalize_axis_tuple(items(axes), x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in joined]
    # The first axis that is named runs fastest.
    rows = x.transpose([*kept, *reversed(joined)]).reshape(
        math.prod(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in joined)
    )
    shape = [1 if axis in joined else size for axis, size in enumerate(x.shape) if keep_dims or axis in kept]
    return strings(map(separator.item().join, rows.tolist())).reshape(shape)


@computes("SegmentJoin")
def segment_join(x: np.ndarray, ids: np.ndarray, count: np.ndarray, separator: np.ndarray) -> np.ndarray:
    shape = check_size([scalar(count, "number of segments"), *x.shape[ids.ndim :]])
    if x.shape[: ids.ndim] != ids.shape or ((ids < 0) | (ids >= shape[0])).any():
        raise InputError(f"it needs a segment id from 0 to {shape[0] - 1} for each of its rows")
    order = np.argsort(ids.reshape(-1), kind="stable")
    columns = x.reshape(ids.size, math.prod(shape[1:]))[order].T.tolist()
    bounds = itertools.pairwise(splits_of(np.bincount(ids.reshape(-1), minlength=shape[0])).tolist())
    # TensorFlow puts no separator after nothing.
    segments = (itertools.dropwhile(b"".__eq__, each[start:end]) for start, end in bounds for each in columns)
    return strings(map(separator.item().join, segments)).reshape(shape)


@computes("SplitAtAny")
def split_at_any(x: np.ndarray, delimiters: np.ndarray, *, skip_empty: int) -> tuple[np.ndarray, ...]:
    """Each byte of `delimiters` is one."""
    check_rank(x, 1, "input")
    marks = scalar(delimiters, "delimiter")
    if not marks:
        return _tokens([_single_bytes(text) for text in items(x)])
    alike = bytes.maketrans(marks, marks[:1] * len(marks))
    rows: list[list[bytes]] = [text.translate(alike).split(marks[:1]) if text else [] for text in items(x)]
    return _tokens([list(filter(None, row)) for row in rows] if skip_empty else rows)


@computes("SplitAt")
def split_at(x: np.ndarray, separator: np.ndarray, *, most: int) -> tuple[np.ndarray, ...]:
    check_rank(x, 1, "input")
    mark = scalar(separator, "separator") or None
    rows = [text.split(mark, max(most, -1)) if most else [text] for text in items(x)]
    if mark is None and most > 0:  # after its last split, TensorFlow keeps what is left even if that is nothing
        rows = [[*row, b""] if len(row) == most else row for row in rows]
    return _tokens(rows)


def _single_bytes(text: bytes) -> list[bytes]:
    return [text[at : at + 1] for at in range(len(text))]


def _tokens(rows: Sequence[Sequence[bytes]]) -> tuple[np.ndarray, ...]:
    return as_sparse([len(row) for row in rows], strings(itertools.chain.from_iterable(rows)))


@computes("StringStrip")
def strip(x: np.ndarray) -> np.ndarray:
    return each(bytes.strip, x)


@computes("StringCase")
def change_case(x: np.ndarray, *, upper: int, unicode: int) -> np.ndarray:
    if not unicode:
        return each(bytes.upper if upper else bytes.lower, x)
    change = str.upper if upper else str.lower
    # TensorFlow hands ICU a C string, which ends at the first zero.
    return each(lambda text: change(text.partition(b"\0")[0].decode(errors="replace")).encode(), x)


@computes("StringLength")
def length(x: np.ndarray, *, characters: int) -> np.ndarray:
    return each((lambda text: len(text.translate(None, _CONTINUATION_BYTES))) if characters else len, x, np.int32)


@computes("Substring")
def substring(x: np.ndarray, starts: np.ndarray, lengths: np.ndarray, *, characters: int) -> np.ndarray:
    def part(text: bytes, start: int, count: int) -> bytes:
        units = _CHARACTER.findall(text) if characters else text
        # By characters, TensorFlow refuses a start at the very end.
        if not -len(units) <= start <= max(len(units) - characters, 0):
            raise InputError(f"the position {start} is out of range for {quoted(text)}")
        chosen = units[start:] if count < 0 and not characters else units[start:][: max(count, 0)]
        return chosen if isinstance(chosen, bytes) else b"".join(chosen)

    operands = np.broadcast_arrays(x, starts, lengths)
    return strings(map(part, *map(items, operands))).reshape(operands[0].shape)


@computes("NGrams")
def ngrams(
    tokens: np.ndarray, splits: np.ndarray, marks: np.ndarray, *widths: np.ndarray, pad_width: int, keep_short: int
) -> tuple[np.ndarray, np.ndarray]:
    separator, left, right = items(marks)

    def of_row(row: list[bytes]) -> Iterator[bytes]:
        for width in map(int, widths):
            padding = width - 1 if pad_width < 0 else min(pad_width, width - 1)
            padded = [left] * padding + row + [right] * padding
            yield from (separator.join(padded[at : at + width]) for at in range(len(padded) - width + 1))

    if not splits.size or not lengths_of(splits, tokens.size).any():
        return strings([]), np.zeros_like(splits)
    flat, rows = items(tokens), []
    for start, end in itertools.pairwise(items(splits)):
        rows.append(list(of_row(flat[start:end])))
        if keep_short and end > start and not rows[-1]:
            rows[-1] = [separator.join([left] * pad_width + flat[start:end] + [right] * pad_width)]
    return strings(itertools.chain.from_iterable(rows)), splits_of([len(row) for row in rows])
