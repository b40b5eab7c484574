"""What arrays of times and of records share: each is some plain arrays under one dtype."""

from __future__ import annotations

from typing import Any

from treadle.library.objects.base import Model
from treadle.tracing.operands import lift
from treadle.tracing.source import choices

_WRITERS = ("fill", "partition", "put", "resize", "setfield", "sort")


def as_scalar(x: Any) -> Any:
    """An array as NumPy's functions give it, which is as a scalar if it has no axes."""
    return x if lift(x).ndim else lift(x)[()]


class ArrayModel(Model):
    """A subclass has a `shape`."""

    def __rebuild__(self, dtype: Any, *parts: Any) -> Any:
        return choices.apply(lambda own: Model.__rebuild__(self, own, *parts), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __count__(self) -> Any:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in _WRITERS:  # These would change only a copy.
            self.refuse(f"`{name}`")
        return super().__getattr__(name)
