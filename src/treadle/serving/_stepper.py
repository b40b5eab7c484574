"""`Stepper`: the callers' side of continuous batching."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from typing import Any

from treadle.errors import ShapeError
from treadle.runtime.compiled import COMPILE_LIMIT
from treadle.serving._rows import Rows, flatten, has_rows
from treadle.serving._service import Service, check_counts
from treadle.serving._slots import Slots
from treadle.serving._steps import StepQueue, StepRequest
from treadle.serving._streams import Stream


class Stepper(Service[StepRequest]):
    """Serves a recurrence. Requests join and leave the running batch between steps.

    Every request ends exactly once, with the outputs that it would have got alone or with its own
    error, provided that `step` treats the rows on axis 0 independently. The answer is the outputs,
    stacked on axis 0. A request may pass `feed=`, with an input for each of its steps.

    Args:
        start: Takes a request's arguments and returns its state: a pytree of numbers and arrays.
            If it has a keyword-only parameter `slot`, that is a number below `slots` which is this
            request's alone until it ends, by which to index caches that are too large to copy.
        step: Takes the states of some requests, stacked on axis 0, and their next inputs if they
            have a feed. Returns `(state, output, done)`, each with a row for each request. If it
            raises, no state changes, and it is called on halves of the batch to find the fault.
        slots: How many requests run at once.
        max_queue: How many requests may wait for a slot. One more raises `Overloaded`.
        preprocess: Turns a request's arguments into `start`'s one argument, in the caller.
        postprocess: Turns stacked outputs into the answer or an event's value, in the caller.
        max_buffer: Bytes of outputs that a request may hold. A stream then waits for its reader.
    """

    def __init__(
        self,
        start: Callable[..., Any],
        step: Callable[..., Any],
        *,
        slots: int = 8,
        max_queue: int = 4096,
        preprocess: Callable[..., Any] | None = None,
        postprocess: Callable[[Any], Any] | None = None,
        max_buffer: int = 64 << 20,
    ) -> None:
        if not callable(start) or not callable(step):
            raise TypeError(f"start and step must be callables, not {start!r} and {step!r}.")
        counts = {"slots": slots, "max_queue": max_queue, "max_buffer": max_buffer}
        check_counts(**counts)
        self._start, self._step, self._takes_slot = start, step, _takes_slot(start)
        self._options: dict[str, Any] = {"preprocess": preprocess, "postprocess": postprocess}
        self._options |= counts
        self._steps = StepQueue(slots, max_queue, max_buffer)
        worker = Slots(self._steps, slots, self._call_start, step)
        super().__init__(self._steps, [worker.work], preprocess, postprocess)

    def stream(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Stream:
        """A request's outputs, each as an event named "step" that has one row.

        If `feed` is an iterator, an item is taken from it when the output for the one before has
        been read.
        """
        feed = kwargs.get("feed")
        if not isinstance(feed, Iterator | AsyncIterator):
            return self._stream(self._request(args, kwargs, key, streamed=True), timeout)
        del kwargs["feed"]
        hash(key)
        request = StepRequest(self._arguments(args, kwargs), (), True, key, streamed=True)

        def send(item: Any) -> StepRequest:
            self._steps.give(request, Rows.of_one(item, "feed's item"))
            return request

        return Stream(self._queue, self._send(request, timeout), self._postprocess, feed, send)

    def _request(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable, streamed: bool = False
    ) -> StepRequest:
        hash(key)  # fail here, not in the worker
        feed = kwargs.pop("feed", None)
        arguments = self._arguments(args, kwargs)
        return StepRequest(arguments, None if feed is None else _inputs(feed), False, key, streamed)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rows:
        if self._preprocess:
            args, kwargs = (self._preprocess(*args, **kwargs),), {}
        if self._takes_slot and "slot" in kwargs:
            raise TypeError("A request cannot choose its slot: the Stepper gives start that.")
        leaves, tree = flatten((args, kwargs))
        return Rows(tree, leaves, 1).copy()  # the caller may reuse its buffers while this waits

    def _call_start(self, arguments: Rows, slot: int) -> Any:
        args, kwargs = arguments.value()
        COMPILE_LIMIT.set(self._max_compiles)  # the thread is our own, so this holds for steps too
        return self._start(*args, **kwargs, **{"slot": slot} if self._takes_slot else {})


def _takes_slot(start: Callable[..., Any]) -> bool:
    parameter = None
    with contextlib.suppress(ValueError):  # some builtins have no signature
        parameter = inspect.signature(start).parameters.get("slot")
    if parameter is not None and parameter.kind is not parameter.KEYWORD_ONLY:
        raise TypeError("start's parameter `slot` must be keyword-only: def start(..., *, slot).")
    return parameter is not None


def _inputs(feed: Any) -> list[Rows]:
    """A whole feed, copied, as runs of rows."""
    if isinstance(feed, AsyncIterator):
        raise TypeError("An asynchronous feed needs `astream`.")
    feed = list(feed) if isinstance(feed, Iterator | range) else feed
    leaves, tree = flatten(feed)
    if type(feed) is list and not tree.is_leaf():
        return [Rows.of_one(item, "feed's item") for item in feed]
    counts = {len(leaf) if has_rows(leaf) else 0 for leaf in leaves}
    if len(counts) != 1 or 0 in counts:
        raise ShapeError(
            "feed must have an input for each step, and at least one: an iterator, a list, or "
            "arrays of equal length on axis 0."
        )
    return [Rows(tree, leaves, counts.pop()).copy()]
