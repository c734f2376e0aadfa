"""Decode a call's files on all cores, into one block of memory that goes to the GPU as it is.

The block starts with int64s: the number of pictures, and for each the place of its record and the bytes in one of its
rows. A record has three vectors of 32-bit taps, as `Sampling.taps` gives them, and then the pixels.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import HOST_OPS, call
from graphkiln.runtime.backend import Runner
from graphkiln.runtime.host.pictures import jpeg
from graphkiln.runtime.pictures.tracing import Sampling
from graphkiln.runtime.pool import Pool
from graphkiln.runtime.rounds import SideBySide, run_jobs

# In bytes. Of a picture that is past either, only the pixels that the resize reads are sent.
_LARGEST_WHOLE = 8 << 20
_SPARE_IN_BLOCK = 256 << 20  # which a call's pictures share equally
_WORTH_A_THREAD = 8 << 10  # bytes of files
_SIZES_KEPT = 2048
_ALIGNMENT = 64  # so that no two threads write to one cache line

_Size = tuple[int, int, int]


def taps_bytes(sampling: Sampling) -> int:
    return 12 * sum(sampling.shape[:2])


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
    plainly: Callable[[], np.ndarray]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.plainly()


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
        self._plain = SideBySide(plain)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        [files] = arrays
        if files.size and files.ndim != self._is_single:
            with suppress(InputError, LookupError, ValueError):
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
        starts = list(itertools.accumulate(lengths, initial=_aligned(8 + 16 * len(contents))))
        block, head = self._pool.lend(starts[-1]), [len(contents)]
        records = [block[start:end] for start, end in itertools.pairwise(starts)]
        for start, width in zip(starts, self._fill(contents, sizes, records), strict=False):
            head += start, width * self._sampling.shape[2]
        np.ndarray(len(head), np.int64, block)[:] = head
        shape = len(contents), *self._sampling.shape
        return Pictures(self._sampling, shape, block, functools.partial(self._plainly, files))

    def _size_of(self, data: bytes, most: int) -> _Size | None:
        """For a file that is decoded straight into its record."""
        if not (self._is_direct and data.startswith(jpeg.FIRST_BYTES)) or not (plane := jpeg.size_if_ordinary(data)):
            return None
        size = *plane, self._sampling.shape[2]
        return size if math.prod(size) <= most else None

    def _fill(self, files: list[bytes], sizes: list[_Size | None], records: list[np.ndarray]) -> list[int]:
        """Returns the width of each record's pixels."""
        widths = [size[1] if size else 0 for size in sizes]

        def fill(index: int) -> None:
            if size := sizes[index]:
                jpeg.decode(files[index], size[2], size=size, into=records[index][self._taps_bytes :], **self._jpeg)
            else:
                widths[index] = self._fill_by_copying(files[index], records[index])

        def write_taps() -> None:
            """On one thread, since those of new sizes take many tiny ops, which would mostly wait for each other."""
            for size, record in zip(sizes, records, strict=True):
                if size:
                    record[: self._taps_bytes] = self._taps(*size[:2])

        jobs: list[Callable[[], None]] = [functools.partial(fill, index) for index in range(len(files))]
        if len(files) > 1:
            jobs.insert(0, write_taps)
        else:
            write_taps()
        run_jobs(jobs, 1 + sum(map(len, files)) // _WORTH_A_THREAD)
        return widths

    def _fill_by_copying(self, data: bytes, record: np.ndarray) -> int:
        [pixels] = call(self._decode, [np.array(data, object)], [np.dtype(np.uint8)])
        record[: self._taps_bytes], room = self._taps(*pixels.shape[:2]), record[self._taps_bytes :]
        if pixels.size > room.size:
            pixels = _thinned(pixels, record[: self._taps_bytes].view(np.int32).reshape(3, -1), self._sampling.shape[0])
        room[: pixels.size].reshape(pixels.shape)[...] = pixels
        return pixels.shape[1]


def _taps(run: Runner, height: int, width: int) -> np.ndarray:
    first, second, shares = run([np.array(height, np.int64), np.array(width, np.int64)])
    return np.concatenate([first, second, shares.view(np.int32)], dtype=np.int32).view(np.uint8)


def _thinned(pixels: np.ndarray, taps: np.ndarray, height: int) -> np.ndarray:
    """Only the rows and the columns that are read. `taps` are changed to fit."""
    for axis, lines in enumerate((taps[:2, :height], taps[:2, height:])):
        kept, places = np.unique(lines, return_inverse=True)
        np.copyto(lines, places, where=lines >= 0)
        pixels = pixels.take(kept, axis)
    return pixels


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
