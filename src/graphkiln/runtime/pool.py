"""Blocks of memory that calls borrow in turn, since a new one of pinned or GPU memory takes milliseconds."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

_SPARES = 3
_LARGEST_SPARE = 32 << 20  # bytes


class Pool:
    """A block is an array or a tensor of bytes. There are as many as there have been calls at once."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate, self._lock = allocate, threading.Lock()
        self._idle = deque[Any]()
        self.give_back = self._idle.append  # with no lock, as the collector may call it while that is held

    def take(self, nbytes: int) -> Any:
        """At least so many bytes. If no idle block has them, one gives way to a larger."""
        with self._lock:
            for _ in range(len(self._idle)):
                if len(block := self._idle.pop()) >= nbytes:
                    return block
                self._idle.appendleft(block)
            if self._idle:
                self._idle.pop()
        return self._allocate(1 << (nbytes - 1).bit_length())

    def lend(self, nbytes: int) -> Any:
        """Just so many, which come back when the object that is returned is dropped."""
        part = (block := self.take(nbytes))[:nbytes]
        weakref.finalize(part, self.give_back, block).atexit = False
        return part

    def add_spares(self) -> None:
        """So that the first calls that overlap find blocks too."""
        with self._lock:
            sizes = [len(block) for block in self._idle.copy()]
            for _ in range(1 + _SPARES - len(sizes) if sizes else 0):
                self._idle.appendleft(self._allocate(min(max(sizes), _LARGEST_SPARE)))
