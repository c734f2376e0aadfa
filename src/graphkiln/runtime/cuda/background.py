"""Threads that tune in the background, and that neither hold up the end of the process nor are cut off by it.

Python ends a daemon thread wherever it next wants the lock, and within PyTorch that aborts the process.
"""

import atexit
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")

_LONGEST_WAIT = 10  # seconds

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_is_exiting = threading.Event()
_submitting = threading.Lock()


def start(work: Callable[[], None]) -> None:
    _threads.add(thread := threading.Thread(target=work, name="graphkiln-tuner", daemon=True))
    thread.start()


def leave_if_exiting() -> None:
    """Called wherever such a thread can safely end."""
    if _is_exiting.is_set() and threading.current_thread() in _threads:
        raise SystemExit


def mapped(pool: Any, function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """As `pool.map`. At exit, the pool would wait for all its work, so that of such a thread is abandoned."""
    if threading.current_thread() not in _threads:
        return pool.map(function, items)
    with _submitting:
        leave_if_exiting()
        _abandon_at_exit(pool, is_started=False)
        results = pool.map(function, items)
        _abandon_at_exit(pool, is_started=True)
        return results


@functools.cache
def _abandon_at_exit(pool: Any, *, is_started: bool) -> None:
    """Hooks run backwards, and a pool adds its own as it starts. An exit may also come while it does so."""

    def abandon() -> None:
        _is_exiting.set()
        with _submitting:
            pool.shutdown(kill_workers=True)

    threading._register_atexit(abandon)  # type: ignore[attr-defined]


@atexit.register
def _wait_for_threads() -> None:
    _is_exiting.set()
    for thread in list(_threads):
        thread.join(_LONGEST_WAIT)
