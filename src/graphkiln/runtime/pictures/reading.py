"""Decode a call's files on all cores, into one block of memory that goes to the GPU as it is.

The block starts with int64s: the number of pictures, and for each the place of its record, the bytes in one of its
rows, and the address of its pixels if the GPU decoded them. A record has three vectors of 32-bit taps, as
`Sampling.taps` gives them, and then any pixels that the host decoded.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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


class Decoded(NamedTuple):
    addresses: dict[int, int]
    """Of the pixels on the GPU, by the index of their file."""
    block: object
    """They stay there for as long as this is held."""


class GpuDecoder(Protocol):
    pool: Pool
    count: int
    """Of the files that it has decoded, other than the blank one."""

    def __call__(self, files: Sequence[bytes], sizes: Sequence[_Size | None]) -> Decoded:
        """To RGB, those that have a size and that it can take."""


_NONE_DECODED = Decoded({}, None)


def taps_bytes(sampling: Sampling) -> int:
    return 12 * sum(sampling.shape[:2])


@functools.cache
def blank_file() -> bytes:
    """One of a usual size, to warm up with."""
    import simplejpeg

    return simplejpeg.encode_jpeg(np.zeros((512, 512, 3), np.uint8))


@dataclass(frozen=True)
class Pictures:
    """Stands for a float32 batch that is yet to be sampled from `block`. Only the GPU's segments are given one."""

    sampling: Sampling
    shape: tuple[int, ...]
    block: np.ndarray
    decoded: Decoded
    plainly: Callable[[], np.ndarray]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.plainly()


class PictureReader:
    """If anything fails, the model's own nodes take the files, and so have the last word on what is wrong."""

    def __init__(
        self, sampling: Sampling, taps: Runner, plain: Runner, pool: Pool, gpu: GpuDecoder | None, *, is_single: bool
    ) -> None:
        self._sampling, self._pool, self._gpu, self._is_single = sampling, pool, gpu, is_single
        self._taps = functools.lru_cache(_SIZES_KEPT)(functools.partial(_taps, taps, threading.Lock()))
        self._taps_bytes = taps_bytes(sampling)
        self._fewest_bytes = 4 * math.prod(sampling.shape)  # which hold all that the resize reads of any picture
        options = sampling.decoding
        self._decode = HOST_OPS["DecodeImage"].bound([None], options)
        self._jpeg = {name: options[name] for name in ("fancy", "accurate", "recover") if name in options}
        self._is_direct = sampling.takes_whole_jpegs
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
        decoded = self._gpu(contents, sizes) if self._gpu else _NONE_DECODED
        rooms = (
            0 if index in decoded.addresses else math.prod(size) if size else self._fewest_bytes
            for index, size in enumerate(sizes)
        )
        lengths = (_aligned(self._taps_bytes + room) for room in rooms)
        starts = list(itertools.accumulate(lengths, initial=_aligned(8 + 24 * len(contents))))
        block = self._pool.lend(starts[-1])
        records = (block[start:end] for start, end in itertools.pairwise(starts))
        left = (None if index in decoded.addresses else data for index, data in enumerate(contents))
        head = [len(contents)]
        for index, line in enumerate(self._fill_all(zip(left, sizes, records, strict=True))):
            head += starts[index], line, decoded.addresses.get(index, 0)
        np.ndarray(len(head), np.int64, block)[:] = head
        shape = len(contents), *self._sampling.shape
        return Pictures(self._sampling, shape, block, decoded, functools.partial(self._plainly, files))

    def _size_of(self, data: bytes, most: int) -> _Size | None:
        """For a file that is decoded straight into its record."""
        if not (self._is_direct and data.startswith(jpeg.FIRST_BYTES)) or not (plane := jpeg.size_if_ordinary(data)):
            return None
        size = *plane, self._sampling.shape[2]
        return size if math.prod(size) <= most else None

    def _fill(self, job: tuple[bytes | None, _Size | None, np.ndarray]) -> int:
        """There is no file if the GPU has decoded it. Returns the bytes in a row of pixels."""
        data, size, record = job
        room = record[self._taps_bytes :]
        if size:
            if data:
                jpeg.decode(data, size[2], size=size, into=room, **self._jpeg)
            taps, width = self._taps(*size[:2]), size[1]
        else:
            [pixels] = call(self._decode, [np.array(data, object)], [np.dtype(np.uint8)])
            taps = self._taps(*pixels.shape[:2])
            if pixels.size > room.size:
                pixels, taps = _thinned(pixels, taps, self._sampling.shape[0])
            room[: pixels.size].reshape(pixels.shape)[...], width = pixels, pixels.shape[1]
        np.ndarray(taps.shape, np.int32, record)[...] = taps
        return width * self._sampling.shape[2]


def _taps(run: Runner, lock: "threading.Lock", height: int, width: int) -> np.ndarray:
    with lock:  # many tiny ops at once would mostly wait for the session's allocator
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
