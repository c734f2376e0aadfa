"""The sorted key-value table, in LevelDB's layout, that indexes a checkpoint."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import google_crc32c
import numpy as np

from graphkiln.errors import ModelError

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48
_TRAILER_SIZE = 5  # after each block: its compression, then its checksum
_PLAIN, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 22  # at best, three bytes stand for 64

MAX_KEY_SIZE = 4096


def masked_crc(data: bytes | np.ndarray) -> int:
    """CRC-32C, rotated and offset as TensorFlow stores it."""
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


class Cursor:
    """Reads forward through bytes, and refuses to pass their end."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.data)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise ModelError("it ends in the middle of a record")
        return self.data[start : self.position]

    def varint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            [byte] = self.take(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ModelError("it holds a number that never ends")


def is_table(path: Path) -> bool:
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - len(_MAGIC), 0))
        return stream.read(len(_MAGIC)) == _MAGIC


def read_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_SIZE or not data.endswith(_MAGIC):
        raise ModelError("it is cut short, or is not a checkpoint table")
    footer = Cursor(data[-_FOOTER_SIZE:])
    footer.varint(), footer.varint()  # the place of a block of metadata that TensorFlow leaves empty
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(data, footer.varint(), footer.varint())):
        place = Cursor(handle)
        offset, size = place.varint(), place.varint()
        if offset < end:  # which also keeps the work in proportion to the file
            raise ModelError("the blocks of its table overlap")
        table.update(_entries(_block(data, offset, size)))
        end = offset + size + _TRAILER_SIZE
    return table


def _block(data: bytes, offset: int, size: int) -> bytes:
    stored = Cursor(data, offset).take(size + _TRAILER_SIZE)
    if masked_crc(stored[:-4]) != int.from_bytes(stored[-4:], "little"):
        raise ModelError("a block of its table fails its checksum")
    if stored[size] not in (_PLAIN, _SNAPPY):
        raise ModelError("its table is compressed in an unknown way")
    return _decompressed(stored[:size]) if stored[size] == _SNAPPY else stored[:size]


def _decompressed(block: bytes) -> bytes:
    import cramjam  # few checkpoints need it

    if Cursor(block).varint() <= _MAX_SNAPPY_RATIO * len(block):
        with suppress(cramjam.DecompressionError):
            return bytes(cramjam.snappy.decompress_raw(block))
    raise ModelError("a compressed block of its table is damaged")


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. Each key is stored as its difference from the one before."""
    restarts = int.from_bytes(block[-4:], "little")
    cursor, key = Cursor(block[: -4 * (restarts + 1)]), b""
    while not cursor.at_end:
        shared, added, value_size = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key) or shared + added > MAX_KEY_SIZE:
            raise ModelError(f"a key in its table is damaged, or is over {MAX_KEY_SIZE} bytes long")
        key = key[:shared] + cursor.take(added)
        yield key, cursor.take(value_size)
