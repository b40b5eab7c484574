"""What the stand-ins for other libraries' objects share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from treadle.errors import UnsupportedError, located
from treadle.tracing.outside import proxies, python_calls
from treadle.tracing.trace import current
from treadle.tracing.tracer import UnknownValue


class NotCompiled(UnknownValue, UnsupportedError):
    """As an `UnknownValue`, it lets a loop be unrolled, which may make the object's parts known."""


def _itself(x: Any) -> Any:
    return x


def is_untraced(*values: Any) -> bool:
    """Whether Python has all of these before the native code runs."""
    return python_calls.is_untraced(_itself, values, {})


def read(x: Any, how: str) -> Any:
    """An expression of an object, which is its `{}`. One from outside is read in every call."""
    if not isinstance(x, proxies.Proxy):
        return eval(how.format("x"), {"x": x, "np": np})
    world, ref = current().world, proxies.remote(x).ref
    return world.value(world.script.read(how, how.format(ref.name), ref))


def fixed(x: Any, how: str) -> Any:
    """The same, for an immutable value that Python needs. A change compiles again."""
    if not isinstance(x, proxies.Proxy):
        return read(x, how)
    script, ref = current().world.script, proxies.remote(x).ref
    return script.fix(script.read(how, how.format(ref.name), ref))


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
