"""TFRecord files."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from graphkiln.formats.table import masked_crc

_HEAD = struct.Struct("<8sI")  # the length, and its checksum
_TAIL = struct.Struct("<I")  # the content's checksum
_GZIP = b"\x1f\x8b\x08"
_LONGEST = 2**31


def read_records(path: Path) -> Iterator[bytes]:
    """One record at a time, from a plain or gzipped file. Raises ValueError if it is damaged or of another kind."""
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(len(_GZIP)).startswith(_GZIP) else raw
        try:
            while head := stream.read(_HEAD.size):
                length, checksum = _HEAD.unpack(head)
                if checksum != masked_crc(length) or (size := int.from_bytes(length, "little")) > _LONGEST:
                    raise ValueError("a record has no valid length")
                record = stream.read(size)
                if _TAIL.unpack(stream.read(_TAIL.size))[0] != masked_crc(record):
                    raise ValueError("a record has the wrong checksum")
                yield record
        except (struct.error, EOFError, zlib.error, gzip.BadGzipFile):
            raise ValueError("it ends within a record") from None
