"""`Serving`'s queue, which makes batches of the waiting rows.

A request is cut into pieces of at most a batch each. Only a few are in line at a time, so a large
request takes turns with small ones, and a stream runs no further ahead than its reader.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from time import monotonic

from treadle.errors import ShapeError
from treadle.serving._padding import Lengths, worth_padding
from treadle.serving._queue import Queue, Request, wake
from treadle.serving._rows import Rows


class RowsRequest(Request):
    """One caller's rows. They may share a batch with those of the same `kind`."""

    def __init__(
        self,
        rows: Rows,
        key: Hashable,
        streamed: bool,
        pieces: int,
        kind: Hashable,
        lengths: Lengths = (),
    ) -> None:
        Request.__init__(self, key, streamed)
        self.rows, self.pieces, self.kind, self.lengths = rows, pieces, (key, kind), lengths
        # How many of the pieces have been put in line, handed to a partition, and answered.
        self.released = self.taken = self.finished = 0
        self.answers: dict[int, Rows] = {}

    def is_read(self) -> bool:
        return self.delivered == self.pieces

    def answer(self) -> Rows:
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

    def __init__(self, request: RowsRequest, index: int, rows: Rows) -> None:
        self.request, self.index, self.rows = request, index, rows
        self.since = monotonic()
        self.events_sent = 0


class _Line:
    """The waiting pieces that may share a batch, oldest first."""

    def __init__(self) -> None:
        self.pieces: OrderedDict[tuple[RowsRequest, int], Piece] = OrderedDict()
        self.rows = 0

    def head(self) -> Piece:
        return next(iter(self.pieces.values()))


class BatchQueue(Queue[RowsRequest]):
    """Partitions `take` batches and report how they went."""

    def __init__(
        self, batch_size: int, batch_timeout: float, max_queue: int, max_buffer: int, window: int
    ) -> None:
        super().__init__(max_queue, max_buffer)
        self.batch_size, self._batch_timeout, self._window = batch_size, batch_timeout, window
        self._lines: dict[Hashable, _Line] = {}

    def read(self, request: RowsRequest) -> tuple[str, Rows] | None:
        with self._lock:
            if request.events:
                return request.pop()
            if (rows := request.answers.pop(request.delivered, None)) is None:
                if request.error is not None:
                    raise request.error
                return None
            request.delivered += 1
            self._release(request, 1)
        return "batch", rows.copy()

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
            if batch[0].request.lengths:
                del batch[worth_padding([(x.rows.count, x.request.lengths) for x in batch]) :]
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

    def emit(self, name: str, values: Iterable[tuple[RowsRequest, Rows]]) -> None:
        """Hands a hook's values to their streams, and drops any stream that is too far behind."""
        news = []
        with self._lock:
            for request, rows in values:
                if request.ended:
                    continue
                news.append(request)
                if request.unread_bytes < self._max_buffer:
                    request.push(name, rows)
                else:
                    self._drop_reader(request)
        wake(news)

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
        wake(news)

    # These need the lock to be held.

    def _enqueue(self, request: RowsRequest, rouse: bool) -> None:
        self._release(request, self._window, rouse)

    def _withdraw(self, request: RowsRequest) -> None:
        if request.taken < request.pieces:
            self._waiting -= 1
        if request.taken < request.released:
            line = self._lines[request.kind]
            for index in range(request.taken, request.released):
                line.rows -= line.pieces.pop((request, index)).rows.count
            if not line.pieces:
                del self._lines[request.kind]

    def _hurry(self) -> None:
        for request in self._open:
            self._release(request, request.pieces)

    def _release(self, request: RowsRequest, count: int, rouse: bool = True) -> None:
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
