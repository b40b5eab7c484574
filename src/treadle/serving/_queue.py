"""The state of every open request, under one lock: who waits, and who has ended.

What runs next is for the subclasses, in `_batches` and `_steps`.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Generic, TypeVar

from treadle.errors import TreadleError
from treadle.serving._rows import Rows

# Roughly what Python spends on one unread event, beside its arrays.
EVENT_BYTES = 512

OUTCOMES = ("completed", "failed", "cancelled", "timed_out", "rejected")
_COUNTERS = ("requests", *OUTCOMES, "batches", "rows", "retries")


class Overloaded(TreadleError):
    """The service has no room for this work. Trying again later may succeed."""

    __module__ = "treadle.serving"


class Closed(TreadleError, RuntimeError):
    """The service has been closed."""

    __module__ = "treadle.serving"


@dataclass(slots=True)
class Waker:
    """How to tell a caller that there is news: `call` runs on `loop`, or anywhere without one."""

    call: Callable[[Request], object]
    loop: asyncio.AbstractEventLoop | None = None


class Request(ABC):
    """One caller's work on its way through a queue."""

    def __init__(self, key: Hashable, streamed: bool) -> None:
        self.key, self.streamed = key, streamed
        self.waker: Waker | None = None
        self.error: BaseException | None = None
        self.ended = False
        self.outcome = ""  # the counter that its end is in
        self.deadline = math.inf
        self.delivered = 0  # pieces of the answer that a stream has read
        if streamed:
            self.events: deque[tuple[str, Rows]] = deque()
            self.unread_bytes = 0

    @abstractmethod
    def answer(self) -> Rows:
        """All the rows of a request that has ended, in order; or raises its error.

        They may be a view of a batch, through which a caller could reach the others' rows.
        """

    @abstractmethod
    def is_read(self) -> bool:
        """Whether its stream has had the whole answer."""

    def wants_input(self) -> bool:
        """Whether it cannot go on until its stream hands it another input."""
        return False

    def push(self, name: str, rows: Rows) -> None:
        self.events.append((name, rows))
        self.unread_bytes += rows.nbytes() + EVENT_BYTES

    def pop(self) -> tuple[str, Rows]:
        name, rows = self.events.popleft()
        self.unread_bytes -= rows.nbytes() + EVENT_BYTES
        return name, rows


R = TypeVar("R", bound=Request)


class Queue(ABC, Generic[R]):
    """Callers `add` requests, and workers run them. Whoever ends one first has the last word."""

    def __init__(self, max_queue: int, max_buffer: int) -> None:
        self._max_queue, self._max_buffer = max_queue, max_buffer
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._open: set[R] = set()
        self._waiting = 0  # open requests with work that no worker has taken
        self._idle = 0  # workers that wait for work
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._next_deadline = math.inf
        # Abandoned requests for `watch` to cancel; None only makes it look at the clock.
        self._notes: SimpleQueue[R | None] = SimpleQueue()
        self._pid = os.getpid()
        self.closed = False

    # The callers' side.

    def add(self, request: R, timeout: float | None, rouse: bool = True) -> None:
        """Without `rouse`, idle workers sleep on until a batch is full or `rouse` is called."""
        if os.getpid() != self._pid:
            raise Closed("A service's threads do not survive a fork. Create it in the child.")
        with self._lock:
            if self.closed:
                raise Closed("This service is closed.")
            if self._waiting >= self._max_queue:
                self._counts["rejected"] += 1
                raise Overloaded(f"The queue is full: {self._waiting} requests are waiting.")
            self._counts["requests"] += 1
            self._waiting += 1
            self._open.add(request)
            if timeout is not None:
                request.deadline = monotonic() + timeout
                if request.deadline < self._next_deadline:
                    self._next_deadline = request.deadline
                    self._notes.put(None)
            if timeout is None or timeout > 0:
                self._enqueue(request, rouse or 2 * self._waiting > self._max_queue)

    def rouse(self) -> None:
        with self._lock:
            if self._idle and self._waiting:
                self._work.notify()

    @abstractmethod
    def read(self, request: R) -> tuple[str, Rows] | None:
        """A stream's next event, or its error raised; None if there is neither yet."""

    def complete(self, request: R) -> None:
        """Ends a request whose stream has run out of inputs for it."""
        with self._lock:
            self._end(request, None, "completed")

    def cancel(self, request: R) -> None:
        self.fail([request], CancelledError(), "cancelled")

    def disown(self, request: R) -> None:
        """Cancels, and counts it so even if it has just ended: its caller never hears of that."""
        self.cancel(request)
        with self._lock:
            self._counts[request.outcome] -= 1
            self._counts["cancelled"] += 1
            request.outcome = "cancelled"

    def abandon(self, request: R) -> None:
        """Cancels soon. This takes no lock, so a finaliser may call it at any point."""
        self._notes.put(request)

    def close(self) -> None:
        """Refuses new requests."""
        with self._lock:
            self.closed = True
            self._hurry()
            self._announce_close()

    def abort(self) -> None:
        with self._lock:
            requests = list(self._open)
        self.fail(requests, Closed("The service was closed before this request had its answer."))

    def is_busy(self) -> bool:
        return bool(self._open)

    def stats(self) -> dict[str, int]:
        with self._lock:
            running = len(self._open) - self._waiting
            return self._counts | {"waiting": self._waiting, "running": running}

    # The workers' side.

    def count_call(self, rows: int, retry: bool) -> None:
        with self._lock:
            self._counts["batches"] += 1
            self._counts["rows"] += rows
            self._counts["retries"] += retry

    def fail(self, requests: Iterable[R], error: BaseException, counter: str = "failed") -> None:
        with self._lock:
            news = [request for request in requests if self._end(request, error, counter)]
        wake(news)

    def watch(self) -> None:
        """Ends the requests that are overdue or abandoned, until the last one after `close`."""
        while not self.closed or self._open:
            # The cap keeps a distant deadline within what a lock can wait for.
            delay = min(max(self._next_deadline - monotonic(), 0.0), 3600.0)
            with contextlib.suppress(Empty):
                if (abandoned := self._notes.get(timeout=delay)) is not None:
                    self.cancel(abandoned)
            self._expire()

    def _expire(self) -> None:
        with self._lock:
            now = monotonic()
            if now < self._next_deadline:
                return
            late = [request for request in self._open if request.deadline <= now]
            for request in late:
                self._end(request, TimeoutError("The request missed its deadline."), "timed_out")
            self._next_deadline = min((each.deadline for each in self._open), default=math.inf)
        wake(late)

    # These need the lock to be held.

    @abstractmethod
    def _enqueue(self, request: R, rouse: bool) -> None:
        """Puts a new request in line."""

    @abstractmethod
    def _withdraw(self, request: R) -> None:
        """Takes a request that has ended out of line, and out of the count of those waiting."""

    @abstractmethod
    def _hurry(self) -> None:
        """Sees to it that no open request waits for its reader, now that the queue is closed."""

    def _end(self, request: R, error: BaseException | None, counter: str) -> bool:
        """The one place where a request ends. False if it had ended already."""
        if request.ended:
            return False
        request.error, request.outcome, request.ended = error, counter, True
        self._counts[counter] += 1
        self._open.remove(request)
        self._withdraw(request)
        if self.closed and not self._open:
            self._announce_close()
        return True

    def _drop_reader(self, request: R) -> None:
        message = f"The stream's reader fell more than {self._max_buffer} bytes behind."
        self._end(request, Overloaded(message), "failed")

    def _announce_close(self) -> None:
        self._work.notify_all()
        self._notes.put(None)


def wake(requests: Iterable[Request]) -> None:
    """Tells callers of their news, with one signal to each event loop for all of its own."""
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Waker, Request]]] = {}
    for request in requests:
        waker = request.waker
        if waker is None:
            continue
        if not request.streamed:
            request.waker = None  # the caller holds the request: leave no cycle
        if waker.loop is None:
            waker.call(request)
        else:
            by_loop.setdefault(waker.loop, []).append((waker, request))
    for loop, calls in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(_call_all, calls)


def _call_all(calls: list[tuple[Waker, Request]]) -> None:
    for waker, request in calls:
        waker.call(request)
