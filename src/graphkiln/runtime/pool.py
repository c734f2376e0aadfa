"""Blocks of host memory that calls borrow in turn, since pinning a new one takes milliseconds."""

from collections.abc import Callable

import numpy as np


class Pool:
    """It has as many blocks as there have been calls at once."""

    def __init__(self, allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate, self._idle = allocate, list[np.ndarray]()

    def take(self, nbytes: int) -> np.ndarray:
        """At least so many bytes."""
        try:
            if len(block := self._idle.pop()) >= nbytes:
                return block
        except IndexError:
            pass
        return self._allocate(1 << (nbytes - 1).bit_length())

    def give_back(self, block: np.ndarray) -> None:
        self._idle.append(block)
