"""The public derivatives: `grad`, `jvp`, `vjp`, `jacobian` and their kin."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from treadle.api.control import compiles_alone
from treadle.api.transformed import Transformed, Tree, trace_body
from treadle.errors import TraceError, located
from treadle.graph import ops, sizes
from treadle.graph.build import building
from treadle.graph.dtypes import is_inexact, kind
from treadle.graph.ir import Block, Value, values_in
from treadle.graph.rewrite import prune
from treadle.graph.sizes import Size
from treadle.runtime.compiled import Compiled, always_compiled
from treadle.runtime.program import Options
from treadle.tracing.operands import conform, describe, promoted, value_of
from treadle.tracing.source.entry import convert
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms import deferred
from treadle.transforms.custom import alike
from treadle.transforms.editing import Copier, zeros_like
from treadle.transforms.halves import standing_alone
from treadle.transforms.reverse import Pullback

Function: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | Sequence[int]


class _Order(threading.local):
    """How many derivatives enclose the code that is being traced."""

    depth = 0

    @contextmanager
    def raised(self) -> Iterator[None]:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1


order = _Order()


class _Call:
    """A call traced into a block, from the floats among `primals` to (*floats, *other results)."""

    def __init__(self, function: Function, primals: Any, has_aux: bool) -> None:
        self.primals = Tree(primals)
        self.wrt = [k for k, x in enumerate(self.primals.arrays) if is_inexact(x.dtype)]
        chosen = [self.primals.arrays[k] for k in self.wrt]
        self.arguments = [x.value for x in chosen]

        def run(given: list[Tracer]) -> list[Any]:
            arrays = [self.primals.leaves[k] for k in self.primals.places]
            for k, x in zip(self.wrt, given):
                arrays[k] = x
            result = function(self.primals.holding(arrays))
            if has_aux and (not isinstance(result, tuple | list) or len(result) != 2):
                raise TraceError(located("with has_aux, the function must return (result, aux)"))
            self.result, self.aux = map(Tree, result if has_aux else (result, None))
            arrays = self.result.arrays
            self.floats = [k for k, x in enumerate(arrays) if is_inexact(x.dtype)]
            return [arrays[k] for k in self.floats] + arrays + self.aux.arrays

        with order.raised():
            self.body = trace_body(run, chosen, once=True)
        self.block, self.count = self.body.block, len(self.floats)

    def finish(self, outputs: Sequence[Value]) -> tuple[list[Value], Any]:
        """The result's arrays and the aux, from a value for each of the block's results."""
        rest, n = self.body.finish(outputs)[self.count :], len(self.result.arrays)
        return rest[:n], self.aux.wrapping(rest[n:])

    def gradients(self, found: Sequence[Value]) -> Any:
        """The tree of the primals, with these for its floats and zeros for the rest."""
        return self.primals.wrapping(_filled(self.wrt, found, self.primals.values))

    def demand_floats(self, name: str, holomorphic: bool, allow_int: bool) -> None:
        leaves = self.primals.leaves
        others = [x for k, x in enumerate(leaves) if k not in self.primals.places]
        for x in [*self.primals.arrays, *others]:
            what = x.dtype if isinstance(x, Tracer) else type(x).__name__
            if not allow_int and not (isinstance(x, Tracer) and is_inexact(x.dtype)):
                advice = "Convert it to a float, leave it out of argnums, or pass allow_int=True."
                message = f"{name} needs floating-point arguments, but one is {what}. {advice}"
                raise TraceError(located(message))
        for x in self.primals.arrays + self.result.arrays if holomorphic else ():
            if kind(x.dtype) != "c":
                message = f"a holomorphic {name} needs complex arguments and results, not {x.dtype}"
                raise TraceError(located(message))

    def demand_real_results(self, name: str, holomorphic: bool) -> None:
        for x in self.result.arrays:
            if kind(x.dtype) != "f" and not holomorphic:
                advice = " Pass holomorphic=True, or use td.vjp." * (kind(x.dtype) == "c")
                message = f"{name} needs real floating-point results, but one is {x.dtype}.{advice}"
                raise TraceError(located(message))


def _filled(places: Sequence[int], found: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    given = dict(zip(places, found, strict=True))
    return [given.get(k) or zeros_like(x) for k, x in enumerate(like)]


def fitted(given: Any, like: Value, what: str) -> Value:
    """A tangent or cotangent from the user, in the type of the value that it belongs to."""
    x = promoted(given)
    if kind(x.dtype) == "c" and kind(like.dtype) != "c":
        raise TraceError(located(f"{what} is {x.dtype}, but belongs to a value of {like.dtype}"))
    return conform(value_of(x, like.dtype), like.shape, f"{what} must have its value's shape")


def _choosing(
    fun: Function, argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Function, Any]:
    """`fun` as a function of the arguments that `argnums` names, and those arguments."""
    many = isinstance(argnums, Sequence)
    numbers = [operator.index(n) for n in (argnums if isinstance(argnums, Sequence) else [argnums])]
    if not all(-len(args) <= n < len(args) for n in numbers):
        message = f"argnums is {argnums}, but the call has {len(args)} positional arguments"
        raise TraceError(located(message))
    numbers = [n % len(args) for n in numbers]
    if len(set(numbers)) < len(numbers):
        raise TraceError(located(f"argnums names an argument twice: {argnums}"))

    def call(chosen: Any) -> Any:
        given = dict(zip(numbers, chosen if many else [chosen]))
        return convert(fun)(*(given.get(k, x) for k, x in enumerate(args)), **kwargs)

    return call, tuple(args[n] for n in numbers) if many else args[numbers[0]]


def _value_and_grad(
    function: Function, primals: Any, has_aux: bool, holomorphic: bool, allow_int: bool
) -> tuple[Any, Any, Any]:
    call = _Call(function, primals, has_aux)
    call.demand_floats("grad", holomorphic, allow_int)
    result = call.result
    if not result.structure.is_leaf() or not result.arrays or result.arrays[0].ndim:
        if result.structure.is_leaf() and result.arrays:
            what = f"has shape {describe(result.arrays[0].dims)}. Sum it, or use td.jacobian."
        else:
            what = f"is {type(result.holding(result.arrays)).__name__}. Did you mean has_aux=True?"
        raise TraceError(located(f"grad needs a scalar result, but this one {what}"))
    call.demand_real_results("grad", holomorphic)
    outputs = deferred.apply(deferred.GRADIENT, call.arguments, call.block)
    (value,), aux = call.finish(outputs[: len(call.block.results)])
    return wrap(value), aux, call.gradients(outputs[len(call.block.results) :])


def grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Compiled:
    """A compiled function for the gradient of `fun`, which must return one real number.

    Args:
        argnums: The position of the argument to differentiate by, or a tuple of positions. The
            gradient has that argument's shape, or its structure if it is a container.
        has_aux: Says that `fun` returns `(loss, aux)`. The new function returns `(gradient, aux)`.
        holomorphic: Promises that `fun` is holomorphic, which lets its result be complex.
        allow_int: Gives an integer argument a gradient of zero, in place of an error.

    Examples:
        >>> td.grad(lambda x: (x**2).sum())(np.array([1.0, 3.0]))
        array([2., 6.])
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        chosen = _choosing(fun, argnums, args, kwargs)
        _, aux, found = _value_and_grad(*chosen, has_aux, holomorphic, allow_int)
        return (found, aux) if has_aux else found

    return Transformed(
        gradient, functools.partial(grad, fun, argnums, has_aux, holomorphic, allow_int)
    )


def value_and_grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Compiled:
    """As `grad`, but returns `(loss, gradient)`, or with `has_aux` `((loss, aux), gradient)`."""

    def both(*args: Any, **kwargs: Any) -> Any:
        chosen = _choosing(fun, argnums, args, kwargs)
        value, aux, found = _value_and_grad(*chosen, has_aux, holomorphic, allow_int)
        return (value, aux) if has_aux else value, found

    return Transformed(
        both, functools.partial(value_and_grad, fun, argnums, has_aux, holomorphic, allow_int)
    )


@compiles_alone
def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """`fun(*primals)`, and its derivative in the direction `tangents`: forward mode.

    `primals` and `tangents` are tuples, with an item for each argument. With `has_aux`, `fun`
    returns `(result, aux)`, and `aux` comes back as a third item.

    Examples:
        >>> print(*td.jvp(lambda x: x**2, (3.0,), (1.0,)))
        9.0 6.0
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TraceError(located("jvp takes its primals and its tangents as two tuples"))
    call = _Call(lambda args: convert(fun)(*args), tuple(primals), has_aux)
    given = call.primals.matching(tuple(tangents), "the tangents")
    pushed = [fitted(given[k], x, "a tangent") for k, x in zip(call.wrt, call.arguments)]
    outputs = deferred.apply(deferred.JVP, call.arguments + pushed, call.block, count=call.count)
    values, aux = call.finish(outputs[: len(call.block.results)])
    found = _filled(call.floats, outputs[len(call.block.results) :], values)
    return call.result.wrapping(values), call.result.wrapping(found), *[aux] * has_aux


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, and a function that carries a gradient back through it: reverse mode.

    That function takes a gradient with respect to the result, and returns a tuple of gradients with
    respect to `primals`. With `has_aux`, `fun` returns `(result, aux)`, and `aux` is a third item.

    Examples:
        >>> squares, back = td.vjp(lambda x: x**2, np.array([1.0, 3.0]))
        >>> back(np.array([1.0, 10.0]))
        (array([ 2., 60.]),)
    """
    if not is_tracing():
        return _vjp_alone(fun, primals, has_aux)
    call, pullback, values, aux = _forward(lambda args: convert(fun)(*args), primals, has_aux)

    def pull(cotangent: Any) -> Any:
        return call.gradients(pullback(_cotangents(call, cotangent, pullback.results)))

    return call.result.wrapping(values), pull, *[aux] * has_aux


def _forward(
    function: Function, primals: Any, has_aux: bool
) -> tuple[_Call, Pullback, list[Value], Any]:
    call = _Call(function, primals, has_aux)
    pullback = Pullback(call.block, call.arguments, range(len(call.wrt)), call.count)
    return call, pullback, *call.finish(pullback.results)


def _cotangents(call: _Call, cotangent: Any, like: Sequence[Value]) -> list[Value]:
    given = call.result.matching(cotangent, "the cotangent")
    return [fitted(given[k], x, "the cotangent") for k, x in zip(call.floats, like)]


def _vjp_alone(fun: Function, primals: Sequence[Any], has_aux: bool) -> Any:
    """The forward half runs now, and its residuals are arguments of the compiled backward half."""
    traced: list[tuple[_Call, Block]] = []

    def forward(fun: Function, *primals: Any) -> Any:
        call, pullback, values, aux = _forward(lambda args: convert(fun)(*args), primals, has_aux)
        with building([alike(x) for x in pullback.results[: call.count]]) as block:
            block.results = pullback(block.inputs)
        graph, residuals = standing_alone(prune(block))
        traced.append((call, graph))
        zeros = [x for k, x in enumerate(call.primals.values) if k not in call.wrt]
        kept = ([wrap(x) for x in part] for part in (residuals, map(zeros_like, zeros)))
        return call.result.wrapping(values), aux, *kept

    result, aux, residuals, zeros = always_compiled(forward)(fun, *primals)
    call, graph = traced[-1]
    symbols = set(values_in(n for x in graph.inputs for n in x.shape))
    fixed = {
        x: int(r) for x, r in zip(graph.inputs, residuals) if x in symbols or x.low is not None
    }

    def backward(residuals: list[Any], zeros: list[Any], cotangent: Any) -> Any:
        copy = Copier({x: ops.size_value(n) for x, n in fixed.items()})
        like = [Value(x.dtype, copy.shape(x.shape)) for x in graph.inputs]
        arguments = [
            copy(x) if x in fixed else conform(promoted(r).value, y.shape, "a residual")
            for x, y, r in zip(graph.inputs, like, residuals)
        ]
        arguments += _cotangents(call, cotangent, like[len(residuals) :])
        found, others = iter(copy.inline(graph, arguments)), iter(zeros)
        places = range(len(call.primals.arrays))
        return call.primals.holding(
            [wrap(next(found)) if k in call.wrt else next(others) for k in places]
        )

    options = fun._options if isinstance(fun, Compiled) else Options()
    compiled = Compiled(backward, options)
    compiled._disabled = False
    return result, functools.partial(compiled, residuals, zeros), *[aux] * has_aux


def _over_basis(
    function: Callable[[list[Value]], list[Value]], like: Sequence[Value]
) -> tuple[list[Value], list[Size]]:
    """A function's results for each unit vector of these arrays, and each array's first row."""
    starts: list[Size] = [0]
    for x in like:
        starts.append(starts[-1] + sizes.product(x.shape))
    basis = []
    for x, start, end in zip(like, starts, starts[1:]):
        shape = (starts[-1], end - start)
        ones = ops.eq(ops.iota(shape, 0), ops.add(ops.iota(shape, 1), ops.size_value(start)))
        basis.append(ops.reshape(ops.cast(ones, dtype=x.dtype), (starts[-1], *x.shape)))
    with building([alike(x) for x in like]) as block:
        block.results = function(block.inputs)
    return deferred.apply(deferred.VMAP, basis, block, size=starts[-1]), starts


def _rows(stack: Value, start: Size, like: Value) -> Value:
    """The rows that belong to one array of a basis, with that array's axes."""
    rows = ops.narrow(stack, 0, start, sizes.product(like.shape))
    return ops.reshape(rows, (*like.shape, *stack.shape[1:]))


def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Compiled:
    """A compiled function for the Jacobian of `fun`, by reverse mode. The options are `grad`'s.

    The Jacobian has the result's axes first, and then the argument's.
    """

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call, pullback, values, aux = _forward(*_choosing(fun, argnums, args, kwargs), has_aux)
        call.demand_floats("jacobian", holomorphic, allow_int)
        call.demand_real_results("jacobian", holomorphic)
        stacks, starts = _over_basis(pullback, values)
        blocks = []
        for y, start in zip(values, starts):
            like = [Value(x.dtype, y.shape + x.shape) for x in call.primals.values]
            found = [_rows(stack, start, y) for stack in stacks]
            blocks.append(call.primals.wrapping(_filled(call.wrt, found, like)))
        return (call.result.holding(blocks), aux) if has_aux else call.result.holding(blocks)

    return Transformed(
        jacobian, functools.partial(jacrev, fun, argnums, has_aux, holomorphic, allow_int)
    )


jacobian = jacrev


def jacfwd(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Compiled:
    """The Jacobian, by forward mode: the faster way when the results outnumber the arguments."""

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = _Call(*_choosing(fun, argnums, args, kwargs), has_aux)
        call.demand_floats("jacfwd", holomorphic, allow_int=False)
        if not holomorphic and any(kind(x.dtype) == "c" for x in call.arguments):
            raise TraceError(located("jacfwd needs real arguments, or holomorphic=True"))

        def push(tangents: list[Value]) -> list[Value]:
            operands = call.arguments + tangents
            return deferred.apply(deferred.JVP, operands, call.block, count=call.count)

        stacks, starts = _over_basis(push, call.arguments)
        n = len(call.block.results)
        values, aux = call.finish([ops.pick(shared, 0, 0) for shared in stacks[:n]])
        like = [Value(y.dtype, (starts[-1], *y.shape)) for y in values]
        blocks = []
        for stack in _filled(call.floats, stacks[n:], like):
            found = [_rows(stack, start, x) for x, start in zip(call.arguments, starts)]
            for k, x in enumerate(call.arguments):
                found[k] = ops.transpose(found[k], [*range(x.rank, found[k].rank), *range(x.rank)])
            blocks.append(call.primals.wrapping(found))
        return (call.result.holding(blocks), aux) if has_aux else call.result.holding(blocks)

    return Transformed(jacobian, functools.partial(jacfwd, fun, argnums, has_aux, holomorphic))


def hessian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Compiled:
    """A compiled function for the second derivatives of `fun`. The options are `grad`'s."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
