"""Applying a ufunc to tracers: NumPy's own type resolution, then broadcasting, then `out=`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.errors import TraceError, WrongType, located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, DType, kind
from treadle.graph.ir import Value
from treadle.library.registry import method, unsupported
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.integers import values as ints
from treadle.tracing.integers.ranges import SIGNED, UNSIGNED
from treadle.tracing.operands import (
    PYTHON_TYPES,
    broadcast_all,
    broadcast_to,
    lift,
    supported,
    value_of,
)
from treadle.tracing.orders import UNSURE, strides_of
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Form, Tracer, wrap

# `reduce`, `accumulate` and the other methods of ufuncs, each taking the `Ufunc` first.
METHODS: dict[str, Callable[..., Any]] = {}
COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


class Ufunc:
    """A NumPy ufunc that can be traced. `build` takes values that are cast and broadcast."""

    def __init__(self, original: np.ufunc, build: Callable[..., Any]) -> None:
        self.original, self.build = original, build
        self.__name__, self.__doc__ = original.__name__, original.__doc__
        FUNCTIONS[original] = self

    def __repr__(self) -> str:
        return f"<treadle ufunc {self.__name__!r}>"

    def __reduce__(self) -> Any:
        return _traced, (self.original,)

    def __getattr__(self, name: str) -> Any:
        if is_tracing() and name in METHODS:
            return lambda *args, **kwargs: METHODS[name](self, *args, **kwargs)
        return getattr(self.original, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not is_tracing():
            return self.original(*args, **options)
        count = self.original.nin
        if not count <= len(args) <= self.original.nargs:
            raise TraceError(located(f"{self.__name__}() takes {count} arguments"))
        if args[count:]:
            options["out"] = args[count:]
        return self._apply([lift(x) for x in args[:count]], **options)

    def _apply(
        self,
        operands: list[Tracer],
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: Any = "same_kind",
        order: Any = "K",
        subok: bool = True,
        signature: Any = None,
    ) -> Any:
        outs = out if isinstance(out, tuple) else (out,) * self.original.nout
        outs = (*outs, *[None] * (self.original.nout - len(outs)))
        if dtype is not None:
            signature = (None,) * self.original.nin + (np.dtype(dtype),) * self.original.nout
        if self.original in COMPARISONS and all(kind(x.dtype) in "biu" for x in operands):
            operands = list(map(_comparable, operands))
        types = self.resolve(operands, signature, casting)
        values = [value_of(x, t) for x, t in zip(operands, types)]
        build = self.builder(values)
        if where is not True:
            *values, _ = broadcast_all([*values, value_of(where)])
        results = build(*broadcast_all(values))
        made = []
        for value, target in zip(results if isinstance(results, tuple) else [results], outs):
            if target is None or target is ...:
                made.append(laid_out(wrap(value, target and Form.ARRAY), order, *operands))
            else:
                made.append(deliver(value, target, casting, where))
        return made[0] if len(made) == 1 else tuple(made)

    def builder(self, values: list[Value]) -> Callable[..., Any]:
        """What computes the result, given the operands before they are broadcast."""
        return self.build

    def resolve(
        self, operands: Sequence[Tracer], signature: Any = None, casting: Any = "same_kind"
    ) -> tuple[Any, ...]:
        """The dtypes that NumPy would compute in: the operands', then the results'."""
        # NumPy compares a Python int exactly, even one that the other operand cannot hold.
        exact = self.original in COMPARISONS and all(kind(x.dtype) in "biu" for x in operands)

        def is_weak(x: Tracer) -> bool:
            if not x.weak or x.dtype == BOOL or all(y.weak for y in operands):
                return False
            return not exact or all(y.weak or _holds(y.dtype, x.value) for y in operands)

        given = [PYTHON_TYPES[kind(x.dtype)] if is_weak(x) else x.dtype for x in operands]
        types: Any = (*given, *[None] * self.original.nout)
        options: Any = {} if signature is None else {"signature": signature}
        try:
            found = self.original.resolve_dtypes(types, casting=casting, **options)
        except TypeError as error:
            raise TraceError(located(str(error))) from None
        return tuple(map(supported, found))


def _traced(original: np.ufunc) -> Any:
    return FUNCTIONS[original]


def _comparable(x: Tracer) -> Tracer:
    """A Python int that is beyond every integer type compares as an infinity does."""
    number = ints.settled(ints.of(x)) if x.weak else None
    if number is None or number.op != "constant" or number.range in SIGNED | UNSIGNED:
        return x
    return lift(np.inf if number.range.high > 0 else -np.inf)


def _holds(dtype: DType, scalar: Value) -> bool:
    """Whether an integer type is known to hold a scalar."""
    number = ops.uniform(scalar)
    if number is None or dtype == BOOL:
        return False
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def laid_out(made: Tracer, order: Any, *models: Tracer) -> Any:
    """A new array, marked as NumPy would lay it out: orders "K" and "A" follow the models."""
    if order == "F":
        made.box.order = "F" if made.ndim > 1 else "C"
    elif order != "C" and made.ndim > 1:
        follows = order != UNSURE and all(x.is_row_major() for x in models)
        made.box.order = "C" if follows else UNSURE
    return made


def contiguous(x: Tracer, order: Any) -> Tracer:
    """`x` if NumPy finds it to be in this order already, and else a copy that is."""
    if order not in ("C", "F") or x.copied is not None:
        return x
    x.box.owner.order_decided = True
    if x.lies_in(order):
        return x
    made: Tracer = laid_out(wrap(ops.copy(x.value) if x.path else x.value, Form.ARRAY), order)
    made.box.order_decided = True
    if ops.uniform(shares := _happens_to_lie_in(x, order)) is not False:
        made.box.may_be_part_of(x.box.owner, shares)
    return made


def _happens_to_lie_in(x: Tracer, order: Any) -> Value:
    """Whether the sizes of a call may make `x` contiguous, as a slice of the whole width is."""
    holds = ops.constant(True)
    for n, have, want in zip(x.dims, x.known_strides() or (), strides_of(order, x.dims) or ()):
        fits = ops.bit_or(*(ops.eq(ops.size_value(gap), 0) for gap in (n - 1, have - want)))
        holds = ops.bit_and(holds, ops.bit_and(fits, ops.lt(0, ops.size_value(n))))
    return holds


def deliver(result: Any, out: Any = None, casting: Any = "same_kind", where: Any = True) -> Any:
    """A function's result: a new array, or `out` with the result written to it."""
    value = result if isinstance(result, Value) else value_of(result)
    if out is None:
        return wrap(value)
    target = lift(out[0] if isinstance(out, tuple) else out)
    if not np.can_cast(value.dtype, target.dtype, casting):
        rule = f"with casting rule {casting!r}"
        raise WrongType(located(f"cannot cast output from {value.dtype} to {target.dtype} {rule}"))
    what = "the output cannot take the result: cannot broadcast"
    value = broadcast_to(ops.cast(value, dtype=target.dtype), target.dims, what)
    if where is not True:
        value = ops.select(broadcast_to(value_of(where, BOOL), target.dims), value, target.value)
    target.assign(value)
    return target


@method("__array_ufunc__")
def _array_ufunc(self: Tracer, ufunc: np.ufunc, name: str, *args: Any, **options: Any) -> Any:
    if ufunc not in FUNCTIONS:
        unsupported(f"the ufunc {ufunc.__name__}")
    self.box.get()  # A clear error for a tracer that has outlived its trace.
    if len(options.get("out", ())) == 1:
        (options["out"],) = options["out"]
    function = FUNCTIONS[ufunc]
    return (function if name == "__call__" else getattr(function, name))(*args, **options)
