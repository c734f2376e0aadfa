"""Strings as numbers, for ONNX Runtime, which would copy them at every node and garble any that is not UTF-8.

ONNX nodes only move strings about or compare them for equality. Numbers that stand for them serve for both.
"""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Self

import numpy as np
import onnx
from google.protobuf.message import Message

from graphkiln.signature import STRING

_NUMBER = onnx.TensorProto.INT64
_MOST_COPIED = 256  # of the model's own strings, at each call


class Numbering:
    """Equal strings get equal numbers. The empty string is 0, so it is what ONNX pads with."""

    def __init__(self) -> None:
        self._shared: dict[Hashable, int] = {b"": 0}
        self._shared_strings = np.array([b""], STRING)
        self._own: dict[Hashable, int] = {}

    def extension(self) -> Self:
        """A numbering that starts from this one and leaves it as it is. Each call of a model has its own."""
        other = object.__new__(type(self))
        other._shared, other._shared_strings, other._own = self._shared, self._shared_strings, {}
        return other

    def numbers(self, strings: np.ndarray) -> np.ndarray:
        shared, own = self._shared, self._own
        found = [
            shared[each] if each in shared else own.setdefault(each, len(shared) + len(own))
            for each in strings.reshape(-1).tolist()
        ]
        return np.array(found, np.int64).reshape(strings.shape)

    def strings(self, numbers: np.ndarray) -> np.ndarray:
        if len(self._shared) <= _MOST_COPIED:
            every = np.fromiter(itertools.chain(self._shared, self._own), STRING)
            return every[numbers.reshape(-1)].reshape(numbers.shape)
        flat = numbers.reshape(-1) - len(self._shared)
        is_own = flat >= 0
        strings = np.empty(flat.shape, STRING)
        strings[is_own] = np.fromiter(self._own, STRING)[flat[is_own]]
        strings[~is_own] = self._shared_strings[flat[~is_own]]
        return strings.reshape(numbers.shape)

    def convert(self, graph: onnx.GraphProto) -> None:
        """Put numbers in place of all strings in `graph` and the graphs within it."""
        for part in _parts(graph):
            if isinstance(part, onnx.TensorProto) and part.data_type == onnx.TensorProto.STRING:
                part.raw_data = self.numbers(np.fromiter(part.string_data, STRING)).tobytes()
                part.data_type = _NUMBER
                part.ClearField("string_data")
            elif isinstance(part, onnx.TypeProto.Tensor) and part.elem_type == onnx.TensorProto.STRING:
                part.elem_type = _NUMBER
            elif isinstance(part, onnx.AttributeProto) and part.name in ("dtype", "to"):
                part.i = _NUMBER if part.i == onnx.TensorProto.STRING else part.i
        self._shared, self._own = self._shared | self._own, {}
        self._shared_strings = np.fromiter(self._shared, STRING)


def _parts(message: Message) -> Iterator[Any]:
    yield message
    if not isinstance(message, onnx.TensorProto | onnx.TypeProto.Tensor):
        for field, content in message.ListFields():
            if field.message_type:
                for each in [content] if isinstance(content, Message) else content:
                    yield from _parts(each)
