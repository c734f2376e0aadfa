"""Starts a Ray that only this server can reach, or joins one that is running."""

import importlib.util
import ipaddress
import logging
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

from graphkiln.errors import DeviceError, InputError, UnsupportedError, install_command
from graphkiln.serve.settings import Settings

log = logging.getLogger(__name__)

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Call it from the main thread, since Ray's processes end with the thread that began them, and before Ray is
    imported, which is when it reads its settings."""
    if not importlib.util.find_spec("ray"):
        raise UnsupportedError(f"--replicas needs Ray Serve. Add it with: {install_command('ray')}")
    # Left to connect by itself, a call that comes as the server stops would start another Ray.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0")
    if address:
        _join(address)
    else:
        _start()
    import ray

    try:
        yield
    finally:
        ray.shutdown()


def _start() -> None:
    os.environ.update(
        # Despite its name, this is what keeps Ray on loopback, and from asking for a route to a public host.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Whoever can call Ray can run code, and loopback is open to every user of the machine.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        # Under `uv run`, Ray would copy the working folder and install its packages again.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    )
    import ray
    from ray._private.node import Node

    # With the dashboard and the statistics both off, Ray still starts the dashboard's process, which asks three
    # clouds' metadata services where it is. No setting prevents that. A TPU, if it found one, would be asked too.
    mock.patch.object(Node, "start_api_server").start()
    ray.init("local", include_dashboard=False, resources={"TPU": 0}, **_QUIET)


def confine_replica() -> None:
    """Each replica opens a port on every network, even where the rest of its Ray is on loopback. No setting says
    otherwise, so call this while the replica starts."""
    import ray
    from ray.serve._private import replica

    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def _join(address: str) -> None:
    if "://" in address or address == "local":
        raise InputError(f"--ray-address is {address!r}, but must be HOST:PORT or 'auto', on a machine of the cluster.")
    import ray

    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}. {error}") from None


def shares(settings: Settings, have: Mapping[str, float]) -> dict[str, float]:
    """What each replica reserves, as Ray's options for an actor, in a cluster with the resources `have`."""
    assert settings.replicas
    device = settings.load_options.get("device", "auto")
    gpu_share = settings.gpu_share
    if gpu_share is None:
        gpu_share = float(device != "cpu" and (device != "auto" or "GPU" in have))
    if not gpu_share and device not in ("auto", "cpu"):
        raise InputError(f"--gpu-share is 0, so no replica could use the device {device!r}.")
    if not settings.ray_address:  # A cluster may grow, but this machine will not.
        if gpu_share and "GPU" not in have:
            raise DeviceError("Ray finds no GPU for the replicas. Give --device cpu, and no --gpu-share.")
        if gpu_share:
            _check_room(settings.replicas, int(have["GPU"]) * math.floor(1 / gpu_share + 1e-9), "GPU", gpu_share)
        if settings.cpu_share:
            _check_room(
                settings.replicas, math.floor(have["CPU"] / settings.cpu_share + 1e-9), "CPU", settings.cpu_share
            )
    return {"num_cpus": settings.cpu_share, "num_gpus": gpu_share}


def _check_room(replicas: tuple[int, int], room: int, unit: str, share: float) -> None:
    if room < replicas[1]:
        raise InputError(
            f"--replicas asks for up to {replicas[1]}, but at {share:g} {unit} each this machine has room for {room}. "
            f"Give fewer, a smaller --{unit.lower()}-share, or a cluster's --ray-address."
        )
