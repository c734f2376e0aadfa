"""Sends blank requests down the whole path from socket to reply, uncounted, so that no client's is the first on it."""

import asyncio
import http.client
import logging
import secrets
import time
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from aiohttp import hdrs

from graphkiln.serve.core.catalog import Catalog, Entry, Servable
from graphkiln.serve.core.interface import blank_inputs
from graphkiln.serve.front.body import JSON_LENGTH
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.http import Exchange, HttpServer, Route
from graphkiln.serve.front.reply import Reply
from graphkiln.serve.kserve.http import INFER
from graphkiln.serve.kserve.http_bodies import encode_tensors
from graphkiln.serve.kserve.inference import Answer
from graphkiln.serve.settings import Settings

if TYPE_CHECKING:
    from graphkiln.serve.core.core import Core

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_ROUNDS, _SECS = 16, 0.1  # Python specialises a function after about eight calls.
_MAX_BATCH_BYTES = 8 << 20


async def rehearse(settings: Settings, core: "Core", servable: Servable) -> None:
    """It takes a TCP port to warm the kernel's side. This one is open for a moment, and wants a token of its own."""
    stage = Frontend(replace(settings, token=secrets.token_hex()), core)
    stage.adopt(Catalog({servable.name: Entry({servable.version: servable})}))
    server = HttpServer(stage, [INFER, Route("POST", "/", _discard)])
    try:
        with closing(await asyncio.get_running_loop().create_server(server.connect, _LOOPBACK, 0)) as port:
            await asyncio.to_thread(_send_blanks, port.sockets[0].getsockname()[1], stage.settings, servable)
    except (OSError, http.client.HTTPException) as error:
        log.warning("The first requests to %r may be slow, since blank ones failed: %s", servable.name, error)
    finally:
        await server.drain(0)


async def _discard(exchange: Exchange) -> Reply:
    return Reply()


def _send_blanks(port: int, settings: Settings, servable: Servable) -> None:
    blanks = blank_inputs(servable.interface.signature.inputs)
    inputs = [Answer(name, array, {}, None) for name, array in blanks.items()]
    body, json_length = encode_tensors({"parameters": {"binary_data_output": True}}, "inputs", inputs, all_binary=True)
    if len(body) > settings.max_request_bytes:
        return
    headers = {hdrs.AUTHORIZATION: f"Bearer {settings.token}", JSON_LENGTH: str(json_length or len(body))}
    # A full batch needs more buffers than one row. It is only received, since it could take seconds to run.
    most_rows = min(_MAX_BATCH_BYTES, settings.max_request_bytes) // len(body)
    batch = body * max(min(servable.interface.max_batch_size, most_rows), 1)
    deadline = time.monotonic() + _SECS
    for _ in range(_ROUNDS):
        with closing(http.client.HTTPConnection(_LOOPBACK, port, settings.timeout_secs)) as client:
            for path, content in (("/", batch), (f"/v2/models/{quote(servable.name, safe='')}/infer", body)):
                client.request("POST", path, content, headers)
                reply = client.getresponse()
                reply.read()
        if reply.status != 200 or time.monotonic() > deadline:
            break
