"""What the stand-ins for other libraries' objects share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from treadle.errors import TraceError, UnsupportedError, located
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import size_of
from treadle.tracing.outside import plans, proxies, purity, python_calls, rechecks
from treadle.tracing.source.sequences import Indexed
from treadle.tracing.trace import current
from treadle.tracing.tracer import UnknownValue, python_int


class NotCompiled(UnknownValue, UnsupportedError):
    """As an `UnknownValue`, it lets a loop be unrolled, which may make the object's parts known."""


def _itself(x: Any) -> Any:
    return x


def is_untraced(*values: Any) -> bool:
    """Whether Python has all of these before the native code runs."""
    return plans.is_untraced(_itself, values, {})


def require_unchanged(x: Any, or_parts: bool = True) -> None:
    """The script cannot read an object that the native code has handed to Python before."""
    if not isinstance(x, proxies.Proxy):
        return
    world, ref = current().world, proxies.remote(x).ref
    python_calls.before_reading(world, ref)
    handed = world.late.handed if world.late.effect else []
    is_near = any(ref.is_under(other) or (or_parts and other.is_under(ref)) for other in handed)
    if is_near or rechecks.may_have_changed(world, ref):
        advice = "Keep its values in an array, and make the object at the end."
        problem = f"{ref.name} is read after it may have been changed by {world.late.effect}"
        raise TraceError(located(f"{problem}\n{advice}"))


def item(x: Any, key: Any) -> Any:
    """`x[key]`, for a key that is a constant."""
    return read(x, "{}[{}]", key)


def read(x: Any, how: str, *constants: Any) -> Any:
    """An expression whose first `{}` is an object. One from outside is read in every call."""
    if not isinstance(x, proxies.Proxy):
        return eval(how.format("x", *map(repr, constants)), {"x": x, "np": np})
    world, ref = current().world, proxies.remote(x).ref
    require_unchanged(x, or_parts=not constants)
    name = how.format(ref.name, *map(repr, constants))
    return world.value(world.script.read(how, name, ref, *map(world.script.constant, constants)))


def fixed(x: Any, how: str) -> Any:
    """The same, for an immutable value that Python needs. A change compiles again."""
    if not isinstance(x, proxies.Proxy):
        return read(x, how)
    script, ref = current().world.script, proxies.remote(x).ref
    return script.fix(script.read(how, how.format(ref.name), ref))


def rows_of(length: Any, item: Callable[[Any], Any]) -> Indexed:
    """An iterator that a loop can be compiled over."""
    return Indexed(size_of(length), lambda k: item(python_int(k)))


def left_to_numpy(function: Any, args: Any, options: dict[str, Any], what: str) -> Any:
    """A function that has no traced version for such an object."""
    writes = purity.is_given_an_output(function, args, options) or function in purity.WRITERS
    if writes or not is_untraced(args, options):
        advice = "Work on its plain arrays, or call it through td.callback."
        problem = f"numpy.{function.__name__} cannot be compiled for {what}"
        raise NotCompiled(located(f"{problem}. {advice}"))
    return python_calls.call(function, args, options, query=True)


class Model:
    """A subclass is made from its `__reaches__()`, and its `__finished__` makes the real object.

    What it does not define is left to the real object, if Python can make that in time.
    """

    __array_ufunc__: Any = None
    what = "an object"

    def __reaches__(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        raise NotImplementedError

    def __stands_for__(self) -> Any:
        """A real object of the same type, for `isinstance` and its kin."""
        raise NotImplementedError

    def __rebuild__(self, *parts: Any) -> Any:
        cls: Any = type(self)
        return cls(*parts)

    def refuse(self, action: str) -> NoReturn:
        problem = f"{action} cannot be compiled for {self.what} that holds traced values"
        advice = "Work on its arrays, or call it through td.callback."
        raise NotCompiled(located(f"{problem}. {advice}"))

    def real(self, action: str) -> Any:
        if not is_untraced(self):
            self.refuse(action)
        return python_calls.call(_itself, (self,), {}, query=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__stands_for__(), name):
            raise AttributeError(f"{self.what} has no attribute {name!r}")
        return getattr(self.real(f"`{name}`"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.refuse(f"assigning to `{name}`")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse("a conversion to a NumPy array")

    def __repr__(self) -> str:
        self.refuse("making text")


def leave_operators(cls: type[Model], names: str) -> None:
    """Have a model leave these special methods to the real object."""
    for name in (f"__{name}__" for name in names.split()):

        def method(self: Model, *args: Any, name: str = name) -> Any:
            return getattr(self.real(f"`{name}`"), name)(*args)

        setattr(cls, name, method)


def register_sequence(cls: type[Model]) -> None:
    """Let `len` and `for` keep a model's `__count__()` symbolic."""

    def items(x: Any) -> Indexed:
        return rows_of(x.__count__(), x.__getitem__)

    FUNCTIONS[cls, "__len__"] = lambda x: x.__count__()
    FUNCTIONS.setdefault((cls, "__iter__"), items)
    setattr(cls, "__len__", lambda x: int(x.__count__()))  # noqa: B010
    setattr(cls, "__iter__", FUNCTIONS[cls, "__iter__"])  # noqa: B010
