"""Image files for tests."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def photo(height=37, width=53, seed=0):
    """Smooth colour with noise and a hard edge, so that DCTs and chroma upscaling differ on it."""
    rows, columns = np.mgrid[:height, :width]
    waves = np.stack([np.sin(rows / 3 + seed), np.cos(columns / 4), np.sign(rows - columns)], -1)
    noise = np.random.default_rng(seed).normal(0, 15, waves.shape)
    return (128 + 90 * waves + noise).clip(0, 255).astype(np.uint8)


def saved(pixels, kind, mode=None, **options):
    image, stream = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels), io.BytesIO()
    image.convert(mode or image.mode).save(stream, kind, **options)
    return stream.getvalue()


def png(samples, depth, kind, size=None, **chunks):
    """Pillow writes few of PNG's depths. `kind` is the colour type, and `size` one to claim falsely."""
    height, width = size or samples.shape[:2]
    bits = np.unpackbits(samples.astype(">u2").view(np.uint8).reshape(len(samples), -1, 2), axis=-1)[..., -depth:]
    rows = np.pad(np.packbits(bits.reshape(len(samples), -1), axis=-1), [(0, 0), (1, 0)])
    header = struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows.tobytes()), "IEND": b""}
    named = (name.encode() + content for name, content in parts.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in named
    )
