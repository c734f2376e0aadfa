"""A replica: a process of Ray Serve's that holds every loaded version, behind the ordinary schedulers."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ray import serve
from ray.exceptions import ActorDiedError, OwnerDiedError

from graphkiln.errors import GraphkilnError, ModelError, UnsupportedError
from graphkiln.serve import process
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.scheduler import Result
from graphkiln.serve.core.version import Version, load_version
from graphkiln.serve.errors import UnavailableError
from graphkiln.serve.replicas.cluster import confine_replica
from graphkiln.serve.replicas.ledger import Ledger
from graphkiln.serve.replicas.parcel import Parcel, unpacked
from graphkiln.serve.settings import Settings


@dataclass(frozen=True)
class Orders:
    """By serial, the versions that every replica must hold, and those that none may."""

    parcels: Mapping[int, Parcel] = field(default_factory=dict)
    retired: frozenset[int] = frozenset()


class Built(NamedTuple):
    outcome: Version | GraphkilnError
    """A version comes without its schedulers."""
    warnings: list[str]


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: deque[str] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(self.format(record))


class Replica:
    """Errors that a user can cause are returned. Ray would wrap one that is raised, and log it as a fault."""

    async def __init__(self, ledger: Ledger, has_gpu: bool) -> None:  # type: ignore[misc]
        if not has_gpu:  # or it would take a card that Ray has given to others
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        confine_replica()
        process.start_logging(Settings())
        logging.getLogger("graphkiln").addHandler(warnings := _Warnings())
        self._warnings = warnings.messages
        self._ledger = ledger
        self._builds: dict[int, asyncio.Task[Built]] = {}
        self._versions: dict[int, Version] = {}
        self._fault: GraphkilnError | None = None
        self._catching_up: asyncio.Task[Any] | None = None
        orders = None
        while (latest := await ledger.read()).parcels.keys() != (orders and orders.parcels.keys()):
            if errors := await self.follow(orders := latest):
                raise errors[0]

    async def build(self, serial: int, parcel: Parcel) -> Built:
        if serial not in self._builds:
            self._builds[serial] = asyncio.create_task(self._build(serial, parcel))
        return await asyncio.shield(self._builds[serial])

    async def follow(self, orders: Orders) -> list[GraphkilnError]:
        for serial in orders.retired & self._builds.keys():
            await self._drop(serial)
        outcomes = [(await self.build(serial, parcel)).outcome for serial, parcel in orders.parcels.items()]
        return [outcome for outcome in outcomes if isinstance(outcome, GraphkilnError)]

    async def run(
        self, serial: int, method: str, inputs: Arrays, priority: int, timeout_secs: float
    ) -> Result | GraphkilnError:
        if serial not in self._versions:  # The order came just as this replica was joining.
            await self._catch_up(await self._ledger.read())
        if (version := self._versions.get(serial)) is None:
            return UnavailableError("The replica that was asked does not have the model.")
        try:
            return await version.schedulers[method].run(inputs, priority, timeout_secs)
        except GraphkilnError as error:
            return error

    async def check_health(self) -> None:
        """Ray Serve calls it, and replaces a replica in which it raises."""
        if self._fault:
            raise self._fault
        try:
            orders = await self._ledger.read()
        except (ActorDiedError, OwnerDiedError):  # The server was killed, and its replicas must not keep their GPUs.
            await asyncio.to_thread(serve.delete, serve.get_replica_context().app_name, _blocking=False)
            return
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = asyncio.create_task(self._catch_up(orders))

    async def _catch_up(self, orders: Orders) -> None:
        """Nobody waits to hear of an error here, and a replica that lacks a version must not stay."""
        if await self.follow(orders):
            latest = await self._ledger.read()
            self._fault = next(iter(await self.follow(latest)), self._fault)

    async def _build(self, serial: int, parcel: Parcel) -> Built:
        built = await process.in_daemon_thread(self._load, serial, parcel)
        if isinstance(version := built.outcome, GraphkilnError):
            return built
        self._versions[serial] = version
        if version.has_state:
            await self._close(serial)
            reason = "Its runs change its variables or tables, which replicas cannot share. Leave out --replicas."
            return Built(UnsupportedError(reason), [])
        process.tidy_memory()
        return Built(replace(version, source=parcel.source, schedulers={}), built.warnings)

    def _load(self, serial: int, parcel: Parcel) -> Built:
        self._warnings.clear()
        root = "\0"
        outcome: Version | GraphkilnError
        try:
            with unpacked(parcel) as (source, settings, root):
                outcome = load_version(serial, source, settings, self._device_lost)
        except GraphkilnError as error:
            outcome = type(error)(str(error).replace(root, ""))
        except OSError as error:
            outcome = ModelError(f"{error.filename}: {error.strerror}.".replace(root, ""))
        return Built(outcome, [message.replace(root, "") for message in self._warnings])

    def _device_lost(self, error: GraphkilnError) -> None:
        self._fault = error

    async def _drop(self, serial: int) -> None:
        if build := self._builds.pop(serial, None):
            await asyncio.wait([build])
            await self._close(serial)
            process.tidy_memory()

    async def _close(self, serial: int) -> None:
        if version := self._versions.pop(serial, None):
            for scheduler in set(version.schedulers.values()):
                await scheduler.close()
