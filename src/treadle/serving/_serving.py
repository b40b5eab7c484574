"""`Serving`: the callers' side of the batching service."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from treadle.errors import ShapeError
from treadle.runtime.compiled import COMPILE_LIMIT
from treadle.serving._batches import BatchQueue, RowsRequest
from treadle.serving._gpus import in_turn
from treadle.serving._padding import Padding
from treadle.serving._partition import Partition
from treadle.serving._rows import Rows
from treadle.serving._service import Service, check_counts
from treadle.serving._streams import Stream

Model = Callable[..., Any]


class Serving(Service[RowsRequest]):
    """Runs `model` on batches made of many callers' rows.

    Every request ends exactly once, with the answer that it would have got alone or with its own
    error, provided that the model treats the rows on axis 0 independently.

    Args:
        model: A callable over rows, or a dict from key to such a callable.
        batch_size: The most rows in one call of the model. Larger requests are split.
        batch_timeout: Seconds for which a batch that is not full waits for more rows.
        partitions: How many batches may run at once, each on its own thread. They take the
            GPUs in turn, if the model has `backend="cuda"` and the requests are on the host.
        pad: Whether to fill every batch up to `batch_size`, by repeating its last row.
        max_queue: How many requests may wait. One more raises `Overloaded`.
        hooks: Names of the model's `td.hook`s whose values go to the callers' streams.
        preprocess: Turns a request's arguments into the model's one argument, in the caller.
        postprocess: Turns the model's rows into the request's answer, in the caller.
        max_buffer: Bytes of hook events that a stream may leave unread before it is dropped.
        pad_axis: The name of an axis, or several, along which requests are padded so that those
            of different lengths can share a batch. Their results are trimmed again.
        shapes: Where that axis is: the axes' names for each argument that has it, and for the
            result under "return", as in `{"ids": "batch time", "return": "batch time d"}`.
        pad_value: What the padding holds: one value, or a dict with the same keys as `shapes`.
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
        pad_axis: str | Iterable[str] = (),
        shapes: Mapping[str, str] | None = None,
        pad_value: Any = 0,
    ) -> None:
        self._model = dict(model) if isinstance(model, Mapping) else model
        self._hooks = (hooks,) if isinstance(hooks, str) else tuple(hooks)
        models = list(self._model.values()) if isinstance(self._model, dict) else [self._model]
        if not models or not all(map(callable, models)):
            raise TypeError(f"model must be a callable or a dict of callables, not {model!r}.")
        if "batch" in self._hooks:
            raise ValueError("'batch' names a stream's results, so a hook needs another name.")
        if not 0 <= batch_timeout <= threading.TIMEOUT_MAX:
            raise ValueError(f"batch_timeout must be seconds, from 0 up, not {batch_timeout!r}.")
        check_counts(
            batch_size=batch_size, partitions=partitions, max_queue=max_queue, max_buffer=max_buffer
        )
        self._batch_size = batch_size
        self._padding = None
        if pad_axis or shapes:
            self._padding = Padding(pad_axis, shapes or {}, pad_value, models, self._hooks)
        # One piece more than can run keeps every partition busy with a large request.
        queue = BatchQueue(batch_size, batch_timeout, max_queue, max_buffer, partitions + 1)
        partition = Partition(queue, self._call_model, self._hooks, pad, self._padding)
        super().__init__(queue, in_turn(partition.work, partitions), preprocess, postprocess)

    def stream(
        self, *args: Any, key: Hashable = None, timeout: float | None = None, **kwargs: Any
    ) -> Stream:
        """The events of a request: its hooks' values and the pieces of its answer, in order.

        The first argument may be an iterator. Each of its items is then a request, with its own
        `timeout`, made when the events of the one before have been read.
        """

        def request(args: tuple[Any, ...]) -> RowsRequest:
            return self._request_of(self._rows(args, kwargs), key, streamed=True)

        def send(first: Any) -> RowsRequest:
            return self._send(request((first, *args[1:])), timeout)

        if args and isinstance(args[0], Iterator | AsyncIterator):
            return Stream(self._queue, None, self._postprocess, args[0], send)
        return self._stream(request(args), timeout)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable) -> RowsRequest:
        return self._request_of(self._rows(args, kwargs), key)

    def _request_of(self, rows: Rows, key: Hashable, streamed: bool = False) -> RowsRequest:
        if self._hooks and rows.count > self._batch_size:
            raise ShapeError(
                f"The request has {rows.count} rows and batch_size is {self._batch_size}. "
                "With hooks a request is never split: send fewer rows at a time."
            )
        key, pieces = self._known_key(key), -(-rows.count // self._batch_size) or 1
        if self._padding is None:
            return RowsRequest(rows, key, streamed, pieces, rows.kind())
        return RowsRequest(
            rows, key, streamed, pieces, *self._padding.measure(self._model_for(key), rows)
        )

    def _rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rows:
        if self._preprocess:
            args, kwargs = (self._preprocess(*args, **kwargs),), {}
        # The copy lets the caller reuse its buffers while the request waits.
        return Rows.of_call(args, kwargs).copy()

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
        return self._model_for(key)(*args, **kwargs)

    def _model_for(self, key: Hashable) -> Model:
        return self._model[key] if isinstance(self._model, dict) else self._model
