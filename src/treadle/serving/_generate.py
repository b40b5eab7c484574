"""Triton's generate and generate_stream routes, in front of a `Stepper`."""

from __future__ import annotations

import asyncio
import codecs
import threading
from typing import Any

import numpy as np
from starlette.types import Message, Send

from treadle.serving._endpoint import ANY_TYPE
from treadle.serving._protocol import Prompt, dump, read_prompt
from treadle.serving._queue import Request, Waker
from treadle.serving._route import FAILURES, JSON, Headers, Route, explain, response
from treadle.serving._rows import flatten
from treadle.serving._signature import Signature, as_array, output_names
from treadle.serving._stepper import Stepper
from treadle.serving._streams import Stream
from treadle.serving._tensors import datatype_of, to_json

_EVENTS: Headers = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_TEXT = {"datatype": "BYTES", "shape": [1]}


class Generate(Route[Prompt]):
    name = "generate"

    def __init__(
        self, stepper: Stepper, model: str, example: Any, max_body: int, max_elements: int
    ) -> None:
        super().__init__(model, stepper, max_body, max_elements)
        self._stepper = stepper
        preprocess = stepper._preprocess
        self._signature = Signature(preprocess or stepper._start, () if preprocess else ["slot"])
        self._example = None if example is None else self._signature.by_parameter(example)

    def warm_up(self) -> None:
        if self._example is None:
            return
        # Once a compiled function has seen two batch sizes, it takes any.
        for count in sorted({1, min(2, self._stepper._options["slots"])}):
            ended = threading.Semaphore(0)
            waker = Waker(lambda _, ended=ended: ended.release())  # type: ignore[misc]
            requests = [self._request(self._example, None, False) for _ in range(count)]
            for request in requests:  # the worker sleeps until all of them are there
                self.serving._send(request, None, waker, rouse=request is requests[-1])
            for _ in requests:
                ended.acquire()
            for request in requests:
                self.serving._value(request)

    def metadata(self) -> dict[str, Any]:
        inputs = [
            {"name": name, **(_TEXT if name == "text_input" else ANY_TYPE)}
            for name in self._signature.required
        ]
        described = {"name": self.model, "versions": ["1"], "platform": "treadle"}
        return described | {"inputs": inputs, "outputs": []}

    def _parse(
        self, headers: dict[bytes, bytes], body: bytes, streamed: bool
    ) -> tuple[Prompt, Request]:
        prompt = read_prompt(body, self._max_elements)
        arguments, prompt.arguments = prompt.arguments, {}
        return prompt, self._request(arguments, prompt.key, streamed)

    def _request(self, arguments: dict[str, Any], key: Any, streamed: bool) -> Request:
        arguments = dict(arguments)
        feed = arguments.pop("feed", None)
        if "stream" not in self._signature.names:  # clients send it, but the route decides that
            arguments.pop("stream", None)
        args, kwargs = self._signature.arrange(arguments)
        return self._stepper._request(args, kwargs | {"feed": feed}, key, streamed)

    def _answer(self, call: Prompt, request: Request) -> tuple[Message, Message]:
        fields = _Fields().of(self.serving._value(request), final=True)
        return response(200, JSON, self._json(call, fields))

    async def _stream(self, call: Prompt, events: Stream, send: Send) -> int:
        async def write(data: bytes, more: bool = True) -> None:
            body = b"data: %s\n\n" % data
            await send({"type": "http.response.body", "body": body, "more_body": more})

        # The status goes out with the first output, so a request that cannot start gets its own.
        fields = _Fields()
        first = [self._json(call, fields.of(x.value)) for x in [await anext(events, None)] if x]
        try:
            await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
            for data in first:
                await write(data)
            async for event in events:
                await write(self._json(call, fields.of(event.value)))
                await asyncio.sleep(0)  # a stream that is behind must not hold the loop
            if rest := fields.rest():
                await write(self._json(call, rest))
        except FAILURES as error:
            status, message = explain(error)
            await write(dump({"error": message, "status": status}), more=False)
            return status
        await send({"type": "http.response.body", "body": b""})
        return 200

    def _json(self, call: Prompt, fields: dict[str, Any]) -> bytes:
        identity = {} if call.id is None else {"id": call.id}
        return dump(identity | {"model_name": self.model, "model_version": "1"} | fields)


class _Fields:
    """One request's values as JSON fields. A character's bytes may be spread over several."""

    def __init__(self) -> None:
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}

    def of(self, value: Any, final: bool = False) -> dict[str, Any]:
        leaves, tree = flatten(value)
        fields = {}
        for name, leaf in zip(output_names(tree), leaves):
            if (parts := _texts(leaf)) is not None:
                name = "text_output" if tree.is_leaf() else name
                fields[name] = self._text(name, parts, final)
            else:
                array = as_array(leaf)
                flat = to_json(array, datatype_of(array.dtype))
                fields[name] = np.asarray(flat).reshape(array.shape).tolist()
        return fields

    def rest(self) -> dict[str, str]:
        """What stands for the bytes of a last character that never became whole."""
        texts = {name: self._text(name, [], True) for name in self._decoders}
        return {name: text for name, text in texts.items() if text}

    def _text(self, name: str, parts: list[str | bytes], final: bool) -> str:
        if name not in self._decoders:
            self._decoders[name] = codecs.getincrementaldecoder("utf-8")("replace")
        data = b"".join(x if isinstance(x, bytes) else x.encode(errors="replace") for x in parts)
        return self._decoders[name].decode(data, final)


def _texts(leaf: Any) -> list[str | bytes] | None:
    """The pieces of a text: a string, or one for each step."""
    if isinstance(leaf, str | bytes):
        return [leaf]
    if isinstance(leaf, np.ndarray) and leaf.ndim == 1 and leaf.dtype.kind in "OSUT":
        parts: list[str | bytes] = leaf.tolist()
        if all(isinstance(part, str | bytes) for part in parts):
            return parts
    return None
