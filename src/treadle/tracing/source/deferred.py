"""Python values that are put together at run time: text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.graph.ir import Value
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift
from treadle.tracing.outside.exports import postpone
from treadle.tracing.outside.proxies import Proxy
from treadle.tracing.source import choices, lists
from treadle.tracing.source.layouts import Literal, children_of, is_numeric
from treadle.tracing.source.state import Container
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Tracer, wrap

_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}


def is_traced(x: Any) -> bool:
    """Whether anything in `x` is known only at run time."""
    if isinstance(x, Proxy):
        return False
    if isinstance(x, list | tuple | dict):
        return any(map(is_traced, x.values() if isinstance(x, dict) else x))
    if isinstance(x, Container):
        return True
    if hasattr(type(x), "__dataclass_fields__"):
        return is_traced(children_of(x))
    is_value = isinstance(x, Tracer | TracedTensor | choices.Choice | lists.Rows)
    return is_value or hasattr(type(x), "__finished__")


@dataclass(frozen=True)
class Field(Literal):
    """How an f-string shows one value."""

    conversion: int = -1
    spec: str = ""

    def __call__(self, x: Any) -> str:
        return format(_CONVERSIONS[self.conversion](x) if self.conversion > 0 else x, self.spec)


def _joined(renders: Sequence[Callable[[Any], str]], operands: Sequence[Any]) -> str:
    return "".join(render(x) for render, x in zip(renders, operands))


class Text:
    """A string with traced values in it. Python can have it now if the arguments decide them."""

    def __init__(self, renders: Sequence[Callable[[Any], str]], operands: Sequence[Any]) -> None:
        self.renders, self.operands = tuple(renders), tuple(operands)

    def __reaches__(self) -> tuple[Any, ...]:
        return *self.renders, *self.operands  # Flat, so that texts of two lengths are two kinds.

    def __rebuild__(self, *parts: Any) -> Text:
        return Text(parts[: len(parts) // 2], parts[len(parts) // 2 :])

    def __finished__(self) -> Any:
        return _joined, (self.renders, self.operands)

    def __add__(self, other: Any) -> Text:
        return Text([Field(), Field()], [self, other])

    def __radd__(self, other: Any) -> Text:
        return Text([Field(), Field()], [other, self])

    def __str__(self) -> str:
        build = postpone(self, values := list[Value]())
        return str(build(wrap(value).concrete("the text of a value") for value in values))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __hash__(self) -> int:
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        return str(self) == other

    def __getitem__(self, index: Any) -> str:
        return str(self)[index]

    def __len__(self) -> int:
        return len(str(self))

    def __bool__(self) -> bool:
        return bool(FUNCTIONS[Text, "__bool__"](self))  # See `emptiness`.

    def __contains__(self, part: Any) -> bool:
        return str(part) in str(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not is_tracing():
            raise AttributeError(name)
        return getattr(str(self), name)


def template(x: Any, details: list[Value], field: Any = Field()) -> str | None:
    """A format string that shows `x`, given the `details` that this adds; None if there is none."""
    if not is_traced((x, field)):
        return str(field(x)).replace("{", "{{").replace("}", "}}")
    if not isinstance(field, Field):
        return None
    if isinstance(x, Tracer) and field.conversion in (-1, ord("s")) and "{" not in field.spec:
        details.append(x.value)
        return "{" + "!s" * (field.conversion > 0) + f":{field.spec}}}"
    if isinstance(x, Text) and field == Field():
        parts = [template(y, details, render) for render, y in zip(x.renders, x.operands)]
        return None if None in parts else "".join(map(str, parts))
    if type(x) is tuple and not field.spec and all(is_numeric(y) and lift(y).weak for y in x):
        return "(" + ", ".join(str(template(y, details)) for y in x) + "," * (len(x) == 1) + ")"
    return None


def f_string(*parts: Any) -> Any:
    fields = [(part, -1, "") if isinstance(part, str) else part for part in parts]
    renders = [Field(conversion, str(spec)) for _, conversion, spec in fields]
    operands = [x for x, _, _ in fields]
    for k, x in enumerate(operands):
        if isinstance(x, Proxy):
            renders[k], operands[k] = Field(), renders[k](x)
    return Text(renders, operands) if is_traced(operands) else _joined(renders, operands)


def formatted(function: Callable[..., str], *args: Any, **kwargs: Any) -> Any:
    """The string that a function gives, which may have to wait for the run."""
    if not is_traced((args, kwargs)):
        return function(*args, **kwargs)
    return Text([Call(function)], [(args, kwargs)])


@dataclass(frozen=True)
class Call(Literal):
    """Calls a function on a pair of positional and keyword arguments."""

    function: Callable[..., Any]

    def __call__(self, given: tuple[Any, Any]) -> Any:
        return self.function(*given[0], **given[1])
