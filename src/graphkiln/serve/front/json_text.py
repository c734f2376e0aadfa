"""JSON as text: read without making a Python object of each number in a tensor, and written with every digit."""

import json
import math
import operator
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import orjson
import simdjson

from graphkiln.errors import InputError

MAX_DEPTH = 64

_LARGE_BYTES = 8 << 10
_PIECE_BYTES = 256 << 10
_MANY_NUMBERS = 128
_BYTES_PER_STEP = 200  # With more small values than one for this many bytes, a document is not mostly tensors.
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],\0"))
_TOO_DEEP = f"The request's JSON is nested more than {MAX_DEPTH} deep."


class Numbers:
    """A long list, or lists within lists, that begins with a number and is not ragged."""

    def __init__(self, parsed: Any, shape: tuple[int, ...]) -> None:
        self._parsed, self.shape = parsed, shape

    def read(self, dtype: np.dtype) -> np.ndarray | None:
        """The values as float64, int64 or uint64. It is None if one of them is not of that kind."""
        code = {"float64": "d", "int64": "i", "uint64": "u"}[dtype.name]
        try:
            return np.frombuffer(self._parsed.as_buffer(of_type=code), dtype).reshape(self.shape)
        except (TypeError, ValueError, RuntimeError):
            return None

    def as_list(self) -> list[Any]:
        return self._parsed.as_list()

    def punctuation(self) -> bytes:
        text = b""
        for size in reversed(self.shape):
            text = b"[%b%b]" % ((text + b",") * (size - 1), text)
        return text


def parse_object(text: memoryview, lazy_numbers: bool = False) -> dict[str, Any]:
    """With `lazy_numbers`, long lists of numbers come as `Numbers`."""
    document = _parse_tensors(text) if lazy_numbers and len(text) > _LARGE_BYTES else None
    if document is None:
        document = _parse_plainly(text)
    if not isinstance(document, dict):
        raise InputError("The request must be a JSON object.")
    return document


def _parse_plainly(text: memoryview) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass  # Both protocols allow NaN and Infinity, which only the standard library reads.
    try:
        return json.loads(bytes(text))
    except ValueError as error:
        raise InputError(f"The request is not valid JSON: {error}.") from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None


def _parse_tensors(text: memoryview) -> Any:
    """The document, or None if it needs the plain parser: for an unusual value, or for the words of an error."""
    found: list[Numbers] = []

    def set_aside(numbers: Numbers) -> orjson.Fragment:
        found.append(numbers)
        return orjson.Fragment(b"\0")  # which JSON never holds

    try:
        document = _convert(simdjson.Parser().parse(text), MAX_DEPTH, _Budget(len(text)))
        outline = orjson.dumps(document, default=set_aside)
    except (ValueError, RuntimeError, orjson.JSONEncodeError):
        return None
    # A shape is guessed from first elements. It is right if it gives the text's own brackets and commas.
    first, *after = outline.translate(None, _ALL_BUT_PUNCTUATION).split(b"\0")
    implied = b"".join([first, *(each.punctuation() + rest for each, rest in zip(found, after, strict=True))])
    if all(len(each.shape) == 1 for each in found) and implied.count(b"[") == _most_openings(text):
        return document  # A flat list can only be wrong by holding another.
    return document if implied == _punctuation(text) else None


def _most_openings(text: memoryview) -> int:
    """The opening brackets, and the escapes that might stand for one in a string."""
    return sum(int(np.count_nonzero((each == ord("[")) | (each == ord("\\")))) for each in _pieces(text))


def _punctuation(text: memoryview) -> bytes:
    """This takes half as long as `bytes.translate`. Most of a tensor's text is digits, which go four at a time."""

    def marked(piece: np.ndarray) -> np.ndarray:
        return (piece == ord(",")) | (piece == ord("[")) | (piece == ord("]"))

    end = len(text) - len(text) % 4
    words = [each.view("u4").compress(marked(each).view("u4") != 0) for each in _pieces(text[:end])]
    thinned = np.concatenate([*(each.view("u1") for each in words), np.frombuffer(text[end:], "u1")])
    return thinned.compress(marked(thinned)).tobytes()


def _pieces(text: memoryview) -> Iterator[np.ndarray]:
    """Each fits the processor's cache."""
    whole = np.frombuffer(text, np.uint8)
    return (whole[start : start + _PIECE_BYTES] for start in range(0, len(whole), _PIECE_BYTES))


class _Budget:
    """A text of some length holds only so many values, and is worth only so many steps in Python."""

    def __init__(self, text_length: int) -> None:
        self.values, self.steps = text_length, 1000 + text_length // _BYTES_PER_STEP

    def spend(self, values: int) -> None:
        self.values, self.steps = self.values - values, self.steps - 1
        if self.values < 0 or self.steps < 0:
            raise ValueError


def _convert(value: Any, depth: int, budget: _Budget) -> Any:
    budget.spend(0)
    if depth == 0:
        raise InputError(_TOO_DEEP)
    if isinstance(value, simdjson.Object):
        keys = list(value)
        # This parser gives a repeated key its first value, and others its last. It also looks a key up only to a NUL.
        if len(set(keys)) < len(keys) or "\0" in "".join(keys):
            raise ValueError
        return {key: _convert(value[key], depth - 1, budget) for key in keys}
    if not isinstance(value, simdjson.Array):
        return value
    shape: list[int] = []
    first: Any = value
    while isinstance(first, simdjson.Array) and len(first) and len(shape) < depth:
        shape.append(len(first))
        first = first[0]
    if type(first) not in (int, float):
        return [_convert(item, depth - 1, budget) for item in value]
    budget.spend(sum(accumulate(shape, operator.mul)))
    return Numbers(value, tuple(shape)) if math.prod(shape) >= _MANY_NUMBERS else value.as_list()


def dumps(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def json_numbers(array: np.ndarray) -> Any:
    """What `dumps` writes as an array's values, each in the fewest digits that give the same number back."""
    if array.dtype.kind not in "biu":
        array = array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)
        if not np.isfinite(array).all():  # orjson would write null.
            return orjson.Fragment(json.dumps(array.tolist(), separators=(",", ":")))
    if array.ndim:
        return np.require(array, requirements=["C", "A"])
    return array[()] if array.dtype.kind == "f" else array.item()  # orjson knows only some of NumPy's integer types.
