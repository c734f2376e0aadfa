"""The gRPC server. Methods are registered by name over our own messages, so no generated code can clash."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from graphkiln.errors import GraphkilnError, InputError
from graphkiln.serve.errors import refusal
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.statistics import Trace
from graphkiln.serve.settings import Settings


class Rpc(NamedTuple):
    path: str
    request_type: Any
    handler: Callable[[Frontend, Any, Trace], Awaitable[Any]]
    needs_token: bool = True


class StreamRpc(NamedTuple):
    path: str
    handler: Callable[[Frontend, AsyncIterator[bytes]], AsyncGenerator[bytes, None]]
    needs_token: bool = True


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InputError(f"The request is not a valid {message_type.DESCRIPTOR.name}.") from None


def make_server(frontend: Frontend, rpcs: Sequence[Rpc | StreamRpc]) -> grpc.aio.Server:
    server = grpc.aio.server(options=_options(frontend.settings))
    for rpc in rpcs:
        service, method = rpc.path.split("/")
        handler = _unary(frontend, rpc) if isinstance(rpc, Rpc) else _streaming(frontend, rpc)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {method: handler})])
    return server


def _options(settings: Settings) -> list[tuple[str, int | str]]:
    options: dict[str, int | str] = {
        "grpc.so_reuseport": int(settings.workers > 0),
        "grpc.max_receive_message_length": min(settings.max_request_bytes, 2**31 - 1),
        "grpc.max_send_message_length": -1,
        # A batch of images then crosses in one window and few frames.
        "grpc.http2.max_frame_size": 2**24 - 1,
        "grpc.http2.lookahead_bytes": 8 << 20,
    }
    for option in settings.grpc_options:
        key, equals, value = option.partition("=")
        if not equals:
            raise InputError(f"A gRPC option is written KEY=VALUE, not {option!r}.")
        options[key] = int(value) if value.removeprefix("-").isdecimal() else value
    return list(options.items())


def _authenticate(frontend: Frontend, rpc: Rpc | StreamRpc, context: Any) -> None:
    if frontend.settings.token and rpc.needs_token:
        frontend.authenticate(dict(context.invocation_metadata()).get("authorization", ""))


def _refuse(context: Any, error: Exception) -> None:
    _, code, message = refusal(error)
    context.set_code(grpc.StatusCode[code])
    context.set_details(message)


def _unary(frontend: Frontend, rpc: Rpc) -> Any:
    async def answer(data: bytes, context: Any) -> bytes:
        try:
            with frontend.tracing("GRPC") as trace:
                _authenticate(frontend, rpc, context)
                return (await rpc.handler(frontend, parse(rpc.request_type, data), trace)).SerializeToString()
        except Exception as error:
            _refuse(context, error)
            return b""

    return grpc.unary_unary_rpc_method_handler(answer)


def _streaming(frontend: Frontend, rpc: StreamRpc) -> Any:
    async def answer(requests: AsyncIterator[bytes], context: Any) -> None:
        try:
            _authenticate(frontend, rpc, context)
            async with aclosing(rpc.handler(frontend, requests)) as replies:
                async for reply in replies:
                    await context.write(reply)
        except GraphkilnError as error:
            _refuse(context, error)

    return grpc.stream_stream_rpc_method_handler(answer)
