"""The reply to an HTTP request. `web.Response` takes as long to prepare as a small model takes to run, so this one
goes straight to aiohttp's writer."""

import asyncio
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from aiohttp import HttpVersion11, hdrs, web
from multidict import CIMultiDict

from graphkiln.serve.front.body import WINDOW_BITS
from graphkiln.serve.front.json_text import dumps

JSON_TYPE = {hdrs.CONTENT_TYPE: "application/json"}

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}
_COMPRESS_OFF_LOOP_BYTES = 16 << 10


class Reply(NamedTuple):
    body: bytes = b""
    headers: Mapping[Any, str] = {}
    status: int = 200

    async def compressed(self, accepted: str) -> "Reply":
        """In the first coding of an Accept-Encoding that we have, or as it is."""
        offers = (offer.partition(";") for offer in accepted.lower().replace(" ", "").split(","))
        codings = (coding for coding, _, weight in offers if coding in WINDOW_BITS and weight.rstrip("0.") != "q=")
        if (coding := next(codings, None)) is None:
            return self
        arguments = self.body, zlib.Z_DEFAULT_COMPRESSION, WINDOW_BITS[coding]
        is_large = len(self.body) > _COMPRESS_OFF_LOOP_BYTES
        body = await asyncio.to_thread(zlib.compress, *arguments) if is_large else zlib.compress(*arguments)
        return Reply(body, {**self.headers, hdrs.CONTENT_ENCODING: coding}, self.status)

    async def send(self, request: web.BaseRequest, keep_alive: bool) -> None:
        headers = CIMultiDict(self.headers)
        headers[hdrs.CONTENT_LENGTH] = str(len(self.body))
        if not keep_alive or request.version != HttpVersion11:
            headers[hdrs.CONNECTION] = "keep-alive" if keep_alive else "close"
        await request.writer.write_headers(_STATUS_LINES[self.status], headers)
        await request.writer.write_eof(b"" if request.method == hdrs.METH_HEAD else self.body)


def json_reply(document: Any, status: int = 200) -> Reply:
    return Reply(dumps(document), JSON_TYPE, status)


class Sent(web.StreamResponse):
    """What a handler gives aiohttp after it has sent its reply. It says only whether the connection stays open."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._stays_open = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._stays_open

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass
