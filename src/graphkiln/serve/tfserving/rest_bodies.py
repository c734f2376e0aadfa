"""The JSON of REST requests and replies: tensors by row or by column, and examples."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.files.models_config import serving
from graphkiln.serve.front.json_data import member, shown, text_bytes, to_array
from graphkiln.serve.front.json_text import json_numbers
from graphkiln.serve.front.lists.numbers import Numbers
from graphkiln.serve.tfserving.tensors import with_context
from graphkiln.signature import STRING, TensorSpec, shape_text

_FEATURE_KINDS = {float: "float_list", int: "int64_list", bool: "int64_list", str: "bytes_list", dict: "bytes_list"}
_URL_SAFE_TO_STANDARD = str.maketrans("-_", "+/", "\r\n\t =")


def decode_predict(document: dict[str, Any], specs: Mapping[str, TensorSpec]) -> tuple[Arrays, bool]:
    """The inputs, and whether they came by row."""
    by_row = "instances" in document
    if by_row == ("inputs" in document):
        raise InputError("The request must have exactly one of 'instances' and 'inputs'.")
    columns = _from_rows(document["instances"], specs) if by_row else _from_columns(document["inputs"], specs)
    return {name: to_array(name, columns[name], spec.dtype, _bytes) for name, spec in specs.items()}, by_row


def _is_named(value: Any) -> bool:
    return type(value) is dict and value.keys() != {"b64"}


def _from_rows(rows: Any, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    if type(rows) not in (list, Numbers) or not rows:
        raise InputError("'instances' must be a list with at least one row.")
    if type(rows) is Numbers or not _is_named(rows[0]):
        return _only_input(rows, specs, "each instance")
    for index, row in enumerate(rows):
        if type(row) is not dict or row.keys() != specs.keys():
            found = f"has the keys {listing(row)}" if type(row) is dict else f"is {shown(row)}"
            raise InputError(f"Instance {index} {found}, but the model takes {listing(specs)}.")
    return {name: [row[name] for row in rows] for name in specs}


def _from_columns(columns: Any, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    if not _is_named(columns):
        return _only_input(columns, specs, "'inputs'")
    if missing := [name for name in specs if name not in columns]:
        raise InputError(f"Missing input {listing(missing)}. The request has {listing(columns)}.")
    return columns


def _only_input(data: Any, specs: Mapping[str, TensorSpec], owner: str) -> dict[str, Any]:
    if len(specs) != 1:
        raise InputError(f"The model takes {listing(specs)}, so {owner} must be an object with those keys.")
    return dict.fromkeys(specs, data)


def _bytes(value: Any) -> bytes:
    if type(value) is not dict or _is_named(value):
        return text_bytes(value)
    text = str.translate(value["b64"], _URL_SAFE_TO_STANDARD)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InputError(f"{shown(value)} is not valid base64.") from None


def encode_predict(outputs: Arrays, by_row: bool) -> dict[str, Any]:
    if by_row and (
        len({array.shape[:1] for array in outputs.values()}) > 1 or not all(a.ndim for a in outputs.values())
    ):
        shapes = ", ".join(f"{name!r} is {shape_text(array.shape)}" for name, array in outputs.items())
        raise InputError(f"The outputs do not form rows: {shapes}. Send 'inputs' in place of 'instances'.")
    key = "predictions" if by_row else "outputs"
    if len(outputs) == 1:
        return {key: json_values(*next(iter(outputs.items())))}
    if not by_row:
        return {key: {name: json_values(name, array) for name, array in outputs.items()}}
    rows = zip(*(_json_rows(name, array) for name, array in outputs.items()), strict=True)
    return {key: [dict(zip(outputs, row, strict=True)) for row in rows]}


def _json_rows(name: str, array: np.ndarray) -> list[Any]:
    whole = json_values(name, array)
    if isinstance(whole, np.ndarray):
        return list(whole) if whole.dtype.kind == "f" else whole.tolist()  # A float32 keeps its few digits.
    return whole if isinstance(whole, list) else [json_numbers(array[row, ...]) for row in range(len(array))]


def json_values(name: str, array: np.ndarray) -> Any:
    if array.dtype != STRING:
        return json_numbers(array)
    is_binary = name.endswith("_bytes")
    elements = np.empty(array.size, object)
    elements[:] = [_json_string(item, is_binary) for item in array.ravel().tolist()]
    return elements.reshape(array.shape).tolist()


def _json_string(item: bytes, is_binary: bool) -> Any:
    try:
        if not is_binary:
            return item.decode()
    except UnicodeDecodeError:
        pass  # JSON cannot hold it as it is.
    return {"b64": base64.b64encode(item).decode()}


def decode_examples(document: dict[str, Any], limit: int) -> list[bytes]:
    examples = [_example(features) for features in member(document, "examples", list, "the request")]
    return with_context(examples, _example(document["context"]) if "context" in document else b"", limit)


def _example(features: Any) -> bytes:
    if type(features) is not dict:
        raise InputError(f"An example must be an object of features, not {shown(features)}.")
    example = serving.Example()
    for name, given in features.items():
        values = given if type(given) is list else [given]
        kinds = {_FEATURE_KINDS.get(type(value), "") for value in values}
        if len(kinds) > 1 or "" in kinds:
            raise InputError(f"Feature {name!r} must be all decimals, all integers or all strings: {shown(given)}.")
        try:
            feature = example.features.feature[name]
            for kind in kinds:
                convert: Any = {"bytes_list": _bytes, "int64_list": int, "float_list": float}[kind]
                getattr(feature, kind).value.extend(map(convert, values))
        except (TypeError, ValueError):
            raise InputError(f"Feature {name!r} holds a value that an example cannot: {shown(given)}.") from None
    return example.SerializeToString()
