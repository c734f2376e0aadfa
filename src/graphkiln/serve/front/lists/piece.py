"""Reads a piece of a list, which has been given brackets to make it a list of its own."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import simdjson

PIECE_BYTES = 192 << 10

_SHORT_BYTES = 16 << 10
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))

Text = Sequence[bytes | memoryview]
"""That of a piece, in parts which are joined only where they are read."""


class Piece(NamedTuple):
    values: np.ndarray
    """Flat. They are int64 if all are written as integers that fit, and else float64."""
    punctuation: bytes
    """The brackets and commas, or nothing if the list holds no other list."""


def length_of(text: Text) -> int:
    return sum(map(len, text))


def read_piece(text: bytes) -> Piece | None:
    """None unless it is valid JSON, has a number, and has only numbers and lists."""
    try:
        values = _values(simdjson.Parser().parse(text), may_be_whole=b"." not in text)
    except (TypeError, ValueError, RuntimeError, AttributeError):  # The last is for text that is no list.
        return None
    if not len(values):
        return None
    return Piece(values, _punctuation(text) if text.find(b"[", 1) > 0 else b"")


def _values(parsed: Any, may_be_whole: bool) -> np.ndarray:
    if may_be_whole:
        with suppress(TypeError, ValueError):
            return np.frombuffer(parsed.as_buffer(of_type="i"), np.int64)
    return np.frombuffer(parsed.as_buffer(of_type="d"), np.float64)


def _punctuation(text: bytes) -> bytes:
    if len(text) < _SHORT_BYTES:
        return text.translate(None, _ALL_BUT_PUNCTUATION)
    # This takes half as long. Most of the text is digits, which are dropped four at a time.
    whole = np.frombuffer(text, np.uint8, len(text) - len(text) % 4)
    is_not_numeral = whole - ord("-") > ord("9") - ord("-")
    rest = whole.view(np.uint32).compress(is_not_numeral.view(np.uint32) != 0).view(np.uint8)
    marks = rest.compress((rest == ord(",")) | (rest == ord("[")) | (rest == ord("]")))
    return marks.tobytes() + _punctuation(text[len(whole) :])
