"""A front end with its ports. The HTTP port and the gRPC port each speak both protocols."""

import asyncio
import re
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aiohttp import hdrs

from graphkiln.errors import InputError
from graphkiln.serve.core.catalog import Catalog, Servable
from graphkiln.serve.files.models_config import metrics_paths
from graphkiln.serve.front import metrics, tls
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.grpc import make_port
from graphkiln.serve.front.grpc_port import Port
from graphkiln.serve.front.http import Exchange, HttpServer, Route
from graphkiln.serve.front.reply import Reply
from graphkiln.serve.kserve import grpc as kserve_grpc
from graphkiln.serve.kserve import http as kserve_http
from graphkiln.serve.rehearsal import rehearse
from graphkiln.serve.settings import Address, Settings
from graphkiln.serve.tfserving import grpc as tfserving_grpc
from graphkiln.serve.tfserving import rest as tfserving_rest

if TYPE_CHECKING:
    from graphkiln.serve.core.core import Core, Tallies


class Listeners:
    def __init__(self, settings: Settings, core: "Core") -> None:
        self._settings = settings
        self._frontend = Frontend(settings, core)
        self._metrics_routes = [Route("GET", re.escape(path), _metrics) for path in metrics_paths(settings)]
        self._http: list[tuple[asyncio.Server, HttpServer]] = []
        self._grpc: Port | None = None

    async def open_for_inference(self) -> None:
        settings = self._settings
        if settings.http:
            routes = [*self._metrics_routes, *kserve_http.ROUTES, *tfserving_rest.ROUTES]
            await self._open_http(settings.http, routes, shared=settings.workers > 0)
        if settings.grpc:
            port = make_port(self._frontend, [*kserve_grpc.RPCS, *tfserving_grpc.RPCS])
            if not port.open(str(settings.grpc), tls.grpc_credentials(settings)):
                raise InputError(f"Cannot listen for gRPC on {settings.grpc}. Check any certificate and key.")
            self._grpc = port

    async def open_for_metrics(self) -> None:
        if self._settings.metrics:
            await self._open_http(self._settings.metrics, self._metrics_routes, shared=False)

    async def _open_http(self, address: Address, routes: Sequence[Route], shared: bool) -> None:
        server = HttpServer(self._frontend, routes)
        context = tls.http_context(self._settings)
        try:
            port = await asyncio.get_running_loop().create_server(
                server.connect, address.host, address.port, ssl=context, reuse_port=shared, backlog=socket.SOMAXCONN
            )
        except OSError as error:
            raise InputError(f"Cannot listen on {address}: {error.strerror}.") from None
        self._http.append((port, server))

    async def drain(self, timeout_secs: float) -> None:
        """Take no more connections, and answer the requests that have begun."""
        for port, _ in self._http:
            port.close()
        stopping = [self._grpc.drain(timeout_secs)] if self._grpc else []
        await asyncio.gather(*(server.drain(timeout_secs) for _, server in self._http), *stopping)

    async def adopt(self, catalog: Catalog) -> None:
        self._frontend.adopt(catalog)

    async def tallies(self) -> "Tallies":
        return self._frontend.tallies()

    async def rehearse(self, servable: Servable) -> None:
        await rehearse(self._settings, self._frontend.core, servable)


async def _metrics(exchange: Exchange) -> Reply:
    tallies = await exchange.frontend.core.tallies()
    text = await asyncio.to_thread(metrics.render, exchange.frontend.catalog, tallies)
    return Reply(text, {hdrs.CONTENT_TYPE: "text/plain; version=0.0.4; charset=utf-8"})
