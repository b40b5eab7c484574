"""`Serving`: the callers' side of the batching service."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from time import monotonic
from typing import Any, Self

from treadle.errors import ShapeError
from treadle.runtime.compiled import COMPILE_LIMIT
from treadle.serving._partition import Partition
from treadle.serving._queue import Queue, Request, Waker
from treadle.serving._rows import Rows
from treadle.serving._streams import Stream

log = logging.getLogger("treadle.serving")

Model = Callable[..., Any]
_GATHER_SECONDS = 0.002


class Serving:
    """Runs `model` on batches made of many callers' rows.

    Every request ends exactly once, with the answer that it would have got alone or with its own
    error, provided that the model treats the rows on axis 0 independently.

    Args:
        model: A callable over rows, or a dict from key to such a callable.
        batch_size: The most rows in one call of the model. Larger requests are split.
        batch_timeout: Seconds for which a batch that is not full waits for more rows.
        partitions: How many batches may run at once, each on its own thread.
        pad: Whether to fill every batch up to `batch_size`, by repeating its last row.
        max_queue: How many requests may wait. One more raises `Overloaded`.
        hooks: Names of the model's `td.hook`s whose values go to the callers' streams.
        preprocess: Turns a request's arguments into the model's one argument, in the caller.
        postprocess: Turns the model's rows into the request's answer, in the caller.
        max_buffer: Bytes of hook events that a stream may leave unread before it is dropped.
    """

    def __init__(
        self,
        model: Model | Mapping[Any, Model],
        *,
        batch_size: int = 32,
        batch_timeout: float = 0.0,
        partitions: int = 1,
        pad: bool = False,
        max_queue: int = 4096,
        hooks: Iterable[str] = (),
        preprocess: Callable[..., Any] | None = None,
        postprocess: Callable[[Any], Any] | None = None,
        max_buffer: int = 64 << 20,
    ) -> None:
        self._model = dict(model) if isinstance(model, Mapping) else model
        self._hooks = (hooks,) if isinstance(hooks, str) else tuple(hooks)
        self._preprocess, self._postprocess = preprocess, postprocess
        models = list(self._model.values()) if isinstance(self._model, dict) else [self._model]
        if not models or not all(map(callable, models)):
            raise TypeError(f"model must be a callable or a dict of callables, not {model!r}.")
        if "batch" in self._hooks:
            raise ValueError("'batch' names a stream's results, so a hook needs another name.")
        if not 0 <= batch_timeout <= threading.TIMEOUT_MAX:
            raise ValueError(f"batch_timeout must be seconds, from 0 up, not {batch_timeout!r}.")
        _check_counts(
            batch_size=batch_size, partitions=partitions, max_queue=max_queue, max_buffer=max_buffer
        )
        self._max_compiles = math.inf  # an HTTP endpoint lowers it
        self._arrivals = 0  # requests from event loops
        self._gathering: asyncio.AbstractEventLoop | None = None  # where `_gather` is due to run
        # One piece more than can run keeps every partition busy with a large request.
        self._queue = Queue(batch_size, batch_timeout, max_queue, max_buffer, partitions + 1)
        partition = Partition(self._queue, self._call_model, self._hooks, pad)
        self._threads = [
            threading.Thread(target=job, name="treadle-serving", daemon=True)
            for job in [self._queue.watch, *[partition.work] * partitions]
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Future[Any]:
        """Queues a request. Cancelling the future cancels it, even while its batch runs."""
        future = _Answer(self._value)
        request = self._send(self._rows(args, kwargs), key, timeout, Waker(future.settle))

        def withdraw(done: Future[Any]) -> None:
            if done.cancelled():
                self._queue.cancel(request)
                done.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`

        future.add_done_callback(withdraw)
        return future

    def run(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """The model's answer for these rows. Blocks until it is there."""
        return self._wait(self._rows(args, kwargs), key, timeout)

    async def arun(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """`run` for asyncio. Cancelling the task cancels the request."""
        request, done = self._asend(self._rows(args, kwargs), key, timeout)
        try:
            await done
        except asyncio.CancelledError:
            self._queue.cancel(request)
            raise
        return self._value(request)

    def stream(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Stream:
        """The events of a request: its hooks' values and the pieces of its answer, in order.

        The first argument may be an iterator. Each of its items is then a request, with its own
        `timeout`, made when the events of the one before have been read.
        """

        def send(first: Any) -> Request:
            rows = self._rows((first, *args[1:]), kwargs)
            return self._send(rows, key, timeout, None, streamed=True)

        if args and isinstance(args[0], Iterator | AsyncIterator):
            return Stream(self._queue, None, args[0], send, self._postprocess)
        return self._stream(self._rows(args, kwargs), key, timeout)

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

    def _rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rows:
        if self._preprocess:
            args, kwargs = (self._preprocess(*args, **kwargs),), {}
        # The copy lets the caller reuse its buffers while the request waits.
        return Rows.of_call(args, kwargs).copy()

    def _value(self, request: Request) -> Any:
        value = request.answer().copy().value()
        return self._postprocess(value) if self._postprocess else value

    def _send(
        self,
        rows: Rows,
        key: Hashable,
        timeout: float | None,
        waker: Waker | None,
        streamed: bool = False,
        rouse: bool = True,
    ) -> Request:
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, not nan.")
        if self._hooks and rows.count > self._queue.batch_size:
            raise ShapeError(
                f"The request has {rows.count} rows and batch_size is {self._queue.batch_size}. "
                "With hooks a request is never split: send fewer rows at a time."
            )
        request = Request(rows, self._known_key(key), waker, streamed)
        self._queue.add(request, timeout, rouse)
        return request

    def _wait(self, rows: Rows, key: Hashable, timeout: float | None) -> Any:
        done = threading.Lock()
        done.acquire()
        request = self._send(rows, key, timeout, Waker(lambda _: done.release()))
        try:
            done.acquire()
        except BaseException:
            self._queue.cancel(request)
            raise
        return self._value(request)

    def _asend(
        self, rows: Rows, key: Hashable, timeout: float | None
    ) -> tuple[Request, asyncio.Future[None]]:
        """Queues a request, and gives a future of the running loop that is done when it ends."""
        loop = asyncio.get_running_loop()
        done = loop.create_future()

        def settle(request: Request) -> None:
            if not done.done():
                done.set_result(None)

        request = self._send(rows, key, timeout, Waker(settle, loop), rouse=timeout is not None)
        self._arrivals += 1
        if self._gathering is not loop:
            self._gathering = loop
            loop.call_soon(self._gather, loop, 0, monotonic() + _GATHER_SECONDS)
        return request, done

    def _gather(self, loop: asyncio.AbstractEventLoop, seen: int, until: float) -> None:
        """Rouses a partition after a turn of the loop that brings no request, so batches fill."""
        if seen < self._arrivals and monotonic() < until:
            loop.call_soon(self._gather, loop, self._arrivals, until)
        else:
            self._gathering = None
            self._queue.rouse()

    def _stream(self, rows: Rows, key: Hashable, timeout: float | None) -> Stream:
        def send(rows: Rows) -> Request:
            return self._send(rows, key, timeout, None, streamed=True)

        return Stream(self._queue, send(rows), iter(()), send, self._postprocess)

    def _known_key(self, key: Hashable) -> Hashable:
        hash(key)  # fail here, before the queue has counted the request
        if not isinstance(self._model, dict) or key in self._model:
            return key
        if key is None and "default" in self._model:
            return "default"
        raise KeyError(f"There is no model for key {key!r}. The keys are {list(self._model)}.")

    def _call_model(self, key: Hashable, rows: Rows) -> Any:
        args, kwargs = rows.value()
        COMPILE_LIMIT.set(self._max_compiles)  # the thread, and so its context, is our own
        model = self._model[key] if isinstance(self._model, dict) else self._model
        return model(*args, **kwargs)


class _Answer(Future[Any]):
    """A future whose value is made by the first thread that asks for it.

    That keeps postprocessing off the partitions. The future never enters the running state,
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


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}.")
