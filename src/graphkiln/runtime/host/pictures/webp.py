"""Still WebP."""

import io

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.host.pictures.limits import MAX_PIXELS, check_pixels


def decode(data: bytes, channels: int) -> np.ndarray:
    from PIL.Image import DecompressionBombError
    from PIL.WebPImagePlugin import WebPImageFile

    try:
        image = WebPImageFile(io.BytesIO(data))
    except DecompressionBombError:  # Pillow's own limit, which is higher than ours
        raise InputError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    check_pixels(image.height, image.width)
    if image.is_animated:
        raise InputError("animated WebP is not supported")
    if channels not in (0, len(image.mode)):
        raise InputError(f"the WebP has {len(image.mode)} channels, but the model asks for {channels}")
    return np.asarray(image)
