"""GIF. TensorFlow paints each frame over the last and ignores how it is to be disposed of, unlike Pillow."""

import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.host.pictures.limits import check_pixels

_EXTENSION, _IMAGE, _TRAILER, _GRAPHIC_CONTROL = 0x21, 0x2C, 0x3B, 0xF9
_HAS_PALETTE, _INTERLACED = 0x80, 0x40


class _Frame(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    interlaced: bool
    palette: bytes
    transparent: int
    code_size: int
    blocks: bytes


def decode(data: bytes, *, first_only: bool) -> np.ndarray:
    """Frames, rows, columns and colours."""
    from PIL import Image

    frames = list(itertools.islice(_frames(data), 1 if first_only else None))
    height, width = (max((getattr(frame, side) for frame in frames), default=0) for side in ("height", "width"))
    check_pixels(height, width, len(frames))
    pictures = np.zeros((len(frames), height, width, 3), np.uint8)
    for number, frame in enumerate(frames):
        if number:
            pictures[number] = pictures[number - 1]
        size = frame.width, frame.height
        image = Image.frombytes("L", size, frame.blocks, "gif", frame.code_size, frame.interlaced, -1)
        area = pictures[number, frame.top :, frame.left :][: frame.height, : frame.width]
        indices = np.asarray(image)[: area.shape[0], : area.shape[1]]
        shown = indices != frame.transparent
        area[shown] = np.frombuffer(frame.palette, np.uint8).reshape(-1, 3)[indices[shown]]
    return pictures


def _frames(data: bytes) -> Iterator[_Frame]:
    shared_palette, at = _palette(data, data[10], 13)
    transparent = -1
    while data[at] != _TRAILER:
        if data[at] == _EXTENSION:
            if data[at + 1] == _GRAPHIC_CONTROL:
                transparent = data[at + 6] if data[at + 3] & 1 else -1
            at = _end_of_blocks(data, at + 2)
        elif data[at] == _IMAGE:
            left, top, width, height, flags = struct.unpack_from("<4HB", data, at + 1)
            palette, start = _palette(data, flags, at + 10)
            at = _end_of_blocks(data, start + 1)
            layout = left, top, width, height, bool(flags & _INTERLACED)
            yield _Frame(*layout, palette or shared_palette, transparent, data[start], data[start + 1 : at])
            transparent = -1
        else:
            raise InputError(f"the GIF is damaged at byte {at}")


def _palette(data: bytes, flags: int, start: int) -> tuple[bytes, int]:
    end = start + (3 << (flags & 7) + 1 if flags & _HAS_PALETTE else 0)
    return data[start:end], end


def _end_of_blocks(data: bytes, at: int) -> int:
    while data[at]:
        at += data[at] + 1
    return at + 1
