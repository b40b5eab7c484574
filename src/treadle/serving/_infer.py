"""The infer route, in plain ASGI, because its cost is paid on every request."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from time import perf_counter
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.serving import _protocol
from treadle.serving._endpoint import Endpoint
from treadle.serving._metrics import Metrics
from treadle.serving._protocol import Call
from treadle.serving._queue import Closed, Overloaded, Request
from treadle.serving._serving import log
from treadle.serving._signature import named_outputs
from treadle.serving._streams import Event
from treadle.serving._tensors import Refusal, shown

Headers = list[tuple[bytes, bytes]]
_JSON: Headers = [(b"content-type", b"application/json")]
_EVENTS: Headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_DISCARD_SECONDS = 10  # for how long the rest of a refused body is read
_GONE = 499  # the customary status, in metrics, for a client that left
# A model's `sys.exit()` fails its request. Uncaught, it would stop the event loop.
_FAILURES = (Exception, SystemExit)
# What a model raises when it is the input that is wrong.
_INPUT_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AssertionError, TreadleError)


class Infer:
    """Answers infer requests, as one response or as server-sent events."""

    def __init__(self, endpoint: Endpoint, max_body: int, max_elements: int) -> None:
        self._endpoint, self._serving = endpoint, endpoint.serving
        self._max_body, self._max_elements = max_body, max_elements
        self._departures = _Departures()
        self.metrics = Metrics(endpoint.name, endpoint.serving)
        self.in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The usual request awaits only here: each coroutine that it entered would add 4% to it.
        start, status, more = perf_counter(), _GONE, True
        self.in_flight += 1
        try:
            headers = dict(scope["headers"])
            self._check_size(_length(headers, b"content-length") or 0)
            chunks, size = [], 0
            while more:
                message = await receive()
                more = message.get("more_body", False)
                if message["type"] == "http.disconnect":
                    raise CancelledError
                chunks.append(message.get("body", b""))
                self._check_size(size := size + len(chunks[-1]))
            call = self._parse(headers, b"".join(chunks))
            del chunks, message  # a body may be large
            if scope["path"].endswith("_stream") or _wants_events(headers.get(b"accept", b"")):
                status = await self._stream(call, receive, send)
                return
            request, done = self._serving._asend(self._endpoint.rows(call), call.key, call.timeout)
            self._departures.watch(receive, partial(self._serving._queue.cancel, request))
            try:
                await done
            except asyncio.CancelledError:
                self._serving._queue.cancel(request)
                raise
            finally:
                self._departures.forget(receive)
            for message in self._answer(call, request):
                await send(message)
            status = 200
        except _FAILURES as error:
            status, reason = _explain(error)
            await refuse(send, status, reason, receive if more else None)
        finally:
            self.in_flight -= 1
            self.metrics.record(status, perf_counter() - start)

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise Refusal(f"The body is larger than the limit of {self._max_body} bytes.", 413)

    def _parse(self, headers: dict[bytes, bytes], body: bytes) -> Call:
        if encoding := headers.get(b"content-encoding"):
            body = _protocol.decompress(body, encoding.decode("latin-1").lower(), self._max_body)
        json_length = _length(headers, b"inference-header-content-length")
        return _protocol.read_call(body, json_length, self._max_elements)

    def _answer(self, call: Call, request: Request) -> tuple[Message, Message]:
        serving = self._serving
        # Without postprocessing only we see the rows, so they need no copy.
        value = serving._value(request) if serving._postprocess else request.answer().value()
        body, binaries = _protocol.write_answer(self._endpoint.name, call, named_outputs(value))
        if not binaries:
            return _response(200, _JSON, body)
        headers = [
            (b"content-type", b"application/octet-stream"),
            (b"inference-header-content-length", b"%d" % len(body)),
        ]
        return _response(200, headers, b"".join([body, *binaries]))

    async def _stream(self, call: Call, receive: Receive, send: Send) -> int:
        async def write(name: str, data: bytes, more: bool = True) -> None:
            body = b"event: %s\ndata: %s\n\n" % (name.encode(), data)
            await send({"type": "http.response.body", "body": body, "more_body": more})

        with self._serving._stream(self._endpoint.rows(call), call.key, call.timeout) as events:
            self._departures.watch(receive, events.close)
            try:
                await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
                async for event in events:
                    await write(event.name, self._event_json(call, event))
                    await asyncio.sleep(0)  # a stream that is behind must not hold the loop
            except _FAILURES as error:
                status, message = _explain(error)
                await write("error", _protocol.dump({"error": message, "status": status}), False)
                return status
            finally:
                self._departures.forget(receive)
        await send({"type": "http.response.body", "body": b""})
        return 200

    def _event_json(self, call: Call, event: Event) -> bytes:
        # Events are text, and the choice of outputs is about the result, not the hooks.
        wanted = call.outputs if event.name == "batch" else None
        as_text = Call({}, wanted and dict.fromkeys(wanted, False), False, call.id, None, None)
        return _protocol.write_answer(self._endpoint.name, as_text, named_outputs(event.value))[0]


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
    start, body = _response(
        status, _JSON + extra.get(status, []), _protocol.dump({"error": message})
    )
    await send(start)
    if unread is None:
        await send(body)
        return
    # Most clients read nothing until they have sent it all, and would see only a broken pipe.
    await send({**body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while (await unread()).get("more_body"):
                pass
    await send({"type": "http.response.body", "body": b""})


def _wants_events(accept: bytes) -> bool:
    """Whether an Accept header names server-sent events, and likes JSON no better."""
    if not accept or b"text/event-stream" not in (accept := accept.lower()):
        return False
    weights = {}
    for entry in accept.split(b","):
        weight = re.search(rb";\s*q\s*=\s*(\d*\.?\d+)", entry)
        weights[entry.partition(b";")[0].strip()] = float(weight[1]) if weight else 1.0
    json = (weights[x] for x in (b"application/json", b"application/*", b"*/*") if x in weights)
    events = weights.get(b"text/event-stream", 0)
    return events > 0 and events >= next(json, 0)


def _response(status: int, headers: Headers, body: bytes) -> tuple[Message, Message]:
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    start = {"type": "http.response.start", "status": status, "headers": headers}
    return start, {"type": "http.response.body", "body": body}


def _length(headers: dict[bytes, bytes], name: bytes) -> int | None:
    text = headers.get(name)
    if text is not None and not (text.isdigit() and len(text) < 20):
        value = shown(text.decode("latin-1"))
        raise Refusal(f"{name.decode().title()} must be a number of bytes, not {value}.")
    return None if text is None else int(text)


def _explain(error: BaseException) -> tuple[int, str]:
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
