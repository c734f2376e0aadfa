"""Write checkpoint tables with sound checksums, whatever they hold."""

import cramjam

from graphkiln.formats.table import masked_crc


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def block_of(entries):
    records = (b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in entries)
    return b"".join(records) + bytes(4) + (1).to_bytes(4, "little")


def sealed(block, compression=0):
    stored = block + bytes([compression])
    return stored + masked_crc(stored).to_bytes(4, "little")


def table_around(stored, repeats=1):
    """A table whose index points at the one block `stored`, that many times."""
    index = sealed(block_of([(b"\xff", varint(0) + varint(len(stored) - 5))] * repeats))
    footer = bytes(2) + varint(len(stored)) + varint(len(index) - 5)
    return stored + index + footer.ljust(40, b"\0") + (0xDB4775248B80FB57).to_bytes(8, "little")


def table_of(entries, compressed=False):
    block = block_of(sorted(entries.items()))
    return table_around(sealed(bytes(cramjam.snappy.compress_raw(block)), 1) if compressed else sealed(block))
