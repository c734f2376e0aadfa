"""Strings to code points and back."""

import itertools
from collections.abc import Iterator

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import check_rank, each, items, lengths_of, quoted, splits_of, strings

_LAST_CONTROL = 0x1F
_LONGEST_CHARACTER = 4  # bytes
_WINDOW = 256  # bytes decoded at once after a fault, so that a text full of faults still takes linear time


@computes("UnicodeDecode")
def decode(x: np.ndarray, **options: object) -> tuple[np.ndarray, ...]:
    """The row splits, the code points, and the byte at which each starts."""
    rows = [list(_characters(text, **options)) for text in items(x)]  # type: ignore[arg-type]
    found = np.array(list(itertools.chain.from_iterable(rows)), np.int64).reshape(-1, 2)
    return splits_of([len(row) for row in rows]), found[:, 0], found[:, 1]


@computes("UnicodeTranscode")
def transcode(x: np.ndarray, *, target: str, **options: object) -> np.ndarray:
    return each(lambda text: "".join(chr(code) for code, _ in _characters(text, **options)).encode(target), x)  # type: ignore[arg-type]


@computes("UnicodeEncode")
def encode(codes: np.ndarray, splits: np.ndarray, *, target: str, errors: str, replacement: int) -> np.ndarray:
    check_rank(codes, 1, "input")
    lengths_of(splits, len(codes))
    invalid = (codes < 0) | (codes > 0x10FFFF) | (codes >> 11 == 0xD800 >> 11)
    if errors == "strict" and invalid.any():
        raise InputError(f"{codes[invalid][0]} is not a valid code point")
    if errors == "ignore":
        codes, splits = codes[~invalid], splits_of(~invalid)[splits]
    else:
        codes = np.where(invalid, replacement, codes)
    text = codes.astype("<u4").tobytes().decode("utf-32-le")
    return strings(text[start:end].encode(target) for start, end in itertools.pairwise(items(splits)))


def _characters(text: bytes, *, source: str, errors: str, replacement: int, controls: int) -> Iterator[tuple[int, int]]:
    """Each code point with its first byte. With `controls`, control characters count as faults."""
    for code, start in _read(text, source):
        if code is not None and not (controls and code <= _LAST_CONTROL):
            yield code, start
        elif errors == "strict":
            raise InputError(f"{quoted(text)} is not valid {source} at byte {start}")
        elif errors == "replace":
            yield replacement, start


def _read(text: bytes, encoding: str) -> Iterator[tuple[int | None, int]]:
    """None stands for bytes that are no character."""
    at = 0
    while at < len(text):
        window, faulty = text[at : at + _WINDOW], 0
        try:
            sound = window.decode(encoding)
        except UnicodeDecodeError as fault:
            sound = window[: fault.start].decode(encoding)
            cut_by_window = fault.start > _WINDOW - _LONGEST_CHARACTER
            faulty = 0 if cut_by_window else fault.end - fault.start
        for character in sound:
            yield ord(character), at
            at += len(character.encode(encoding))
        if faulty:
            yield None, at
            at += faulty
