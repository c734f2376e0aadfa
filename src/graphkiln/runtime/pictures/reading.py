"""Decode a call's files on all cores, into one block of memory that goes to the GPU as it is.

The block starts with int64s: the number of pictures, and for each the place of its record and the bytes in one of its
rows. A record has three vectors of 32-bit taps, as `Sampling.taps` gives them, and then the pixels.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import HOST_OPS, call
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.host.pictures import jpeg
from graphkiln.runtime.pictures.tracing import Sampling
from graphkiln.runtime.pool import Pool
from graphkiln.runtime.rounds import SideBySide

# In bytes. Of a picture that is past either, only the pixels that the resize reads are sent.
_LARGEST_WHOLE = 8 << 20
_SPARE_IN_BLOCK = 256 << 20  # which a call's pictures share equally
_SIZES_KEPT = 2048
_ALIGNMENT = 64  # so that no two threads write to one cache line

_Size = tuple[int, int, int]


def head_bytes(count: int) -> int:
    return _aligned(8 + 16 * count)


def taps_bytes(sampling: Sampling) -> int:
    return 12 * sum(sampling.shape[:2])


def blank_file() -> bytes:
    """One of a usual size, to warm up with."""
    import simplejpeg

    return simplejpeg.encode_jpeg(np.zeros((512, 512, 3), np.uint8))


class Pictures:
    """Stands for a float32 batch that is yet to be sampled from `block`. Only the GPU's segments are given one."""

    def __init__(self, sampling: Sampling, count: int, block: np.ndarray, plainly: Callable[[], np.ndarray]) -> None:
        self.sampling, self.shape, self.block, self._plainly = sampling, (count, *sampling.shape), block, plainly

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._plainly()


class PictureReader:
    """If anything fails, the model's own nodes take the files, and so have the last word on what is wrong."""

    def __init__(self, sampling: Sampling, taps: Runner, plain: Runner, pool: Pool, *, is_single: bool) -> None:
        self._sampling, self._pool, self._is_single = sampling, pool, is_single
        self._taps = functools.lru_cache(_SIZES_KEPT)(functools.partial(_taps, taps))
        self._taps_bytes = taps_bytes(sampling)
        self._fewest_bytes = 4 * math.prod(sampling.shape)  # which hold all that the resize reads of any picture
        options = sampling.decoding
        self._decode = HOST_OPS["DecodeImage"].bound([None], options)
        self._jpeg = {name: options[name] for name in ("fancy", "accurate", "recover") if name in options}
        self._is_direct = "JPEG" in options["formats"].split() and options.get("ratio", 1) == 1
        self._fill_all, self._plain = SideBySide(self._fill), SideBySide(plain)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        [files] = arrays
        if files.size and files.ndim != self._is_single:
            with suppress(InputError, ValueError):
                return [self._packed(files)]
        return [self._plainly(files)]

    def _plainly(self, files: np.ndarray) -> np.ndarray:
        each = [files] if self._is_single else [files[index, ...] for index in range(len(files))]
        rows = self._plain([file] for file in each)
        return np.array(rows, np.float32).reshape(len(each), *self._sampling.shape)

    def _packed(self, files: np.ndarray) -> Pictures:
        contents: list[bytes] = files.ravel().tolist()
        most = self._fewest_bytes + min(_LARGEST_WHOLE, _SPARE_IN_BLOCK // len(contents))
        sizes = [self._size_of(data, most) for data in contents]
        lengths = (_aligned(self._taps_bytes + (math.prod(size) if size else self._fewest_bytes)) for size in sizes)
        starts = list(itertools.accumulate(lengths, initial=head_bytes(len(contents))))
        memory = self._pool.take(starts[-1])
        records = (memory[start:end] for start, end in itertools.pairwise(starts))
        try:
            lines = self._fill_all(zip(contents, sizes, records, strict=True))
        except Exception:
            self._pool.give_back(memory)
            raise
        head = [len(contents), *itertools.chain.from_iterable(zip(starts, lines, strict=False))]
        np.ndarray(len(head), np.int64, memory)[:] = head
        pictures = Pictures(self._sampling, len(contents), memory[: starts[-1]], lambda: self._plainly(files))
        weakref.finalize(pictures, self._pool.give_back, memory).atexit = False
        return pictures

    def _size_of(self, data: bytes, most: int) -> _Size | None:
        """For a file that is decoded straight into its record."""
        if not (self._is_direct and data.startswith(jpeg.FIRST_BYTES)) or not (plane := jpeg.size_if_ordinary(data)):
            return None
        size = *plane, self._sampling.shape[2]
        return size if math.prod(size) <= most else None

    def _fill(self, job: tuple[bytes, _Size | None, np.ndarray]) -> int:
        """Returns the bytes in a row of the record's pixels."""
        data, size, record = job
        room = record[self._taps_bytes :]
        if size:
            pixels = jpeg.decode(data, size[2], size=size, into=room, **self._jpeg)
        else:
            [pixels] = call(self._decode, [np.array(data, object)], [np.dtype(np.uint8)])
        taps = self._taps(*pixels.shape[:2])
        if not size:
            if pixels.size > room.size:
                pixels, taps = _thinned(pixels, taps, self._sampling.shape[0])
            room[: pixels.size].reshape(pixels.shape)[...] = pixels
        np.ndarray(taps.shape, np.int32, record)[...] = taps
        return pixels.shape[1] * pixels.shape[2]


def _taps(run: Runner, height: int, width: int) -> np.ndarray:
    first, second, shares = run([np.array(height, np.int64), np.array(width, np.int64)])
    return np.array([first, second, shares.view(np.int32)], np.int32)


def _thinned(pixels: np.ndarray, taps: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Only the rows and the columns that are read, and the taps for those."""
    taps = taps.copy()
    for axis, lines in enumerate((taps[:2, :height], taps[:2, height:])):
        kept, places = np.unique(lines, return_inverse=True)
        np.copyto(lines, places, where=lines >= 0)
        pixels = pixels.take(kept, axis)
    return pixels, taps


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
