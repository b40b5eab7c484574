"""`td.custom_vjp` and `td.stop_gradient`."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle.api.transformations import fitted, order
from treadle.api.transformed import Tree, trace_body
from treadle.errors import TraceError, UnsupportedError, located
from treadle.graph import ops
from treadle.graph.build import before_failing, building, intercepting, open_blocks
from treadle.graph.dtypes import is_inexact
from treadle.graph.ir import Block, Value
from treadle.graph.rewrite import Rewriter
from treadle.runtime.binding import own_signature
from treadle.tracing import trees
from treadle.tracing.dispatch import Inlined
from treadle.tracing.operands import conform, promoted, value_of
from treadle.tracing.source.entry import convert
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Tracer, wrap
from treadle.transforms import custom
from treadle.transforms.deferred import has_own_sizes
from treadle.transforms.editing import zeros_like


def stop_gradient(x: Any) -> Any:
    """`x`, with a derivative of zero. It may be an array, or a container of arrays."""
    if not is_tracing():
        return x
    tree = Tree(x)
    return tree.holding([wrap(custom.stop_gradient(a.value), a.form) for a in tree.arrays])


class _Nesting(threading.local):
    """How many more levels of its rules each function may trace inside its own rules."""

    def __init__(self) -> None:
        self.left: dict[custom_vjp, int] = {}


_nesting = _Nesting()


class custom_vjp(Inlined):
    """A function with a derivative of your own, which `defvjp` gives it.

    The arguments at `nondiff_argnums` get no gradient, and are passed to `bwd` first.

    Examples:
        >>> rounded = td.custom_vjp(lambda x: np.round(x))
        >>> rounded.defvjp(lambda x: (np.round(x), None), lambda _, g: (g,))
        >>> print(td.grad(lambda x: rounded(x) ** 2)(2.6))
        6.0
    """

    _fwd_is_fun = False  # Whether `fwd` just calls `fun`, which then need not be traced too.

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun, self.nondiff_argnums = fun, tuple(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Set the derivative, as two functions.

        Args:
            fwd: Takes the arguments. Returns the result, and whatever `bwd` will need.
            bwd: Takes that, and the gradient with respect to the result. Returns a tuple with a
                gradient, or None, for each argument.
        """
        self._rules = fwd, bwd

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def inlining_reads(self) -> list[str]:
        return ["{}.fun", "{}._rules", "repr({}.nondiff_argnums)"]

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return self.fun(*args, **kwargs)
        if self._rules is None:
            raise TraceError(located("this custom_vjp function has no rule yet; call its defvjp"))
        # A rule usually calls the function. That call needs a rule only for a higher derivative.
        outer = _nesting.left.get(self)
        left = max(order.depth, 1) if outer is None else outer
        if not left:
            return convert(self.fun)(*args, **kwargs)
        bound = own_signature(self.fun).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TraceError(located("a custom_vjp function cannot have keyword-only arguments"))
        _nesting.left[self] = left - 1
        try:
            return _Application(self, bound.args).emit(*self._rules)
        finally:
            del _nesting.left[self]
            _nesting.left.update({} if outer is None else {self: outer})


def _with_fixed_sizes(primal: Block) -> Block:
    if has_own_sizes(primal):
        message = "the sizes of a custom_vjp function's result cannot come from data"
        raise UnsupportedError(located(message))
    return primal


class _Application:
    """One traced call. Its operands are the floats among the arguments that are not constants."""

    def __init__(self, function: custom_vjp, args: Sequence[Any]) -> None:
        self.fun, self.args = function.fun, args
        self.fwd_is_fun = function._fwd_is_fun
        self.fixed = sorted(n % len(args) for n in function.nondiff_argnums)
        self.given = Tree(tuple(x for k, x in enumerate(args) if k not in self.fixed))
        values = enumerate(self.given.values)
        self.wrt = [k for k, x in values if is_inexact(x.dtype) and x.data is None]

    def call(self, function: Callable[..., Any], operands: Sequence[Tracer]) -> Any:
        leaves = [self.given.leaves[k] for k in self.given.places]
        for k, x in zip(self.wrt, operands):
            leaves[k] = x
        free = iter(self.given.holding(leaves))
        return convert(function)(
            *(x if k in self.fixed else next(free) for k, x in enumerate(self.args))
        )

    def block(
        self, function: Callable[[list[Tracer]], Sequence[Any]], like: Sequence[Tracer]
    ) -> Block:
        body = trace_body(function, like)
        body.refuse_writes("a custom_vjp function")
        return body.block

    def emit(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> Any:
        primal: Block | None = None

        def plainly(operands: list[Tracer]) -> list[Tracer]:
            self.result = Tree(self.call(self.fun, operands))
            return self.result.arrays

        def by_rule(operands: list[Tracer]) -> list[Value]:
            nonlocal primal
            arguments = [x.value for x in operands]
            pair = self.call(fwd, operands)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TraceError(located("fwd must return a pair (result, residuals)"))
            if primal is None:
                self.result = Tree(pair[0])
                values, so_far = self.result.values, open_blocks()[-1]
                # The copy shares no node with the rule, whose checks have been seen to already.
                with building(alone=True), before_failing(None), intercepting(None):
                    primal = _with_fixed_sizes(Rewriter().block(replace(so_far, results=values)))
                results = values
            else:
                what = "the result of fwd"
                results = [
                    conform(value_of(promoted(x), like.dtype), like.shape, what)
                    for x, like in zip(self.result.matching(pair[0], what), primal.results)
                ]
            like = [wrap(x) for x in results]
            pullback = self.block(lambda cts: self.pull(bwd, pair[1], cts, arguments), like)
            return ops.emit(custom.WITH_PULLBACK, *arguments, *results, pullback=pullback)

        operands = [self.given.arrays[k] for k in self.wrt]
        primal = None if self.fwd_is_fun else _with_fixed_sizes(self.block(plainly, operands))
        rule = self.block(by_rule, operands)
        values = [x.value for x in operands]
        return self.result.wrapping(ops.emit(custom.CUSTOM_VJP, *values, primal=primal, rule=rule))

    def pull(
        self, bwd: Callable[..., Any], residuals: Any, cts: list[Tracer], like: Sequence[Value]
    ) -> list[Value]:
        fixed = (self.args[k] for k in self.fixed)
        answer = convert(bwd)(*fixed, residuals, self.result.holding(cts))
        count = self.given.structure.num_children
        if not isinstance(answer, tuple | list) or len(answer) != count:
            message = f"bwd must return a tuple of {count}: a cotangent or None for each argument"
            raise TraceError(located(message))
        found = self.given.spread(tuple(answer))  # None stands for zeros, for a subtree too.
        if found is None:
            want = trees.describe(self.given.structure)
            raise TraceError(located(f"the result of bwd must have the structure {want}"))
        chosen = (found[k] for k in self.wrt)
        return [
            zeros_like(x) if ct is None else fitted(ct, x, "a cotangent from bwd")
            for ct, x in zip(chosen, like)
        ]
