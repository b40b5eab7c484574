"""A partition: a thread that runs one batch at a time and gives each request its own rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from treadle.serving._queue import Piece, Queue
from treadle.serving._rows import Rows
from treadle.tracing.effects import hooks


class Partition:
    def __init__(
        self, queue: Queue, call: Callable[[Hashable, Rows], Any], hooks: Sequence[str], pad: bool
    ) -> None:
        self._queue, self._call, self._hooks = queue, call, hooks
        self._pad_to = queue.batch_size if pad else 0

    def work(self) -> None:
        while batch := self._queue.take():
            self._settle(batch, retry=False)
            del batch  # so that an idle partition keeps nobody's rows

    def _settle(self, batch: list[Piece], retry: bool) -> None:
        """Answers or fails each piece. A batch that fails is halved until the fault is alone."""
        batch = [piece for piece in batch if not piece.request.ended]
        if not batch:
            return
        try:
            self._run(batch, retry)
            return
        except BaseException as error:  # even SystemExit must not take the thread with it
            if len(batch) == 1:
                self._queue.fail([batch[0].request], error)
                return
        middle = len(batch) // 2
        self._settle(batch[:middle], retry=True)
        self._settle(batch[middle:], retry=True)

    def _run(self, batch: list[Piece], retry: bool) -> None:
        # `join` copies, so a model that writes to its input cannot spoil a second try.
        inputs = Rows.join([piece.rows for piece in batch], self._pad_to)
        counts = [piece.rows.count for piece in batch]
        self._queue.count_call(sum(counts), retry)
        with self._hooks_bound(batch, inputs.count):
            value = self._call(batch[0].request.key, inputs)
        result = Rows.of_result(value, inputs.count, "The model's result")
        self._queue.finish(batch, result.copy().split(counts))  # it may reuse its buffers

    def _hooks_bound(
        self, batch: list[Piece], count: int
    ) -> contextlib.AbstractContextManager[Any]:
        if not self._hooks:
            return contextlib.nullcontext()
        events = 0

        def deliver(name: str, value: Any) -> None:
            nonlocal events
            if all(piece.request.ended for piece in batch):
                raise CancelledError  # stops the model: nobody is left to answer
            rows = Rows.of_result(value, count, f"The value of hook {name!r}", shared=True)
            events += 1
            values = []
            for piece, start, stop in _spans(batch):
                # A second try repeats the events that the first one has sent.
                if piece.request.streamed and piece.events_sent < events:
                    piece.events_sent = events
                    values.append((piece.request, rows.view(start, stop).copy()))
            self._queue.emit(name, values)

        return hooks({name: partial(deliver, name) for name in self._hooks})


def _spans(batch: list[Piece]) -> Iterator[tuple[Piece, int, int]]:
    """Each piece, with where its rows start and stop in the batch."""
    start = 0
    for piece in batch:
        stop = start + piece.rows.count
        yield piece, start, stop
        start = stop
