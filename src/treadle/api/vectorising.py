"""`td.vmap`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from treadle.api.transformed import Transformed, Tree, trace_body
from treadle.errors import ShapeError, located
from treadle.graph import ops
from treadle.graph.ir import Block, Value
from treadle.graph.rewrite import Rewriter
from treadle.graph.sizes import Size
from treadle.graph.window import Window
from treadle.runtime.binding import signature_of
from treadle.runtime.compiled import Compiled
from treadle.tracing import trees
from treadle.tracing.operands import axis_of, conforming, length_of
from treadle.tracing.source.entry import convert
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms import deferred
from treadle.transforms.rows import Plan


def _misfit(what: str, axes: Any, structure: trees.Structure) -> ShapeError:
    shown = trees.describe(structure)
    return ShapeError(located(f"{what} is {axes}, which does not fit the structure {shown}"))


def _batch_first(x: Tracer, axis: Any, name: str) -> Tracer:
    if not x.ndim:
        message = f"vmap cannot map over {name}, which is a scalar; give it an in_axes of None"
        raise ShapeError(located(message))
    axis = axis_of(axis, x.ndim)
    order = [axis, *(k for k in range(x.ndim) if k != axis)]
    return x.through(Window.arrange(x.ndim, order, [x.dims[k] for k in order]))


def _signature(fun: Callable[..., Any], in_axes: Any) -> inspect.Signature:
    """The names of the arguments that are surely passed. A default must not be filled in."""
    kind = inspect.Parameter
    given = signature_of(fun).parameters.values() if callable(fun) else ()
    named = [p for p in given if p.kind <= kind.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    named = named[: len(in_axes)] if isinstance(in_axes, tuple) else named
    rest = [kind("_args", kind.VAR_POSITIONAL), kind("_kwargs", kind.VAR_KEYWORD)]
    return inspect.Signature(named + rest)


def _row_by_row(block: Block, arrays: list[Value], size: Size) -> list[Value]:
    """Each row has draws of its own, in the order of Python's loop over the rows."""

    def row(index: Size, _: list[Value]) -> list[Value]:
        return Rewriter().inline(block, [ops.pick(x, 0, index) for x in arrays])

    return ops.loop(size, [], row)


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Any = None
) -> Compiled:
    """A compiled function that applies `fun` to each row of its arguments, and stacks the results.

    Args:
        in_axes: The axis that holds the rows, or None for an argument that all rows share. Give
            one for everything, or a tuple with one for each argument. Keyword arguments have
            their rows on axis 0.
        out_axes: Likewise, the axis along which each result is stacked.
        axis_size: The number of rows, if no argument has any.

    Examples:
        >>> td.vmap(np.dot, in_axes=(0, None))(np.array([[1, 2], [3, 4]]), np.array([10, 1]))
        array([12, 34])
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def mapped(*args: Any, **kwargs: Any) -> Any:
        given = Tree((args, kwargs))
        if (axes := given.spread((in_axes, 0))) is None:
            raise _misfit("in_axes", in_axes, given.structure.child(0))
        names = [name.replace("[0]", "", 1) for name in given.names("args")]
        chosen = [k for k, axis in enumerate(axes) if axis is not None]
        arrays = [_batch_first(given.arrays[k], axes[k], names[k]) for k in chosen]
        if not arrays and axis_size is None:
            raise ShapeError(located("vmap needs an array to map over, or an axis_size"))
        size = arrays[0].dims[0] if axis_size is None else length_of(axis_size)
        what = "the axes that vmap maps over need one size"
        arrays = [x.through(conforming(x.dims, (size, *x.dims[1:]), what)) for x in arrays]
        results: list[Tree] = []
        written: list[Tracer] = []

        def run(rows: list[Tracer]) -> list[Any]:
            leaves = [given.leaves[k] for k in given.places]
            for k, row in zip(chosen, rows):
                leaves[k] = row
            before = [row.value for row in rows]
            args, kwargs = given.holding(leaves)
            results.append(Tree(convert(fun)(*args, **kwargs)))
            changed = [k for k, row in enumerate(rows) if row.value is not before[k]]
            written.extend(arrays[k] for k in changed)
            return results[0].arrays + [rows[k] for k in changed]

        body = trace_body(run, [wrap(Value(x.dtype, x.dims[1:])) for x in arrays])
        body.refuse_writes("under vmap, a function")
        result = results[0]
        if (axes := result.spread(out_axes)) is None:
            raise _misfit("out_axes", out_axes, result.structure)
        if None in axes:
            plan = Plan(body.block, range(len(arrays)))
            for x, axis, name in zip(plan.block.results, axes, result.names("the result")):
                if axis is None and x in plan.batched:
                    raise ShapeError(located(f"{name} differs by row, but its out_axes is None"))
        values = [x.value for x in arrays]
        if current().world.generators.drawn([body.block]):
            stacks = _row_by_row(body.block, values, size)
        else:
            stacks = deferred.apply(deferred.VMAP, values, body.block, size=size)
        for array, value in zip(written, stacks[len(axes) :]):
            array.assign(value)
        return result.wrapping(
            [
                ops.pick(y, 0, 0) if axis is None else ops.move_axis(y, 0, axis_of(axis, y.rank))
                for y, axis in zip(stacks, axes)
            ]
        )

    remake = functools.partial(vmap, fun, in_axes, out_axes, axis_size=axis_size)
    return Transformed(mapped, remake, _signature(fun, in_axes))
