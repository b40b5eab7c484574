"""`Stepper`'s queue, which hands out the slots and says whose turn it is."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence

from treadle.errors import ShapeError
from treadle.serving._queue import Closed, Overloaded, Queue, Request, wake
from treadle.serving._rows import Rows

_CHUNK = 64  # Outputs are joined this many at a time, since an array costs more than a token.


class StepRequest(Request):
    """One caller's recurrence.

    `feed` has the inputs that it has yet to take, one row for each step; None if it takes none.
    While `is_open`, its stream may bring more.
    """

    def __init__(
        self,
        arguments: Rows,
        feed: Iterable[Rows] | None,
        is_open: bool,
        key: Hashable,
        streamed: bool,
    ) -> None:
        super().__init__(key, streamed)
        self.arguments: Rows | None = arguments  # until it has started
        self.feed, self.is_open = None if feed is None else deque(feed), is_open
        self.slot = -1  # until it has one
        self.fed = 0  # inputs that its stream has brought
        self._row = 0  # of `feed[0]`
        self._chunks: list[Rows] = []
        self._outputs: list[Rows] = []
        self._output_kind: Hashable = None
        self.answer_bytes = 0

    def answer(self) -> Rows:
        if self.error is not None:
            raise self.error
        return Rows.join(self._chunks + self._outputs)

    def is_read(self) -> bool:
        return self.ended and self.error is None and not self.events

    def wants_input(self) -> bool:
        return self.is_open and not self.ended and self.fed == self.delivered

    def next_input(self) -> Rows | None:
        return self.feed[0].view(self._row, self._row + 1) if self.feed else None

    def advance(self) -> bool:
        """Moves past the input of this step. Whether that was the last."""
        if not self.feed:
            return False
        self._row += 1
        if self._row == self.feed[0].count:
            self.feed.popleft()
            self._row = 0
        return not self.feed and not self.is_open

    def keep(self, output: Rows) -> bool:
        """Adds to the answer. False if this output cannot be stacked on those before it."""
        self._output_kind = self._output_kind or output.kind()
        if output.kind() != self._output_kind:
            return False
        self._outputs.append(output)
        self.answer_bytes += output.nbytes() or 1
        if len(self._outputs) == _CHUNK:
            self._chunks.append(Rows.join(self._outputs))
            self._outputs = []
        return True


class StepQueue(Queue[StepRequest]):
    """One worker `take`s turns, and reports each step's outputs."""

    def __init__(self, slots: int, max_queue: int, max_buffer: int) -> None:
        super().__init__(max_queue, max_buffer)
        self._line: OrderedDict[StepRequest, None] = OrderedDict()
        # Only `take` empties a slot: its request may end while a step is still writing there.
        self._slots: list[StepRequest | None] = [None] * slots

    def read(self, request: StepRequest) -> tuple[str, Rows] | None:
        with self._lock:
            if not request.events:
                if request.error is not None:
                    raise request.error
                return None
            if self._is_behind(request):
                self._work.notify()
            request.delivered += 1
            return request.pop()

    def give(self, request: StepRequest, item: Rows) -> None:
        """Adds an input that a request's stream has brought."""
        with self._lock:
            assert request.feed is not None
            request.feed.append(item)
            request.fed += 1
            self._work.notify()

    def take(self) -> tuple[list[StepRequest], list[StepRequest]] | None:
        """Waits for a turn: who has a slot, and which of those can step. None after the last."""
        with self._lock:
            while True:
                evicted, changed = self._evict(), self._seat()
                seated = [request for request in self._slots if request is not None]
                ready = [request for request in seated if self._can_step(request)]
                if changed or ready:
                    break
                if self.closed and not self._open:
                    return None
                self._idle += 1
                self._work.wait()
                self._idle -= 1
        wake(evicted)
        return seated, ready

    def finish(
        self, batch: Sequence[StepRequest], outputs: Sequence[Rows], done: Sequence[bool]
    ) -> None:
        news = []
        with self._lock:
            for request, output, is_done in zip(batch, outputs, done):
                if request.ended:
                    continue
                if request.streamed:
                    request.push("step", output)
                elif error := self._keep(request, output):
                    self._end(request, error, "failed")
                if request.advance() or is_done:
                    self._end(request, None, "completed")
                if request.streamed or request.ended:
                    news.append(request)
        wake(news)

    # These need the lock to be held.

    def _keep(self, request: StepRequest, output: Rows) -> Exception | None:
        if not request.keep(output):
            return ShapeError(
                "The steps' outputs differ in structure, dtype or shape, so they cannot be "
                "stacked. Stream them instead."
            )
        if request.answer_bytes > self._max_buffer:
            return Overloaded(
                f"The answer has grown past max_buffer, {self._max_buffer} bytes. "
                "Stream it instead."
            )
        return None

    def _is_behind(self, request: StepRequest) -> bool:
        return request.streamed and request.unread_bytes >= self._max_buffer

    def _can_step(self, request: StepRequest) -> bool:
        return (request.feed is None or bool(request.feed)) and not self._is_behind(request)

    def _evict(self) -> list[StepRequest]:
        """Ends the streams that are far behind, if their slots are wanted.

        Once the queue is closed that is all of them, and those that wait for an input too.
        """
        if not self._line and not self.closed:
            return []
        running = [x for x in self._slots if x is not None and not x.ended]
        wanted = len(running) + len(self._line) - len(self._slots)
        evicted: list[StepRequest] = []
        for request in running:
            if self._is_behind(request) and (self.closed or len(evicted) < wanted):
                self._drop_reader(request)
            elif self.closed and not self._can_step(request):
                self._end(
                    request, Closed("The service was closed before the feed ended."), "failed"
                )
            else:
                continue
            evicted.append(request)
        return evicted

    def _seat(self) -> bool:
        """Gives the slots of ended requests to those in line. Whether any changed hands."""
        changed = False
        for slot, request in enumerate(self._slots):
            if request is not None and request.ended:
                request = self._slots[slot] = None
                changed = True
            if request is None and self._line:
                newcomer = self._slots[slot] = self._line.popitem(last=False)[0]
                newcomer.slot, changed = slot, True
                self._waiting -= 1
        return changed

    def _enqueue(self, request: StepRequest, rouse: bool) -> None:
        self._line[request] = None
        if rouse:
            self._work.notify()

    def _withdraw(self, request: StepRequest) -> None:
        if request.slot < 0:
            self._waiting -= 1
            self._line.pop(request, None)
        else:
            self._work.notify()

    def _hurry(self) -> None:
        """`_evict` does that."""
