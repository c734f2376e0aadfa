"""A worker: it answers on the server's ports until the core closes their channel."""

import asyncio
import socket
import sys
from typing import Any

from graphkiln.serve import process
from graphkiln.serve.core.catalog import Servable
from graphkiln.serve.listeners import Listeners
from graphkiln.serve.settings import Settings
from graphkiln.serve.workers.channel import Channel, Remote


class _WorkerListeners(Listeners):
    async def rehearse(self, servable: Servable) -> None:
        process.tidy_memory()  # as the core does for each new version
        await super().rehearse(servable)


class _Unconfigured:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def configure(self, settings: Settings) -> None:
        process.start_logging(settings)
        core: Any = Remote(self._channel)
        self._channel.target = _WorkerListeners(settings, core)
        process.tidy_memory()


async def _main(connection: int, shared_memory: int) -> None:
    channel = Channel(shared_memory, lends_slots=True)
    channel.target = _Unconfigured(channel)
    await asyncio.get_running_loop().connect_accepted_socket(lambda: channel, socket.socket(fileno=connection))
    await channel.closed.wait()


if __name__ == "__main__":
    process.leave_stopping_to_parent()
    process.run(_main(*map(int, sys.argv[1:])))
