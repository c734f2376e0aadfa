"""KServe's names for element types, and its byte layout for tensors."""

import math
import struct
from contextlib import suppress

import ml_dtypes
import numpy as np

from graphkiln.errors import InputError
from graphkiln.signature import STRING

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": STRING,
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_STRING_LENGTH = struct.Struct("<I")


def config_type(dtype: np.dtype) -> str:
    """The type's name in a config.pbtxt."""
    return "TYPE_STRING" if dtype == STRING else f"TYPE_{DATATYPES[dtype]}"


def pack(array: np.ndarray) -> memoryview:
    if array.dtype == STRING:
        items = array.ravel().tolist()
        parts = items * 2
        parts[::2], parts[1::2] = map(_STRING_LENGTH.pack, map(len, items)), items
        return memoryview(b"".join(parts))
    return array.ravel().view(np.uint8).data


def unpack(name: str, data: memoryview, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    """The elements of an input, flat. Numbers are not copied."""
    count = math.prod(shape)
    if dtype == STRING:
        return _unpack_strings(name, data, count)
    if len(data) != count * dtype.itemsize:
        needed = f"{DATATYPES[dtype]} {shape} takes {count * dtype.itemsize}"
        raise InputError(f"Input {name!r} has {len(data)} bytes, but {needed}.")
    # Kernels assume that a bool's byte is 0 or 1.
    return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)


def _unpack_strings(name: str, data: memoryview, count: int) -> np.ndarray:
    strings: list[bytes] = []
    text, length_at, end = bytes(data), _STRING_LENGTH.unpack_from, 0
    with suppress(struct.error):  # The bytes have run out.
        for _ in range(count):
            start = end + _STRING_LENGTH.size
            end = start + length_at(text, end)[0]
            strings.append(text[start:end])
    if len(strings) != count or end != len(data):
        raise InputError(f"The {len(data)} bytes of input {name!r} are not {count} strings, each after its length.")
    return np.array(strings, STRING)
