"""The JPEG decoder that some data-centre GPUs have in hardware, through NVIDIA's nvJPEG library."""

import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from graphkiln.errors import DeviceError, InputError, install_command
from graphkiln.runtime.cuda.device.driver import checked
from graphkiln.runtime.cuda.device.interface import rounded_up
from graphkiln.runtime.pictures.reading import NONE_DECODED, Decoded
from graphkiln.runtime.pool import Pool

# From nvjpeg.h.
_HARDWARE = 3
_INTERLEAVED_RGB = 5
_INTERPOLATE_CHROMA = 1 << 5  # as libjpeg does
_NO_SUCH_HARDWARE = 7
_PLANES = 4  # an nvjpegImage_t has the address of each, and then the pitch of each


class NvJpeg:
    """It has a stream of its own, so one call's files are decoded while another's layers run."""

    def __init__(self, enter: Callable[[], None], allocate: Callable[[int], Any]) -> None:
        self._enter, self.pool, self.count = enter, Pool(allocate), 0
        self._parsing, self._decoding = threading.Lock(), threading.Lock()
        self._library = library = _library()
        self._handle, self._state, self._header = handles = c_void_p(), c_void_p(), c_void_p()
        enter()
        status = library.nvjpegCreateEx(_HARDWARE, None, None, _INTERPOLATE_CHROMA, byref(self._handle))
        if status == _NO_SUCH_HARDWARE:
            raise DeviceError("This GPU has no JPEG decoder.")
        status = status or library.nvjpegJpegStateCreate(self._handle, byref(self._state))
        if status := status or library.nvjpegJpegStreamCreate(self._handle, byref(self._header)):
            raise DeviceError(f"nvJPEG does not start, with status {status}.")
        self._stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        weakref.finalize(self, _destroy, library, *handles, self._stream).atexit = False

    def __call__(self, files: Sequence[bytes], sizes: Sequence[tuple[int, int, int] | None]) -> Decoded:
        self._enter()
        with self._parsing:
            taken = {index: size for index, size in enumerate(sizes) if size and self._takes(files[index])}
        if not taken:
            return NONE_DECODED
        lengths = (rounded_up(height * width * 3) for height, width, _ in taken.values())
        *starts, total = itertools.accumulate(lengths, initial=0)
        block, planes = self.pool.lend(total), np.zeros((len(taken), 2, _PLANES), np.int64)
        addresses = [block.data_ptr() + start for start in starts]
        planes[:, 0, 0], planes[:, 1, 0] = addresses, [width * 3 for _, width, _ in taken.values()]
        run = functools.partial(self._decode, [files[index] for index in taken], planes)
        return Decoded(dict(zip(taken, addresses, strict=True)), block, run)

    def _takes(self, data: bytes) -> bool:
        """Not a progressive file, for one. Nor one that is cut short, which it would not refuse."""
        library, objection = self._library, c_int(-1)
        if data.endswith(b"\xff\xd9") and not library.nvjpegJpegStreamParseHeader(
            self._handle, data, c_size_t(len(data)), self._header
        ):
            library.nvjpegDecodeBatchedSupported(self._handle, self._header, byref(objection))
        return objection.value == 0

    def _decode(self, files: list[bytes], planes: np.ndarray) -> None:
        library, count = self._library, len(files)
        contents, lengths = (c_char_p * count)(*files), (c_size_t * count)(*map(len, files))
        with self._decoding:
            self._enter()
            status = library.nvjpegDecodeBatchedInitialize(self._handle, self._state, count, 1, _INTERLEAVED_RGB)
            status = status or library.nvjpegDecodeBatched(
                self._handle, self._state, contents, lengths, c_void_p(planes.ctypes.data), c_void_p(int(self._stream))
            )
            checked(cu.cuStreamSynchronize(self._stream))
        if status:
            raise InputError(f"nvJPEG fails with status {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvjpeg").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise DeviceError(f"nvJPEG is not installed. Add it with: {install_command('nvjpeg')}") from None


def _destroy(library: ctypes.CDLL, handle: c_void_p, state: c_void_p, header: c_void_p, stream: Any) -> None:
    library.nvjpegJpegStreamDestroy(header)
    library.nvjpegJpegStateDestroy(state)
    library.nvjpegDestroy(handle)
    cu.cuStreamDestroy(stream)
