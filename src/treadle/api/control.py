"""The control-flow functions: `scan`, `while_loop`, `cond` and their kin."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from treadle.errors import ShapeError, TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.runtime.compiled import always_compiled
from treadle.tracing import as_statements, plain, trees
from treadle.tracing.boxes import READ_ONLY
from treadle.tracing.operands import (
    axis_of,
    conforming,
    length_of,
    promoted,
    size_of,
    truth,
)
from treadle.tracing.regions import (
    Slot,
    keep_symbolic,
    keep_tested_sizes_symbolic,
    trace_branches,
    trace_steps,
)
from treadle.tracing.source import failures
from treadle.tracing.source.branches import attempt
from treadle.tracing.source.entry import convert, convert_body
from treadle.tracing.source.functions import converted
from treadle.tracing.source.merging import Scope
from treadle.tracing.source.state import ChangesState
from treadle.tracing.tensors import like
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Tracer, python_int, wrap

F = TypeVar("F", bound=Callable[..., Any])


def compiles_alone(function: F) -> F:
    """Outside `jit`, compile each call by itself."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return _traced(function, args, kwargs)
        python = getattr(plain, function.__name__, None) if plain.is_disabled() else None
        if python is not None and (result := python(*args, **kwargs)) is not NotImplemented:
            return result
        return always_compiled(call)(*args, **kwargs)

    return cast("F", call)


def _traced(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A body that changes variables or objects needs what compiles Python's own statements."""
    statements = getattr(as_statements, function.__name__, None)
    if statements is None:
        return function(*args, **kwargs)
    with attempt(Scope([args, kwargs])) as undo:
        try:
            return function(*args, **kwargs)
        except ChangesState:
            undo()
    return converted(statements)(*args, **kwargs)


def _same_structure(structure: trees.Structure, tree: Any, what: str) -> list[Any]:
    leaves = trees.leaves_like(structure, tree)
    if leaves is None:
        both = f"{trees.describe(structure)} and then {trees.describe(trees.flatten(tree)[1])}"
        raise TraceError(located(f"{what} must keep one structure, but is {both}"))
    return leaves


def _sequences(xs: Any, axis: Any, length: Any = None) -> tuple[list[Tracer], Any, Size, int]:
    """The leaves of `xs` with `axis` first, their structure, their one length, and the axis."""
    leaves, structure = trees.flatten(xs)
    arrays = [promoted(x) for x in leaves]
    if not arrays and length is None:
        raise TraceError(located("there is nothing to scan over: pass xs or length"))
    if any(x.ndim == 0 for x in arrays):
        raise ShapeError(located("cannot scan over a scalar; note that a list is a pytree"))
    axis = axis_of(axis, arrays[0].ndim) if arrays else operator.index(axis)
    count = arrays[0].dims[axis] if length is None else length_of(length)
    moved = []
    for leaf, x in zip(leaves, arrays):
        order = [axis_of(axis, x.ndim), *(k for k in range(x.ndim) if k != axis)]
        x = x.through(Window.arrange(x.ndim, order, [x.dims[k] for k in order]))
        keep_symbolic(x.dims[0])
        same = conforming(x.dims, (count, *x.dims[1:]), "the scanned arrays need one length")
        moved.append(like(leaf, x.through(same)))
    keep_symbolic(count)
    return moved, structure, count, axis


def _row(sequence: Any, index: Size) -> Any:
    x = promoted(sequence)
    row = x.through(Window.whole(x.dims).pick(0, index))
    return like(sequence, row if row.ndim else wrap(row.value))


def _stacked_at(y: Any, axis: int) -> Any:
    if not -y.ndim <= axis < y.ndim:
        return y
    return like(y, wrap(ops.move_axis(promoted(y).value, 0, axis % y.ndim)))


@compiles_alone
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: Any = None,
    axis: int = 0,
    reverse: bool = False,
    unroll: int | bool = 1,
    checkpoint: bool = False,
    dim: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` over the slices of `xs`; return the last carry and all the ys.

    Args:
        init: The first carry: an array, a number, or a container of them.
        xs: An array, or a container of arrays of one length.
        length: The number of steps, where there is no `xs`.
        axis: The axis of `xs` to go along. Each `y` is stacked there, or at 0 if it has too few.
        reverse: Goes from the end. `ys[i]` still belongs to `xs[i]`.
        unroll: A hint of how many steps to compile side by side. It changes no result.
        checkpoint: Has a gradient store only about `sqrt(length)` steps, and run the others again.
        dim: Another name for `axis`.

    Examples:
        >>> td.scan(lambda total, x: (total + x, total + x), 0, np.array([1, 2, 3]))[1]
        array([1, 3, 6])
    """
    if dim is not None and operator.index(axis) != 0:
        raise TraceError(located("scan takes axis or dim, not both"))
    if operator.index(unroll) < 0:
        raise ValueError(located(f"unroll must not be negative, but is {unroll}"))
    arrays, inputs, count, axis = _sequences(xs, axis if dim is None else dim, length)
    leaves, state = trees.flatten(init)
    outputs: list[trees.Structure] = []

    def step(index: Size, carry: list[Tracer]) -> tuple[list[Any], list[Any]]:
        x = inputs.unflatten(_row(x, index) for x in arrays)
        result = convert_body(fn)(state.unflatten(carry), x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TraceError(located("the function of a scan must return a pair (carry, y)"))
        ys, structure = trees.flatten(result[1])
        outputs.append(structure)
        return _same_structure(state, result[0], "the carry of a scan"), ys

    fully = unroll is True or (unroll is not False and operator.index(unroll) == 0)
    hints = ops.Hints(16 if fully else max(operator.index(unroll), 1), bool(checkpoint))
    names = trees.leaf_names(state, "the scan's carry")
    carry, ys = trace_steps(count, leaves, step, names, reverse=bool(reverse), hints=hints)
    return state.unflatten(carry), outputs[-1].unflatten(_stacked_at(y, axis) for y in ys)


@compiles_alone
def associative_scan(
    fn: Callable[[Any, Any], Any],
    xs: Any,
    *,
    axis: int = 0,
    reverse: bool = False,
    dim: int | None = None,
) -> Any:
    """The running combination `fn(earlier, later)` of the slices of `xs`, each one included.

    `axis`, `reverse` and `dim` are as for `scan`.

    Examples:
        >>> td.associative_scan(np.maximum, np.array([2, 1, 5, 3]))
        array([2, 2, 5, 5])
    """
    arrays, structure, count, axis = _sequences(xs, axis if dim is None else dim)
    rest = sizes.positive(count - 1)
    values = [promoted(x).value for x in arrays]
    first = ops.cond(
        ops.lt(0, ops.size_value(count)),
        [
            lambda: [ops.full(x.shape[1:], 0, x.dtype) for x in values],
            lambda: [ops.pick(x, 0, _inside(count, count - 1 if reverse else 0)) for x in values],
        ],
    )

    def step(index: Size, earlier: list[Tracer]) -> tuple[list[Any], list[Any]]:
        later = structure.unflatten(_row(x, index + (not reverse)) for x in arrays)
        combined = convert_body(fn)(structure.unflatten(earlier), later)
        leaves = _same_structure(structure, combined, "the result of the combining function")
        fitted = zip(earlier, leaves, names)
        return leaves, [wrap(Slot.of(a).fit(promoted(b), name)) for a, b, name in fitted]

    names = trees.leaf_names(structure, "the combined value")
    start = [like(model, wrap(x)) for model, x in zip(arrays, first)]
    _, ys = trace_steps(rest, start, step, names, reverse=bool(reverse))
    results = []
    for model, x, y in zip(arrays, values, ys):
        end = ops.cast(ops.narrow(x, 0, rest if reverse else 0, count - rest), dtype=y.dtype)
        joined = ops.concat([y.value, end] if reverse else [end, y.value], 0)
        results.append(_stacked_at(like(model, wrap(joined)), axis))
    return structure.unflatten(results)


def _inside(count: Size, index: Size) -> Size:
    """An index of a sequence that is not empty, tied to that fact to keep it in its branch."""
    failure = ops.Failure(IndexError, "the sequence is empty")
    return index + ops.require(ops.lt(0, ops.size_value(count)), failure)


@compiles_alone
def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """`state = body(state)` for as long as `cond(state)` holds; returns the last state."""
    leaves, state = trees.flatten(init)

    def more(pieces: Sequence[Any]) -> Tracer:
        copies = (Slot.of(x).holding(promoted(x).value) for x in pieces)
        answer = wrap(truth(convert_body(cond)(state.unflatten(copies))))
        keep_tested_sizes_symbolic(answer.value)
        return answer

    def step(_: Size, carry: list[Tracer]) -> tuple[list[Any], list[Any]]:
        result = convert_body(body)(state.unflatten(carry[1:]))
        pieces = _same_structure(state, result, "the state of a while_loop")
        return [more(pieces), *pieces], []

    names = ["the condition", *trees.leaf_names(state, "the loop's state")]
    last, _ = trace_steps(ops.FOREVER, [more(leaves), *leaves], step, names, exits=True)
    return state.unflatten(last[1:])


@compiles_alone
def fori_loop(
    start: Any, stop: Any, body: Callable[[Any, Any], Any], init: Any, *, unroll: int = 1
) -> Any:
    """`state = body(i, state)` for each `i` in `range(start, stop)`; returns the last state."""
    leaves, state = trees.flatten(init)
    first = size_of(start)
    count = sizes.positive(size_of(stop) - first)
    keep_symbolic(count)

    def step(index: Size, carry: list[Tracer]) -> tuple[list[Any], list[Any]]:
        result = convert_body(body)(python_int(first + index), state.unflatten(carry))
        return _same_structure(state, result, "the state of a fori_loop"), []

    names = trees.leaf_names(state, "the loop's state")
    hints = ops.Hints(max(operator.index(unroll), 1))
    return state.unflatten(trace_steps(count, leaves, step, names, hints=hints)[0])


def _choose(index: Any, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    structures: list[trees.Structure] = []

    def traced(branch: Callable[..., Any]) -> list[Any] | None:
        try:
            result = convert_body(branch)(*operands)
        except (Exception, failures.Unreachable) as error:
            if isinstance(error, ValueError) and str(error).startswith(READ_ONLY):
                failures.defer_misuse(error)
            elif not failures.defer(error):
                raise
            return None
        structures.append(trees.flatten(result)[1])
        return _same_structure(structures[0], result, "the result of the branches")

    results = trace_branches(
        index,
        [functools.partial(traced, branch) for branch in branches],
        lambda: trees.leaf_names(structures[0], "the branches' result") if structures else [],
    )
    if not structures:
        raise failures.Unreachable
    return structures[0].unflatten(results)


@compiles_alone
def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if `pred` holds, else `if_false(*operands)`. Only one of them runs."""
    return _choose(truth(pred), [if_false, if_true], operands)


@compiles_alone
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, with the index clamped into range."""
    if not branches:
        raise ValueError(located("switch needs at least one branch"))
    chosen = sizes.minimum(sizes.positive(size_of(index)), len(branches) - 1)
    if len(branches) == 1:
        return convert_body(branches[0])(*operands)
    return _choose(ops.size_value(chosen), branches, operands)


@compiles_alone
def map(fn: Callable[[Any], Any], xs: Any) -> Any:
    """`fn` of each slice of `xs` along axis 0, stacked."""
    return scan(lambda _, x: (None, convert(fn)(x)), None, xs)[1]
