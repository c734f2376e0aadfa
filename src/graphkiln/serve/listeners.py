"""A front end with its ports. The HTTP port and the gRPC port each speak both protocols."""

import asyncio
import http.client
import re
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from aiohttp import hdrs

from graphkiln.errors import InputError
from graphkiln.serve.core.catalog import Catalog, Entry, Servable
from graphkiln.serve.core.interface import blank_inputs
from graphkiln.serve.files.models_config import metrics_paths
from graphkiln.serve.front import metrics, tls
from graphkiln.serve.front.body import JSON_LENGTH
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.grpc import make_port
from graphkiln.serve.front.grpc_port import Port
from graphkiln.serve.front.http import Exchange, HttpServer, Route
from graphkiln.serve.front.reply import Reply
from graphkiln.serve.kserve import grpc as kserve_grpc
from graphkiln.serve.kserve import http as kserve_http
from graphkiln.serve.kserve.http_bodies import encode_tensors
from graphkiln.serve.kserve.inference import Answer
from graphkiln.serve.settings import Address, Settings
from graphkiln.serve.tfserving import grpc as tfserving_grpc
from graphkiln.serve.tfserving import rest as tfserving_rest

if TYPE_CHECKING:
    from graphkiln.serve.core.core import Core, Tallies

_REHEARSALS, _REHEARSAL_SECS = 16, 0.03  # Python specialises a function after about eight calls.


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
        """Send blank requests down the whole path, uncounted, so that no client's is the first on it."""
        stage = Frontend(replace(self._settings, token=None), self._frontend.core)
        stage.adopt(Catalog({servable.name: Entry({servable.version: servable})}))
        server = HttpServer(stage, kserve_http.ROUTES)
        client_end, server_end = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(server.connect, server_end)
        await asyncio.to_thread(_send_blanks, client_end, servable)


def _send_blanks(connection: socket.socket, servable: Servable) -> None:
    inputs = [
        Answer(name, array, {}, None) for name, array in blank_inputs(servable.interface.signature.inputs).items()
    ]
    body, json_length = encode_tensors({"parameters": {"binary_data_output": True}}, "inputs", inputs, all_binary=True)
    path = f"/v2/models/{quote(servable.name, safe='')}/infer"
    deadline = time.monotonic() + _REHEARSAL_SECS
    with closing(http.client.HTTPConnection("localhost")) as client, suppress(OSError, http.client.HTTPException):
        client.sock = connection
        for _ in range(_REHEARSALS):
            client.request("POST", path, body, {JSON_LENGTH: str(json_length or len(body))})
            reply = client.getresponse()
            reply.read()
            if reply.status != 200 or time.monotonic() > deadline:
                break


async def _metrics(exchange: Exchange) -> Reply:
    tallies = await exchange.frontend.core.tallies()
    text = await asyncio.to_thread(metrics.render, exchange.frontend.catalog, tallies)
    return Reply(text, {hdrs.CONTENT_TYPE: "text/plain; version=0.0.4; charset=utf-8"})
