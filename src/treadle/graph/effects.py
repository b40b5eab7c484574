"""Primitives that reach outside the graph: failing, calling Python, and calling routines."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.errors import Source, UnsupportedError, located
from treadle.graph.build import constant, emit
from treadle.graph.draws import numpy_routine
from treadle.graph.dtypes import BOOL, INT64, Array, DType
from treadle.graph.ir import Effect, Primitive, Value, ensure
from treadle.graph.layout import as_size
from treadle.graph.sizes import Shape, Size


@dataclass(frozen=True)
class Failure:
    """The exception of a check. `message` is a format string for the check's other operands.

    Instead of a type, `error` may be any function from those operands to an exception; the
    message is then None, and the graph cannot be saved. A `verbatim` message is the user's own,
    so the line goes in a note.
    """

    error: Callable[..., BaseException]
    message: str | None
    verbatim: bool = False

    def exception(self, details: Sequence[Array], source: Source | None) -> BaseException:
        values = [x[()] for x in details]
        if self.message is None:
            error = self.error(*values)
        elif self.verbatim:
            error = self.error(self.message.format(*values)) if self.message else self.error()
        elif source is None:
            return self.error(located(self.message.format(*values)))
        else:
            return self.error(f"{self.message.format(*values)}\n  at {source.with_callers()}")
        if source is not None:
            error.add_note(f"  at {source.with_callers()}")
        return error


def _infer_check(holds: Value, *details: Value, failure: Failure) -> Value:
    ensure((holds.dtype, holds.shape) == (BOOL, ()), holds)
    token = Value(INT64, name="ok")
    token.low = token.high = 0
    return token


def _simplify_check(holds: Value, *details: Value, failure: Failure) -> Value | None:
    return constant(0, INT64) if holds.data is not None and holds.data else None


CHECK = Primitive("check", _infer_check, None, _simplify_check, effect=Effect.CHECKS)
REQUIRE = Primitive("require", _infer_check, None, _simplify_check, effect=Effect.MAY_FAIL)


def check(holds: Value, failure: Failure, *details: Value) -> Size:
    """Fail unless `holds`, whether or not anything is used afterwards, as Python would.

    Returns a size that is zero, but exists only once `holds` has been seen to be true. Adding it to
    an index ties the access to its bounds check, so that no pass can move the access above it.
    """
    return as_size(emit(CHECK, holds, *details, failure=failure)[0])


def require(holds: Value, failure: Failure, *details: Value) -> Size:
    """A `check` that goes away with the last use of its zero.

    It is for a limit of Treadle's own, or a fact that an access must wait for, and never for an
    error that Python or NumPy would raise.
    """
    return as_size(emit(REQUIRE, holds, *details, failure=failure)[0])


# The callbacks that `td.hook` reaches in the calling context, by name.
BOUND_HOOKS: ContextVar[Mapping[str, Callable[[Any], Any]] | None] = ContextVar(
    "hooks", default=None
)


@dataclass(frozen=True)
class Hook:
    """The target of a `td.hook`. `structure` is the pytree that the operands are the leaves of."""

    name: str
    structure: Any
    # For when the context binds none: the `hooks=` of a compiled function that was inlined.
    default: Callable[[Any], Any] | None = field(default=None, hash=False)

    def __call__(self, *arrays: Array) -> list[Array]:
        if (function := (BOUND_HOOKS.get() or {}).get(self.name, self.default)) is not None:
            function(self.structure.unflatten(x if x.ndim else x[()] for x in arrays))
        return []


CALLBACK = Primitive(
    "callback",
    lambda *inputs, target, results: [Value(dtype, shape) for dtype, shape in results],
    lambda *arrays, target, results: list(target(*(x.copy() for x in arrays))),
    effect=Effect.CALLS,
)


def callback(
    target: Callable[..., Sequence[Array]],
    inputs: Sequence[Value],
    results: Sequence[tuple[DType, Shape]] = (),
) -> list[Value]:
    """Call `target` at run time with copies of the inputs. It returns arrays of the given types."""
    return emit(CALLBACK, *inputs, target=target, results=tuple(results))


@functools.cache
def _routines() -> dict[str, Any]:
    """The pointers that SciPy exports for Cython.

    Their two modules are loaded alone, which is several times quicker than all of `scipy.linalg`.
    """
    import scipy

    found: dict[str, Any] = {}
    for name in ("scipy.linalg.cython_blas", "scipy.linalg.cython_lapack"):
        folders = [os.path.join(folder, "linalg") for folder in scipy.__path__]
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
        if "scipy.linalg" in sys.modules or spec is None or spec.loader is None:
            module = importlib.import_module(name)
        else:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            sys.modules.pop(name, None)  # An import of the package must find it for itself.
        found |= module.__pyx_capi__
    return found


@functools.cache
def routine_address(name: str) -> int:
    """Where a LAPACK or BLAS routine is, or one of NumPy's distributions."""
    if name.startswith("random_"):
        return numpy_routine(name)
    capsule = _routines()[name]
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = label(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature))


def _call_routine(*arrays: Array, routine: str, writes: tuple[int, ...]) -> list[Array]:
    copies = [x.copy(order="C") for x in arrays]
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(copies))(routine_address(routine))
    function(*(x.ctypes.data for x in copies))
    return [np.asarray(copies[k]) for k in writes]


@functools.cache
def lapack_integer() -> DType:
    """The dtype of this LAPACK's integers, found from how many bytes it writes for its version."""
    blank = np.full(8, 0xFF, np.uint8)
    (major,) = _call_routine(blank, blank, blank, routine="ilaver", writes=(0,))
    return np.dtype(f"i{np.count_nonzero(major != blank)}")


def _infer_lapack(*inputs: Value, routine: str, writes: tuple[int, ...]) -> list[Value]:
    if any(x.dtype.kind == "i" and x.dtype != lapack_integer() for x in inputs):
        message = f"{routine} was compiled for a LAPACK whose integers are not {lapack_integer()}"
        raise UnsupportedError(located(f"{message}; save the function again with this SciPy"))
    return [Value(inputs[k].dtype, inputs[k].shape) for k in writes]


LAPACK = Primitive("lapack", _infer_lapack, _call_routine)


def lapack(routine: str, inputs: Sequence[Value], writes: Sequence[int]) -> list[Value]:
    """Call a Fortran routine with a pointer to each input, laid out densely in row-major order.

    The outputs are the inputs at the positions `writes`, as the routine left them.
    """
    return emit(LAPACK, *inputs, routine=routine, writes=tuple(writes))


ROUTINE = Primitive(
    "routine", lambda *inputs, write, results, work: [Value(*result) for result in results]
)


def routine(
    write: Callable[..., None], inputs: Sequence[Value], dtype: DType, shape: Shape, work: int
) -> Value:
    """A back end's own code for a composite, which takes `work` for each element of its result.

    `write(context, outputs, inputs)` writes it in the loop IR, for arrays that are dense and apart.
    """
    return emit(ROUTINE, *inputs, write=write, results=((dtype, shape),), work=work)[0]
