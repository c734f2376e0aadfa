"""The life of a server: open the ports, build the models, answer until told to stop, then drain."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphkiln.errors import DeviceError, GraphkilnError, InputError, listing
from graphkiln.serve import process
from graphkiln.serve.core.core import Core
from graphkiln.serve.listeners import Listeners
from graphkiln.serve.replicas.cluster import connected
from graphkiln.serve.settings import SHARED_OPTIONS, Address, Settings
from graphkiln.serve.workers.pool import Worker

if TYPE_CHECKING:
    from graphkiln.serve.replicas.fleet import Fleet

log = logging.getLogger(__name__)

_LISTENERS = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}


def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM. Call it from the main thread."""
    _check(settings)
    process.start_logging(settings)
    settings = _with_ports_chosen(settings)
    with _fleet(settings) as fleet:
        process.run(_live(settings, fleet))


@contextmanager
def _fleet(settings: Settings) -> Iterator["Fleet | None"]:
    if not settings.replicas:
        yield None
        return
    with connected(settings.ray_address):
        from graphkiln.serve.replicas.fleet import Fleet

        with closing(Fleet(settings)) as fleet:
            yield fleet


def _check(settings: Settings) -> None:
    if not (settings.model or settings.model_repository or settings.model_base_path or settings.model_config_file):
        raise InputError("There is nothing to serve. Give a model, --model-repository or --model-config-file.")
    given = [key for key, value in settings.load_options.items() if value and key not in SHARED_OPTIONS]
    stray = [f"--{key.replace('_', '-').replace('shapes', 'shape')}" for key in given]
    if stray and not settings.model:
        raise InputError(f"{listing(stray)} can be given for a single model only. In a repository, use config.pbtxt.")
    if not (settings.http or settings.grpc):
        raise InputError("With neither HTTP nor gRPC, no request could arrive.")
    for key in ("autoscaling", "gpu_share", "cpu_share", "ray_address"):
        if not settings.replicas and getattr(settings, key) != getattr(Settings, key):
            raise InputError(f"--{key.replace('_', '-')} needs --replicas.")
    if settings.replicas and settings.autoscaling and len(set(settings.replicas)) == 1:
        raise InputError("--autoscaling needs a range of --replicas, such as 1..4.")
    if settings.workers and sys.platform != "linux":
        raise InputError("--workers needs Linux, which shares a port's connections among processes.")


def _with_ports_chosen(settings: Settings) -> Settings:
    """Try each address first. Workers share their ports, and would as gladly share them with another server."""
    chosen = {}
    with ExitStack() as probes:
        for key in _LISTENERS:
            if address := getattr(settings, key):
                family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
                try:
                    probe = probes.enter_context(socket.create_server((address.host, address.port), family=family))
                except (OSError, TypeError) as error:
                    reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
                    raise InputError(
                        f"Cannot listen on {address}: {reason}. Choose another with --{key}-port."
                    ) from None
                chosen[key] = Address(*probe.getsockname()[:2])
    return replace(settings, **chosen)  # type: ignore[arg-type]


async def _live(settings: Settings, fleet: "Fleet | None") -> None:
    loop = asyncio.get_running_loop()
    ending: asyncio.Future[GraphkilnError | None] = loop.create_future()

    def end(cause: GraphkilnError | None = None) -> None:
        if not ending.done():
            ending.set_result(cause)

    def device_lost(error: GraphkilnError) -> None:
        # After a fault, CUDA is of no more use to this process. Whatever restarts it has the cure.
        loop.call_soon_threadsafe(end, DeviceError(f"The GPU has failed, so the server is stopping. {error}"))

    for stop in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(stop, end)
    core = Core(settings, device_lost, fleet)
    own = Listeners(settings, core)
    workers = [Worker(settings, core) for _ in range(settings.workers)]
    fronts: list[Worker | Listeners] = [*workers, own]
    core.fronts = list(fronts)

    async def work() -> None:
        await asyncio.gather(own.open_for_metrics(), *(front.open_for_inference() for front in workers or fronts))
        _announce(settings)
        await asyncio.gather(_start_and_watch(core, fleet), *(worker.supervise() for worker in workers))

    working: asyncio.Future[Any] = asyncio.create_task(work())
    try:
        await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
        if cause := working.exception() if working.done() else ending.result():
            raise cause
        log.info("Stopping, once the requests in flight are answered.")
    finally:
        working.cancel()
        await core.stop_being_ready()
        await asyncio.gather(*(front.drain(settings.exit_timeout_secs) for front in fronts))


async def _start_and_watch(core: Core, fleet: "Fleet | None") -> None:
    async def models() -> None:
        await core.start()
        log.info("Ready." if core.catalog().ready else "Started, but not ready: a model is not serving.")
        await core.watch()

    if fleet:
        await fleet.start()
    await asyncio.gather(models(), *([fleet.watch(core.publish)] if fleet else []))


def _announce(settings: Settings) -> None:
    addresses = {name: address for key, name in _LISTENERS.items() if (address := getattr(settings, key))}
    log.info("Listening for %s.", ", ".join(f"{name} on {address}" for name, address in addresses.items()))
    if closed := [name for name, address in addresses.items() if ipaddress.ip_address(address.host).is_loopback]:
        log.info("Only this machine can connect (%s). To admit others, give --address 0.0.0.0.", ", ".join(closed))
    if len(closed) < len(addresses) and not (settings.token or settings.tls_client_ca):
        log.info("Whoever can reach the server can use it. To ask for a token, give --token-file.")
