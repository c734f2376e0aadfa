"""A gRPC port: grpcio's C core, driven from the event loop.

`grpc.aio` passes each step of a call through a thread, a socket and a task, which takes four times the processor time
of the call itself. So this file, and no other, uses the binding on which grpcio's own two servers are written.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import grpc
from grpc._cython import cygrpc

_OPEN_ACCEPTS = 32  # The core hands over a new call only where one has been asked for.
_EVENTS_A_TURN = 128  # Then HTTP has its turn.
_CODES = {code.name: code.value[0] for code in grpc.StatusCode}
_ACCEPTED, _UNHEEDED = object(), object()
"""Tags of events that either thread can deal with. Any other tag is a function, which the loop calls with its event."""


class Call:
    """One call from a client, once its first message has come."""

    __slots__ = ("_call", "_has_sent", "_is_watched", "first_message", "metadata", "method")

    def __init__(self, accepted: Any, first_message: bytes | None) -> None:
        self.method: bytes = accepted.call_details.method
        self.metadata: Sequence[tuple[str, Any]] = accepted.invocation_metadata
        self.first_message = first_message
        self._call = accepted.call
        self._has_sent = self._is_watched = False

    async def receive(self) -> bytes | None:
        """The next message. It is None if the client has no more, or has gone."""
        return await self._perform([cygrpc.ReceiveMessageOperation(0)], _message)

    async def send(self, message: bytes) -> None:
        await self._perform(self._sending(message), lambda _: None)

    def finish(self, code: str, details: str = "", message: bytes | None = None) -> None:
        operations = [*self._sending(message), cygrpc.SendStatusFromServerOperation(None, _CODES[code], details, 0)]
        if not self._is_watched:
            operations.append(cygrpc.ReceiveCloseOnServerOperation(0))
        self._call.start_server_batch(operations, _UNHEEDED)
        self._call = None  # A port cannot close while a call is held, even if only by a traceback.

    def cancel_when_client_goes(self, task: asyncio.Task[None]) -> None:
        """A client also goes when its deadline passes."""

        def closed(event: Any) -> None:
            if event.batch_operations[0].cancelled():
                task.cancel()

        if self._call is not None:
            self._is_watched = True
            self._call.start_server_batch([cygrpc.ReceiveCloseOnServerOperation(0)], closed)

    def _sending(self, message: bytes | None) -> list[Any]:
        operations = [] if self._has_sent else [cygrpc.SendInitialMetadataOperation(None, 0)]
        self._has_sent = True
        return operations if message is None else [*operations, cygrpc.SendMessageOperation(message, 0)]

    def _perform(self, operations: Sequence[Any], outcome: Callable[[Any], bytes | None]) -> asyncio.Future[Any]:
        def settle(event: Any) -> None:
            if not future.done():
                future.set_result(outcome(event))  # The event would close a cycle, and its message outlive its use.

        future = asyncio.get_running_loop().create_future()
        self._call.start_server_batch(operations, settle)
        return future


class Port:
    """While there are events, the loop takes them itself. When they run out, a thread waits for the next."""

    def __init__(self, answer: Callable[[Call], Coroutine[Any, Any, None]], options: Sequence[tuple[str, Any]]) -> None:
        """`answer` must finish each call."""
        self._answer = answer
        self._loop = asyncio.get_running_loop()
        self._events = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options), False)
        self._server.register_completion_queue(self._events)
        self._begun: list[tuple[Call, asyncio.Task[None]]] = []
        self._threads_turn: SimpleQueue[None] = SimpleQueue()
        self._closed = asyncio.Event()

    def open(self, address: str, credentials: grpc.ServerCredentials | None) -> bool:
        if not self._server.add_http2_port(address.encode(), credentials and credentials._credentials):
            return False
        self._server.start()
        for _ in range(_OPEN_ACCEPTS):
            self._accept()
        threading.Thread(target=self._wait_for_events, name="grpc", daemon=True).start()
        return True

    async def drain(self, timeout_secs: float) -> None:
        self._server.shutdown(self._events, lambda _: self._closed.set())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), timeout_secs)
        self._server.cancel_all_calls()
        await self._closed.wait()
        self._server.destroy()

    def _accept(self) -> None:
        with suppress(ValueError):  # It is draining.
            self._server.request_call(self._events, self._events, _ACCEPTED)

    def _wait_for_events(self) -> None:
        while not self._closed.is_set():
            if self._pass_on(self._events.poll()):  # No name keeps the event, and its call, while this waits.
                self._threads_turn.get()

    def _pass_on(self, event: Any) -> bool:
        if passed := self._needs_loop(event):
            self._loop.call_soon_threadsafe(self._take_events, event)
        return passed

    def _needs_loop(self, event: Any) -> bool:
        if event.tag is _ACCEPTED:
            if event.success:
                self._accept()
                event.call.start_server_batch([cygrpc.ReceiveMessageOperation(0)], partial(self._begin, event))
            return False
        return event.tag is not _UNHEEDED

    def _take_events(self, first: Any = None) -> None:
        for call, task in self._begun:  # Those that were quick have finished, and need no watching.
            call.cancel_when_client_goes(task)
        self._begun.clear()
        if first is not None:
            first.tag(first)
        for _ in range(_EVENTS_A_TURN):
            if (event := self._events.poll(0)).tag is None:
                if not self._begun:
                    self._threads_turn.put(None)
                    return
                break
            if self._needs_loop(event):
                event.tag(event)
        self._loop.call_soon(self._take_events)

    def _begin(self, accepted: Any, received: Any) -> None:
        call = Call(accepted, _message(received))
        self._begun.append((call, self._loop.create_task(self._answer(call))))


def _message(received: Any) -> bytes | None:
    return received.batch_operations[0].message()
