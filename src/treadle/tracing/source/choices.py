"""Values whose very kind is decided at run time: None or an array, one string or another."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.ir import Value
from treadle.tracing.operands import python_number
from treadle.tracing.source.state import UNBOUND, Marker
from treadle.tracing.trace import is_tracing

FORGOTTEN = Marker("<an object made in a compiled loop>")
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "eq ne lt le gt ge neg pos abs invert getitem setitem"


class Choice:
    """`options[tag]`, for a tag known only at run time. No two options are of one kind."""

    __array_ufunc__ = None  # Arrays leave their operators to us.
    __slots__ = ("_options", "_tag")

    def __init__(self, tag: Value, options: Sequence[Any]) -> None:
        self._tag, self._options = tag, tuple(options)

    def __reaches__(self) -> tuple[Any, ...]:
        return self._options

    def __traced__(self) -> Any:
        if isinstance(value := narrowed(self), Choice):
            advice = "Give it one type and rank in every branch."
            raise TraceError(located(f"this value is {self!r}, depending on a branch. {advice}"))
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not is_tracing():
            raise AttributeError(name)
        return apply(lambda x: getattr(x, name), narrowed(self))

    def __repr__(self) -> str:
        return " or ".join(map(repr, self._options))


def choice(tag: Value, options: Sequence[Any]) -> Any:
    if len(options) == 1 or tag.data is not None:
        return options[0 if len(options) == 1 else int(tag.data)]  # type: ignore[arg-type]
    return Choice(tag, options)


def parts(x: Any) -> tuple[Value, tuple[Any, ...]]:
    """The tag and the options of any value."""
    return (x._tag, x._options) if isinstance(x, Choice) else (ops.size_value(0), (x,))


def renumbered(tag: Value, numbers: Sequence[int]) -> Value:
    """`numbers[tag]`."""
    if list(numbers) == list(range(len(numbers))):
        return tag
    result = ops.size_value(numbers[0])
    for k, number in list(enumerate(numbers))[1:]:
        result = ops.select(ops.eq(tag, k), ops.size_value(number), result)
    return result


def without(x: Choice, absent: Any, failure: ops.Failure) -> Any:
    """`x`, once the run has failed if it is `absent`."""
    tag, options = parts(x)
    for k, option in enumerate(options):
        if option is absent:
            ops.check(ops.ne(tag, k), failure)
            numbers = [j - (j >= max(k, 1)) for j in range(len(options))]
            return choice(renumbered(tag, numbers), options[:k] + options[k + 1 :])
    return x


def narrowed(x: Any) -> Any:
    """`x`, for a use that None would not allow."""
    if not isinstance(x, Choice):
        return x
    return without(x, None, ops.Failure(TypeError, "this value is None"))


def bound(x: Any, name: str) -> Any:
    """The value of a variable that a loop or a branch may have left unbound."""
    if not isinstance(x, Choice | Marker):
        return x
    message = f"cannot access local variable {name!r} where it is not associated with a value"
    if any(option is FORGOTTEN for option in parts(x)[1]):
        raise TraceError(
            located(
                f"`{name}` holds an object that was made in a compiled loop, and is not an array, "
                "a number or a container of them. Make it before the loop, or use it only there."
            )
        )
    if x is UNBOUND:
        raise UnboundLocalError(message)
    failure = ops.Failure(UnboundLocalError, message, verbatim=True)
    return without(x, UNBOUND, failure) if isinstance(x, Choice) else x


def apply(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, in one branch for each option of each argument that is a choice."""
    from treadle.tracing.source.branches import choose  # Merging branches makes choices.

    for k, x in enumerate(args):
        if isinstance(x, Choice):
            tag, options = parts(x)
            before, after = args[:k], args[k + 1 :]
            arms = [lambda o=o, a=before, b=after: apply(function, *a, o, *b) for o in options]
            return choose(tag, arms, deferring=(TypeError, AttributeError))
    return function(*args)


def is_option(x: Choice, other: Any) -> Any:
    """`x is other`."""
    tag, options = parts(x)
    found = [k for k, option in enumerate(options) if option is other]
    return python_number(ops.eq(tag, found[0])) if found else False


def _forward(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(*args: Any) -> Any:
        args = args if name in ("eq", "ne") else tuple(map(narrowed, args))
        return apply(function, *(args[::-1] if reflected else args))

    setattr(Choice, f"__{name}__", method)


def decided(x: Choice) -> Any:
    """The option that the arguments decide, for Python's own protocols."""
    tag, options = parts(x)
    return options[python_number(tag)]


def _define_protocols() -> None:
    for name in _ARITHMETIC.split():
        _forward(name, getattr(operator, f"__{name}__"))
        _forward(f"r{name}", getattr(operator, f"__{name}__"), reflected=True)
        _forward(f"i{name}", getattr(operator, f"__i{name}__"))
    for name in _OTHER_OPERATORS.split():
        _forward(name, getattr(operator, name))
    for protocol in (bool, int, float, len, iter, hash, str, operator.index):
        setattr(Choice, f"__{protocol.__name__}__", lambda x, f=protocol: f(decided(x)))


_define_protocols()
