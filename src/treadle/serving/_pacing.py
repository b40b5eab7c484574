"""Keeping a Ray replica only a little ahead of whoever reads its stream.

Ray queues all that a replica sends, and never tells it how much has been read. But it pickles each
message, and unpickles it only when the reader (a handle, or the HTTP proxy) is ready for the next.
So some messages carry a receipt, which reports back to the replica as it is unpickled.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import operator
import pickle
import weakref
from typing import Any

import ray
from ray import cloudpickle

from treadle.serving._queue import EVENT_BYTES, Overloaded

_AHEAD_BYTES = 4 << 20
_RECEIPT_BYTES = _AHEAD_BYTES // 16  # How much is sent for each receipt, which costs a remote call.
_PATIENCE_SECONDS = 300  # Ray does not say when a reader has dropped its stream, or has died.

_numbers = itertools.count()
_pacers: weakref.WeakValueDictionary[int, Pacer] = weakref.WeakValueDictionary()


class Pacer:
    """One stream's account of the bytes that have been sent and read."""

    def __init__(self) -> None:
        self._number, self._loop = next(_numbers), asyncio.get_running_loop()
        self._sent = self._marked = self._read = 0
        self._news = asyncio.Event()
        _pacers[self._number] = self

    async def paced(self, message: Any, size: int) -> Any:
        """Waits until the reader is near enough, and gives what is to be sent as `message`."""
        while self._sent - self._read > _AHEAD_BYTES:
            self._news.clear()
            try:
                await asyncio.wait_for(self._news.wait(), _PATIENCE_SECONDS)
            except TimeoutError:
                self._read = self._sent  # Makes room for the error itself.
                raise Overloaded(f"The stream was not read for {_PATIENCE_SECONDS} s.") from None
        self._sent += size + EVENT_BYTES
        if self._sent - self._marked < _RECEIPT_BYTES:
            return message
        self._marked = self._sent
        receipt = _Receipt(self._number, self._sent)
        if isinstance(message, dict):  # An ASGI message, into which the replica itself looks.
            return message | {"treadle.receipt": receipt}
        return _Call(operator.getitem, (message, receipt), 0)

    def _advance(self, position: int) -> None:
        self._read = max(self._read, position)
        self._news.set()


def note_read(number: int, position: int) -> None:
    """Tells a stream, from any thread, how far its reader has come."""
    if (pacer := _pacers.get(number)) is not None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            pacer._loop.call_soon_threadsafe(pacer._advance, position)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._recipe = function, arguments

    def __reduce__(self) -> Any:
        return self._recipe


class _Receipt:
    def __init__(self, number: int, position: int) -> None:
        self._place, self._replica = (number, position), ray.get_runtime_context().current_actor
        # A replica that speaks HTTP itself pickles nothing, and its `send` waits for the reader.
        self._unsent = weakref.finalize(self, note_read, number, position)

    def __reduce__(self) -> Any:
        self._unsent.detach()
        place, replica = self._place, self._replica

        # These two are pickled whole, since the proxy may run where Treadle is not installed.
        def arrive(_: object) -> None:
            from treadle.serving._pacing import note_read

            note_read(*place)

        def report() -> None:
            replica.__ray_call__.remote(arrive)

        whole = cloudpickle.dumps(report)  # type: ignore[no-untyped-call]
        return operator.call, (_Call(pickle.loads, whole),)
