"""The HTTP server: it routes a request, receives its body, and turns what the handler does into a reply."""

import asyncio
import functools
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import perf_counter_ns
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import hdrs, web

from graphkiln.serve.errors import NotFoundError, WrongMethodError, refusal
from graphkiln.serve.front.body import READ_BUFFER_BYTES, Receiver
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.reply import Reply, Sent, json_reply
from graphkiln.serve.front.statistics import Trace

_NO_BODY = (memoryview(b""), None)
_SENT = {keep_alive: Sent(keep_alive) for keep_alive in (True, False)}

# aiohttp answers a request that is not HTTP with a 400, and would also log it with a traceback.
_quiet_log = logging.getLogger(f"{__name__}.connections")
_quiet_log.addFilter(lambda _: _quiet_log.isEnabledFor(logging.DEBUG))


class Exchange(NamedTuple):
    frontend: Frontend
    request: web.BaseRequest
    body: memoryview
    json_length: int | None
    trace: Trace


class Route(NamedTuple):
    method: str
    pattern: str
    """A regular expression for the whole path. Its named groups, decoded, are the handler's keywords."""
    handler: Callable[..., Awaitable[Reply]]
    needs_token: bool = True


class HttpServer:
    def __init__(self, frontend: Frontend, routes: Sequence[Route]) -> None:
        self._frontend = frontend
        self._routes = [(route, re.compile(route.pattern)) for route in routes]  # now, and not in the first request
        self._receiver = Receiver(frontend.settings)
        self._route = functools.lru_cache(1024)(self._match)
        self._in_flight = 0
        self._draining = False
        self.connect = web.Server(
            self._answer,
            handler_cancellation=True,
            access_log=None,
            logger=_quiet_log,
            auto_decompress=False,
            read_bufsize=READ_BUFFER_BYTES,
        )
        """Makes the protocol object for a new connection."""

    async def drain(self, timeout_secs: float) -> None:
        # aiohttp's own shutdown stops reading, which would strand a request whose body is still arriving.
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_secs):
                while self._in_flight:
                    await asyncio.sleep(0.01)
        self.connect.pre_shutdown()
        await self.connect.shutdown(0.1)

    def _match(self, method: str, target: str) -> tuple[Route, dict[str, str]]:
        path = target.partition("?")[0]
        matches = [(route, match) for route, pattern in self._routes if (match := pattern.fullmatch(path))]
        for route, match in matches:
            if route.method == method:
                return route, {key: unquote(value) for key, value in match.groupdict().items() if value is not None}
        if matches:
            raise WrongMethodError(f"Method Not Allowed: {path} takes {matches[0][0].method}, not {method}.")
        raise NotFoundError(f"Not Found: {path}")

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        frontend, trace, code = self._frontend, Trace("REST"), "CANCELLED"
        self._in_flight += 1
        try:
            try:
                route, keywords = self._route(request.method, request.raw_path)
                if frontend.settings.token and route.needs_token:
                    frontend.authenticate(request.headers.get(hdrs.AUTHORIZATION, ""))
                body, json_length = await self._receiver.receive(request) if route.method == "POST" else _NO_BODY
                trace.received = perf_counter_ns()
                reply = await route.handler(Exchange(frontend, request, body, json_length, trace), **keywords)
                outcome = "OK"
            except Exception as error:
                status, outcome, message = refusal(error)
                reply = json_reply({"error": message}, status)
            keep_alive = request.keep_alive and not self._draining
            await reply.send(request, keep_alive)
            code = outcome
            return _SENT[keep_alive]
        except ConnectionError:
            return _SENT[False]
        finally:
            self._in_flight -= 1
            frontend.finish(trace, code)
