"""Blocks of host memory that calls borrow in turn, since pinning a new one takes milliseconds."""

import threading
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

_SPARES = 3
_LARGEST_SPARE = 32 << 20  # bytes


class Pool:
    """It has as many blocks as there have been calls at once."""

    def __init__(self, allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate, self._lock = allocate, threading.Lock()
        self._idle = deque[np.ndarray]()
        self.give_back = self._idle.append  # with no lock, as the collector may call it while that is held

    def take(self, nbytes: int) -> np.ndarray:
        """At least so many bytes. If no idle block has them, one gives way to a larger."""
        with self._lock:
            for _ in range(len(self._idle)):
                if len(block := self._idle.pop()) >= nbytes:
                    return block
                self._idle.appendleft(block)
            if self._idle:
                self._idle.pop()
        return self._allocate(1 << (nbytes - 1).bit_length())

    def lend(self, nbytes: int) -> np.ndarray:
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
