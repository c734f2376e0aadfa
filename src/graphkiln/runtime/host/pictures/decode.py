"""The image decoding ops. As in TensorFlow, each takes several formats, whatever its name says."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import items, quoted, scalar
from graphkiln.runtime.host.pictures import bmp, gif, jpeg, png, webp

_FIRST_BYTES = {jpeg.FIRST_BYTES: "JPEG", b"\x89PNG\r\n\x1a\n": "PNG", b"GIF8": "GIF", b"BM": "BMP", b"RIFF": "WebP"}


@computes("DecodeImage")
def decode_image(
    contents: np.ndarray,
    window: np.ndarray | None = None,
    *,
    formats: str,
    frames: str,
    channels: int,
    dtype: str,
    **jpeg_options: int,
) -> np.ndarray:
    """`frames` is "only" or "first" for three dimensions, "all" for four, and "any" for as many as the format has."""
    data = scalar(contents, "input")
    with _reading(data, formats.split()) as kind:
        if kind == "JPEG":
            pixels = jpeg.decode(data, channels, **jpeg_options)  # type: ignore[arg-type]
        elif kind == "PNG":
            pixels = png.decode(data, channels, wide=dtype != "uint8")
        elif kind == "BMP":
            pixels = bmp.decode(data, channels)
        elif kind == "WebP":
            pixels = webp.decode(data, channels)[None]
        elif channels in (0, 3):
            pixels = gif.decode(data, first_only=frames == "first")
        else:
            raise InputError(f"a GIF cannot be decoded to {channels} channels")
    if pixels.ndim == 4 and frames in ("only", "first"):
        if len(pixels) > 1:
            raise InputError(f"the {kind} has {len(pixels)} frames, and the model takes still images")
        pixels = pixels[0]
    elif pixels.ndim == 3 and frames == "all":
        pixels = pixels[None]
    return _as_type(pixels if window is None else _cropped(pixels, *items(window)), np.dtype(dtype))


@computes("JpegShape")
def jpeg_shape(contents: np.ndarray) -> np.ndarray:
    data = scalar(contents, "input")
    with _reading(data, ["JPEG"]):
        return np.array(jpeg.shape(data))


@contextmanager
def _reading(data: bytes, formats: list[str]) -> Iterator[str]:
    kind = next((kind for start, kind in _FIRST_BYTES.items() if data.startswith(start)), None)
    if kind not in formats:
        found = f"is a {kind}" if kind else f"starts with {quoted(data[:12])}" if data else "is empty"
        raise InputError(f"its input must be the bytes of a {' or '.join(formats)} file, but {found}")
    try:
        yield kind
    except (ValueError, OSError, SyntaxError, EOFError, LookupError, TypeError, struct.error) as error:
        raise InputError(f"the {kind} is truncated or damaged ({error})") from None


def _cropped(pixels: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
    part = pixels[top : top + height, left : left + width]
    if min(top, left, height - 1, width - 1) < 0 or part.shape[:2] != (height, width):
        window, size = [top, left, height, width], list(pixels.shape[:2])
        raise InputError(f"the crop window {window} does not lie within the image of size {size}")
    return part


def _as_type(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)
    return pixels if pixels.dtype == dtype else pixels * np.uint16(256)
