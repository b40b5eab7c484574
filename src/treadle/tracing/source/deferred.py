"""Python values that are put together at run time: text, and results that it shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from treadle.graph import ops
from treadle.graph.ir import Value
from treadle.tracing import trees
from treadle.tracing.integers import values as ints
from treadle.tracing.operands import lift, python_number
from treadle.tracing.source import choices, lists
from treadle.tracing.source.layouts import Literal, children_of, is_numeric, rebuilt
from treadle.tracing.trace import is_tracing
from treadle.tracing.tracer import Form, Tracer, wrap

Builder: TypeAlias = Callable[[Iterator[Any]], Any]
_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}


def is_traced(x: Any) -> bool:
    """Whether anything in `x` is known only at run time."""
    if isinstance(x, list | tuple | dict):
        return any(map(is_traced, x.values() if isinstance(x, dict) else x))
    if hasattr(type(x), "__dataclass_fields__"):
        return is_traced(children_of(x))
    return isinstance(x, Tracer | choices.Choice | lists.Rows | Text)


def _final(x: Any) -> Any:
    """A Python int, for Python to have: a constant if it is too large, or a word of either sign."""
    if not isinstance(x, Tracer) or not isinstance(x.box, ints.IntBox):
        return x
    number = ints.settled(ints.of(x))
    if number.op == "constant":
        return ints.python(number)
    if number.op == "word" or not number.unsigned:
        return x
    tag, *options = ints.either_word(number)
    return choices.choice(tag, [python_number(option) for option in options])


def postpone(x: Any, values: list[Value]) -> Builder:
    """Add the run-time parts of `x` to `values`. The builder makes `x` from their contents."""
    x = _final(x)
    if isinstance(x, Tracer):
        values.append(x.value)
        form = x.form
        return lambda arrays: as_form(next(arrays), form)
    if isinstance(x, choices.Choice):
        tag, options = choices.parts(x)
        values.append(tag)
        builders = [
            postpone(y if type(y) is int or not is_numeric(y) else lift(y), values) for y in options
        ]
        return lambda arrays: _pick(int(next(arrays)), [build(arrays) for build in builders])
    if isinstance(x, lists.Rows):
        return _postpone_rows(x, values)
    if not is_traced(x):
        fixed = x.copy() if type(x) in (list, dict) else x
        return lambda _: fixed.copy() if type(fixed) in (list, dict) else fixed
    if type(x) in (list, tuple):
        cls, parts = type(x), [(isinstance(y, lists.Rows), postpone(y, values)) for y in x]
        return lambda arrays: cls(
            y for many, build in parts for y in (build(arrays) if many else [build(arrays)])
        )
    if isinstance(x, Text):
        renders, operands = x.renders, postpone(x.operands, values)
        return lambda arrays: _joined(renders, operands(arrays))
    children = {key: postpone(y, values) for key, y in (children_of(x) or {}).items()}
    like = rebuilt(x, dict.fromkeys(children))
    return lambda arrays: rebuilt(like, {key: build(arrays) for key, build in children.items()})


def _pick(tag: int, options: Sequence[Any]) -> Any:
    return options[tag]


def as_form(array: Any, form: Form) -> Any:
    if form is Form.PYTHON:
        return array.item()
    return array[()] if form is Form.SCALAR else array


def _cut(spans: list[tuple[int, int]], pool: Any) -> list[Any]:
    return [pool[start : start + length] for start, length in spans]


def _postpone_rows(rows: lists.Rows, values: list[Value]) -> Builder:
    if rows.pool is not None:
        both = postpone(([rows.spans()], lift([rows.pool])), values)
        return lambda arrays: _cut(*both(arrays))
    builders = []

    def parts(item: Any) -> list[Value]:
        builders.append(postpone(item, found := list[Value]()))
        return found

    columns = rows.mapped(parts)
    values += [ops.size_value(rows.length), *columns]
    count = len(columns)

    def build(arrays: Iterator[Any]) -> list[Any]:
        length, given = int(next(arrays)), [next(arrays) for _ in range(count)]
        return [builders[0](column[k] for column in given) for k in range(length)]

    return build


class _Late:
    """Part of a result. As a pytree, it is rebuilt as the value that it stands for."""

    def __init__(self, x: Any) -> None:
        self.values: list[Value] = []
        self.build = postpone(x, self.values)


trees.register(
    _Late,
    lambda node: ([wrap(value) for value in node.values], node.build),
    lambda build, arrays: build(iter(arrays)),
)


def _late(x: Any) -> Any:
    if not choices.holds_numbers(x):
        return _Late(x)
    tag, options = choices.flattened(x)  # A saved file can hold these.
    arrays = [lift(option) for option in options]
    return trees.Alternatives([y.form for y in arrays], wrap(tag), *(wrap(y.value) for y in arrays))


def exported(result: Any) -> Any:
    """A function's result as a pytree of arrays, though its structure may depend on the run."""
    given, structure = trees.flatten(result, lists.is_growing)
    leaves = list(map(_final, given))
    late = [lists.is_growing(x) or isinstance(x, choices.Choice | Text) for x in leaves]
    if not any(late) and all(map(operator.is_, given, leaves)):
        return result
    return structure.unflatten(_late(x) if wanted else x for x, wanted in zip(leaves, late))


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
        return self.renders, self.operands

    def __rebuild__(self, renders: Any, operands: Any) -> Text:
        return Text(renders, operands)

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

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not is_tracing():
            raise AttributeError(name)
        return getattr(str(self), name)


def template(x: Any, details: list[Value], field: Any = Field()) -> str | None:
    """A format string that shows `x`, given the `details` that this adds; None if there is none."""
    if not is_traced(x):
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
    return Text(renders, operands) if is_traced(operands) else _joined(renders, operands)


def formatted(function: Callable[..., str], *args: Any, **kwargs: Any) -> Any:
    """The string that a function gives, which may have to wait for the run."""
    if not is_traced((args, kwargs)):
        return function(*args, **kwargs)
    return Text([_Call(function)], [(args, kwargs)])


@dataclass(frozen=True)
class _Call(Literal):
    """Calls a function on a pair of positional and keyword arguments."""

    function: Callable[..., Any]

    def __call__(self, given: tuple[Any, Any]) -> Any:
        return self.function(*given[0], **given[1])


def at_run_time(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Call a function, for its effect, each time that the run gets here."""
    build = postpone((args, kwargs), values := list[Value]())

    def target(*arrays: Any) -> list[Any]:
        _Call(function)(build(iter(arrays)))
        return []

    ops.callback(target, values)
