"""JSON as text: read without making a Python object of each number in a tensor, and written with every digit."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from graphkiln.errors import InputError
from graphkiln.serve.front.lists.numbers import Numbers

MAX_DEPTH = 64

_STAND_IN = "Infinity"


def parse_object(text: memoryview, lists: Sequence[Numbers] = ()) -> dict[str, Any]:
    """`lists` are those that `long_lists` has read from this text. They take their places in the document."""
    document = _parse_around(lists, text) if lists else None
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
        raise InputError(f"The request's JSON is nested more than {MAX_DEPTH} deep.") from None


def _parse_around(lists: Sequence[Numbers], text: memoryview) -> Any:
    """The document, or None if it needs the plain parser: for an unusual value, or for the words of an error."""
    between = zip([0, *(each.end for each in lists)], [*(each.start for each in lists), len(text)], strict=True)
    outline = _STAND_IN.encode().join(text[start:end] for start, end in between)
    if outline.count(_STAND_IN.encode()) > len(lists):
        return None
    # The standard library asks what each such word stands for, in order. It does not ask about one within a string.
    waiting = list(reversed(lists))

    def constant(word: str) -> Any:
        return waiting.pop() if word == _STAND_IN else float(word)

    try:
        document = json.loads(outline.decode(), parse_constant=constant)
    except (ValueError, RecursionError):
        return None
    return None if waiting else document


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
