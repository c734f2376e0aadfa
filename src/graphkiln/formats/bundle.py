"""Variables in a V2 checkpoint: `PREFIX.index` says where each lies in the `PREFIX.data-*` files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.table import Cursor, masked_crc, read_table
from graphkiln.formats.tensors import TfType, decode_full_shape
from graphkiln.signature import STRING


class Bundle:
    """Reads one variable at a time, so that optimiser state and other unused ones cost nothing."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.index_path = prefix.with_name(f"{prefix.name}.index")

    def read(self, key: str) -> np.ndarray:
        with _reading(self.index_path):
            if key.encode() not in self._index:
                raise ModelError(f"it has no variable {key!r}")
            entry = pb.BundleEntryProto.FromString(self._index[key.encode()])
            header = pb.BundleHeaderProto.FromString(self._index.get(b"", b""))
        if entry.slices or header.endianness != header.LITTLE:
            raise UnsupportedError(f"The variable {key!r} is partitioned or big-endian, which is not supported.")
        shard = self.prefix.with_name(f"{self.prefix.name}.data-{entry.shard_id:05}-of-{header.num_shards:05}")
        with _reading(shard):
            return _read_entry(shard, key, entry)

    @cached_property
    def _index(self) -> dict[bytes, bytes]:
        return read_table(self.index_path.read_bytes())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot read the model's variables from {path}: {error.strerror}.") from None
    except (ModelError, DecodeError) as error:
        raise ModelError(f"Cannot read the model's variables from {path}: {error}.") from None


def _read_entry(shard: Path, key: str, entry: Any) -> np.ndarray:
    dtype, shape = TfType.numbered(entry.dtype).numpy, decode_full_shape(entry.shape)
    if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > shard.stat().st_size:
        raise ModelError(f"it is cut short before the end of {key!r}")
    # Read, not mapped: an engine must not change or crash when the file is replaced under it.
    stored = np.fromfile(shard, np.uint8, entry.size, offset=entry.offset)
    stored.flags.writeable = False
    if dtype == STRING:
        values, checksum = _strings(stored.tobytes(), math.prod(shape))
    elif entry.size == math.prod(shape) * dtype.itemsize:
        values, checksum = stored.view(dtype), masked_crc(stored)
    else:
        raise ModelError(f"the size of {key!r} does not fit its shape")
    if checksum != entry.crc32c:
        raise ModelError(f"{key!r} fails its checksum")
    return values.reshape(shape)


def _strings(stored: bytes, count: int) -> tuple[np.ndarray, int]:
    """Strings are stored as their lengths, a checksum of those, and then their contents."""
    cursor = Cursor(stored)
    lengths = [cursor.varint() for _ in range(count)]
    rest = stored[cursor.position :]
    cursor.take(4)
    strings = np.array([cursor.take(length) for length in lengths], STRING)
    return strings, masked_crc(np.array(lengths, "<u4").tobytes() + rest)
