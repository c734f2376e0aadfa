"""BMP. TensorFlow reads the stored bytes as they are: it applies no palette, and takes any fourth byte for alpha."""

import struct

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.host.pictures.limits import check_pixels


def decode(data: bytes, channels: int) -> np.ndarray:
    start, width, height, bits = struct.unpack_from("<10xi4xii2xh", data)
    if bits not in (8, 24, 32):
        raise InputError(f"a BMP must have 8, 24 or 32 bits a pixel, but this has {bits}")
    if channels == 1:
        raise InputError("a BMP cannot be decoded to 1 channel")
    check_pixels(abs(height), width)
    stored = bits // 8
    row_size = -(-width * stored // 4) * 4
    if start < 0 or len(data) != start + row_size * abs(height):
        raise InputError(f"the BMP is truncated or compressed: its size does not fit {width}x{abs(height)} pixels")
    rows = np.frombuffer(data, np.uint8, offset=start).reshape(-1, row_size)[:: -1 if height > 0 else 1]
    pixels = rows[:, : width * stored].reshape(-1, width, stored)
    order = ([0, 0, 0] if stored == 1 else [2, 1, 0, 3][:stored])[: channels or stored]
    return np.pad(pixels[..., order], [(0, 0), (0, 0), (0, (channels or stored) - len(order))], constant_values=255)
