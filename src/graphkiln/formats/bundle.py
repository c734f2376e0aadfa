"""Variables in a V2 checkpoint: `PREFIX.index` says where each lies in the `PREFIX.data-*` files."""

import glob
import math
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.formats.pieces import assemble, reading, stored_box, wanted_box
from graphkiln.formats.schemas import tensorflow as pb
from graphkiln.formats.table import Cursor, masked_crc, read_table
from graphkiln.formats.tensors import TfType, decode_full_shape
from graphkiln.signature import STRING

SMALLEST_MAPPED = 2**28  # bytes
_CHUNK_SIZE = 2**22


class Bundle:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.index_path = prefix.with_name(f"{prefix.name}.index")

    @cached_property
    def files(self) -> list[Path]:
        patterns = (glob.escape(self.prefix.name) + ending for ending in (".index", ".data-?????-of-?????"))
        return [path for pattern in patterns for path in sorted(self.prefix.parent.glob(pattern))]

    def __contains__(self, key: str) -> bool:
        with reading(self.index_path):
            return key.encode() in self._index

    def shape_of(self, key: str) -> tuple[int, ...]:
        with reading(self.index_path):
            return decode_full_shape(self._entry(key, key.encode()).shape)

    def read(self, key: str, part: str = "") -> np.ndarray:
        with reading(self.index_path):
            entry = self._entry(key, key.encode())
            shape = decode_full_shape(entry.shape)
            entries = {stored_box(each, shape): self._entry(key, _piece_key(key, each)) for each in entry.slices}
            entries = entries or {tuple(map(range, shape)): entry}
            wanted = wanted_box(key, part, shape)
        return assemble(key, wanted, {box: partial(self._read_piece, key, each) for box, each in entries.items()})

    @cached_property
    def _index(self) -> dict[bytes, bytes]:
        return read_table(self.index_path.read_bytes())

    def _entry(self, key: str, stored_key: bytes) -> Any:
        if stored_key not in self._index:
            raise ModelError(f"it has no variable {key!r}")
        return pb.BundleEntryProto.FromString(self._index[stored_key])

    def _read_piece(self, key: str, entry: Any) -> np.ndarray:
        with reading(self.index_path):
            header = pb.BundleHeaderProto.FromString(self._index.get(b"", b""))
            if header.endianness != header.LITTLE:
                raise UnsupportedError("it was written on a big-endian machine")
        shard = self.prefix.with_name(f"{self.prefix.name}.data-{entry.shard_id:05}-of-{header.num_shards:05}")
        with reading(shard):
            return _read_entry(shard, key, entry)


def _piece_key(key: str, piece: Any) -> bytes:
    """A zero, the name, the rank, and each axis's start and length, in a code that sorts as they do."""
    extents = ((each.start, each.length if each.HasField("length") else -1) for each in piece.extent)
    numbers = b"".join(_sortable(number) for extent in extents for number in extent)
    rank = bytes([1, len(piece.extent)]) if piece.extent else b"\0"
    return b"\0" + key.encode() + b"\0\1" + rank + numbers


def _sortable(number: int) -> bytes:
    """Big-endian, with as many leading bits flipped as it has bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")


def _read_entry(shard: Path, key: str, entry: Any) -> np.ndarray:
    dtype, count = TfType.numbered(entry.dtype).numpy, math.prod(decode_full_shape(entry.shape))
    if min(entry.offset, entry.size) < 0 or entry.offset + entry.size > shard.stat().st_size:
        raise ModelError(f"it is cut short before the end of {key!r}")
    stored = _stored(shard, entry.offset, entry.size)
    if dtype == STRING:
        values, checksum = _strings(stored.tobytes(), count)
    elif stored.size == count * dtype.itemsize:
        values, checksum = stored.view(dtype), masked_crc(stored)
    else:
        raise ModelError(f"the size of {key!r} does not fit its shape")
    if checksum != entry.crc32c:
        raise ModelError(f"{key!r} fails its checksum")
    return values


def _stored(shard: Path, offset: int, size: int) -> np.ndarray:
    """A large variable is mapped from a private copy: an engine must not change or crash if its file is rewritten."""
    if size >= SMALLEST_MAPPED:
        # With no room for the copy, memory has to do.
        with suppress(OSError), shard.open("rb") as source, TemporaryFile() as copy:
            source.seek(offset)
            for done in range(0, size, _CHUNK_SIZE):
                copy.write(source.read(min(_CHUNK_SIZE, size - done)))
            copy.flush()
            return np.asarray(np.memmap(copy, np.uint8, "r"))
    stored = np.fromfile(shard, np.uint8, size, offset=offset)
    stored.flags.writeable = False
    return stored


def _strings(stored: bytes, count: int) -> tuple[np.ndarray, int]:
    """Strings are stored as their lengths, a checksum of those, and then their contents."""
    cursor = Cursor(stored)
    lengths = [cursor.varint() for _ in range(count)]
    rest = stored[cursor.position :]
    cursor.take(4)
    strings = np.array([cursor.take(length) for length in lengths], STRING)
    return strings, masked_crc(np.array(lengths, "<u4").tobytes() + rest)
