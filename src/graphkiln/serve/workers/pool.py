"""The core's side of a worker: starts it, calls it, and replaces it if it dies."""

import asyncio
import logging
import os
import socket
import subprocess
from contextlib import suppress
from typing import Any

from graphkiln.serve.core.catalog import Catalog, Servable
from graphkiln.serve.core.core import Core, Tallies
from graphkiln.serve.errors import UnavailableError
from graphkiln.serve.process import start_module
from graphkiln.serve.settings import Settings
from graphkiln.serve.workers.channel import Channel, new_shared_memory

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings, core: Core) -> None:
        self._settings, self._core = settings, core
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None

    async def open_for_inference(self) -> None:
        ours, theirs = socket.socketpair()
        shared_memory = new_shared_memory()
        with theirs:
            self._process = start_module(__package__, theirs.fileno(), shared_memory)
        channel = Channel(shared_memory, lends_slots=False)
        os.close(shared_memory)
        channel.target = self._core
        await asyncio.get_running_loop().connect_accepted_socket(lambda: channel, ours)
        await channel.call("configure", self._settings)
        self._channel = channel
        await channel.call("adopt", self._core.catalog())
        await channel.call("open_for_inference")

    async def supervise(self) -> None:
        while self._channel and self._process:
            await self._channel.closed.wait()
            status = await asyncio.to_thread(self._process.wait)
            log.error("A worker ended with status %d, and its connections with it. Starting another.", status)
            await self.open_for_inference()

    async def drain(self, timeout_secs: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._call("drain", timeout_secs), timeout_secs + 1)
        if self._process:
            self._process.kill()  # It holds nothing that is not answered.
            await asyncio.to_thread(self._process.wait)

    async def adopt(self, catalog: Catalog) -> None:
        await self._call("adopt", catalog)

    async def rehearse(self, servable: Servable) -> None:
        await self._call("rehearse", servable)

    async def tallies(self) -> Tallies:
        return await self._call("tallies") or {}

    async def _call(self, method: str, *arguments: Any) -> Any:
        with suppress(UnavailableError):  # Its successor will be brought up to date.
            return await self._channel.call(method, *arguments) if self._channel else None
        return None
