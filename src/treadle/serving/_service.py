"""What `Serving` and `Stepper` offer their callers alike: the ways to ask, and to stop."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, InvalidStateError
from time import monotonic
from typing import Any, Generic, Self

from treadle.serving._queue import Queue, R, Request, Waker
from treadle.serving._streams import Stream

log = logging.getLogger("treadle.serving")

_GATHER_SECONDS = 0.002


class Service(ABC, Generic[R]):
    def __init__(
        self,
        queue: Queue[R],
        workers: Iterable[Callable[[], None]],
        preprocess: Callable[..., Any] | None,
        postprocess: Callable[[Any], Any] | None,
    ) -> None:
        """Starts a thread for each of the `workers`, which empty the queue."""
        self._queue, self._preprocess, self._postprocess = queue, preprocess, postprocess
        self._max_compiles = math.inf  # an HTTP endpoint lowers it
        self._arrivals = 0  # requests from event loops
        self._gathering: asyncio.AbstractEventLoop | None = None  # where `_gather` is due to run
        self._threads = [
            threading.Thread(target=job, name="treadle-serving", daemon=True)
            for job in [queue.watch, *workers]
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Future[Any]:
        """Queues a request. Cancelling the future cancels it, even while its batch runs."""
        future = _Answer(self._value)
        request = self._send(self._request(args, kwargs, key), timeout, Waker(future.settle))

        def withdraw(done: Future[Any]) -> None:
            if done.cancelled():
                self._queue.disown(request)
                done.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`

        future.add_done_callback(withdraw)
        return future

    def run(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """The request's answer. Blocks until it is there."""
        return self._wait(self._request(args, kwargs, key), timeout)

    async def arun(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """`run` for asyncio. Cancelling the task cancels the request."""
        request = self._request(args, kwargs, key)
        done = self._asend(request, timeout)
        try:
            await done
        except asyncio.CancelledError:
            self._queue.cancel(request)
            raise
        return self._value(request)

    @abstractmethod
    def stream(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Stream:
        """The events of a request, in order."""

    def astream(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Stream:
        """`stream` for `async for`. An iterator of inputs may be asynchronous too."""
        return self.stream(*args, key=key, timeout=timeout, **kwargs)

    def stats(self) -> dict[str, int]:
        """Counters since the start, and how many requests are `waiting` and `running` now.

        Each of the accepted `requests` ends as `completed`, `failed`, `cancelled` or `timed_out`;
        `rejected` ones found the queue full. `batches` counts calls of the model, `rows` their
        rows without padding, and `retries` the calls made to find the request at fault.
        """
        return self._queue.stats()

    def close(self, timeout: float | None = None) -> None:
        """Refuses new requests and waits for the open ones, which fail after `timeout` seconds."""
        self._queue.close()
        if threading.current_thread() in self._threads:
            return  # a future's callback: the thread cannot wait for itself
        deadline = monotonic() + (timeout or 0)
        try:
            for thread in self._threads:
                thread.join(None if timeout is None else max(deadline - monotonic(), 0))
        finally:
            self._queue.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(0 if kind is KeyboardInterrupt else None)

    @abstractmethod
    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable) -> R:
        """The request for a call's arguments, not yet queued."""

    def _value(self, request: Request) -> Any:
        value = request.answer().copy().value()
        return self._postprocess(value) if self._postprocess else value

    def _send(
        self, request: R, timeout: float | None, waker: Waker | None = None, rouse: bool = True
    ) -> R:
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, not nan.")
        request.waker = waker
        self._queue.add(request, timeout, rouse)
        return request

    def _wait(self, request: R, timeout: float | None) -> Any:
        done = threading.Lock()
        done.acquire()
        self._send(request, timeout, Waker(lambda _: done.release()))
        try:
            done.acquire()
        except BaseException:
            self._queue.cancel(request)
            raise
        return self._value(request)

    def _asend(self, request: R, timeout: float | None) -> asyncio.Future[None]:
        """Queues a request, and gives a future of the running loop that is done when it ends."""
        loop = asyncio.get_running_loop()
        done = loop.create_future()

        def settle(request: Request) -> None:
            if not done.done():
                done.set_result(None)

        self._send(request, timeout, Waker(settle, loop), rouse=timeout is not None)
        self._arrivals += 1
        if self._gathering is not loop:
            self._gathering = loop
            loop.call_soon(self._gather, loop, 0, monotonic() + _GATHER_SECONDS)
        return done

    def _gather(self, loop: asyncio.AbstractEventLoop, seen: int, until: float) -> None:
        """Rouses a worker after a turn of the loop that brings no request, so batches fill."""
        if seen < self._arrivals and monotonic() < until:
            loop.call_soon(self._gather, loop, self._arrivals, until)
        else:
            self._gathering = None
            self._queue.rouse()

    def _stream(self, request: R, timeout: float | None) -> Stream:
        return Stream(self._queue, self._send(request, timeout), self._postprocess)


class _Answer(Future[Any]):
    """A future whose value is made by the first thread that asks for it.

    That keeps postprocessing off the workers. The future never enters the running state,
    because it could not be cancelled there.
    """

    def __init__(self, value_of: Callable[[Request], Any]) -> None:
        super().__init__()
        self._value_of = value_of
        self._made: Future[Any] = Future()
        self._making = threading.Lock()

    def settle(self, request: Request) -> None:
        try:
            if request.error is None:
                self.set_result(request)
            else:
                self.set_exception(request.error)
        except InvalidStateError:  # it was cancelled first
            pass
        except BaseException:
            # A future lets its callbacks' SystemExit through, and others' answers need this thread.
            log.exception("A future's callback failed")

    def result(self, timeout: float | None = None) -> Any:
        return self._outcome(timeout).result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(timeout) or self._outcome(timeout).exception()

    def _outcome(self, timeout: float | None) -> Future[Any]:
        request = super().result(timeout)
        with self._making:
            if self._made.done():
                return self._made
            try:
                self._made.set_result(self._value_of(request))
            except Exception as error:
                self._made.set_exception(error)
        return self._made


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}.")
