"""Receives the bodies of HTTP requests, within limits of size and time, and with one copy."""

import asyncio
import functools
import zlib

import numpy as np
from aiohttp import hdrs, web

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.serve.errors import DeadlineError, TooLargeError, UnavailableError
from graphkiln.serve.settings import Settings

JSON_LENGTH = "Inference-Header-Content-Length"
READ_BUFFER_BYTES = 4 << 20
"""With aiohttp's default, a batch of images would pause and resume the socket many times."""

_ALIGNMENT = 64
_SMALL_BYTES = 16 << 10
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Receiver:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._small_bytes = min(_SMALL_BYTES, settings.max_request_bytes)
        self._arriving_bytes = 0

    async def receive(self, request: web.BaseRequest) -> tuple[memoryview, int | None]:
        """The decompressed body, and the length of its leading JSON if the client gave one."""
        headers, content = request.headers, request.content
        json_length = _json_length(headers.get(JSON_LENGTH))
        if (
            content.is_eof()
            and not content.exception()
            and content.total_bytes <= self._small_bytes
            and hdrs.CONTENT_ENCODING not in headers
        ):
            body = memoryview(content.read_nowait())
        else:
            body = await self._decode(request, aligned_at=json_length or 0)
        if json_length and json_length > len(body):
            raise InputError(f"{JSON_LENGTH} is {json_length}, but the body has only {len(body)} bytes.")
        return body, json_length

    async def _decode(self, request: web.BaseRequest, aligned_at: int) -> memoryview:
        headers, limit = request.headers, self._settings.max_request_bytes
        coding = headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
        if coding != "identity" and coding not in WINDOW_BITS:
            raise UnsupportedError(f"Content-Encoding is {coding!r}, but must be gzip or deflate.")
        size = request.content_length
        if size and size > limit:
            raise TooLargeError.of("The body", limit)
        if hdrs.EXPECT in headers:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            body = await self._read(request, size, aligned_at)
        except (web.RequestPayloadError, ConnectionError):
            raise InputError("The body is cut short or badly framed.") from None
        return await asyncio.to_thread(_inflate, body, coding, limit) if coding in WINDOW_BITS else body

    async def _read(self, request: web.BaseRequest, size: int | None, aligned_at: int) -> memoryview:
        """Copy each piece into place as it arrives. The first tensor lands aligned, so an engine can read it there."""
        settings = self._settings
        # Pages that are never written cost nothing, so a body of unknown size gets room for the largest.
        capacity = settings.max_request_bytes if size is None else size
        room = np.empty(capacity + _ALIGNMENT, np.uint8)
        start = -(room.__array_interface__["data"][0] + aligned_at) % _ALIGNMENT
        body, filled = room.data[start : start + capacity], 0
        try:
            async with asyncio.timeout(settings.timeout_secs):
                async for piece, _ in request.content.iter_chunks():  # The other ways to read join the pieces first.
                    if filled + len(piece) > capacity:
                        raise TooLargeError.of("The body", capacity)
                    if self._arriving_bytes + len(piece) > settings.max_held_bytes:
                        raise UnavailableError("The server is overloaded: too many large bodies are arriving at once.")
                    body[filled : filled + len(piece)] = piece
                    filled += len(piece)
                    self._arriving_bytes += len(piece)
        except TimeoutError:
            raise DeadlineError(f"The body did not arrive within {settings.timeout_secs:g} s.") from None
        finally:
            self._arriving_bytes -= filled
        return body[:filled]


def is_count(text: str) -> bool:
    """Whether it is digits alone, and fits 64 bits. `int` would also take signs, spaces and other scripts' digits."""
    return text.isascii() and text.isdigit() and len(text) < 19


@functools.lru_cache(256)
def _json_length(text: str | None) -> int | None:
    if text is not None and not is_count(text):
        raise InputError(f"{JSON_LENGTH} is {text!r}, but must be a number of bytes.")
    return None if text is None else int(text)


def _inflate(body: memoryview, coding: str, limit: int) -> memoryview:
    stream = zlib.decompressobj(WINDOW_BITS[coding])
    try:
        inflated = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"The body is not valid {coding}: {error}") from None
    if len(inflated) > limit:
        raise TooLargeError.of("The decompressed body", limit)
    if not stream.eof or stream.unused_data:
        raise InputError(f"The body is not one whole {coding} stream.")
    return memoryview(inflated)
