"""`td.jit`: a function that finds, or makes, the program for each call."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy._core.umath import _extobj_contextvar

from treadle.errors import TraceError, UnsupportedError, located
from treadle.graph.effects import BOUND_HOOKS
from treadle.runtime import aftermath
from treadle.runtime.binding import Parameters
from treadle.runtime.collector import rare_collections
from treadle.runtime.declared import DeclaredShapes
from treadle.runtime.locks import alone_with
from treadle.runtime.program import Options, Program, check_backend
from treadle.runtime.recompiles import Recompiles
from treadle.runtime.signature import MISMATCH
from treadle.runtime.specialise import ByPath, Call, form_of_input, trace_call
from treadle.tracing import effects, foreign, tensors, trees
from treadle.tracing.dispatch import Inlined
from treadle.tracing.gpu_arrays import GpuArray
from treadle.tracing.outside.script import LOG, Log
from treadle.tracing.outside.world import Frozen, Habits
from treadle.tracing.plain import is_disabled
from treadle.tracing.source.calls import refuse_error_modes
from treadle.tracing.source.entry import convert
from treadle.tracing.trace import Trace, active
from treadle.tracing.tracer import Tracer

logger = logging.getLogger("treadle")
# The most programs that a function may have, for calls in this context. A server sets it.
COMPILE_LIMIT: ContextVar[float] = ContextVar("compile_limit", default=float("inf"))
_MOST_PROGRAMS = 128  # For one kind of call. Past this the oldest is forgotten.
# A native entry takes some milliseconds to make, and saves a microsecond or two on each call.
CALLS_FOR_AN_ENTRY = 2000
_ndarray = np.ndarray  # NumPy's attributes are slow to look up, since it has a `__getattr__`.
_error_modes = _extobj_contextvar.get


class _ErrorModes:
    """NumPy's `errstate` is one object until it is changed. Asking what it holds is slow."""

    allowed: Any = None

    @staticmethod
    def check() -> None:
        refuse_error_modes(dict(np.geterr()))
        _ErrorModes.allowed = _error_modes()


@dataclass(eq=False, repr=False)
class _Family:
    """The programs for calls whose arguments have one structure, types and ranks."""

    habits: Habits = field(default_factory=Habits)
    programs: list[Program] = field(default_factory=list)
    quick: list[Program] = field(default_factory=list)  # Those that need only `gather` and a call.
    calls: int = 0  # Of those, since the last compile.


class _Cache:
    def __init__(self) -> None:
        self.families: dict[Any, _Family] = {}
        self.entries: list[Callable[..., Any]] = []  # See `entries`.
        self.frozen = Frozen()
        self.by_path: set[int] = set()  # The arguments that are not taken apart. See `ByPath`.
        self.count = 0
        self.recompiles = Recompiles()


def is_dynamic(leaf: Any) -> bool:
    return form_of_input(leaf) is not None


def _leaf_key(leaf: Any) -> Any:
    if isinstance(leaf, _ndarray) and is_dynamic(leaf):
        return leaf.dtype, leaf.ndim, *["tensor"] * isinstance(leaf, foreign.TensorView)
    if type(leaf) is GpuArray:
        return leaf.dtype, leaf.ndim, "gpu", leaf.origin.is_torch
    return (int,) if type(leaf) is int and not is_dynamic(leaf) else type(leaf)


def plain_leaf(leaf: Any) -> Any:
    """A leaf, with any other library's array as NumPy's."""
    if isinstance(leaf, Tracer):
        return leaf.concrete("a value from a function that is not being traced")
    is_foreign = type(leaf) is not _ndarray and foreign.is_array(leaf)
    return foreign.as_argument(leaf) if is_foreign else leaf


class Compiled(Inlined):
    """What `jit`, `grad` and `load` return. Call it as you would the original."""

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
        self._binding = Parameters(function)
        self._declared = DeclaredShapes(shapes, list(self._binding.signature.parameters))
        self._positional = self._binding.count
        self._disabled = is_disabled()
        self._cache = _Cache()
        self._is_method = False
        self._as_method: dict[str, Any] | None = None  # The attributes of each bound version.

    @property
    def compile_count(self) -> int:
        """How many programs it has needed so far, those found on disk included."""
        return sum(cache.count for cache in self._caches())

    def clear_cache(self) -> None:
        """Forget every program, and the arrays that `freeze=True` has copied."""
        for cache in self._caches():
            cache.families, cache.entries, cache.frozen = {}, [], Frozen()

    def _caches(self) -> list[_Cache]:
        return [self._cache, *([self._as_method["_cache"]] if self._as_method else [])]

    def inlining_reads(self) -> list[str]:
        return ["{}._function", "{}._hooks", "repr({}._shapes)"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.trace is not None:
            return self._inline(active.trace, args, kwargs)
        if not kwargs and _error_modes() is _ErrorModes.allowed:
            leaves = args if len(args) == self._positional else self._binding.with_defaults(args)
            for entry in self._cache.entries:
                if (result := entry(self._function, leaves)) is not MISMATCH:
                    return result
        if self._hooks is not None:
            with effects.hooks({**self._hooks, **(BOUND_HOOKS.get() or {})}):
                return self._call(args, kwargs)
        return self._call(args, kwargs)

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._shapes:
            leaves, structure = self._flatten(args, kwargs)
            self._declared.check_traced(dict(zip(self._leaf_names(structure), leaves)))
        outer = trace.hooks
        trace.world.may_fall_back |= self._options.fallback
        trace.hooks = {**(self._hooks or {}), **outer}
        try:
            result = convert(self._function)(*args, **kwargs)
            has_tensors = tensors.found_in((args, kwargs)) and not trace.world.keeps_arrays
            return tensors.mapped(tensors.dressed, result) if has_tensors else result
        finally:
            trace.hooks = outer

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _error_modes() is not _ErrorModes.allowed and not self._disabled:
            _ErrorModes.check()
        if not kwargs:  # The usual call, with no containers, needs no binding.
            leaves = args if len(args) == self._positional else self._binding.with_defaults(args)
            key: list[Any] = []
            for x in leaves:
                key.append((x.dtype, x.ndim) if type(x) is _ndarray else type(x))
            if (family := self._cache.families.get(tuple(key))) is not None:
                family.calls += 1
                if family.calls == CALLS_FOR_AN_ENTRY:
                    self._add_entries(family, leaves)
                for program in family.quick:
                    found = (
                        program.gather(self._function, leaves, None) if program.gather else leaves
                    )
                    try:
                        if type(found) is not str and (result := program(found)) is not MISMATCH:
                            return result
                    except Exception as error:
                        self._after_failure(program, args, kwargs, Log(), error)
                        raise
        if self._disabled:
            return self._function(*args, **kwargs)
        token = LOG.set(log := Log())
        try:
            program, found, given = self._find(args, kwargs, log)
            try:
                return _run(program, found, given)
            except Exception as error:
                self._after_failure(program, args, kwargs, log, error)
                if any(map(foreign.is_tensor, (*given, *found))):
                    foreign.make_torchs(error)
                raise
        except BaseException as error:
            log.close(error)
            raise
        finally:
            LOG.reset(token)

    def _add_entries(self, family: _Family, leaves: tuple[Any, ...]) -> None:
        from treadle.runtime.entries import entries_for  # Most processes never need it.

        with alone_with(cache := self._cache):
            if any(family is x for x in cache.families.values()):  # It has not been cleared.
                cache.entries = cache.entries + entries_for(family.quick, leaves)

    def _after_failure(
        self, program: Program, args: Any, kwargs: dict[str, Any], log: Log, error: Exception
    ) -> None:
        """Make the changes that Python would have made before the error, or add a note."""
        outside = program.traced.outside
        if not (outside.changes or outside.exposed or program.is_exposed):
            return
        written = [program.traced.parameters[k].name for k in program.traced.written]
        arrays = list(dict.fromkeys(outside.exposed + (written if program.is_exposed else [])))
        lost = outside.changes + arrays
        given, structure = self._flatten(args, kwargs)
        leaves = [plain_leaf(x) for x in given]
        token = LOG.set(log)
        with (
            contextlib.suppress(Exception),
            alone_with(self._cache),
            aftermath.as_before(program) as known,
        ):
            # Python that the first run called may have changed what a second would read.
            # A second run would store the host's copies of arrays that belong on a GPU.
            may_repeat = not (outside.reaches_out or (program.on_gpu and outside.changes))
            second = may_repeat and self._second_run(program, leaves, structure, log, known)
            if not (second and aftermath.make_changes(*second, _originals(*second, given), error)):
                raise LookupError  # The arrays go back to how the first run left them.
            lost = [] if known else arrays
        LOG.reset(token)
        if lost:
            error.add_note(f"The assignments to {', '.join(lost)} may not have been made.")

    def _second_run(
        self, program: Program, leaves: list[Any], structure: trees.Structure, log: Log, known: bool
    ) -> tuple[Program, Any] | None:
        runs = program.second_runs.setdefault(known, [])
        if not isinstance(found := self._matching(runs, leaves, log), str):
            return found
        call = self._to_trace(leaves, structure, log)
        call.has_failed, call.knows_arrays = True, known
        traced = trace_call(call, self._family(leaves, structure).habits, self._frozen)
        if (second := aftermath.second_run(traced, self._options, known)) is None:
            return None
        runs[:] = [second]
        return second, call.found

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """A report on how this call is compiled. `str()` of it is the summary."""
        from treadle.explain.report import Explanation

        program, leaves = self._program_for(*args, **kwargs)
        calls = [f"{name}, at {at}" for name, at in program.traced.outside.calls]
        return Explanation(self._name, program.executable, program.bind(leaves), calls)

    def _program_for(self, *args: Any, **kwargs: Any) -> tuple[Program, Any]:
        """The program that this call would run, and its leaves."""
        token = LOG.set(log := Log())
        try:
            return self._find(args, kwargs, log)[:2]
        finally:
            log.close()
            LOG.reset(token)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        try:
            args, kwargs = self._binding.bound(args, kwargs)
        except TypeError as error:
            raise TypeError(located(f"{self._name}(): {error}")) from None
        whole: set[int] = set()
        if by_path := self._cache.by_path:
            whole = {id(x) for k, x in enumerate([*args, *kwargs.values()]) if k in by_path}
        elif not trees.may_drop_attributes((found := trees.flatten((args, kwargs)))[1]):
            return found
        return trees.flatten((args, kwargs), lambda x: id(x) in whole or trees.has_attributes(x))

    def _find(self, args: Any, kwargs: dict[str, Any], log: Log) -> tuple[Program, Any, list[Any]]:
        """The program for a call, the leaves that it takes, and the arguments' own leaves."""
        given, structure = self._flatten(args, kwargs)
        leaves = [plain_leaf(x) for x in given]
        family = self._family(leaves, structure)
        found = self._matching(family.programs, leaves, log)
        if isinstance(found, str):
            with alone_with(self._cache), rare_collections():
                if isinstance(found := self._matching(family.programs, leaves, log), str):
                    try:
                        found = self._compile(family, leaves, structure, log, found)
                    except ByPath as need:
                        self._cache.by_path = self._cache.by_path | need.positions
                        return self._find(args, kwargs, log)
                    # Now, for those who only warm up. Autograd compiles two halves instead.
                    if not foreign.needs_gradient(_originals(*found, given)):
                        _ = found[0].run
        return *found, given

    def _family(self, leaves: list[Any], structure: trees.Structure) -> _Family:
        key = tuple(map(_leaf_key, leaves))
        # Plain positional arguments get the key that `_call` can make without flattening them.
        flat = (
            structure.num_nodes == len(leaves) + 3 and len(leaves) == structure.child(0).num_leaves
        )
        if not flat:
            key = (structure, key, trees.has_number_keys(structure) and str(structure))
        return self._cache.families.get(key) or self._cache.families.setdefault(key, _Family())

    def _matching(
        self, programs: list[Program], leaves: list[Any], log: Log
    ) -> tuple[Program, Any] | str:
        """A program that fits, with its leaves; or why there is none."""
        reason = "new types"
        for program in programs:
            if log.has_effects and not program.traced.outside.has_effects:
                continue
            found = program.gather(self._function, leaves, log) if program.gather else leaves
            if isinstance(found, str):
                reason = f"{found} has changed"
            elif program.bind(found) is MISMATCH:
                reason = "sizes or values that no program covers"
            else:
                return program, found
        return reason

    def _compile(
        self, family: _Family, leaves: list[Any], structure: trees.Structure, log: Log, reason: str
    ) -> tuple[Program, Any]:
        cache, call = self._cache, self._to_trace(leaves, structure, log)
        arrays = {name: np.shape(x) for name, x in zip(call.names, leaves) if is_dynamic(x)}
        self._declared.check(arrays)
        if cache.count >= (limit := COMPILE_LIMIT.get()):
            raise UnsupportedError(f"{arrays} needs a new compile, past the limit of {limit}")
        logger.info("compiling %s for %s: %s", self._name, arrays, reason)
        program = Program(trace_call(call, family.habits, self._frozen), self._options)
        if program.bind(call.found) is MISMATCH:
            problem = f"an array that {self._name} reads was changed while it was being compiled"
            raise TraceError(located(problem))
        if "torch" not in sys.modules or not foreign.needs_gradient(call.found):
            _ = program.run  # Compile it now, under the lock.
        kept = [
            x for x in family.programs if all(a() is not None for a in x.traced.outside.anchors)
        ]
        family.programs = [*kept, program][-_MOST_PROGRAMS:]
        needs = (x.traced.outside for x in family.programs)
        family.quick = [
            x for x, n in zip(family.programs, needs) if not (n.has_effects or n.tensors)
        ]
        cache.count, cache.entries = cache.count + 1, []
        for each in cache.families.values():
            each.calls = 0
        cache.recompiles.note(
            self._name, [x.traced for x in family.programs], family.habits, reason
        )
        return program, call.found

    def _to_trace(self, leaves: list[Any], structure: trees.Structure, log: Log | None) -> Call:
        names = self._leaf_names(structure)
        options = self._declared, self._dynamic, self._is_method
        call = Call(self._function, leaves, structure, names, *options, log)
        call.may_fall_back = self._options.fallback
        return call

    @property
    def _frozen(self) -> Frozen | None:
        return self._cache.frozen if self._options.freeze else None

    def _leaf_names(self, structure: trees.Structure) -> list[str]:
        args, kwargs = structure.children()
        roots = self._binding.names(args.num_children, kwargs.entries())
        pairs = [*zip(args.children(), roots), *zip(kwargs.children(), kwargs.entries())]
        return [name for child, root in pairs for name in trees.leaf_names(child, root)]

    @property
    def _name(self) -> str:
        return str(getattr(self, "__qualname__", type(self._function).__name__))

    def __get__(self, instance: Any, owner: type | None = None) -> Compiled:
        """As a method. `self` is read as any outside object is, so instances share programs."""
        if instance is None or not isinstance(self._function, types.FunctionType):
            return self
        method = types.MethodType(self._function, instance)
        if self._as_method is None:
            # These outlive the call, and must not keep the instance alive.
            parameters = Parameters(types.MethodType(self._function, object()))
            own = {"_binding": parameters, "_positional": parameters.count}
            self._as_method = vars(self) | own | {"_cache": _Cache(), "_is_method": True}
        bound = object.__new__(type(self))
        bound.__dict__ = {**self._as_method, "_function": method, "__wrapped__": method}
        return bound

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


def _originals(program: Program, leaves: Any, arguments: list[Any]) -> list[Any]:
    """The caller's own object for each leaf: a tensor, where the leaf is NumPy's view of one."""
    given = [*arguments, *leaves[len(arguments) :]]
    for array, tensor in program.traced.outside.tensors.items():
        given[array] = given[tensor]
    return given


def _run(program: Program, leaves: Any, arguments: list[Any]) -> Any:
    """Call a program. Its results are tensors if an argument is one, or if autograd needs that."""
    traced, given = program.traced, _originals(program, leaves, arguments)
    inputs = [given[parameter.leaf] for parameter in traced.parameters]
    if not any(map(foreign.is_tensor, (*arguments, *inputs))):
        return program(leaves, None, given)
    foreign.refuse_recording(inputs)
    if foreign.needs_gradient(inputs):
        from treadle.runtime.autograd import call_recorded

        return call_recorded(program, program.options, given, leaves)
    foreign.note_writes(inputs[k] for k in traced.written)
    as_numpy = any(type(x) is _ndarray for x in arguments) and not any(
        map(foreign.is_tensor, arguments)
    )
    return program(leaves, None if as_numpy else foreign.as_tensor, given)


@overload
def jit(fn: Callable[..., Any], /, **options: Any) -> Compiled: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Compiled]: ...
def jit(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    shapes: Mapping[str, str] | None = None,
    dynamic: bool = False,
    backend: str | None = None,
    optimize: bool = True,
    exact: bool = False,
    fast_math: bool = False,
    freeze: bool = False,
    fallback: bool = False,
    hooks: Mapping[str, Callable[[Any], Any]] | None = None,
) -> Any:
    """Compile a NumPy or PyTorch function, or a module, with its loops, to one native call.

    Calling the result is calling `fn`, or raises an error that names your line. The first call
    compiles. `jit` also works as a decorator, with or without options.

    Args:
        shapes: Names or fixes the arguments' axes, as in `{"x": "batch time 64"}`. A named axis
            may change its size without another compile.
        dynamic: Lets every axis change its size without another compile.
        backend: "cpu" makes machine code, and "reference" runs the same operations with NumPy.
            "cuda" and "cuda-simulator" are for GPUs. The default is "cuda" if an array is on an
            NVIDIA GPU, and otherwise "cpu".
        optimize: Whether to look for a cheaper form of the function by algebra.
        exact: Forbids fused multiply-add, and rewrites that change rounding.
        fast_math: Lets elementwise arithmetic be fused and rearranged too.
        freeze: Copies the arrays that `fn` reads from outside, and no longer sees their changes.
            Products with such weights can be faster.
        fallback: Has PyTorch run its operators that cannot be compiled.
        hooks: The function to call for each name of `td.hook`.

    Examples:
        >>> @td.jit
        ... def largest_step(xs):
        ...     return max(abs(b - a) for a, b in zip(xs, xs[1:]))
        >>> print(largest_step(np.array([1.0, 4.0, 2.0])))
        3.0
    """
    check_backend(backend)
    options = Options(backend, optimize, exact, fast_math, freeze, fallback)

    def decorate(function: Callable[..., Any]) -> Compiled:
        if not callable(function):
            raise TypeError(located(f"jit needs a function, not {type(function).__name__}"))
        return Compiled(function, options, shapes, dynamic, hooks)

    return decorate if fn is None else decorate(fn)


def always_compiled(function: Callable[..., Any]) -> Compiled:
    """For Treadle's own functions, when they are called outside `jit`."""
    alone = Compiled(function, Options())
    alone._disabled = False  # There is no plain Python to run instead.
    return alone
