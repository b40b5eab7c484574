"""A route that runs the model, in plain ASGI, because its cost is paid on every request."""

from __future__ import annotations

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from time import perf_counter
from typing import Any, Generic, Protocol, TypeVar

from starlette.types import Message, Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.serving._metrics import Metrics
from treadle.serving._protocol import decompress, dump
from treadle.serving._queue import Closed, Overloaded, Request
from treadle.serving._service import Service, log
from treadle.serving._streams import Stream
from treadle.serving._tensors import Refusal, shown

Headers = list[tuple[bytes, bytes]]
JSON: Headers = [(b"content-type", b"application/json")]
_DISCARD_SECONDS = 10  # for how long the rest of a refused body is read
_SILENT_SECONDS = 2  # after which its client is taken to have stopped sending
_GONE = 499  # the customary status, in metrics, for a client that left
# A model's `sys.exit()` fails its request. Uncaught, it would stop the event loop.
FAILURES = (Exception, SystemExit)
# What a model raises when it is the input that is wrong.
_INPUT_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AssertionError, TreadleError)


class _Call(Protocol):
    timeout: float | None


C = TypeVar("C", bound=_Call)


class Route(ABC, Generic[C]):
    """Answers requests, as one response or as server-sent events. `C` is a parsed request."""

    name: str  # the last part of its path

    def __init__(self, model: str, serving: Service[Any], max_body: int, max_elements: int) -> None:
        self.model, self.serving = model, serving
        self._max_body, self._max_elements = max_body, max_elements
        self._departures = _Departures()
        self.metrics = Metrics(model, serving)
        self.in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The usual request awaits only here: each coroutine that it entered would add 4% to it.
        start, status, more = perf_counter(), _GONE, True
        self.in_flight += 1
        try:
            headers = dict(scope["headers"])
            self._check_size(length(headers, b"content-length") or 0)
            chunks, size = [], 0
            while more:
                message = await receive()
                more = message.get("more_body", False)
                if message["type"] == "http.disconnect":
                    raise CancelledError
                chunks.append(message.get("body", b""))
                self._check_size(size := size + len(chunks[-1]))
            body = b"".join(chunks)
            if encoding := headers.get(b"content-encoding"):
                body = decompress(body, encoding.decode("latin-1").lower(), self._max_body)
            call, request = self._parse(headers, body, scope["path"].endswith("_stream"))
            del chunks, message, body  # a body may be large
            if request.streamed:
                with self.serving._stream(request, call.timeout) as events:
                    self._departures.watch(receive, events.close)
                    try:
                        status = await self._stream(call, events, send)
                    finally:
                        self._departures.forget(receive)
                return
            done = self.serving._asend(request, call.timeout)
            self._departures.watch(receive, partial(self.serving._queue.cancel, request))
            try:
                await done
            except asyncio.CancelledError:
                self.serving._queue.cancel(request)
                raise
            finally:
                self._departures.forget(receive)
            for message in self._answer(call, request):
                await send(message)
            status = 200
        except FAILURES as error:
            status, reason = explain(error)
            await refuse(send, status, reason, receive if more else None)
        finally:
            self.in_flight -= 1
            self.metrics.record(status, perf_counter() - start)

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise Refusal(f"The body is larger than the limit of {self._max_body} bytes.", 413)

    @abstractmethod
    def warm_up(self) -> None:
        """Does the compiling that the first requests would otherwise wait for."""

    @abstractmethod
    def metadata(self) -> dict[str, Any]: ...

    @abstractmethod
    def _parse(self, headers: dict[bytes, bytes], body: bytes, streamed: bool) -> tuple[C, Request]:
        """What a body asks for, and the request to queue for it."""

    @abstractmethod
    def _answer(self, call: C, request: Request) -> tuple[Message, Message]:
        """The response to a request that has ended."""

    @abstractmethod
    async def _stream(self, call: C, events: Stream, send: Send) -> int:
        """Sends the events, and gives the status. It raises only before the response starts."""


class _Departures:
    """Notices the clients that leave before they have their answers.

    Listening to a connection takes a task, which costs about as much as a small request. So a
    request gets one only once it has lasted from one tick to the next.
    """

    _TICK = 0.02

    def __init__(self) -> None:
        self._new: dict[Receive, Callable[[], None]] = {}
        self._old: dict[Receive, Callable[[], None]] = {}
        self._listeners: dict[Receive, asyncio.Task[None]] = {}
        self._ticking: asyncio.AbstractEventLoop | None = None

    def watch(self, receive: Receive, on_leaving: Callable[[], None]) -> None:
        self._new[receive] = on_leaving
        if self._ticking is None or self._ticking.is_closed():
            self._schedule()

    def forget(self, receive: Receive) -> None:
        if self._new.pop(receive, None) is None and self._old.pop(receive, None) is None:
            self._listeners.pop(receive).cancel()

    def _schedule(self) -> None:
        self._ticking = asyncio.get_running_loop()
        self._ticking.call_later(self._TICK, self._tick)

    def _tick(self) -> None:
        for receive, on_leaving in self._old.items():
            self._listeners[receive] = asyncio.create_task(self._listen(receive, on_leaving))
        self._old, self._new, self._ticking = self._new, {}, None
        if self._old:
            self._schedule()

    @staticmethod
    async def _listen(receive: Receive, on_leaving: Callable[[], None]) -> None:
        if (await receive())["type"] == "http.disconnect":
            on_leaving()


async def refuse(send: Send, status: int, message: str, unread: Receive | None = None) -> None:
    """Sends an error. `unread` gives the rest of the request's body, if there is more of it."""
    extra = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}
    start, body = response(status, JSON + extra.get(status, []), dump({"error": message}))
    if unread is None:
        await send(start)
        await send(body)
        return
    # Most clients read nothing until they have sent it all, and would see only a broken pipe.
    # So the response has no length, by which a server would take it to be over, and stop reading.
    await send({**start, "headers": start["headers"][:-1]})
    await send({**body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while (await asyncio.wait_for(unread(), _SILENT_SECONDS)).get("more_body"):
                pass
    await send({"type": "http.response.body", "body": b""})


def response(status: int, headers: Headers, body: bytes) -> tuple[Message, Message]:
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    start = {"type": "http.response.start", "status": status, "headers": headers}
    return start, {"type": "http.response.body", "body": body}


def length(headers: dict[bytes, bytes], name: bytes) -> int | None:
    text = headers.get(name)
    if text is not None and not (text.isdigit() and len(text) < 20):
        value = shown(text.decode("latin-1"))
        raise Refusal(f"{name.decode().title()} must be a number of bytes, not {value}.")
    return None if text is None else int(text)


def explain(error: BaseException) -> tuple[int, str]:
    """The status and the message that the client gets for an error."""
    if isinstance(error, Refusal):
        return error.status, str(error)
    statuses: dict[Any, int] = {(Overloaded, Closed): 503, TimeoutError: 504, CancelledError: _GONE}
    for kind, status in statuses.items():
        if isinstance(error, kind):
            return status, str(error)
    # The line of the model's source is for whoever runs the server.
    message = f"{type(error).__name__}: " + str(error).partition("\n  at ")[0]
    if isinstance(error, _INPUT_ERRORS):
        log.debug("The model refused a request", exc_info=error)
        return 400, message
    log.error("The model failed", exc_info=error)
    return 500, message
