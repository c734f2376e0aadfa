"""JPEG, by libjpeg-turbo as in TensorFlow. Pillow cannot pair its fast DCT with its fancy upscaling."""

import io
import re
from collections.abc import Mapping

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.host.pictures.limits import check_pixels

FIRST_BYTES = b"\xff\xd8\xff"

_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # those that have a length
_CHANNELS = {"GRAY": 1, "RGB": 3, "CMYK": 4}
_COMPONENTS = {"Gray": 1, "CMYK": 4, "YCCK": 4}


def shape(data: bytes) -> tuple[int, int, int]:
    """Height, width, and the number of components in the file."""
    import simplejpeg

    height, width, colors, _ = simplejpeg.decode_jpeg_header(_without_strays(data), strict=False)
    return height, width, _COMPONENTS.get(colors, 3)


def size_if_ordinary(data: bytes) -> tuple[int, int] | None:
    """The height and the width of a JPEG whose header is sound, and that is in grey or in YCbCr."""
    import simplejpeg

    try:
        height, width, colors, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, LookupError):
        return None
    return (height, width) if colors in ("Gray", "YCbCr") else None


def decode(
    data: bytes,
    channels: int,
    *,
    ratio: int = 1,
    fancy: bool = True,
    accurate: bool = False,
    recover: bool = False,
    size: tuple[int, int, int] | None = None,
    into: np.ndarray | None = None,
) -> np.ndarray:
    """A caller that has read the `size` can give the memory to decode `into`."""
    import simplejpeg

    if channels not in (0, 1, 3):
        raise InputError(f"a JPEG cannot be decoded to {channels} channels")
    height, width, components = size or shape(data)
    check_pixels(height, width)
    colors = "GRAY" if (channels or components) == 1 else "CMYK" if components == 4 else "RGB"
    options = {"fastdct": not accurate, "fastupsample": not fancy, **_scaling(height, width, ratio)}
    try:
        pixels = simplejpeg.decode_jpeg(data, colors, buffer=into, **options)
    except ValueError:
        # TensorFlow passes over libjpeg's warnings, bar the one that the file is cut short.
        if not recover and data.rfind(_END_OF_IMAGE) < data.rfind(_START_OF_SCAN):
            raise InputError("the JPEG is truncated") from None
        pixels = _past_warnings(_without_strays(data), colors, height * width, options)
        if into is not None:
            into[: pixels.size] = pixels.reshape(height * width * channels)
    return _from_inks(pixels, data) if colors == "CMYK" else pixels


def _past_warnings(data: bytes, colors: str, count: int, options: Mapping[str, int]) -> np.ndarray:
    """After a warning, the library passes over an error too, and leaves what was in its memory. Two tries show that."""
    import simplejpeg

    buffers = (np.full(count * _CHANNELS[colors], level, np.uint8) for level in (0, 255))
    first, second = (simplejpeg.decode_jpeg(data, colors, strict=False, buffer=each, **options) for each in buffers)
    if not np.array_equal(first, second):
        raise ValueError("libjpeg stops before its end")
    return first


def _without_strays(data: bytes) -> bytes:
    """TensorFlow skips any bytes between the segments of the header, and the library would refuse the file."""
    kept, at = [data[:2]], 2
    while (marker := _MARKER.search(data, at)) and marker[0] != _START_OF_SCAN:
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        kept.append(data[marker.start() : at])
    start = marker.start() if marker else at
    return data if sum(map(len, kept)) == start else b"".join([*kept, data[start:]])


def _scaling(height: int, width: int, ratio: int) -> dict[str, int]:
    """The library takes no scale. It picks the fewest eighths that reach a size."""
    if ratio == 1:
        return {}
    wanted, coarser = (
        [-(-size * eighths // 8) for size in (height, width)] for eighths in (8 // ratio, 8 // ratio - 1)
    )
    if wanted == coarser:
        raise InputError(f"a JPEG of {width}x{height} pixels is too small to decode at a ratio of {ratio}")
    return {"min_height": wanted[0], "min_width": wanted[1]}


def _from_inks(pixels: np.ndarray, data: bytes) -> np.ndarray:
    from PIL.JpegImagePlugin import JpegImageFile

    inverted = "adobe" in JpegImageFile(io.BytesIO(data)).info
    light = (pixels if inverted else 255 - pixels).astype(np.uint16)
    return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
