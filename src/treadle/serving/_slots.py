"""The thread that starts and steps a `Stepper`'s requests, and the states that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from treadle.errors import ShapeError
from treadle.serving._rows import Rows, has_rows
from treadle.serving._signature import as_array
from treadle.serving._steps import StepQueue, StepRequest
from treadle.tracing import trees
from treadle.tracing.foreign import is_tensor


class _Table:
    """States of one structure, dtype and shape, with a row for each slot."""

    def __init__(self, like: Rows, slots: int) -> None:
        self._tree, self.kind = like.tree, like.kind()
        self._leaves = [_empty((slots, *leaf.shape[1:]), leaf) for leaf in like.leaves]

    def read(self, slots: list[int]) -> Any:
        """A copy, so that a step that fails halfway has changed nothing."""
        index = np.array(slots)
        return self._tree.unflatten([leaf[index] for leaf in self._leaves])

    def checked(self, state: Any, count: int) -> list[Any]:
        """The leaves of a state that `step` has returned, if they fit as they are."""
        leaves = trees.leaves_like(self._tree, state)
        if leaves is None:
            raise TypeError(
                f"step was given a state like {trees.describe(self._tree)}, but returned one like "
                f"{trees.describe(trees.flatten(state)[1])}."
            )
        for place, (new, own) in enumerate(zip(leaves, self._leaves)):
            shape = (count, *own.shape[1:])
            plain = type(new) is np.ndarray or is_tensor(new)
            if not (plain and new.shape == shape and new.dtype == own.dtype):
                found = f"{new.dtype}{list(new.shape)}" if plain else f"a {type(new).__name__}"
                raise ShapeError(
                    f"{trees.leaf_names(self._tree, 'state')[place]} is {own.dtype}{list(shape)} "
                    f"before the step, but {found} after it. It must stay as `start` made it."
                )
        return leaves

    def write(self, slots: list[int], leaves: list[Any]) -> None:
        index = np.array(slots)
        for own, new in zip(self._leaves, leaves):
            own[index] = new.detach() if is_tensor(new) else new


class Slots:
    def __init__(
        self,
        queue: StepQueue,
        count: int,
        start: Callable[[Rows, int], Any],
        step: Callable[..., Any],
    ) -> None:
        self._queue, self._count, self._start, self._step = queue, count, start, step
        self._tables: dict[StepRequest, _Table] = {}

    def work(self) -> None:
        while turn := self._queue.take():
            self._turn(*turn)
            del turn  # so that an idle worker keeps nobody's request

    def _turn(self, seated: list[StepRequest], ready: list[StepRequest]) -> None:
        tables = self._tables
        self._tables = {request: tables[request] for request in seated if request in tables}
        for request in seated:
            if request.arguments is not None and not request.ended:
                self._begin(request, request.arguments)
        batches: dict[Hashable, list[tuple[StepRequest, Rows | None]]] = {}
        for request in ready:
            if not request.ended:
                item = request.next_input()
                kind = request.key, self._tables[request], item and item.kind()
                batches.setdefault(kind, []).append((request, item))
        for batch in batches.values():
            self._settle(batch, retry=False)

    def _begin(self, request: StepRequest, arguments: Rows) -> None:
        request.arguments = None
        try:
            state = Rows.of_one(self._start(arguments, request.slot), "state")
            kind = state.kind()
            table = next((x for x in self._tables.values() if x.kind == kind), None)
            table = self._tables[request] = table or _Table(state, self._count)
            table.write([request.slot], state.leaves)
        except BaseException as error:  # even SystemExit must not take the thread with it
            self._queue.fail([request], error)

    def _settle(self, batch: list[tuple[StepRequest, Rows | None]], retry: bool) -> None:
        """Steps or fails each request. A batch that fails is halved until the fault is alone."""
        batch = [entry for entry in batch if not entry[0].ended]
        if not batch:
            return
        requests = [request for request, _ in batch]
        table, slots = self._tables[requests[0]], [request.slot for request in requests]
        self._queue.count_call(len(batch), retry)
        try:
            inputs = [item for _, item in batch if item is not None]
            result = self._step(table.read(slots), *[Rows.join(inputs).value()] if inputs else ())
            state, outputs, done = _parts(result, len(batch))
            table.write(slots, table.checked(state, len(batch)))
        except BaseException as error:
            if len(batch) == 1:
                self._queue.fail(requests, error)
                return
        else:
            self._queue.finish(requests, outputs, done)
            return
        self._settle(batch[: len(batch) // 2], retry=True)
        self._settle(batch[len(batch) // 2 :], retry=True)


def _parts(result: Any, count: int) -> tuple[Any, list[Rows], list[bool]]:
    """What `step` returned: the state, each request's own output, and whether each is done."""
    if not isinstance(result, tuple) or len(result) != 3:
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"step must return (state, output, done), not {found}.")
    state, output, done = result
    done = as_array(done)
    if done.dtype != bool or done.shape not in ((), (count,)):
        raise TypeError(
            f"step's third result, done, must be a bool or one for each of its {count} rows, "
            f"not {done.dtype}{list(done.shape)}."
        )
    rows = Rows.of_result(output, count, "The step's output")
    # As objects, texts of different lengths have one dtype, and so can be stacked.
    rows.leaves = [x.astype(object) if _is_text(x) else x for x in rows.leaves]
    kind = rows.kind()
    outputs = [Rows(rows.tree, one.copy().leaves, 1, kind) for one in rows.split([1] * count)]
    return state, outputs, done.tolist() if has_rows(done) else [bool(done)] * count


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU"


def _empty(shape: tuple[int, ...], like: Any) -> Any:
    return like.new_empty(shape) if is_tensor(like) else np.empty(shape, like.dtype)
