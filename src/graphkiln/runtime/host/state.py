"""What the variables and tables that a model updates hold between calls."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from graphkiln.ir.effects import READ_STATE, WRITE_STATE
from graphkiln.ir.host import runs

# What the call in hand started from, and what it leaves. Outside a `State.call`, each run starts afresh.
_CALL: ContextVar[tuple[Mapping[int, np.ndarray], dict[int, np.ndarray]] | None] = ContextVar("call", default=None)


class State:
    def __init__(self) -> None:
        self._slots: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    @contextmanager
    def call(self) -> Iterator[None]:
        """Calls take turns, and one that fails changes nothing."""
        with self._lock:
            written: dict[int, np.ndarray] = {}
            token = _CALL.set((self._slots, written))
            try:
                yield
            finally:
                _CALL.reset(token)
            self._slots |= written

    def reset(self) -> None:
        with self._lock:
            self._slots.clear()


@runs(READ_STATE)
def read(first: np.ndarray, *, slot: int) -> np.ndarray:
    return call[0].get(slot, first) if (call := _CALL.get()) else first


@runs(WRITE_STATE)
def write(value: np.ndarray, *, slot: int) -> bool:
    if call := _CALL.get():
        call[1][slot] = kept = value.copy()  # the caller may own `value`
        kept.flags.writeable = False
    return True
