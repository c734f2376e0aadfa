"""The core as front ends see it: it runs requests, and decides which models are loaded."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from graphkiln.errors import GraphkilnError, InputError, ModelError
from graphkiln.serve.core.batching import Arrays
from graphkiln.serve.core.catalog import Catalog, Region, Servable
from graphkiln.serve.core.repository import Hooks, Repository
from graphkiln.serve.core.scheduler import Result
from graphkiln.serve.core.version import Version, load_version
from graphkiln.serve.errors import NotFoundError, UnavailableError
from graphkiln.serve.files import models_config
from graphkiln.serve.files.layout import Home, NoVersionError, Origin, Source, check_names, lone_home, repository_homes
from graphkiln.serve.files.mirror import origin_of
from graphkiln.serve.process import in_daemon_thread
from graphkiln.serve.settings import Settings

if TYPE_CHECKING:
    from graphkiln.serve.replicas.fleet import Fleet

log = logging.getLogger(__name__)

MAX_REGIONS = 4096

Tallies = dict[int, Counter[Any]]
"""Counts for each servable, by its serial."""


class Front(Protocol):
    """A front end, in this process or another."""

    async def adopt(self, catalog: Catalog) -> None: ...
    async def rehearse(self, servable: Servable) -> None: ...
    async def tallies(self) -> Tallies: ...


class Core:
    def __init__(
        self, settings: Settings, on_device_lost: Callable[[GraphkilnError], None], fleet: "Fleet | None" = None
    ) -> None:
        """With a fleet, the engines are in its replicas."""
        self.fronts: list[Front] = []
        self._on_device_lost, self._fleet = on_device_lost, fleet
        self._settings = settings
        self._repository = Repository(settings, Hooks(self.publish, self._rehearse, self._load_version))
        self._changing = asyncio.Lock()
        self._regions: dict[str, Region] = {}
        self._started = self._stopping = False
        self._last_complaint = ""

        lone = [lone_home(settings.model, settings.model_name)] if settings.model else []
        self._configured = models_config.configured_homes(settings)
        homes = lone + self._configured + repository_homes(settings.model_repository)
        check_names(homes)
        for home in homes:
            self._repository.know(home)
        self._required = self._names_to_start_with(homes)
        self._roots = [*settings.model_repository, *(origin_of(home.path) for home in self._configured)]
        self._roots += [settings.model_config_file.parent] if settings.model_config_file else []
        self._lone_names = {home.name for home in lone}

    def _names_to_start_with(self, homes: Sequence[Home]) -> list[str]:
        settings, names = self._settings, [home.name for home in homes]
        if settings.load_model and settings.model_control_mode != "explicit":
            raise InputError("--load-model needs --model-control-mode explicit.")
        if not homes and settings.model_control_mode == "none":
            raise ModelError("The repository holds no models. Each needs a folder NAME/VERSION/.")
        if settings.model_control_mode != "explicit" or "*" in settings.load_model:
            return names
        if unknown := [name for name in settings.load_model if name not in names]:
            raise ModelError(f"--load-model names {unknown[0]!r}, which is not in the repository.")
        return [home.name for home in homes if home.origin != "repository" or home.name in settings.load_model]

    # The server's life

    async def start(self) -> None:
        await self.publish()
        async with self._changing:
            for name in self._required:
                try:
                    await self._repository.update(name)
                except GraphkilnError as error:
                    # A trainer may not have exported its first version yet.
                    awaited = isinstance(error, NoVersionError) and name in self._names("base path")
                    if self._settings.exit_on_error and not (awaited and self._settings.version_poll_secs > 0):
                        raise
                    log.error("%s", error)
        self._started = True
        await self.publish()

    async def watch(self) -> None:
        """Poll for changes on disk, for ever."""
        settings = self._settings
        repository_secs = settings.repository_poll_secs if settings.model_control_mode == "poll" else 0
        await asyncio.gather(
            self._every(repository_secs, self._poll_repositories),
            self._every(settings.version_poll_secs, lambda: self._poll(self._names("base path"))),
            self._every(settings.model_config_poll_secs, self._poll_config_file),
            asyncio.Event().wait(),
        )

    async def stop_being_ready(self) -> None:
        self._stopping = True
        await self.publish()

    def catalog(self) -> Catalog:
        serving = Catalog(self._repository.entries())
        required = filter(self._repository.is_wanted, self._required) if self._settings.strict_readiness else ()
        can_run = self._fleet is None or self._fleet.running > 0
        ready = self._started and not self._stopping and can_run and all(map(serving.is_serving, required))
        return Catalog(serving.models, ready, dict(self._regions))

    async def publish(self) -> None:
        await asyncio.gather(*(front.adopt(self.catalog()) for front in self.fronts))

    async def _rehearse(self, servable: Servable) -> None:
        for front in list(self.fronts):
            await front.rehearse(servable)

    async def _load_version(self, serial: int, source: Source) -> Version:
        if self._fleet:
            return await self._fleet.load_version(serial, source)
        return await in_daemon_thread(load_version, serial, source, self._settings, self._on_device_lost)

    # Polling

    async def _every(self, seconds: float, poll: Callable[[], Awaitable[Any]]) -> None:
        while seconds > 0:
            await asyncio.sleep(seconds)
            async with self._changing:
                try:
                    await poll()
                except GraphkilnError as error:
                    if str(error) != self._last_complaint:
                        log.error("%s", error)
                    self._last_complaint = str(error)

    def _names(self, origin: Origin) -> list[str]:
        return [home.name for home in self._repository.homes() if home.origin == origin]

    async def _poll(self, names: Sequence[str]) -> None:
        for name in filter(self._repository.is_wanted, names):
            try:
                await self._repository.update(name, polling=True)
            except GraphkilnError as error:
                log.error("%s", error)

    async def _poll_repositories(self) -> None:
        homes = await in_daemon_thread(repository_homes, self._settings.model_repository)
        for error in await self._replace("repository", homes, polling=True):
            log.error("%s", error)

    async def _poll_config_file(self) -> None:
        homes = await in_daemon_thread(models_config.configured_homes, self._settings)
        if homes != self._configured:
            self._configured = homes
            for error in await self._replace("base path", homes, polling=False):
                log.error("%s", error)

    async def _replace(self, origin: Origin, homes: Sequence[Home], polling: bool) -> list[GraphkilnError]:
        """Serve `homes` in place of the models that came the same way."""
        errors = []
        for home in homes:
            try:
                self._repository.know(home)
                await self._repository.update(home.name, polling)
            except GraphkilnError as error:
                errors.append(error)
        for name in set(self._names(origin)) - {home.name for home in homes} - self._lone_names:
            await self._repository.forget(name)
        return errors

    # What front ends call

    async def run(self, serial: int, method: str, inputs: Arrays, priority: int, timeout_secs: float) -> Result:
        if (version := self._repository.running.get(serial)) is None:
            raise UnavailableError("The model was unloaded.")
        return await version.schedulers[method].run(inputs, priority, timeout_secs)

    async def tallies(self) -> Tallies:
        """The counts of all front ends, added up."""
        totals: Tallies = {
            serial: Counter(waiting=sum(scheduler.waiting for scheduler in set(version.schedulers.values())))
            for serial, version in self._repository.running.items()
        }
        for tallies in await asyncio.gather(*(front.tallies() for front in self.fronts)):
            for serial in tallies.keys() & totals.keys():
                latest = max(totals[serial]["last inference"], tallies[serial]["last inference"])
                totals[serial].update(tallies[serial])
                totals[serial]["last inference"] = latest
        return totals

    async def rescan(self) -> None:
        """Note the models that have been put in the repositories since the start."""
        if self._settings.model_control_mode == "explicit":
            for home in await in_daemon_thread(repository_homes, self._settings.model_repository):
                self._repository.know(home)
            await self.publish()

    async def load(self, name: str, config_override: str | None) -> None:
        async def change() -> None:
            # The name is looked up among the folders that were found, and is never made into a path.
            await self.rescan()
            if name not in (home.name for home in self._repository.homes()):
                raise NotFoundError(f"Failed to load {name!r}: it is not in the model repository.")
            await self._repository.load(name, config_override)

        await self._on_command(change)

    async def unload(self, name: str, with_members: bool) -> None:
        await self._on_command(lambda: self._repository.unload(name, with_members))

    async def reload_config(self, serialized: bytes) -> None:
        async def change() -> None:
            listed = models_config.serving.ModelServerConfig.FromString(serialized)
            homes = models_config.listed_homes(listed, self._roots)
            if errors := await self._replace("base path", homes, polling=False):
                raise errors[0]

        await self._on_command(change)

    async def _on_command(self, change: Callable[[], Awaitable[None]]) -> None:
        if self._settings.model_control_mode != "explicit":
            raise UnavailableError("Explicit model load / unload is not allowed without --model-control-mode explicit.")

        async def alone() -> None:
            async with self._changing:
                await change()

        await asyncio.shield(alone())  # A client that gives up must not leave a model half loaded.

    async def register_region(self, region: Region) -> None:
        if region.name in self._regions:
            raise InputError(f"The shared memory region {region.name!r} is already registered.")
        if len(self._regions) >= MAX_REGIONS:
            raise InputError(f"No more than {MAX_REGIONS} shared memory regions can be registered.")
        self._regions[region.name] = region
        await self.publish()

    async def unregister_region(self, name: str) -> None:
        """With no name, all of them."""
        self._regions = {other: region for other, region in self._regions.items() if name not in ("", other)}
        await self.publish()
