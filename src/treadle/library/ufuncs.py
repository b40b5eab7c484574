"""Applying a ufunc to tracers: NumPy's own type resolution, then broadcasting, then `out=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, kind
from treadle.graph.ir import Value
from treadle.library.registry import method, unsupported
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import PYTHON_TYPES, broadcast_all, broadcast_to, lift, value_of
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Tracer, wrap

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
        return FUNCTIONS.__getitem__, (self.original,)

    def __getattr__(self, name: str) -> Any:
        if is_tracing() and name in ("reduce", "accumulate", "outer", "at", "reduceat"):
            if name not in METHODS:
                unsupported(f"numpy.{self.__name__}.{name}")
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
    ) -> Any:
        outs = out if isinstance(out, tuple) else (out,) * self.original.nout
        types = self._resolve(operands, dtype, casting)
        results = self.build(*broadcast_all([value_of(x, t) for x, t in zip(operands, types)]))
        made = []
        for value, target in zip(results if isinstance(results, tuple) else [results], outs):
            made.append(deliver(value, target, casting, where))
            if target is None and value.rank > 1:
                made[-1].box.row_major = all(x.is_row_major() for x in operands)
        return made[0] if len(made) == 1 else tuple(made)

    def _resolve(self, operands: list[Tracer], dtype: Any, casting: Any) -> tuple[Any, ...]:
        # NumPy compares a Python int exactly, even one that the other operand cannot hold.
        exact = self.original in COMPARISONS and all(kind(x.dtype) in "biu" for x in operands)

        def is_weak(x: Tracer) -> bool:
            if exact and x.weak:
                number = ops.uniform(x.value)
                return number is not None and 0 <= number < 128
            return x.weak and x.dtype != BOOL and not all(y.weak for y in operands)

        given = [PYTHON_TYPES[kind(x.dtype)] if is_weak(x) else x.dtype for x in operands]
        nin, nout = self.original.nin, self.original.nout
        wanted: Any = (None,) * nin + (None if dtype is None else np.dtype(dtype),) * nout
        try:
            types: Any = (*given, *[None] * nout)
            if dtype is None:
                return self.original.resolve_dtypes(types, casting=casting)
            return self.original.resolve_dtypes(types, signature=wanted, casting=casting)
        except TypeError as error:
            raise TraceError(located(str(error))) from None


def deliver(value: Value, out: Any = None, casting: Any = "same_kind", where: Any = True) -> Tracer:
    """A function's result: a new array, or `out` with the result written to it."""
    if out is None:
        return wrap(value)
    target = lift(out)
    if not np.can_cast(value.dtype, target.dtype, casting):
        rule = f"with casting rule {casting!r}"
        raise TraceError(located(f"cannot cast output from {value.dtype} to {target.dtype} {rule}"))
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
