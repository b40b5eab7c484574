"""Generator functions. Each is converted twice.

To be *pushed*, its `yield` calls the body of the loop over it, so its own loops compile around that
body. To be *pulled*, as by `next`, it stays Python's generator, whose loops are unrolled.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any

from treadle.tracing.source import state
from treadle.tracing.source.merging import Scope
from treadle.tracing.source.sequences import Generator
from treadle.tracing.trace import Again, current


class Yielding(Generator):
    """What calling a generator function gives."""

    def __init__(self, pull: Any, push: Any, *args: Any) -> None:
        super().__init__()
        self.pull, self.push, self.args = pull, push, args
        self.is_ours = pull.__code__.co_filename.startswith(state.FOLDERS)

    def __reaches__(self) -> list[Any]:
        return [self.pull, self.args, self.spent]

    @property
    def can_push(self) -> bool:
        pulled = self.pull.__code__ in current().world.habits.pulled
        return self.push is not None and self.running is None and not pulled

    def refuse_spent(self) -> None:
        pulled = current().world.habits.pulled
        if self.spent and self.pull.__code__ not in pulled and not self.is_ours:
            pulled.add(self.pull.__code__)
            raise Again
        super().refuse_spent()

    def push_to(self, body: Callable[[Any], Any], scope: Scope, stop: Any) -> None:
        blocks = [x for x in scope.roots if type(x) is types.FunctionType]
        dead = [x for block in blocks for x in block.__closure__ or () if id(x) in scope.dead]

        def give(item: Any, _: Any = scope.roots) -> Any:
            """Returns whether to stop. Snapshots reach the loop's state through the default."""
            before = [state.contents(cell) for cell in dead]
            body(item)
            for cell, value in zip(dead, before):
                cell.cell_contents = value  # So that those loops do not carry it.
            return stop is not None and stop()

        self.push(give, *self.args)

    def _run(self) -> Iterator[Any]:
        return self.pull(*self.args)  # type: ignore[no-any-return]

    def send(self, value: Any) -> Any:
        return self._started().send(value)

    def throw(self, *error: Any) -> Any:
        return self._started().throw(*error)

    def close(self) -> None:
        self._started().close()

    def _started(self) -> Any:
        state.before_advancing(self)
        return iter(self)
