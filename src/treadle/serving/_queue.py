"""The state of every open request, under one lock: who waits, who is next, and who has ended.

A request is cut into pieces of at most a batch each. Only a few are in line at a time, so a large
request takes turns with small ones, and a stream runs no further ahead than its reader.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic

from treadle.errors import ShapeError, TreadleError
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


class Request:
    """One caller's rows on their way through the queue."""

    def __init__(self, rows: Rows, key: Hashable, waker: Waker | None, streamed: bool) -> None:
        self.rows, self.key, self.waker, self.streamed = rows, key, waker, streamed
        self.kind = key, rows.kind()
        self.error: BaseException | None = None
        self.ended = False
        self.deadline = math.inf
        self.pieces = 1
        # How many of the pieces have been put in line, handed to a partition, and answered.
        self.released = self.taken = self.finished = 0
        self.answers: dict[int, Rows] = {}
        if streamed:
            self.events: deque[tuple[str, Rows]] = deque()
            self.unread_bytes = 0

    def answer(self) -> Rows:
        """All the rows of a request that has ended, in order; or raises its error.

        They may be a view of a batch, through which a caller could reach the others' rows.
        """
        if self.error is not None:
            raise self.error
        if self.pieces == 1:
            return self.answers[0]
        parts = [self.answers[index] for index in range(self.pieces)]
        if len({part.kind() for part in parts}) > 1:
            raise ShapeError(
                "The request was split, and the model's results for its pieces differ in "
                "structure, dtype or trailing shape. Stream it, or send fewer rows at a time."
            )
        return Rows.join(parts)


class Piece:
    """Consecutive rows of a request, which run in one batch."""

    __slots__ = ("events_sent", "index", "request", "rows", "since")

    def __init__(self, request: Request, index: int, rows: Rows) -> None:
        self.request, self.index, self.rows = request, index, rows
        self.since = monotonic()
        self.events_sent = 0


class _Line:
    """The waiting pieces that may share a batch, oldest first."""

    def __init__(self) -> None:
        self.pieces: OrderedDict[tuple[Request, int], Piece] = OrderedDict()
        self.rows = 0

    def head(self) -> Piece:
        return next(iter(self.pieces.values()))


class Queue:
    """Callers `add` requests; partitions `take` batches and report how they went."""

    def __init__(
        self, batch_size: int, batch_timeout: float, max_queue: int, max_buffer: int, window: int
    ) -> None:
        self.batch_size, self._batch_timeout = batch_size, batch_timeout
        self._max_queue, self._max_buffer, self._window = max_queue, max_buffer, window
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._lines: dict[Hashable, _Line] = {}
        self._open: set[Request] = set()
        self._waiting = 0  # open requests with a piece that no partition has taken
        self._idle = 0  # partitions that wait for work
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._next_deadline = math.inf
        # Abandoned requests for `watch` to cancel; None only makes it look at the clock.
        self._notes: SimpleQueue[Request | None] = SimpleQueue()
        self._pid = os.getpid()
        self.closed = False

    # The callers' side.

    def add(self, request: Request, timeout: float | None, rouse: bool = True) -> None:
        """Without `rouse`, idle partitions sleep on until a batch is full or `rouse` is called."""
        if os.getpid() != self._pid:
            raise Closed("A Serving's threads do not survive a fork. Create it in the child.")
        request.pieces = max(1, -(-request.rows.count // self.batch_size))
        with self._lock:
            if self.closed:
                raise Closed("This Serving is closed.")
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
                self._release(request, self._window, rouse or 2 * self._waiting > self._max_queue)

    def rouse(self) -> None:
        with self._lock:
            if self._idle and self._lines:
                self._work.notify()

    def read(self, request: Request, index: int) -> tuple[str, Rows] | None:
        """A stream's next event, when `index` is its next piece; None if there is none yet."""
        with self._lock:
            if request.events:
                name, rows = request.events.popleft()
                request.unread_bytes -= rows.nbytes() + EVENT_BYTES
                return name, rows
            if index in request.answers:
                self._release(request, 1)
                return "batch", request.answers.pop(index)
            if request.error is not None:
                raise request.error
            return None

    def cancel(self, request: Request) -> None:
        self.fail([request], CancelledError(), "cancelled")

    def abandon(self, request: Request) -> None:
        """Cancels soon. This takes no lock, so a finaliser may call it at any point."""
        self._notes.put(request)

    def close(self) -> None:
        """Refuses new requests, and lets all the open ones run without further waiting."""
        with self._lock:
            self.closed = True
            for request in self._open:
                self._release(request, request.pieces)
            self._announce_close()

    def abort(self) -> None:
        with self._lock:
            requests = list(self._open)
        self.fail(requests, Closed("The Serving was closed before this request had its answer."))

    def is_busy(self) -> bool:
        return bool(self._open)

    def stats(self) -> dict[str, int]:
        with self._lock:
            running = len(self._open) - self._waiting
            return self._counts | {"waiting": self._waiting, "running": running}

    # The partitions' side.

    def take(self) -> list[Piece] | None:
        """Waits for the next batch. None means that there will be no more."""
        with self._lock:
            while True:
                line, due = self._first_due()
                if line is None and self.closed:
                    return None
                delay = due - monotonic()
                if line is not None and delay <= 0:
                    break
                self._idle += 1
                self._work.wait(None if line is None else delay)
                self._idle -= 1
            batch, room = [], self.batch_size
            for piece in line.pieces.values():
                room -= piece.rows.count
                if room < 0:
                    break
                batch.append(piece)
            for piece in batch:
                request = piece.request
                del line.pieces[request, piece.index]
                line.rows -= piece.rows.count
                request.taken += 1
                self._waiting -= request.taken == request.pieces
            if not line.pieces:
                del self._lines[batch[0].request.kind]
            if self._lines:
                self._work.notify()
            return batch

    def count_call(self, rows: int, retry: bool) -> None:
        with self._lock:
            self._counts["batches"] += 1
            self._counts["rows"] += rows
            self._counts["retries"] += retry

    def emit(self, name: str, values: Iterable[tuple[Request, Rows]]) -> None:
        """Hands a hook's values to their streams, and drops any stream that is too far behind."""
        news = []
        with self._lock:
            for request, rows in values:
                if request.ended:
                    continue
                news.append(request)
                if request.unread_bytes < self._max_buffer:
                    request.events.append((name, rows))
                    request.unread_bytes += rows.nbytes() + EVENT_BYTES
                else:
                    message = f"The stream's reader fell more than {self._max_buffer} bytes behind."
                    self._end(request, Overloaded(message), "failed")
        _wake(news)

    def finish(self, batch: Sequence[Piece], answers: Sequence[Rows]) -> None:
        news = []
        with self._lock:
            for piece, rows in zip(batch, answers):
                request = piece.request
                if request.ended:
                    continue
                request.answers[piece.index] = rows
                request.finished += 1
                if request.finished == request.pieces:
                    self._end(request, None, "completed")
                elif not request.streamed:
                    self._release(request, 1)
                    continue
                news.append(request)
        _wake(news)

    def fail(
        self, requests: Iterable[Request], error: BaseException, counter: str = "failed"
    ) -> None:
        with self._lock:
            news = [request for request in requests if self._end(request, error, counter)]
        _wake(news)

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
        _wake(late)

    # These need the lock to be held.

    def _release(self, request: Request, count: int, rouse: bool = True) -> None:
        """Puts up to `count` more of a request's pieces in line."""
        start, stop = request.released, min(request.released + count, request.pieces)
        if request.ended or start == stop:
            return
        line = self._lines.get(request.kind)
        if line is None:
            line = self._lines[request.kind] = _Line()
        rows, size = request.rows, self.batch_size
        for index in range(start, stop):
            if request.pieces > 1:
                rows = request.rows.view(index * size, min((index + 1) * size, request.rows.count))
            line.pieces[request, index] = Piece(request, index, rows)
            line.rows += rows.count
        request.released = stop
        if self._idle and (rouse or line.rows >= size):
            self._work.notify()

    def _first_due(self) -> tuple[_Line | None, float]:
        """The line to serve next, and the time from which it may be served."""
        first, first_due = None, math.inf
        for line in self._lines.values():
            due = line.head().since
            if line.rows < self.batch_size and not self.closed:
                due += self._batch_timeout
            if due < first_due:
                first, first_due = line, due
        return first, first_due

    def _end(self, request: Request, error: BaseException | None, counter: str) -> bool:
        """The one place where a request ends. False if it had ended already."""
        if request.ended:
            return False
        request.error, request.ended = error, True
        self._counts[counter] += 1
        self._open.remove(request)
        if request.taken < request.pieces:
            self._waiting -= 1
        if request.taken < request.released:
            line = self._lines[request.kind]
            for index in range(request.taken, request.released):
                line.rows -= line.pieces.pop((request, index)).rows.count
            if not line.pieces:
                del self._lines[request.kind]
        if self.closed and not self._open:
            self._announce_close()
        return True

    def _announce_close(self) -> None:
        self._work.notify_all()
        self._notes.put(None)


def _wake(requests: Iterable[Request]) -> None:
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
