"""Calls between the core and a worker, over a socket pair that only they hold.

Messages are pickles. A worker lends a slot of shared memory to each call that runs a model: large tensors of the
request are put there, the engine reads them in place, and those of the reply follow them.
"""

import asyncio
import heapq
import itertools
import logging
import mmap
import os
import pickle
import struct
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.serve.errors import UnavailableError

log = logging.getLogger(__name__)

_HEAD = struct.Struct("<BQiQI")  # kind, call, slot, size of the pickle, number of tensors in the slot
_SPAN = struct.Struct("<QQ")
_CALL, _RESULT, _ERROR, _CANCEL = range(4)
_NO_SLOT = -1

SLOTS, SLOT_BYTES = 128, 128 << 20  # Address space only: a page takes memory once it is written.
# Fresh pages are slow to write, so a slot keeps some after its call. The first slots are lent first, and keep more.
_KEPT_BYTES = [8 << 20] * 8 + [64 << 10] * (SLOTS - 8)
_SHARED_FROM_BYTES = 16 << 10
_ALIGNMENT = 64


def new_shared_memory() -> int:
    """A file descriptor. It is not in /dev/shm, which a container limits to 64 MB."""
    descriptor = os.memfd_create("graphkiln")
    os.ftruncate(descriptor, SLOTS * SLOT_BYTES)
    return descriptor


class Channel(asyncio.Protocol):
    def __init__(self, shared_memory: int, lends_slots: bool) -> None:
        self.target: Any = None
        """The object whose coroutine methods the other side calls."""
        self.closed = asyncio.Event()
        self._mapping = mmap.mmap(shared_memory, SLOTS * SLOT_BYTES)
        self._memory = np.frombuffer(self._mapping, np.uint8)
        self._free_slots = list(range(SLOTS)) if lends_slots else []
        self._used = [0] * SLOTS
        self._received = bytearray()
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[Any]] = {}

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        for task in self._serving.values():
            task.cancel()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(_gone())

    def close(self) -> None:
        self._transport.close()

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.closed.is_set():
            raise _gone()
        number = next(self._numbers)
        slot = heapq.heappop(self._free_slots) if method == "run" and self._free_slots else _NO_SLOT
        self._send(_CALL, number, slot, 0, (method, arguments))
        future = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            return await future
        except asyncio.CancelledError:
            self._send(_CANCEL, number, _NO_SLOT, 0, None)  # The slot stays lent until the other side has answered.
            raise
        finally:
            del future  # An error's traceback holds this frame, and the future holds the error.

    def _send(self, kind: int, number: int, slot: int, used: int, content: Any) -> None:
        spans = []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            nonlocal used
            data = buffer.raw()
            start = used + -used % _ALIGNMENT
            if slot == _NO_SLOT or len(data) < _SHARED_FROM_BYTES or start + len(data) > SLOT_BYTES:
                return True
            self._span(slot, start, len(data))[:] = np.frombuffer(data, np.uint8)
            spans.append(_SPAN.pack(start, len(data)))
            used = start + len(data)
            return False

        pickled = pickle.dumps(content, protocol=5, buffer_callback=keep_inside)
        if not self._transport.is_closing():
            self._transport.write(b"".join([_HEAD.pack(kind, number, slot, len(pickled), len(spans)), *spans, pickled]))
        if kind == _CALL and slot != _NO_SLOT:
            self._used[slot] = used

    def _span(self, slot: int, start: int, size: int) -> np.ndarray:
        return self._memory[slot * SLOT_BYTES + start :][:size]

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _HEAD.size:
            kind, number, slot, size, count = _HEAD.unpack_from(received)
            start = _HEAD.size + count * _SPAN.size
            if len(received) < start + size:
                return
            spans = list(_SPAN.iter_unpack(received[_HEAD.size : start]))
            pickled = received[start : start + size]
            del received[: start + size]
            tensors = [self._span(slot, *span) for span in spans]
            used = sum(spans[-1]) if spans else 0
            if kind == _CALL:
                self._serve(number, slot, used, *pickle.loads(pickled, buffers=tensors))
            elif kind == _CANCEL:
                if task := self._serving.get(number):
                    task.cancel()
            else:
                self._settle(kind, number, pickle.loads(pickled, buffers=[tensor.copy() for tensor in tensors]))
                self._take_back(slot, used)

    def _serve(self, number: int, slot: int, used: int, method: str, arguments: tuple[Any, ...]) -> None:
        def answer(task: asyncio.Task[Any]) -> None:
            del self._serving[number]
            error = _gone() if task.cancelled() else task.exception()
            if error is None:
                self._send(_RESULT, number, slot, used, task.result())
                return
            if not isinstance(error, GraphkilnError):
                log.error("The call %r failed.", method, exc_info=error)
                error = RuntimeError(f"The call {method!r} failed in the other process.")
            self._send(_ERROR, number, slot, used, error)

        task = self._serving[number] = asyncio.create_task(getattr(self.target, method)(*arguments))
        task.add_done_callback(answer)

    def _settle(self, kind: int, number: int, content: Any) -> None:
        future = self._waiting.pop(number)
        if not future.done():
            (future.set_result if kind == _RESULT else future.set_exception)(content)

    def _take_back(self, slot: int, used: int) -> None:
        if slot == _NO_SLOT:
            return
        if max(used, self._used[slot]) > (kept := _KEPT_BYTES[slot]):
            self._mapping.madvise(mmap.MADV_REMOVE, slot * SLOT_BYTES + kept, SLOT_BYTES - kept)
        heapq.heappush(self._free_slots, slot)


class Remote:
    """Stands in for the other side's target."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._channel.call, method)


def _gone() -> UnavailableError:
    return UnavailableError("The server is stopping.")
