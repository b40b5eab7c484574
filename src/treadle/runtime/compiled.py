"""`td.jit`: a function that finds, or makes, the program for each call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.graph.effects import BOUND_HOOKS
from treadle.runtime import foreign
from treadle.runtime.collector import rare_collections
from treadle.runtime.declared import DeclaredShapes
from treadle.runtime.program import Options, Program, check_backend
from treadle.runtime.signature import MISMATCH
from treadle.runtime.specialise import History, Specialiser, form_of, is_dynamic
from treadle.runtime.staleness import Bindings, static_key
from treadle.tracing import effects, trees
from treadle.tracing.plain import is_disabled
from treadle.tracing.source import convert
from treadle.tracing.trace import Outer, Snapshots, Trace, active
from treadle.tracing.tracer import Tracer

logger = logging.getLogger("treadle")
# The most programs that a function may have, for calls in this context. A server sets it.
COMPILE_LIMIT: ContextVar[float] = ContextVar("compile_limit", default=float("inf"))
_ndarray = np.ndarray  # NumPy's attributes are slow to look up, since it has a `__getattr__`.


class _Lock:
    """One thread compiles at a time. A forked child starts with the lock free."""

    held = threading.RLock()


os.register_at_fork(after_in_child=lambda: setattr(_Lock, "held", threading.RLock()))


@dataclass(eq=False, repr=False)
class _Family:
    """The programs for calls with one structure, dtypes, ranks and static arguments."""

    kept: list[Any]  # The static arguments.
    history: History = field(default_factory=History)
    programs: list[tuple[Program, Bindings]] = field(default_factory=list)


class _Cache:
    def __init__(self) -> None:
        self.families: dict[Any, _Family] = {}
        self.snapshots = Snapshots()
        self.count = 0


def _leaf_key(leaf: Any) -> Any:
    if isinstance(leaf, _ndarray):
        return leaf.dtype, leaf.ndim
    return static_key(leaf) if form_of(leaf) is None else type(leaf)


def plain_leaf(leaf: Any) -> Any:
    """A leaf, with any other library's array as NumPy's."""
    if isinstance(leaf, Tracer):
        return leaf.concrete("a value from a function that is not being traced")
    array = foreign.as_numpy(leaf)
    return leaf if array is None else array


class Compiled:
    """A compiled function. See `jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        shapes: Mapping[str, str] | None = None,
        dynamic: bool = False,
        hooks: Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._shapes, self._dynamic, self._hooks = shapes, dynamic, hooks
        self._signature = signature_of(function)
        self._declared = DeclaredShapes(shapes, list(self._signature.parameters))
        self._positional = _positional_count(self._signature)
        parameters = self._signature.parameters.values()
        self._defaults = tuple(p.default for p in parameters if p.default is not p.empty)
        self._disabled = is_disabled()
        self._cache = _Cache()
        self._instances: dict[int, tuple[Any, _Cache]] = {}

    @property
    def compile_count(self) -> int:
        """The specialisations made so far."""
        return self._cache.count + sum(cache.count for _, cache in self._instances.values())

    def clear_cache(self) -> None:
        """Forget every program, so that the next call captures what it closes over afresh."""
        for cache in [self._cache, *(cache for _, cache in self._instances.values())]:
            cache.families, cache.snapshots = {}, Snapshots()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.trace is not None:
            return self._inline(active.trace, args, kwargs)
        if self._hooks is not None:
            with effects.hooks({**self._hooks, **(BOUND_HOOKS.get() or {})}):
                return self._call(args, kwargs)
        return self._call(args, kwargs)

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._shapes:
            leaves, structure = self._flatten(args, kwargs)
            self._declared.check_traced(dict(zip(self._leaf_names(structure), leaves)))
        outer = trace.hooks
        trace.hooks = {**(self._hooks or {}), **outer}
        try:
            return convert(self._function)(*args, **kwargs)
        finally:
            trace.hooks = outer

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not kwargs:  # The usual call, of arrays and numbers alone, needs no binding.
            leaves: Any = args
            if 0 < self._positional - len(args) <= len(self._defaults):
                leaves = args + self._defaults[len(args) - self._positional :]
            key: list[Any] = []
            for x in leaves:
                key.append((x.dtype, x.ndim) if type(x) is _ndarray else type(x))
            if (family := self._cache.families.get(tuple(key))) is not None:
                for program, bindings in family.programs:
                    if bindings.rebound() is None and (result := program(leaves)) is not MISMATCH:
                        return result
        if self._disabled:
            return self._function(*args, **kwargs)
        leaves, structure = self._flatten(args, kwargs)
        if any(map(foreign.is_tensor, leaves)):
            return foreign.call_on_tensors(self, leaves, structure)
        leaves = [x if type(x) is _ndarray else plain_leaf(x) for x in leaves]
        return self._program(leaves, structure)(leaves)

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """A report on how this call is compiled. `str()` of it is the summary."""
        from treadle.runtime.report import Explanation

        return Explanation(self._name, *self._program_for(*args, **kwargs))

    def _program_for(self, *args: Any, **kwargs: Any) -> tuple[Program, list[Any]]:
        """The program that this call would run, and its leaves."""
        leaves, structure = self._flatten(args, kwargs)
        leaves = [plain_leaf(x) for x in leaves]
        return self._program(leaves, structure), leaves

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        if not kwargs and 0 < self._positional - len(args) <= len(self._defaults):
            args += self._defaults[len(args) - self._positional :]
        if kwargs or len(args) != self._positional:
            try:
                bound = self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(located(f"{self._name}(): {error}")) from None
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return trees.flatten((args, kwargs))

    def _program(self, leaves: list[Any], structure: trees.Structure) -> Program:
        key = tuple(map(_leaf_key, leaves))
        # Plain positional arguments get the key that `_call` can make without flattening them.
        flat = (
            structure.num_nodes == len(leaves) + 3 and len(leaves) == structure.child(0).num_leaves
        )
        if not (flat and len(leaves) == self._positional and all(map(is_dynamic, leaves))):
            key = (structure, key)
        family = self._cache.families.setdefault(key, _Family([]))
        program = _matching(family, leaves)
        if program is None:
            with _Lock.held, rare_collections():
                program = _matching(family, leaves) or self._compile(family, leaves, structure)
        return program

    def _compile(self, family: _Family, leaves: list[Any], structure: trees.Structure) -> Program:
        names = self._leaf_names(structure)
        arrays = {name: np.shape(x) for name, x in zip(names, leaves) if is_dynamic(x)}
        self._declared.check(arrays)
        if self._cache.count >= (limit := COMPILE_LIMIT.get()):
            raise UnsupportedError(f"{arrays} needs a new compile, past the limit of {limit}")
        stale = [name for _, bindings in family.programs if (name := bindings.rebound())]
        reason = "sizes or values that no program covers" if family.programs else "new types"
        reason = f"{stale[0]} was rebound" if stale else reason
        logger.info("compiling %s for %s: %s", self._name, arrays, reason)
        if stale:
            self._cache.snapshots = Snapshots()
        trace = Trace(self._cache.snapshots)
        specialiser = Specialiser(trace, self._declared, None if self._dynamic else family.history)
        program = Program(specialiser.run(self._function, leaves, structure, names), self._options)
        family.kept = [x for x in leaves if not is_dynamic(x)]
        fresh = [entry for entry in family.programs if entry[1].rebound() is None]
        family.programs = [*fresh, (program, Bindings([self._function, *trace.functions]))]
        self._cache.count += 1
        return program

    def _leaf_names(self, structure: trees.Structure) -> list[str]:
        args, kwargs = structure.children()
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        roots = [name for name, p in self._signature.parameters.items() if p.kind in kinds]
        roots += [f"arg{k}" for k in range(len(roots), args.num_children)]
        pairs = [*zip(args.children(), roots), *zip(kwargs.children(), kwargs.entries())]
        return [name for child, root in pairs for name in trees.leaf_names(child, root)]

    @property
    def _name(self) -> str:
        return str(getattr(self, "__qualname__", type(self._function).__name__))

    def __get__(self, instance: Any, owner: type | None = None) -> Compiled:
        """As a method. `self` is closed over, so each instance has programs of its own."""
        if instance is None or not isinstance(self._function, types.FunctionType):
            return self
        key = id(instance)
        if key not in self._instances:
            try:
                anchor = weakref.ref(instance, lambda _: self._instances.pop(key, None))
            except TypeError:
                anchor = instance
            self._instances.setdefault(key, (anchor, _Cache()))
        bound = object.__new__(type(self))
        method = types.MethodType(self._function, instance)
        vars(bound).update(vars(self), _function=method, __wrapped__=method, _instances={})
        bound._cache = self._instances[key][1]
        bound._signature = self._method_signature
        bound._positional = self._positional - 1
        return bound

    @functools.cached_property
    def _method_signature(self) -> inspect.Signature:
        return signature_of(types.MethodType(self._function, self))

    def __reduce__(self) -> Any:
        name = getattr(self, "__name__", "")
        if isinstance(self._function, types.MethodType) and isinstance(
            getattr(type(self._function.__self__), name, None), Compiled
        ):
            return getattr, (self._function.__self__, name)
        found: Any = sys.modules.get(self.__module__)
        for part in self._name.split("."):
            found = getattr(found, part, None)
        if found is self:  # It has taken its function's name, so it is pickled by that name.
            return self._name
        return Compiled, (self._function, self._options, self._shapes, self._dynamic, self._hooks)

    def __repr__(self) -> str:
        return f"<compiled function {self._name}>"


def _matching(family: _Family, leaves: Sequence[Any]) -> Program | None:
    for program, bindings in family.programs:
        if bindings.rebound() is None and program.bind(leaves) is not MISMATCH:
            return program
    return None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    with contextlib.suppress(ValueError):
        if not isinstance(function, np.ufunc):  # A ufunc refuses its own defaults.
            return inspect.signature(function)
    return inspect.signature(lambda *args, **kwargs: None)


def _positional_count(signature: inspect.Signature) -> int:
    """How many positional arguments fill every parameter; negative if no number does."""
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    plain = all(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    return len(kinds) if plain else -1


@overload
def jit(fn: Callable[..., Any], /, **options: Any) -> Compiled: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Compiled]: ...
def jit(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    shapes: Mapping[str, str] | None = None,
    dynamic: bool = False,
    backend: str = "cpu",
    optimize: bool = True,
    exact: bool = False,
    fast_math: bool = False,
    hooks: Mapping[str, Callable[[Any], Any]] | None = None,
) -> Any:
    """Compile a NumPy function, with its loops and branches, to one native call.

    `shapes` names or fixes axes (`{"x": "batch time 64"}`), and `dynamic` makes all of them
    symbolic from the start. `backend="reference"` interprets the graph with NumPy. `optimize=False`
    skips the e-graph, and `exact` forbids whatever changes rounding. `fast_math` lets elementwise
    arithmetic be fused and rearranged too. `hooks` binds `td.hook` names.
    """
    check_backend(backend)
    options = Options(backend, optimize, exact, fast_math)

    def decorate(function: Callable[..., Any]) -> Compiled:
        if not callable(function):
            raise TypeError(located(f"jit needs a function, not {type(function).__name__}"))
        return Compiled(function, options, shapes, dynamic, hooks)

    return decorate if fn is None else decorate(fn)


def _always_compiled(function: Callable[..., Any]) -> Compiled:
    alone = Compiled(function, Options())
    alone._disabled = False  # There is no plain Python to run instead.
    return alone


def _run_fresh(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _always_compiled(function)(*args, **kwargs)


Outer.run_fresh, Outer.jit, Outer.as_numpy = _run_fresh, _always_compiled, foreign.as_numpy
