"""Settings of the whole process that keep a server's latency low and even."""

import asyncio
import ctypes
import fcntl
import gc
import logging
import os
import platform
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from graphkiln.errors import InputError
from graphkiln.serve.settings import Settings

T = TypeVar("T")

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_HEAP_BLOCK = 32 << 20
_SPARE_HEAP = 256 << 20
_MOST_HEAPS = 4  # Each keeps its own spare, and threads that come and go would visit eight for each core.
_EXPECTED_FILES = 4096


def run(main: Coroutine[Any, Any, T]) -> T:
    # A thread that wants the interpreter waits 5 ms by default, which is ten runs of a GPU engine.
    sys.setswitchinterval(0.0002)
    keep_freed_memory()
    with suppress(ValueError, OSError):  # The usual 1,024 files would run out before a queue is full.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        # Linux doubles the table of files as it fills, and once there are threads that takes milliseconds each time.
        os.close(fcntl.fcntl(2, fcntl.F_DUPFD, min(most, _EXPECTED_FILES) - 1))
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(main)


def keep_freed_memory() -> None:
    """Or each large body is fresh memory, whose page faults cost more than receiving it."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _SPARE_HEAP)
        _GLIBC.mallopt(_M_ARENA_MAX, _MOST_HEAPS)


def tidy_memory() -> None:
    """Give back what a build or an unloaded model left, and spare requests a collector's walk over what remains."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
        bytearray(b"\1") * (_LARGEST_HEAP_BLOCK // 2)  # Touched and freed, it is there for the next bodies.


async def in_daemon_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but a server that is told to stop does not wait for it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="build", daemon=True).start()
    return await asyncio.wrap_future(future)


def start_module(name: str, *descriptors: int) -> subprocess.Popen[bytes]:
    """Run one of our modules in a process of its own. It inherits the files, and gets their numbers as arguments."""
    command = [sys.executable, "-P", "-m", name, *map(str, descriptors)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL, env=environment)


def leave_stopping_to_parent() -> None:
    """A terminal or systemd signals every process of the server, but only the first knows when all is answered."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)


def start_logging(settings: Settings) -> None:
    try:
        handler = logging.FileHandler(settings.log_file) if settings.log_file else logging.StreamHandler()
    except OSError as error:
        raise InputError(f"Cannot write the log to {settings.log_file}: {error.strerror}.") from None
    handler.setFormatter(logging.Formatter("{asctime} {levelname:<7} {message}", style="{"))
    logger = logging.getLogger("graphkiln")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    logging.getLogger("graphkiln.serve").setLevel(logging.DEBUG if settings.log_verbose else logging.INFO)
