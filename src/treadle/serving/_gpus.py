"""Rows that are on a GPU: CUDA tensors and CuPy's arrays. They stay there."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from treadle.backends.cuda.host.device import GPU_TURN
from treadle.tracing.gpu_arrays import is_cupys


def in_turn(work: Callable[[], None], count: int) -> list[Callable[[], None]]:
    """So many workers. If there are several, each takes the next GPU for what it has to upload."""

    def worker(turn: int) -> Callable[[], None]:
        def run() -> None:
            GPU_TURN.set(turn if count > 1 else None)  # The thread, and so its context, is our own.
            work()

        return run

    return list(map(worker, range(count)))


def copy(leaf: Any) -> Any:
    """The copy is finished, since the thread that reads it may have another stream."""
    if is_cupys(leaf):
        with leaf.device:
            made = leaf.copy()
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
        return made
    made = leaf.detach().clone()
    sys.modules["torch"].cuda.current_stream(leaf.device).synchronize()
    return made


def concatenate(column: Sequence[Any]) -> Any:
    if not is_cupys(column[0]):
        return sys.modules["torch"].cat(list(column))
    with column[0].device:
        return sys.modules["cupy"].concatenate(column)
