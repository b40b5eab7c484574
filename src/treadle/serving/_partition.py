"""A partition: a thread that runs one batch at a time and gives each request its own rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from treadle.serving._batches import BatchQueue, Piece
from treadle.serving._padding import Padding
from treadle.serving._rows import Rows
from treadle.tracing.effects import hooks


class Partition:
    def __init__(
        self,
        queue: BatchQueue,
        call: Callable[[Hashable, Rows], Any],
        hooks: Sequence[str],
        pad: bool,
        padding: Padding | None,
    ) -> None:
        self._queue, self._call, self._hooks, self._padding = queue, call, hooks, padding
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
        parts = [piece.rows for piece in batch]
        if self._padding:
            parts = self._padding.pad(parts, [piece.request.lengths for piece in batch])
        # `join` copies, so a model that writes to its input cannot spoil a second try.
        inputs = Rows.join(parts, self._pad_to)
        counts = [piece.rows.count for piece in batch]
        self._queue.count_call(sum(counts), retry)
        with self._hooks_bound(batch, inputs.count):
            value = self._call(batch[0].request.key, inputs)
        result = Rows.of_result(value, inputs.count, "The model's result")
        answers = result.copy().split(counts)  # it may reuse its buffers
        self._queue.finish(batch, self._trimmed("return", batch, answers))

    def _trimmed(self, name: str, batch: list[Piece], parts: list[Rows]) -> list[Rows]:
        if self._padding is None:
            return parts
        return self._padding.trim(name, parts, [piece.request.lengths for piece in batch])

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
            parts = [rows.view(start, stop) for start, stop in _spans(batch)]
            for piece, part in zip(batch, self._trimmed(name, batch, parts)):
                # A second try repeats the events that the first one has sent.
                if piece.request.streamed and piece.events_sent < events:
                    piece.events_sent = events
                    values.append((piece.request, part.copy()))
            self._queue.emit(name, values)

        return hooks({name: partial(deliver, name) for name in self._hooks})


def _spans(batch: list[Piece]) -> Iterator[tuple[int, int]]:
    """Where each piece's rows start and stop in the batch."""
    return pairwise(accumulate((piece.rows.count for piece in batch), initial=0))
