"""Turns the body of an HTTP inference request into arrays, and arrays into the body of its reply."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from aiohttp import hdrs

from graphkiln.errors import InputError, listing
from graphkiln.serve.core.catalog import Servable
from graphkiln.serve.core.interface import Interface
from graphkiln.serve.datatypes import DATATYPES, pack, unpack
from graphkiln.serve.front.body import JSON_LENGTH
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.json_data import member, to_array
from graphkiln.serve.front.json_text import dumps, json_numbers, parse_object
from graphkiln.serve.front.lists.numbers import Numbers
from graphkiln.serve.front.reply import JSON_TYPE, Reply
from graphkiln.serve.kserve.inference import Answer, Parameters, check_input, shaped
from graphkiln.serve.kserve.shared_memory import place_of
from graphkiln.signature import STRING


class _Input(NamedTuple):
    name: str
    dtype: np.dtype
    shape: list[int]
    source: np.ndarray | int | Parameters
    """Its values, or the number of its bytes after the JSON, or the parameters that name its shared memory."""


class Head(NamedTuple):
    """What the JSON of a request says. It is many times smaller than the parsed JSON, and is never changed."""

    inputs: Sequence[_Input]
    wanted: Sequence[tuple[str, Parameters]]
    parameters: Parameters
    identifier: str
    all_binary: bool


RAW_HEAD = Head((), (), {}, "", all_binary=True)


def decode_head(text: memoryview, lists: Sequence[Numbers] = ()) -> Head:
    document, owner = parse_object(text, lists), "the request"
    inputs: dict[str, _Input] = {}
    for entry in member(document, "inputs", list, owner):
        decoded = _decode_input(entry, inputs)
        inputs[decoded.name] = decoded
    wanted = [_identify(entry, "output")[::2] for entry in member(document, "outputs", list, owner, ())]
    parameters = member(document, "parameters", dict, owner, {})
    all_binary = member(parameters, "binary_data_output", bool, "the request's parameters", False)
    return Head(list(inputs.values()), wanted, parameters, member(document, "id", str, owner, ""), all_binary)


def _decode_input(entry: Any, seen: Container[str]) -> _Input:
    name, owner, parameters = _identify(entry, "input")
    shape = member(entry, "shape", list, owner)
    dtype = check_input(name, member(entry, "datatype", str, owner), shape, seen)
    size = member(parameters, "binary_data_size", int, owner, None)
    is_shared = "shared_memory_region" in parameters
    if (size is not None) + is_shared + bool(entry.get("data")) > 1:
        raise InputError(f"Input {name!r} must have only one of 'data', 'binary_data_size' and shared memory.")
    if is_shared or size is not None:
        return _Input(name, dtype, shape, parameters if is_shared else size)
    return _Input(name, dtype, shape, to_array(name, member(entry, "data", object, owner), dtype))


def read_inputs(frontend: Frontend, head: Head, binary: memoryview) -> dict[str, np.ndarray]:
    inputs = {}
    for name, dtype, shape, source in head.inputs:
        if isinstance(source, int):
            if not 0 <= source <= len(binary):
                left = f"{len(binary)} bytes are left"
                raise InputError(f"Input {name!r} has a binary_data_size of {source}, but {left}.")
            values, binary = unpack(name, binary[:source], dtype, shape), binary[source:]
        elif isinstance(source, np.ndarray):
            values = source
        else:
            place = place_of(frontend, source, f"input {name!r}")
            assert place
            values = unpack(name, place.read(), dtype, shape)
        inputs[name] = shaped(name, values, shape)
    if binary:
        raise InputError(f"The body ends in {len(binary)} bytes that no input's binary_data_size accounts for.")
    return inputs


def _identify(entry: Any, role: str) -> tuple[str, str, Parameters]:
    """A listed tensor's name, the way that messages refer to it, and its parameters."""
    name = member(entry, "name", str, f"an {role}")
    owner = f"{role} {name!r}"
    return name, owner, member(entry, "parameters", dict, owner, {})


def decode_raw_input(body: memoryview, interface: Interface) -> dict[str, np.ndarray]:
    """A body with no JSON is one row of the only input. Its length settles a free dimension."""
    specs = interface.signature.inputs
    refusal = f"With an {JSON_LENGTH} of 0, the model must have one input"
    if len(specs) != 1:
        raise InputError(f"{refusal}, but it has {listing(specs)}.")
    [(name, spec)] = specs.items()
    dims = (spec.shape or (None,))[interface.batched :]
    if dims.count(None) > 1:
        raise InputError(f"{refusal} with at most one free dimension, but {name!r} is {spec}.")
    fixed = math.prod(filter(None, dims))
    free = 1 if spec.dtype == STRING else len(body) // (fixed * spec.dtype.itemsize)
    shape = [1] * interface.batched + [free if size is None else size for size in dims]
    if spec.dtype != STRING:
        return {name: unpack(name, body, spec.dtype, shape).reshape(shape)}
    if fixed != 1:
        raise InputError(f"{refusal} of one string, but {name!r} is {spec}.")
    return {name: np.array([bytes(body)], STRING).reshape(shape)}


def encode_reply(servable: Servable, head: Head, answers: Sequence[Answer]) -> Reply:
    fields = {"model_name": servable.name, "model_version": str(servable.version)}
    if head.identifier:
        fields["id"] = head.identifier
    content, json_length = encode_tensors(fields, "outputs", answers, head.all_binary)
    if json_length is None:
        return Reply(content, JSON_TYPE)
    return Reply(content, {hdrs.CONTENT_TYPE: "application/octet-stream", JSON_LENGTH: str(json_length)})


def is_binary(tensor: Answer, all_binary: bool) -> bool:
    return member(tensor.parameters, "binary_data", bool, "an output", all_binary)


def encode_tensors(
    fields: Mapping[str, Any], key: str, tensors: Sequence[Answer], all_binary: bool
) -> tuple[bytes, int | None]:
    """A body with `fields`, and `tensors` listed under `key`. If bytes follow the JSON, also the JSON's length."""
    entries, blocks = [], []
    for tensor in tensors:
        name, array, _, place = tensor
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        entries.append(entry)
        if place:
            continue
        if is_binary(tensor, all_binary):
            blocks.append(pack(array))
            entry["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            entry["data"] = _texts(name, array) if array.dtype == STRING else json_numbers(array.ravel())
    text = dumps({**fields, key: entries})
    return (b"".join([text, *blocks]), len(text)) if blocks else (text, None)


def _texts(name: str, array: np.ndarray) -> list[str]:
    try:
        return [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        raise InputError(f"Output {name!r} is not UTF-8 text. Ask for it with the parameter binary_data.") from None
