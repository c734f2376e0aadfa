"""A small file can describe a huge image, so its size is checked before any pixel is decoded."""

from graphkiln.errors import InputError

MAX_PIXELS = 2**27


def check_pixels(height: int, width: int, frames: int = 1) -> None:
    if min(height, width, frames) < 1:
        raise InputError("the image has no pixels")
    if frames * height * width > MAX_PIXELS:
        size = f"{width}x{height} pixels" + (f" in {frames} frames" if frames > 1 else "")
        raise InputError(f"the image has {size}, which is over the limit of {MAX_PIXELS:,} pixels")
