"""`raise`, and the `try` statements that Python runs itself.

Converted code really raises. If the exception leaves a block that may never run, it becomes a
check that always fails there, and nothing after it in the block is traced.
"""

from __future__ import annotations

import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.errors import (
    BLOCK,
    Source,
    TraceError,
    TreadleError,
    is_library_file,
    located,
    source_at,
)
from treadle.graph import ops
from treadle.graph.build import at_source, open_blocks
from treadle.graph.dtypes import kind
from treadle.graph.ir import Effect, Value
from treadle.tracing.boxes import NO
from treadle.tracing.operands import PYTHON_TYPES
from treadle.tracing.outside.exports import postpone
from treadle.tracing.source import choices, deferred, state
from treadle.tracing.trace import Again, current
from treadle.tracing.tracer import Form, Tracer, UnknownValue, wrap

# What Python's numbers and containers raise, given the wrong values.
_FROM_VALUES = (ArithmeticError, LookupError, UnboundLocalError)


class Unreachable(BaseException):
    """Every path to this point has failed, through checks that are in the open block."""

    def __init__(self) -> None:
        self.block = open_blocks()[-1]


class Pending(Exception):
    """Stands for an exception whose arguments are known only at run time."""

    def __init__(self, cls: type[BaseException], *args: Any, **kwargs: Any) -> None:
        self.cls = cls
        self.source: Source | None = None
        self.block, self.details = open_blocks()[-1], list[Value]()
        plain = len(args) == 1 and not kwargs and isinstance(args[0], deferred.Text)
        message = deferred.template(args[0], self.details) if plain else None
        if message is not None:
            self.failure = ops.Failure(cls, message, verbatim=True)
            return
        self.details.clear()
        build = postpone((args, kwargs), self.details)

        def make(*arrays: Any) -> BaseException:
            given, options = build(map(np.asarray, arrays))
            return cls(*given, **options)

        self.failure = ops.Failure(_Maker(cls, make), None)


class Caught(Pending):
    """Stands for an exception that a `try` has caught at run time."""

    def __init__(self, failure: ops.Failure, details: list[Value], source: Any) -> None:
        self.cls, self.source, self.block = class_of(failure), source, open_blocks()[-1]
        self.failure, self.details = failure, details

    def __finished__(self) -> Any:
        make = replace(self.failure, verbatim=True).exception
        return lambda *xs: make(list(map(np.asarray, xs)), None), tuple(map(wrap, self.details))

    def as_seen(self) -> BaseException:
        """For a handler: the exception itself, if nothing in it comes from the run."""
        return self if self.details else self.__finished__()[0]()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("obj", "name"):
            raise AttributeError(name)
        problem = f"this exception holds run-time values, so its `{name}` cannot be read"
        advice = "It can be shown, tested with isinstance and raised. Keep the value in a variable."
        raise UnknownValue(located(f"{problem}. {advice}"))

    args = property(lambda self: self.__getattr__("args"))


@dataclass(frozen=True)
class _Maker:
    """Makes an exception of a known class."""

    cls: type[BaseException]
    make: Callable[..., BaseException]

    def __call__(self, *details: Any) -> BaseException:
        return self.make(*details)


def class_of(failure: ops.Failure) -> type[BaseException]:
    error = failure.error.cls if isinstance(failure.error, _Maker) else failure.error
    return error if isinstance(error, type) else TraceError


def plain_type(x: Any) -> type | None:
    """The type that a tracer's value has in plain Python."""
    if not isinstance(x, Tracer):
        return None
    if x.form is Form.ARRAY:
        return np.ndarray
    return PYTHON_TYPES[kind(x.dtype)] if x.weak else x.dtype.type


def exception(cls: type[BaseException], *args: Any, **kwargs: Any) -> BaseException:
    """`cls(*args, **kwargs)`."""
    if deferred.is_traced((args, kwargs)):
        return Pending(cls, *args, **kwargs)
    return cls(*args, **kwargs)


def raised(error: Any) -> Any:
    """Mark an exception as the program's own, not a complaint about the program."""
    if isinstance(error, choices.Choice):
        choices.apply(_raise, error)
    state.context().raised = error = error() if isinstance(error, type) else error
    return error


def _raise(error: Any) -> None:
    raise raised(error)


class _OneOf(Exception):
    """A cause that is one of several. Its argument is the choice."""


def cause(error: Any) -> Any:
    """The `error` of `raise ... from error`."""
    return _OneOf(error) if isinstance(error, choices.Choice) else error


def is_the_programs(error: BaseException) -> bool:
    return isinstance(error, Pending) or error is state.context().raised


def _failure(error: BaseException) -> tuple[ops.Failure, list[Value]]:
    """How the run makes an exception, and the values that it needs to."""
    failure, details = _without_cause(error)
    # A saved or exported function has only a class and a message for each failure.
    if (reason := error.__cause__) is None or current().world.declare is None:
        return failure, details
    tag, options = choices.parts(reason.args[0]) if type(reason) is _OneOf else (NO, [reason])
    parts = [(failure, details), *(None if x is None else _failure(x) for x in options)]
    starts = list(itertools.accumulate((len(part[1]) if part else 0 for part in parts), initial=1))

    def make(k: int, values: Any) -> BaseException | None:
        given = list(map(np.asarray, values[starts[k] : starts[k + 1]]))
        return (part := parts[k]) and replace(part[0], verbatim=True).exception(given, None)

    def chained(*values: Any) -> BaseException:
        made: Any = make(0, values)
        made.__cause__ = make(1 + int(values[0]), values)
        return made  # type: ignore[no-any-return]

    values = [tag, *(x for part in parts if part for x in part[1])]
    return ops.Failure(_Maker(class_of(failure), chained), None), values


def _without_cause(error: BaseException) -> tuple[ops.Failure, list[Value]]:
    if isinstance(error, Pending):
        return error.failure, error.details
    cls, args, fields = type(error), error.args, dict(vars(error))
    fields.pop("__notes__", None)
    simple = all(isinstance(x, str) and x for x in args) and len(args) < 2 and not fields
    if simple and not hasattr(cls.__init__, "__code__"):
        return ops.Failure(cls, deferred.template("".join(args), []), verbatim=True), []

    def again() -> BaseException:
        made = cls.__new__(cls, *args)
        made.args = args
        vars(made).update(fields)
        return made

    return ops.Failure(_Maker(cls, again), None), []


def _origin(error: BaseException) -> Source | None:
    if isinstance(error, Pending) and error.source:
        return error.source
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library_file(file := frame.f_code.co_filename):
            found = source_at(frame)
            return Source(file, line, found.caller if found and found.file == file else None)
    return None


def with_stack(error: Exception) -> Exception:
    """An exception that is kept to be raised later, with the frames that it has not yet left."""
    entry = error.__traceback__
    frame = entry.tb_frame.f_back if entry else None
    while frame is not None:
        entry = types.TracebackType(entry, frame, frame.f_lasti, frame.f_lineno)
        frame = None if frame.f_code.co_name == "call_traced" else frame.f_back
    return error.with_traceback(entry)


def defer(error: BaseException, is_programs: bool = False) -> bool:
    """Leave an exception to the run, unless it says that the code cannot be compiled."""
    here = open_blocks()[-1]
    if isinstance(error, Unreachable):
        if error.block is not here:  # Its checks were in a block that has been abandoned.
            raise TraceError(located("this function raises on every path")) from None
        return True
    if isinstance(error, Pending) and error.block not in open_blocks():
        raise TraceError(located("this function raises on every path", _origin(error))) from None
    natural = isinstance(error, _FROM_VALUES) and not isinstance(
        error, TreadleError | np.exceptions.AxisError
    )
    if not (is_programs or natural or error is state.context().raised):
        return False
    failure, details = _failure(error)
    with at_source(_origin(error)):
        ops.check(NO, failure, *details)
    return True


def defer_misuse(error: Exception) -> None:
    """Leave an error of type or shape to the run, with a traceback of the user's calls."""
    calls: list[tuple[str, str, int]] = []
    for frame, line in traceback.walk_tb(with_stack(error).__traceback__):
        code = frame.f_code
        if code.co_name == "call_traced":
            calls.clear()
        elif not is_library_file(code.co_filename):
            place = code.co_filename, code.co_name
            if code.co_qualname.endswith(BLOCK) and calls and calls[-1][:2] == place:
                calls.pop()
            calls.append((*place, line))
    failure, _ = _without_cause(error)

    def again() -> BaseException:
        entry = None
        for file, name, line in reversed(calls):  # The real frames would keep their locals alive.
            code = _idle.__code__.replace(co_filename=file, co_name=name, co_firstlineno=line)
            entry = types.TracebackType(entry, types.FunctionType(code, {})().gi_frame, -1, line)
        return failure.exception([], None).with_traceback(entry)

    with at_source(_origin(error)):
        ops.check(NO, ops.Failure(_Maker(type(error), again), None))


def _idle() -> Iterator[None]:
    """A generator, which has a frame before it runs."""
    yield


class _Watch:
    """Sees whether the body of a `try` adds anything to the graph that can fail."""

    traced = False

    def __enter__(self) -> None:
        self.block = open_blocks()[-1]
        self.count = len(self.block.nodes)

    def __exit__(self, cls: Any, error: Any, _: Any) -> None:
        added = self.block.nodes[self.count :]
        self.traced = any(node.effect > Effect.NONE for node in added)
        self.traced |= open_blocks()[-1] is not self.block  # It is in an outer `try`.
        self.traced |= isinstance(error, Pending | TreadleError)  # These depend on the trace.


@contextmanager
def trying() -> Iterator[_Watch]:
    refusal = located(
        "this `try` around traced work cannot be compiled: it is in a generator that is advanced "
        "with `next`, holds a `yield`, or has a jump in its `finally`. Move it to a function."
    )
    try:
        yield (watch := _Watch())
    finally:
        if watch.traced and not isinstance(sys.exception(), Again):
            raise TraceError(refusal) from None


@contextmanager
def suppressing(*errors: type[BaseException]) -> Iterator[None]:
    """`contextlib.suppress`, which is a `try` under another name."""
    with trying() as watch, suppress(*errors), watch:
        yield
