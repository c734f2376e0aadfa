"""TensorFlow's element types, shapes and tensors as NumPy's."""

import math
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.table import Cursor
from graphkiln.signature import STRING, Shape

MAX_ELEMENTS = 2**33
MAX_RANK = 32
MAX_CONSTANT_SIZE = 2**31
"""In bytes. TensorFlow writes no larger tensor into a graph."""
MAX_IMPLIED_SIZE = 2**28
"""In bytes, of the values that a constant leaves to be filled in after its own."""

_REFERENCE_OFFSET = 100
_TYPE_NAMES = {
    value.number: value.name.removeprefix("DT_").lower()
    for value in pb.pool.FindEnumTypeByName("tensorflow.DataType").values
}

# Each type's NumPy form, and the field of a TensorProto that lists its values.
_STORAGE: dict[str, tuple[Any, str]] = {
    "half": (np.float16, "half_val"),
    "bfloat16": (ml_dtypes.bfloat16, "half_val"),
    "float": (np.float32, "float_val"),
    "double": (np.float64, "double_val"),
    "complex64": (np.complex64, "scomplex_val"),
    "complex128": (np.complex128, "dcomplex_val"),
    "int64": (np.int64, "int64_val"),
    "uint32": (np.uint32, "uint32_val"),
    "uint64": (np.uint64, "uint64_val"),
    "bool": (np.bool_, "bool_val"),
    "string": (STRING, "string_val"),
    **{
        prefix + name: (name, "int_val")
        for name in ("int8", "uint8", "int16", "uint16", "int32")
        for prefix in ("", "q")
    },
}


@dataclass(frozen=True)
class TfType:
    """An element type by TensorFlow's name for it: `float`, `quint8`, `resource`."""

    name: str

    @classmethod
    def numbered(cls, number: int) -> Self:
        return cls(_TYPE_NAMES.get(number % _REFERENCE_OFFSET, f"number {number}"))

    @property
    def is_array(self) -> bool:
        return self.name in _STORAGE

    @property
    def numpy(self) -> np.dtype:
        if not self.is_array:
            raise UnsupportedError(f"tensors of type {self.name} are not supported")
        return np.dtype(_STORAGE[self.name][0])


def decode_shape(proto: Any) -> Shape | None:
    if len(proto.dim) > MAX_RANK:
        raise ModelError(f"a shape has more than {MAX_RANK} dimensions")
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def decode_full_shape(proto: Any) -> tuple[int, ...]:
    """The shape of a stored tensor, in which no size may be free."""
    shape = tuple(dim.size for dim in proto.dim)
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ModelError(f"a tensor has the impossible shape {list(shape[:MAX_RANK])}")
    return shape


def decode_tensor(proto: Any) -> np.ndarray:
    element = TfType.numbered(proto.dtype)
    dtype, shape = element.numpy, decode_full_shape(proto.tensor_shape)
    size = math.prod(shape)
    if size * dtype.itemsize > MAX_CONSTANT_SIZE:
        raise ModelError(f"a {element.name} tensor of shape {list(shape)} is over the limit of 2 GB")
    if content := proto.tensor_content:
        if dtype == STRING:  # all the lengths, and then all the contents
            cursor = Cursor(content)
            lengths = [cursor.varint() for _ in range(size)]
            return np.array([cursor.take(length) for length in lengths], STRING).reshape(shape)
        if len(content) != size * dtype.itemsize:
            raise ModelError(f"a {element.name} tensor of shape {list(shape)} holds {len(content)} bytes")
        return np.frombuffer(content, dtype).reshape(shape)

    values = listed_values(proto, element)[:size]
    if len(values) == size:
        return values.reshape(shape)
    if len(values) > 1:
        if (size - len(values)) * dtype.itemsize > MAX_IMPLIED_SIZE:
            raise ModelError(f"a {element.name} tensor of shape {list(shape)} holds {len(values)} values")
        # A short list is continued with its last value.
        return np.pad(values, (0, size - len(values)), mode="edge").reshape(shape)
    only = values[0] if len(values) else b"" if dtype == STRING else 0
    return np.broadcast_to(np.array(only, dtype), shape)


def encode_tensor(array: np.ndarray) -> Any:
    name = next(name for name, (dtype, _) in _STORAGE.items() if array.dtype == dtype)
    content = {"string_val": array.reshape(-1).tolist()} if name == "string" else {"tensor_content": array.tobytes()}
    shape = {"dim": [{"size": size} for size in array.shape]}
    return pb.TensorProto(dtype=f"DT_{name.upper()}", tensor_shape=shape, **content)


def listed_values(proto: Any, element: TfType) -> np.ndarray:
    dtype, field = element.numpy, _STORAGE[element.name][1]
    listed = getattr(proto, field)
    if dtype == STRING:
        return np.array(list(listed), STRING)
    if field == "half_val":
        return np.array(listed, np.int32).astype(np.uint16).view(dtype)
    if field == "int_val":
        return np.array(listed, np.int32).astype(dtype)
    if dtype.kind == "c":
        return np.array(listed[: len(listed) // 2 * 2], np.finfo(dtype).dtype).view(dtype)
    return np.array(listed, dtype)
