"""Finds long lists of numbers in a text, and reads those that are valid and not ragged.

Where a list lies, and where it can be cut, are guesses. Each piece is parsed, and the caller parses what is left, so a
wrong guess only leaves the list to the plain parser.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from graphkiln.serve.front.lists.piece import PIECE_BYTES
from graphkiln.serve.front.lists.reader import Reader

_LONG_BYTES = 2 << 10
_WINDOW_BYTES = 64 << 10  # A memoryview has no `find`, and a copy of this size stays in the processor's cache.
_MAX_RANK = 32
_STOPS = b'"}'  # One of them follows each value of an object.
_OPENING = re.compile(rb"\s*:\s*(\[[\[\s]*)")
_CUT = re.compile(rb"\d[\]\s]*,")


@dataclass(frozen=True, eq=False)
class Numbers:
    values: np.ndarray
    """In the shape of the lists. They are int64 if all are written as integers that fit, and else float64."""
    document: memoryview
    start: int
    end: int

    def as_list(self) -> list[Any]:
        return json.loads(bytes(self.document[self.start : self.end]))


class _Cut(NamedTuple):
    at: int
    """The place of a comma, or the one just outside the whole list."""
    depth: int
    """How many lists are open there."""


async def long_lists(text: memoryview, reader: Reader) -> list[Numbers]:
    """Those that are values of objects, in order."""
    found = []
    for start, stop in _long_stretches(text):
        if opening := _OPENING.match(text, start, stop):
            start, end = opening.start(1), stop - _LONG_BYTES + bytes(text[stop - _LONG_BYTES : stop]).rfind(b"]") + 1
            if (values := await _read(text[start:end], opening[1].count(b"["), reader)) is not None:
                found.append(Numbers(values, text, start, end))
    return found


def _long_stretches(text: memoryview) -> Iterator[tuple[int, int]]:
    """From one stop to the next. Stops that are close together are passed many at a time."""
    start = 0
    while start + _LONG_BYTES <= len(text):
        if passed := max(map(bytes(text[start : start + _LONG_BYTES]).rfind, _STOPS)) + 1:
            start += passed
        else:
            yield start, (start := _next_stop(text, start + _LONG_BYTES))


def _next_stop(text: memoryview, start: int) -> int:
    for at in range(start, len(text), _WINDOW_BYTES):
        if found := [place for place in map(bytes(text[at : at + _WINDOW_BYTES]).find, _STOPS) if place >= 0]:
            return at + min(found)
    return len(text)


async def _read(text: memoryview, rank: int, reader: Reader) -> np.ndarray | None:
    cuts = [_Cut(-1, 0)]
    while comma := _CUT.search(text, cuts[-1].at + PIECE_BYTES):
        cuts.append(_Cut(comma.end() - 1, rank - comma[0].count(b"]")))
    if rank > _MAX_RANK or any(cut.depth < 1 for cut in cuts[1:]):
        return None
    spans = list(pairwise([*cuts, _Cut(len(text), 0)]))
    texts = [(b"[" * first.depth, text[first.at + 1 : last.at], b"]" * last.depth) for first, last in spans]
    parts, marks = [], []
    for (first, last), piece in zip(spans, await reader.read(texts), strict=True):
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
