"""PNG. Pillow unpacks the samples, and they are converted here as libpng does it for TensorFlow."""

import io
import struct
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.host.pictures.limits import check_pixels

_GRAY, _RGB, _PALETTE, _GRAY_ALPHA, _RGB_ALPHA = 0, 2, 3, 4, 6
_LUMA = np.array([9797, 19234, 3737], np.uint32)  # 0.299, 0.587 and the rest, in 15 bits
_HALF = 1 << 14
_FIRST_CHUNK = 8
_SRGB_GAMMA = 0.45455
_NEGLIGIBLE_GAMMA = 0.05


def decode(data: bytes, channels: int, *, wide: bool) -> np.ndarray:
    """With 16 bits a sample if `wide`, else with 8."""
    width, height, depth, kind = struct.unpack_from(">IIBB", data, 16)
    check_pixels(height, width)
    image = _opened(data)
    samples, transparency = _samples(image, data, depth, kind), _transparency(data)
    alpha = None
    if kind in (_GRAY_ALPHA, _RGB_ALPHA):
        samples, alpha = samples[..., :-1], samples[..., -1:]
    elif kind == _PALETTE:
        samples, alpha = _looked_up(samples, image.getpalette(), transparency)
    elif transparency is not None and channels == 4:
        key = np.frombuffer(transparency, ">u2") * (255 // (2**depth - 1) if depth < 8 else 1)
        alpha = (samples != key).any(-1, keepdims=True) * np.array(np.iinfo(samples.dtype).max, samples.dtype)

    channels = channels or samples.shape[-1] + (alpha is not None)
    if channels == 1 and samples.shape[-1] == 3:
        samples = _gray(samples, _SRGB_GAMMA if "srgb" in image.info else image.info.get("gamma", 1))
    elif channels >= 3 and samples.shape[-1] == 1:
        samples = samples.repeat(3, -1)
    if channels in (2, 4):
        # TensorFlow's filler is not scaled up with samples of fewer than 8 bits.
        alpha = np.full((height, width, 1), 2**depth - 1, samples.dtype) if alpha is None else alpha
        samples = np.concatenate([samples, alpha], -1)
    if depth == 16:
        return samples if wide else (samples >> 8).astype(np.uint8)
    return samples * np.uint16(257) if wide else samples


def _opened(data: bytes) -> Any:
    from PIL.PngImagePlugin import PngImageFile

    return PngImageFile(io.BytesIO(data))


def _transparency(data: bytes) -> bytes | None:
    """The tRNS chunk. What Pillow makes of it depends on its version."""
    at, name = _FIRST_CHUNK, b""
    while name != b"IDAT":
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"tRNS":
            return data[at + 8 : at + 8 + length]
        at += length + 12
    return None


def _samples(image: Any, data: bytes, depth: int, kind: int) -> np.ndarray:
    """Rows, columns and channels, with gray scaled up to at least 8 bits."""
    if depth < 16 or kind == _GRAY:
        return np.atleast_3d(image.convert("L") if image.mode == "1" else image)
    # Pillow keeps 8 bits of these. Told that the bytes lie otherwise, it gives the rest.
    again = _opened(data)
    layout = {_GRAY_ALPHA: "RGBA", _RGB: "RGB;16L", _RGB_ALPHA: "RGBA;16L"}[kind]
    again.tile = [tile._replace(args=layout) for tile in again.tile]
    if kind == _GRAY_ALPHA:
        return np.asarray(again).view(">u2").astype(np.uint16)
    return np.asarray(image, np.uint16) << 8 | np.asarray(again)


def _looked_up(
    indices: np.ndarray, palette: list[int], transparency: bytes | None
) -> tuple[np.ndarray, np.ndarray | None]:
    colors = np.frombuffer(bytes(palette).ljust(3 * 256, b"\0"), np.uint8).reshape(256, 3)[indices[..., 0]]
    if transparency is None:
        return colors, None
    return colors, np.frombuffer(transparency.ljust(256, b"\xff"), np.uint8)[indices]


def _gray(colors: np.ndarray, gamma: float) -> np.ndarray:
    if abs(gamma - 1) <= _NEGLIGIBLE_GAMMA or gamma <= 0:
        rounding = _HALF if colors.dtype == np.uint16 else 0
        return ((colors @ _LUMA + rounding) >> 15).astype(colors.dtype)[..., None]
    if colors.dtype == np.uint16:
        raise InputError("a 16-bit colour PNG that states its gamma cannot be decoded to gray")
    # In a file that states its gamma, colours are mixed in linear light.
    to_linear, from_linear = (np.floor(255 * (np.arange(256) / 255) ** power + 0.5) for power in (1 / gamma, gamma))
    mixed = from_linear.astype(np.uint8)[(to_linear.astype(np.uint8)[colors] @ _LUMA + _HALF) >> 15]
    return np.where((colors == colors[..., :1]).all(-1), colors[..., 0], mixed)[..., None]
