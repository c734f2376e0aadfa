"""The server's side of the replicas: it deploys them, has them build each version, and hands them its requests."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.config import AutoscalingConfig
from ray.serve.exceptions import RayServeException

from graphkiln.errors import GraphkilnError, InputError, ModelError, listing
from graphkiln.serve.core.batching import Arrays, byte_size
from graphkiln.serve.core.scheduler import Result
from graphkiln.serve.core.version import Version
from graphkiln.serve.errors import UnavailableError
from graphkiln.serve.files.layout import Source
from graphkiln.serve.files.mirror import with_urls
from graphkiln.serve.process import in_daemon_thread
from graphkiln.serve.replicas.cluster import shares
from graphkiln.serve.replicas.ledger import Ledger
from graphkiln.serve.replicas.parcel import Parcel, pack
from graphkiln.serve.replicas.replica import Built, Orders, Replica
from graphkiln.serve.settings import Settings

log = logging.getLogger(__name__)

_LOOK_SECS = 0.5
_HEALTH_SECS = 2
_TARGET_REQUESTS = 8  # Ray's 2 would add a replica before there was anything to batch.
_RUNNING_REQUESTS = 256  # What a replica may be running, beside those in its queue.
_RAY_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
_NO_REPLICA = "No replica is running. Ray is starting another."


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.running = 0
        """How many replicas take requests."""
        self._name = f"graphkiln-{secrets.token_hex(4)}"  # Serials mean nothing to another server's replicas.
        self._orders = Orders()
        self._handle: Any = None
        self._last_complaint = ""
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)  # It resets its level.
        reserved = shares(settings, ray.cluster_resources())
        self._ledger = Ledger(self._orders)
        deploy: Any = serve.deployment(
            ray_actor_options=reserved,
            # Requests wait in our queues, where they can be joined, and not in Ray's.
            max_ongoing_requests=1 << 20,
            health_check_period_s=_HEALTH_SECS,
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=max(settings.exit_timeout_secs, 1),
            **_scaling(settings),
        )
        self._application = deploy(Replica).bind(self._ledger, reserved["num_gpus"] > 0)

    async def start(self) -> None:
        def deploy() -> Any:
            serve.start(proxy_location="Disabled", logging_config=_RAY_LOGGING)
            return serve.run(self._application, name=self._name, route_prefix=None, logging_config=_RAY_LOGGING)

        log.info("Starting replicas, as the Ray Serve application %s.", self._name)
        deploying = asyncio.ensure_future(in_daemon_thread(deploy))
        while (await asyncio.wait([deploying], timeout=10))[1]:
            await self._look()  # It tells why, if the cluster has no room.
        try:
            self._handle = deploying.result()
        except (RuntimeError, RayError, RayServeException) as error:
            raise UnavailableError(f"Ray could not start the replicas. {error}") from None
        await self._look()

    async def watch(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Count the replicas, for ever."""
        while True:
            before = self.running
            await asyncio.sleep(_LOOK_SECS)
            await self._look()
            if self.running != before:
                await on_change()

    def close(self) -> None:
        if self.settings.ray_address:  # Our own Ray ends with all that is in it.
            with suppress(RayError, RayServeException, TimeoutError):
                serve.delete(self._name)

    async def _look(self) -> None:
        try:
            await self._ledger.read()
            application = (await in_daemon_thread(serve.status)).applications.get(self._name)
        except RayError as error:
            raise UnavailableError(f"Ray has failed, so the server is stopping. {error}") from None
        if application is None and self._handle:
            raise UnavailableError(f"The application {self._name} was deleted from Ray, so the server is stopping.")
        for status in application.deployments.values() if application else ():
            if (running := status.replica_states.get("RUNNING", 0)) != self.running:  # type: ignore[call-overload]
                log.log(logging.INFO if running else logging.ERROR, "Replicas running: %d.", running)
                self.running = running
            lacks_room = "more than" in status.message  # "... taken more than 30s to be scheduled", and what it lacks
            if (lacks_room or status.status == "UNHEALTHY") and status.message != self._last_complaint:
                log.warning("Ray says: %s", status.message)
                self._last_complaint = status.message

    async def load_version(self, serial: int, source: Source) -> Version:
        """One replica tries it first, so that a model which kills a process does not kill them all."""
        parcel = await in_daemon_thread(pack, source, self.settings)
        try:
            built = await self._try_out(serial, parcel)
            for warning in built.warnings:
                log.warning("%s", with_urls(warning))
            if isinstance(built.outcome, GraphkilnError):
                raise built.outcome
            if errors := await self._order(replace(self._orders, parcels={**self._orders.parcels, serial: parcel})):
                raise errors[0]
        except GraphkilnError:
            await self.retire(serial)
            raise
        remote = _RemoteVersion(self, self._handle.run, serial)
        schedulers: Any = {name: _RemoteScheduler(remote, name) for name in built.outcome.servable.methods}
        return replace(built.outcome, source=source, schedulers=schedulers)

    async def _try_out(self, serial: int, parcel: Parcel) -> Built:
        assert self.settings.replicas
        try:
            with suppress(RayActorError):
                return await self._handle.build.remote(serial, parcel)
            # The death may have had another cause. Lest it had not, the second try waits until one can be spared.
            await asyncio.sleep(2 * _HEALTH_SECS)
            while self.running < self.settings.replicas[0]:
                await asyncio.sleep(_LOOK_SECS)
            return await self._handle.build.remote(serial, parcel)
        except RayActorError:
            raise ModelError("Two replicas died as they built it, perhaps for want of memory.") from None
        except (RayError, RayServeException) as error:
            raise ModelError(f"Ray could not have it built. {error}") from None

    async def retire(self, serial: int) -> None:
        if serial not in self._orders.retired:
            parcels = {other: parcel for other, parcel in self._orders.parcels.items() if other != serial}
            await self._order(Orders(parcels, self._orders.retired | {serial}))

    async def _order(self, orders: Orders) -> list[GraphkilnError]:
        """A replica that does not hear of it, being dead or not yet born, reads the ledger."""
        self._orders, replies = orders, []
        with suppress(RayError, RayServeException):
            await self._ledger.write(orders)
            replies = await self._handle.broadcast("follow", orders).results_async(return_exceptions=True)
        return [error for reply in replies if isinstance(reply, list) for error in reply]


class _RemoteVersion:
    """Keeps the requests that are on their way to replicas within limits, as a queue does those that have arrived."""

    def __init__(self, fleet: Fleet, method: Any, serial: int) -> None:
        self._fleet, self._method, self._serial = fleet, method, serial
        self._in_flight = self._held_bytes = 0

    async def run(self, name: str, inputs: Arrays, priority: int, timeout_secs: float) -> Result:
        settings, running = self._fleet.settings, self._fleet.running
        if not running:
            raise UnavailableError(_NO_REPLICA)
        most = running * (settings.max_queue_size + _RUNNING_REQUESTS)
        if self._in_flight >= most or self._held_bytes > settings.max_held_bytes:
            raise UnavailableError("The server is overloaded: too many requests are with the model's replicas.")
        size = byte_size(inputs)
        self._in_flight += 1
        self._held_bytes += size
        try:
            # A run changes nothing, so it can be repeated. Once is all, lest the request be what kills replicas.
            for _ in range(2):
                with suppress(RayActorError):
                    outcome = await self._ask(name, inputs, priority, timeout_secs)
                    if isinstance(outcome, GraphkilnError):
                        raise outcome
                    return outcome
            raise UnavailableError("Two replicas died while they had the request.")
        except RayServeException:
            raise UnavailableError(_NO_REPLICA) from None
        finally:
            self._in_flight -= 1
            self._held_bytes -= size

    async def _ask(self, *request: Any) -> Any:
        response = self._method.remote(self._serial, *request)
        reply = asyncio.ensure_future(response)
        try:
            # A replica times its own queue, so what is left is to not wait for one that is not there.
            while (await asyncio.wait([reply], timeout=_LOOK_SECS))[1]:
                if not self._fleet.running:
                    raise UnavailableError(_NO_REPLICA)
            return reply.result()
        finally:
            if not reply.done():
                response.cancel()
                reply.cancel()
                reply.add_done_callback(lambda _: reply.cancelled() or reply.exception())  # or asyncio would log it

    async def close(self) -> None:
        while self._in_flight:
            await asyncio.sleep(0.01)
        await self._fleet.retire(self._serial)


class _RemoteScheduler:
    """Stands in for the scheduler of one signature."""

    def __init__(self, version: _RemoteVersion, name: str) -> None:
        self._version, self._name = version, name
        self.waiting = 0

    async def run(self, inputs: Arrays, priority: int = 0, timeout_secs: float = 0) -> Result:
        self.waiting += 1
        try:
            return await self._version.run(self._name, inputs, priority, timeout_secs)
        finally:
            self.waiting -= 1

    async def close(self) -> None:
        await self._version.close()


def _scaling(settings: Settings) -> dict[str, Any]:
    assert settings.replicas
    least, most = settings.replicas
    if least == most:
        return {"num_replicas": least}
    given = dict(option.partition("=")[::2] for option in settings.autoscaling)
    known = sorted(AutoscalingConfig.model_fields.keys() - {"min_replicas", "max_replicas", "policy"})
    if unknown := given.keys() - known:
        raise InputError(f"--autoscaling takes {listing(known, len(known))}, not {listing(unknown)}.")
    config: dict[str, Any] = {"target_ongoing_requests": _TARGET_REQUESTS, **given}
    try:
        return {"autoscaling_config": AutoscalingConfig(min_replicas=least, max_replicas=most, **config)}
    except ValueError as error:
        fault = error.errors()[0]  # type: ignore[attr-defined]
        raise InputError(f"Cannot use --autoscaling {' '.join(map(str, fault['loc']))}: {fault['msg']}.") from None
