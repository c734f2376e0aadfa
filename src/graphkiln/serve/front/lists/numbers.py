"""Finds long lists of numbers in a text, and reads those that are valid and not ragged.

Where a list lies, and where it can be cut, are guesses. Each piece is parsed, and the caller parses what is left, so a
wrong guess only leaves the list to the plain parser.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from graphkiln.serve.front.lists.piece import PIECE_BYTES
from graphkiln.serve.front.lists.reader import read_pieces

_LONG_BYTES = 2 << 10
_MAX_RANK = 32
_OPENING = re.compile(rb"[\[\s]*")
_CUT = re.compile(rb"\d[\]\s]*,")


class Numbers:
    def __init__(self, values: np.ndarray, text: bytes, start: int, end: int) -> None:
        self.values = values
        """In the shape of the lists. They are int64 if all are written as integers that fit, and else float64."""
        self._text, self.start, self.end = text, start, end

    def as_list(self) -> list[Any]:
        return json.loads(self._text[self.start : self.end])


class _Cut(NamedTuple):
    at: int
    """The place of a comma, or of the edge of the whole list."""
    depth: int
    """How many lists are open there."""


def long_lists(text: bytes) -> Iterator[Numbers]:
    """Each lies between two quotes that are far apart. Those that are close are skipped many at a time."""
    at = 0
    while at < len(text):
        stop = _next(text, b'"', at, len(text))
        if stop - at >= _LONG_BYTES // 2 and (start := text.find(b"[", text.rfind(b'"', 0, at) + 1, stop)) >= 0:
            end = text.rfind(b"]", start, _next(text, b"}", start, stop)) + 1
            if end - start >= _LONG_BYTES and (values := _read(text, start, end)) is not None:
                yield Numbers(values, text, start, end)
        at = stop + _LONG_BYTES // 2


def _next(text: bytes, mark: bytes, start: int, stop: int) -> int:
    return found if (found := text.find(mark, start, stop)) >= 0 else stop


def _read(text: bytes, start: int, end: int) -> np.ndarray | None:
    opening = _OPENING.match(text, start)
    assert opening
    rank, cuts = opening[0].count(b"["), [_Cut(start - 1, 0)]
    while comma := _CUT.search(text, cuts[-1].at + PIECE_BYTES, end):
        cuts.append(_Cut(comma.end() - 1, rank - comma[0].count(b"]")))
    if rank > _MAX_RANK or any(cut.depth < 1 for cut in cuts[1:]):
        return None
    spans, whole = list(pairwise([*cuts, _Cut(end, 0)])), memoryview(text)
    texts = (b"".join([b"[" * first.depth, whole[first.at + 1 : last.at], b"]" * last.depth]) for first, last in spans)
    parts, marks = [], []
    for (first, last), piece in zip(spans, read_pieces(texts), strict=True):
        if piece is None:
            return None
        parts.append(piece.values)
        marks.append(piece.punctuation[first.depth : len(piece.punctuation) - last.depth])
    values = np.concatenate(parts)
    if rank == 1:
        return None if any(marks) else values
    shape = _regular_shape(b",".join(marks), rank)
    return values.reshape(shape) if shape and math.prod(shape) == len(values) else None  # `[]` looks like `[1]`.


def _regular_shape(punctuation: bytes, rank: int) -> list[int] | None:
    """The shape that the first elements suggest, if it gives these very brackets and commas."""
    shape: list[int] = []
    element = b""
    for opened in range(rank, 0, -1):
        after_each = punctuation[opened + len(element) :: len(element) + 1]
        shape.insert(0, max(after_each.find(b"]") + 1, 1))
        element = b"[%b%b]" % ((element + b",") * (shape[0] - 1), element)
    return shape if element == punctuation else None
