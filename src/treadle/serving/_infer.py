"""The Open Inference Protocol's infer route, in front of a `Serving`."""

from __future__ import annotations

import asyncio
import re
from typing import Any

from starlette.types import Message, Send

from treadle.serving import _protocol
from treadle.serving._endpoint import Endpoint
from treadle.serving._protocol import Call
from treadle.serving._queue import Request
from treadle.serving._route import FAILURES, JSON, Headers, Route, explain, length, response
from treadle.serving._signature import named_outputs
from treadle.serving._streams import Event, Stream

_EVENTS: Headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Infer(Route[Call]):
    name = "infer"

    def __init__(self, endpoint: Endpoint, max_body: int, max_elements: int) -> None:
        super().__init__(endpoint.name, endpoint.serving, max_body, max_elements)
        self._endpoint = endpoint

    def warm_up(self) -> None:
        self._endpoint.warm_up()

    def metadata(self) -> dict[str, Any]:
        return self._endpoint.metadata()

    def _parse(
        self, headers: dict[bytes, bytes], body: bytes, streamed: bool
    ) -> tuple[Call, Request]:
        json_length = length(headers, b"inference-header-content-length")
        call = _protocol.read_call(body, json_length, self._max_elements)
        streamed = streamed or _wants_events(headers.get(b"accept", b""))
        return call, self._endpoint.request(call, streamed)

    def _answer(self, call: Call, request: Request) -> tuple[Message, Message]:
        serving = self.serving
        # Without postprocessing only we see the rows, so they need no copy.
        value = serving._value(request) if serving._postprocess else request.answer().value()
        body, binaries = _protocol.write_answer(self.model, call, named_outputs(value))
        if not binaries:
            return response(200, JSON, body)
        headers = [
            (b"content-type", b"application/octet-stream"),
            (b"inference-header-content-length", b"%d" % len(body)),
        ]
        return response(200, headers, b"".join([body, *binaries]))

    async def _stream(self, call: Call, events: Stream, send: Send) -> int:
        async def write(name: str, data: bytes, more: bool = True) -> None:
            body = b"event: %s\ndata: %s\n\n" % (name.encode(), data)
            await send({"type": "http.response.body", "body": body, "more_body": more})

        try:
            await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
            async for event in events:
                await write(event.name, self._event_json(call, event))
                await asyncio.sleep(0)  # a stream that is behind must not hold the loop
        except FAILURES as error:
            status, message = explain(error)
            await write("error", _protocol.dump({"error": message, "status": status}), False)
            return status
        await send({"type": "http.response.body", "body": b""})
        return 200

    def _event_json(self, call: Call, event: Event) -> bytes:
        # Events are text, and the choice of outputs is about the result, not the hooks.
        wanted = call.outputs if event.name == "batch" else None
        as_text = Call({}, wanted and dict.fromkeys(wanted, False), False, call.id, None, None)
        return _protocol.write_answer(self.model, as_text, named_outputs(event.value))[0]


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
