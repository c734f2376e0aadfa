"""Keeps the loaded versions of each model in step with its folder. A version goes only once its successor serves."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from graphkiln.errors import GraphkilnError, ModelError
from graphkiln.serve.core.catalog import UNLOADED, Catalog, Entry, Servable, Status
from graphkiln.serve.core.ensemble import assemble, steps_of
from graphkiln.serve.core.version import Version
from graphkiln.serve.errors import blame, printable
from graphkiln.serve.files.config import ENSEMBLE
from graphkiln.serve.files.layout import Home, Source, name_clash, read_sources, require_whole_rewrite
from graphkiln.serve.files.mirror import discard, naming_urls
from graphkiln.serve.process import in_daemon_thread, tidy_memory
from graphkiln.serve.settings import Settings

log = logging.getLogger(__name__)

_SETTLE_SECS = 0.25  # Files that a poll finds must be this old, lest they are still being copied.
_REMEMBERED_VERSIONS = 8


@dataclass
class _Model:
    home: Home
    wanted: bool = False
    versions: dict[int, Version] = field(default_factory=dict)
    statuses: dict[int, Status] = field(default_factory=dict)
    version_labels: dict[str, int] = field(default_factory=dict)
    failed: dict[int, Source] = field(default_factory=dict)
    fault: str = ""

    def entry(self) -> Entry:
        servables = {number: version.servable for number, version in self.versions.items()}
        return Entry(servables, dict(sorted(self.statuses.items())), dict(self.version_labels), self.fault)


@dataclass(frozen=True)
class Hooks:
    publish: Callable[[], Awaitable[None]]
    """Gives every front end the new catalog, and returns once none can send a request by the old one."""
    rehearse: Callable[[Servable], Awaitable[None]]
    load_version: Callable[[int, Source], Awaitable[Version]]


class Repository:
    """One coroutine at a time may change it."""

    def __init__(self, settings: Settings, hooks: Hooks) -> None:
        self.running: dict[int, Version] = {}
        """By serial. It includes those that are being warmed or drained."""
        self._settings, self._hooks = settings, hooks
        self._models: dict[str, _Model] = {}
        self._serials = itertools.count()

    def entries(self) -> dict[str, Entry]:
        return {name: model.entry() for name, model in self._models.items()}

    def homes(self) -> list[Home]:
        return [model.home for model in self._models.values()]

    def is_wanted(self, name: str) -> bool:
        return name in self._models and self._models[name].wanted

    def know(self, home: Home) -> None:
        """Note where a model is, without loading it."""
        model = self._models.setdefault(home.name, _Model(home))
        if model.home.origin != home.origin:
            raise name_clash(model.home, home)
        if model.home.path != home.path:
            discard(model.home.path)
        model.home = replace(home, config_override=model.home.config_override)

    async def forget(self, name: str) -> None:
        await self.unload(name)
        del self._models[name]
        await self._hooks.publish()

    async def load(self, name: str, config_override: str | None = None) -> None:
        model = self._models[name]
        previous, model.home = model.home, replace(model.home, config_override=config_override)
        try:
            await self.update(name)
        except GraphkilnError:
            model.home = previous
            raise

    async def unload(self, name: str, with_members: bool = False) -> None:
        if model := self._models.get(name):
            members = {step.model for version in model.versions.values() for step in version.servable.members}
            model.wanted, model.fault, model.failed = False, "", {}
            await self._retire(model, list(model.versions))
            if model.home.origin != "lone":  # which is fetched at the start only
                discard(model.home.path)
            for member in members if with_members else ():
                await self.unload(member, with_members)

    async def update(self, name: str, polling: bool = False, within: Sequence[str] = ()) -> None:
        """Load what is new or changed, then retire what is no longer selected. A poll does not repeat a failure."""
        model = self._models[name]
        model.wanted = True
        sources = await self._read(model, polling)
        if sources is None:
            return
        errors = []
        for source in sources:
            if self._is_loaded(model, source) or (polling and await self._must_wait(model, source)):
                continue
            try:
                await self._load(model, source, polling, within)
            except GraphkilnError as error:
                errors.append(error)
        if all(self._is_loaded(model, source) for source in sources):
            await self._conclude(model, sources)
        if errors:
            raise errors[0]

    async def _read(self, model: _Model, polling: bool) -> list[Source] | None:
        previous = model.fault
        try:
            sources = await in_daemon_thread(read_sources, model.home, self._settings)
            model.fault = ""
        except GraphkilnError as error:
            model.fault = printable(str(error))
            if polling and model.fault == previous:
                return None
            raise
        finally:
            if model.fault != previous:
                await self._hooks.publish()
        return sources

    @staticmethod
    def _is_loaded(model: _Model, source: Source) -> bool:
        return source.version in model.versions and model.versions[source.version].source == source

    @staticmethod
    async def _must_wait(model: _Model, source: Source) -> bool:
        # An ensemble fails for want of a member too, and costs nothing to try again.
        if model.failed.get(source.version) == source and source.config.platform != ENSEMBLE:
            return True
        await asyncio.sleep(_SETTLE_SECS)
        return await asyncio.to_thread(source.has_changed)

    async def _load(self, model: _Model, source: Source, polling: bool, within: Sequence[str]) -> None:
        number, started = source.version, time.monotonic()
        if number not in model.versions:
            model.statuses[number] = Status("LOADING")
            await self._hooks.publish()
        log.info("Loading %s.", source)
        try:
            with naming_urls(), blame(str(source)):
                if polling and number in model.versions:  # Whoever asks for a load says that the files are whole.
                    require_whole_rewrite(model.versions[number].source, source)
                version = await self._build(source, within)
        except GraphkilnError as error:
            model.failed[number] = source
            model.statuses[number] = Status(
                "READY" if number in model.versions else "UNAVAILABLE", printable(str(error))
            )
            await self._hooks.publish()
            raise
        self.running[version.servable.serial] = version
        replaced = model.versions.get(number)
        if replaced is None:
            tidy_memory()  # first, as it would undo some of the rehearsal
        if version.can_rehearse:
            await self._hooks.rehearse(version.servable)
        model.versions[number], model.statuses[number] = version, Status("READY")
        model.failed.pop(number, None)
        await self._hooks.publish()
        log.info("Serving %s (%s) after %.1f s.", source, version.description, time.monotonic() - started)
        if replaced:
            await self._close(replaced)
            del replaced
            tidy_memory()

    async def _build(self, source: Source, within: Sequence[str]) -> Version:
        serial = next(self._serials)
        if source.config.platform != ENSEMBLE:
            return await self._hooks.load_version(serial, source)
        within = [*within, source.config.name]
        for step in steps_of(source.config):
            if step.model in within:
                raise ModelError("The ensemble is among its own members.")
            if step.model not in self._models:
                raise ModelError(f"Its member {step.model!r} is not in the repository.")
            if not self._models[step.model].versions:
                await self.update(step.model, polling=self._models[step.model].wanted, within=within)
        return Version(source, assemble(serial, source, Catalog(self.entries())), "an ensemble")

    async def _conclude(self, model: _Model, sources: Sequence[Source]) -> None:
        """Every selected version serves, so labels can move to them and the others can go."""
        before = (model.version_labels, dict(model.statuses))
        selected = {source.version for source in sources}
        model.version_labels = dict(model.home.version_labels)
        for number in list(model.failed):
            del model.failed[number], model.statuses[number]
        model.statuses |= dict.fromkeys(selected, Status("READY"))
        if stale := [number for number in model.versions if number not in selected]:
            await self._retire(model, stale)
        elif before != (model.version_labels, model.statuses):
            await self._hooks.publish()

    async def _retire(self, model: _Model, numbers: Sequence[int]) -> None:
        retired = [model.versions.pop(number) for number in numbers]
        model.statuses |= dict.fromkeys(numbers, UNLOADED)
        past = [number for number, status in model.statuses.items() if status == UNLOADED]
        for number in past[: -max(_REMEMBERED_VERSIONS, len(numbers))]:
            del model.statuses[number]
        await self._hooks.publish()
        while retired:
            log.info("Unloading %s.", retired[-1].source)
            await self._close(retired.pop())
        tidy_memory()

    async def _close(self, version: Version) -> None:
        del self.running[version.servable.serial]
        for scheduler in set(version.schedulers.values()):
            await scheduler.close()
