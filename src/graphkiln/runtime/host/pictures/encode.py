"""Write PNG and JPEG files. They hold the pixels that TensorFlow's would, though not always in the same bytes."""

import io
import math
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import computes
from graphkiln.runtime.host.arrays import check_rank, strings
from graphkiln.runtime.host.pictures.limits import check_pixels


@computes("EncodePng")
def encode_png(pixels: np.ndarray, *, level: int) -> np.ndarray:
    """Any dimensions before the last three are a batch."""
    pictures = pixels.reshape(math.prod(pixels.shape[:-3]), *pixels.shape[-3:])
    return strings(_file(each, "PNG", (1, 2, 3, 4), compress_level=level) for each in pictures).reshape(
        pixels.shape[:-3]
    )


@computes("EncodeJpeg")
def encode_jpeg(
    pixels: np.ndarray,
    *,
    channels: int,
    quality: int,
    progressive: int,
    optimize: int,
    subsample: int,
    dpi: list[float],
) -> bytes:
    options = {"quality": quality, "progressive": progressive, "optimize": optimize, "dpi": tuple(dpi)}
    colour = {"subsampling": "4:2:0" if subsample else "4:4:4"} if pixels.shape[2:] == (3,) else {}
    return _file(pixels, "JPEG", (channels,) if channels else (1, 3), **options, **colour)


def _file(pixels: np.ndarray, kind: str, channels: tuple[int, ...], **options: Any) -> bytes:
    from PIL import Image

    check_rank(pixels, 3, "image")
    check_pixels(*pixels.shape[:2])
    if pixels.shape[2] not in channels:
        raise InputError(f"this {kind} cannot have {pixels.shape[2]} channels")
    stream = io.BytesIO()
    try:
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(stream, kind, **options)
    except OSError as error:
        raise InputError(f"the image cannot be written as a {kind} ({error})") from None
    return stream.getvalue()
