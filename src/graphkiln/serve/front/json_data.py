"""Checked reading of parsed JSON: the fields of a document, and tensors written as lists."""

import json
import reprlib
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.serve.errors import printable
from graphkiln.serve.front.json_text import MAX_DEPTH
from graphkiln.serve.front.lists.numbers import Numbers
from graphkiln.signature import STRING, type_name

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}
_ELEMENT_KINDS: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}
_REQUIRED: Any = object()


def member(parent: Any, key: str, kind: type, owner: str, default: Any = _REQUIRED) -> Any:
    """`parent[key]`, which must be of the given kind. `owner` is how a message refers to `parent`."""
    if type(parent) is not dict:
        raise InputError(f"Expected an object as {owner}, not {shown(parent)}.")
    if (value := parent.get(key)) is None:
        if default is _REQUIRED:
            raise InputError(f"{key!r} is missing from {owner}.")
        return default
    if kind is not object and type(value) is not kind:
        if kind is list and type(value) is Numbers:
            return value.as_list()
        raise InputError(f"In {owner}, {key!r} must be {_KINDS[kind]}, not {shown(value)}.")
    return printable(value) if kind is str and not value.isascii() else value


def text_bytes(value: Any) -> bytes:
    """A string element of a tensor. It raises TypeError for anything else."""
    return str.encode(value)


def to_array(name: str, data: Any, dtype: np.dtype, to_bytes: Callable[[Any], bytes] = text_bytes) -> np.ndarray:
    """An input in the shape of its lists. NumPy alone would take null, true and "1" for numbers."""
    shape: list[int] = []
    level = [data]
    while (kinds := set(map(type, level))) and kinds <= {list, Numbers}:
        if Numbers in kinds:
            if (wide := _read_numbers(level, dtype)) is not None:
                return _narrow(name, wide.reshape(*shape, *level[0].values.shape), dtype)
            level = [item.as_list() if type(item) is Numbers else item for item in level]
        if len(set(map(len, level))) > 1:
            raise InputError(f"The data of input {name!r} is ragged: its lists differ in length.")
        if len(shape) == MAX_DEPTH:
            raise InputError(f"The data of input {name!r} is nested more than {MAX_DEPTH} deep.")
        shape.append(len(level[0]))
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    if dtype == STRING:
        return np.array([_string(name, item, to_bytes) for item in level], STRING).reshape(shape)
    allowed = _ELEMENT_KINDS.get(dtype.kind, {int, float})
    if not kinds <= allowed:
        raise _stray(name, next(item for item in level if type(item) not in allowed), dtype)
    try:
        wide = np.array(level, dtype if dtype.kind in "biu" else np.float64)
    except OverflowError:
        raise _out_of_range(name, dtype) from None
    return _narrow(name, wide.reshape(shape), dtype)


def _read_numbers(level: list[Any], dtype: np.dtype) -> np.ndarray | None:
    if not all(type(item) is Numbers and item.values.shape == level[0].values.shape for item in level):
        return None
    wide = level[0].values if len(level) == 1 else np.stack([item.values for item in level])
    if dtype.kind in "iu":
        return wide if wide.dtype.kind == "i" else None
    return None if dtype.kind in "bO" else wide.astype(np.float64, copy=False)


def _narrow(name: str, wide: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if wide.dtype == dtype:
        return wide
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    changed = narrow != wide if dtype.kind in "iu" else np.isfinite(wide[np.isinf(narrow)])
    if changed.any():
        raise _out_of_range(name, dtype)
    return narrow


def _string(name: str, item: Any, to_bytes: Callable[[Any], bytes]) -> bytes:
    try:
        return to_bytes(item)
    except (TypeError, UnicodeEncodeError):
        raise _stray(name, item, STRING) from None


def _stray(name: str, item: Any, dtype: np.dtype) -> InputError:
    return InputError(f"The data of input {name!r} holds {shown(item)}, which is not of type {type_name(dtype)}.")


def _out_of_range(name: str, dtype: np.dtype) -> InputError:
    return InputError(f"The data of input {name!r} holds a value out of range for {type_name(dtype)}.")


def shown(value: Any) -> str:
    if isinstance(value, Numbers):
        return "a list"
    return json.dumps(value) if value is None or isinstance(value, bool) else reprlib.repr(value)
