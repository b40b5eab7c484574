"""The caller's end of a streamed request."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, Self

from treadle.serving._queue import Queue, Request, Waker

_END = object()


class Event(NamedTuple):
    """A piece of the answer, named `"batch"` or `"step"`, or the caller's rows of a hook."""

    name: str
    value: Any


class Stream:
    """A request's events, for `for` or `async for`. Closing or dropping it cancels the rest."""

    def __init__(
        self,
        queue: Queue[Any],
        request: Request | None,
        postprocess: Callable[[Any], Any] | None,
        inputs: Iterator[Any] | AsyncIterator[Any] | None = None,
        send: Callable[[Any], Request] | None = None,
    ) -> None:
        """Reads `request`, and hands `send` one of `inputs` whenever it wants one.

        Without a request, `send` makes one of each input in turn.
        """
        self._queue, self._request, self._postprocess = queue, request, postprocess
        self._inputs, self._send = iter(()) if inputs is None else inputs, send
        self._is_single = request is not None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if not isinstance(self._inputs, Iterator):
            raise TypeError("These inputs are asynchronous: read the stream with `async for`.")
        news = threading.Event()
        waker = Waker(lambda _: news.set())
        try:
            request = self._request
            if request is None or request.wants_input():
                request = self._take(next(self._inputs, _END))
            if request is None:
                raise StopIteration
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
            request = self._request
            if request is None or request.wants_input():
                request = self._take(await self._next_input())
            if request is None:
                raise StopAsyncIteration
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
            return await anext(self._inputs, _END)
        return next(self._inputs, _END)

    def _take(self, item: Any) -> Request | None:
        """The request to read, now that there is another input or there are no more."""
        if item is not _END and self._send:
            request = self._request = self._send(item)
            return request
        if (unfinished := self._request) is not None:
            self._queue.complete(unfinished)
            if unfinished.error is not None:
                return unfinished
        return None

    def _poll(self, request: Request, waker: Waker) -> Event | None:
        delivered = request.delivered
        request.waker = waker  # before looking, so that no news falls between the two
        try:
            found = self._queue.read(request)
        except (StopIteration, StopAsyncIteration) as error:  # would pass for the stream's end
            raise RuntimeError(f"The model raised {type(error).__name__}.") from error
        if found is None:
            return None
        request.waker = None
        name, rows = found
        value = rows.value()
        if request.delivered > delivered:  # a piece of the answer, not a hook's value
            if request.is_read():
                self._request = None
                if self._is_single:
                    self._inputs = iter(())
            if self._postprocess:
                value = self._postprocess(value)
        return Event(name, value)
