"""Giving back the memory that a large compile has used.

Graphs are full of cycles, and Python's collector is all but off during a compile. Python keeps a
megabyte of its heap for as long as one object in it lives, so what counts is the most that was ever
in use. Collecting between the stages lets each reuse the memory of the one before.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator

from treadle import system

_MANY = 20_000  # Objects, of about 2 MB in all.
_SHARE = 16


def _is_many(count: int) -> bool:
    """Beside a heap as large as PyTorch's, a compile's garbage is not worth a collection's time."""
    return count > _MANY and count > sys.getallocatedblocks() // _SHARE


def end_stage() -> None:
    """It visits only the objects that are new, and none after a small stage."""
    if gc.isenabled() and _is_many(gc.get_count()[0]):
        gc.collect(0)


@contextlib.contextmanager
def given_back() -> Iterator[None]:
    """For a whole compile."""
    end_stage()
    before = sys.getallocatedblocks()
    yield
    if _is_many(sys.getallocatedblocks() - before):
        if gc.isenabled():
            gc.collect(1)
        system.trim_heap()
