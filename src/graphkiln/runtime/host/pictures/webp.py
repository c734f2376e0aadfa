"""Still WebP."""

import io

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.host.pictures.limits import check_pixels


def decode(data: bytes, channels: int) -> np.ndarray:
    from PIL.WebPImagePlugin import WebPImageFile

    image = WebPImageFile(io.BytesIO(data))
    check_pixels(image.height, image.width)
    if image.is_animated:
        raise InputError("animated WebP is not supported")
    if channels not in (0, len(image.mode)):
        raise InputError(f"the WebP has {len(image.mode)} channels, but the model asks for {channels}")
    return np.asarray(image)
