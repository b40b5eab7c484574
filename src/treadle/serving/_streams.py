"""The caller's end of a streamed request."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, Self

from treadle.serving._queue import Queue, Request, Waker


class Event(NamedTuple):
    """A piece of the answer, named `"batch"`, or the caller's rows of a hook's value."""

    name: str
    value: Any


class Stream:
    """A request's events, for `for` or `async for`. Closing or dropping it cancels the rest."""

    def __init__(
        self,
        queue: Queue,
        request: Request | None,
        inputs: Iterator[Any] | AsyncIterator[Any],
        send: Callable[[Any], Request],
        postprocess: Callable[[Any], Any] | None,
    ) -> None:
        """Reads `request`, then one that `send` makes of each of `inputs` in turn."""
        self._queue, self._request, self._inputs = queue, request, inputs
        self._send, self._postprocess = send, postprocess
        self._index = 0  # the next piece of `_request`

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if not isinstance(self._inputs, Iterator):
            raise TypeError("These inputs are asynchronous: read the stream with `async for`.")
        news = threading.Event()
        waker = Waker(lambda _: news.set())
        try:
            request = self._request = self._request or self._send(next(self._inputs))
            while (event := self._poll(request, waker)) is None:
                news.wait()
                news.clear()
            return event
        except BaseException:
            self.close()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        news = asyncio.Event()
        waker = Waker(lambda _: news.set(), asyncio.get_running_loop())
        try:
            request = self._request = self._request or self._send(await self._next_input())
            while (event := self._poll(request, waker)) is None:
                await news.wait()
                news.clear()
            return event
        except (Exception, asyncio.CancelledError):
            self.close()
            raise

    def close(self) -> None:
        """Cancels whatever has not been read."""
        request, self._request, self._inputs = self._request, None, iter(())
        if request is not None:
            self._queue.cancel(request)

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._request is not None and not self._request.ended:
            self._queue.abandon(self._request)

    async def _next_input(self) -> Any:
        if isinstance(self._inputs, AsyncIterator):
            return await anext(self._inputs)
        try:
            return next(self._inputs)
        except StopIteration:
            raise StopAsyncIteration from None

    def _poll(self, request: Request, waker: Waker) -> Event | None:
        request.waker = waker  # before looking, so that no news falls between the two
        try:
            found = self._queue.read(request, self._index)
        except (StopIteration, StopAsyncIteration) as error:  # would pass for the stream's end
            raise RuntimeError(f"The model raised {type(error).__name__}.") from error
        if found is None:
            return None
        request.waker = None
        name, rows = found
        value = (rows.copy() if name == "batch" else rows).value()
        if name == "batch":
            self._index += 1
            if self._index == request.pieces:
                self._request, self._index = None, 0
            if self._postprocess:
                value = self._postprocess(value)
        return Event(name, value)
