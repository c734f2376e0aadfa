"""The JSON bodies of requests to Triton or TensorFlow Serving."""

import base64
import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.samples.stream import Placed
from graphkiln.signature import TensorSpec

REQUEST_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_requests(path: Path, specs: Mapping[str, TensorSpec]) -> Iterator[dict[str, Any]]:
    """One body, a list of them, or in a `.jsonl` file, one to a line."""
    by_line = path.suffix.lower() != ".json"
    with path.open("rb") as stream:
        for number, text in enumerate(stream if by_line else [stream.read()], 1):
            place = f"line {number} of {path}" if by_line else path
            try:
                document = json.loads(text, object_hook=_with_bytes) if text.removeprefix(BOM_UTF8).strip() else []
            except (ValueError, RecursionError) as error:
                raise InputError(f"Cannot read {place} as JSON: {error}.") from None
            for body in document if isinstance(document, list) else [document]:
                try:
                    call = _inputs(body, specs)
                except (KeyError, TypeError, ValueError, IndexError):
                    raise InputError(
                        f'Cannot read {place} as a request for {listing(specs)}. It needs Triton\'s "inputs", each '
                        "with a name, a shape of integers and data to fill it, or TensorFlow Serving's "
                        '"instances" or "inputs".'
                    ) from None
                if b"null" in text and (empty := [name for name, value in call.items() if _has_null(value)]):
                    raise InputError(f"In {place}, {listing(empty)} has a null in place of a value.")
                yield Placed(call, place)


def _has_null(value: Any) -> bool:
    return any(map(_has_null, value)) if isinstance(value, list) else value is None


def _with_bytes(members: dict[str, Any]) -> Any:
    is_binary = list(members) == ["b64"] and isinstance(members["b64"], str)
    return base64.b64decode(members["b64"]) if is_binary else members


def _inputs(body: Any, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    by_row = "instances" in body
    data = body["instances" if by_row else "inputs"]
    if isinstance(data, dict):
        return data
    if isinstance(data, list) and isinstance(data[0], dict):
        if by_row:
            return {name: [row[name] for row in data] for name in data[0]}
        return {each["name"]: np.array(each["data"], object).reshape(each["shape"]).tolist() for each in data}
    [name] = specs
    return {name: data}
