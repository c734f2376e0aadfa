"""What a protocol adapter works with: the catalog of models, a way to run them, and the core for all else."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import TYPE_CHECKING

from graphkiln.serve.core.batching import Arrays, classify
from graphkiln.serve.core.catalog import Catalog, Method, Servable
from graphkiln.serve.core.ensemble import run_ensemble
from graphkiln.serve.core.scheduler import Timing
from graphkiln.serve.errors import UnauthenticatedError, status_code
from graphkiln.serve.front.lists.reader import Reader
from graphkiln.serve.front.statistics import Tally, Trace
from graphkiln.serve.settings import Settings

if TYPE_CHECKING:
    from graphkiln.serve.core.core import Core, Tallies


class Frontend:
    def __init__(self, settings: Settings, core: "Core") -> None:
        self.settings = settings
        self.core = core
        """The core itself or, in a worker, a stand-in that forwards each call."""
        self.catalog = Catalog()
        self.list_reader = Reader()
        self._tallies: dict[int, Tally] = {}

    def adopt(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._tallies = {each.serial: self._tallies.get(each.serial) or Tally() for each in catalog.servables}

    def tallies(self) -> "Tallies":
        return {serial: tally.read() for serial, tally in self._tallies.items()}

    def authenticate(self, authorization: str) -> None:
        scheme, _, offered = authorization.partition(" ")
        expected = (self.settings.token or "").encode()
        if scheme.lower() != "bearer" or not hmac.compare_digest(offered.encode(errors="replace").strip(), expected):
            raise UnauthenticatedError("This server needs its token, in the header 'Authorization: Bearer TOKEN'.")

    def find(self, name: str, version: int | None, trace: Trace) -> Servable:
        """The servable for a request. It stays loaded for a `run` that follows with no `await` in between."""
        trace.servable = self.catalog.find(name, version)
        return trace.servable

    async def run(
        self, trace: Trace, method: Method, inputs: Arrays, priority: int = 0, timeout_secs: float = 0
    ) -> Arrays:
        """Run inputs that have been checked, on the servable that `find` gave."""
        servable = trace.servable
        assert servable
        trace.parsed = perf_counter_ns()
        if servable.stages:

            async def run_member(member: Servable, given: Arrays) -> Arrays:
                with self.tracing("ensemble", trace.api) as inner:
                    inner.servable = member
                    return await self.run(inner, member.main_method, given, priority, timeout_secs)

            outputs = await run_ensemble(servable, inputs, lambda *key: self.catalog.find(*key), run_member)
            rows = classify(inputs)[0]
            trace.timing = Timing(0, 0, perf_counter_ns() - trace.parsed, 0, rows, rows)
        else:
            outputs, trace.timing = await self.core.run(servable.serial, method.name, inputs, priority, timeout_secs)
        trace.answered = perf_counter_ns()
        return outputs

    @contextmanager
    def tracing(self, entrypoint: str, api: str = "") -> Iterator[Trace]:
        """A trace that is counted when the block ends."""
        trace, code = Trace(entrypoint, api), "CANCELLED"
        try:
            yield trace
            code = "OK"
        except Exception as error:
            code = status_code(error)
            raise
        finally:
            self.finish(trace, code)

    def finish(self, trace: Trace, code: str) -> None:
        if trace.servable and (tally := self._tallies.get(trace.servable.serial)):
            tally.record(trace, code)
