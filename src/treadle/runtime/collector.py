"""Keeping Python's garbage collector out of the way of a compile, or of an import."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 200_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Graphs and modules are many small objects that live on, which the collector takes as a reason
    to visit every object there is. With PyTorch loaded, one such visit takes a third of a second.
    """
    young, *older = gc.get_threshold()
    if not 0 < young < _ALLOCATIONS:  # Collection is off, or another caller is in charge.
        yield
        return
    gc.set_threshold(_ALLOCATIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For an import. What it makes goes straight to the oldest generation, with no visit."""
    with rare_collections():
        yield
        if not gc.get_freeze_count():  # Thawing would undo the caller's own `gc.freeze`.
            gc.freeze()
            gc.unfreeze()
