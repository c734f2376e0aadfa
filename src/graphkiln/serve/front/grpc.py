"""The gRPC server. Methods are registered by name over our own messages, so no generated code can clash."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.serve.errors import refusal
from graphkiln.serve.front.frontend import Frontend
from graphkiln.serve.front.grpc_port import Call, Port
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


def make_port(frontend: Frontend, rpcs: Sequence[Rpc | StreamRpc]) -> Port:
    by_method = {f"/{rpc.path}".encode(): rpc for rpc in rpcs}

    async def answer(call: Call) -> None:
        code, details, reply = "CANCELLED", "", None
        try:
            if (rpc := by_method.get(call.method)) is None:
                raise UnsupportedError(f"There is no method {call.method.decode(errors='replace')}.")
            if frontend.settings.token and rpc.needs_token:
                frontend.authenticate(dict(call.metadata).get("authorization", ""))
            if isinstance(rpc, Rpc):
                reply = await _answer_one(frontend, rpc, call)
            else:
                await _answer_stream(frontend, rpc, call)
            code = "OK"
        except Exception as error:
            _, code, details = refusal(error)
        finally:
            call.finish(code, details, reply)

    return Port(answer, _options(frontend.settings))


async def _answer_one(frontend: Frontend, rpc: Rpc, call: Call) -> bytes:
    if call.first_message is None:
        raise InputError("The call has no request.")
    with frontend.tracing("GRPC") as trace:
        request, call.first_message = parse(rpc.request_type, call.first_message), None  # not to hold it twice
        return (await rpc.handler(frontend, request, trace)).SerializeToString()


async def _answer_stream(frontend: Frontend, rpc: StreamRpc, call: Call) -> None:
    async def requests() -> AsyncIterator[bytes]:
        message, call.first_message = call.first_message, None
        while message is not None:
            yield message
            message = await call.receive()

    async with aclosing(rpc.handler(frontend, requests())) as replies:
        async for reply in replies:
            await call.send(reply)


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
