"""What a call of plain Python is handed, and what it can see of the function's work so far."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.errors import TraceError
from treadle.lazy import lazy
from treadle.tracing.boxes import Box
from treadle.tracing.outside import (
    changes,
    proxies,
    purity,
    within,
)
from treadle.tracing.outside.changes import Change
from treadle.tracing.outside.exports import Builder, Exporter, Run
from treadle.tracing.outside.script import Ref
from treadle.tracing.outside.within import Within
from treadle.tracing.source import origins, state
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer

if TYPE_CHECKING:
    pass


def name_of(function: Any) -> str:
    if isinstance(function, proxies.Proxy):
        name, real = proxies.remote(function).ref.name, proxies.real(function)
        is_renamed = inspect.isroutine(real) and not name.endswith(getattr(real, "__name__", ""))
        return f"{name} ({purity.module_of(real)}.{real.__name__})" if is_renamed else name
    function = function.func if type(function) is functools.partial else function
    return str(getattr(function, "__qualname__", None) or type(function).__name__)


class _Probe(Exporter):
    """Finds what some values are made of, and asks for nothing."""

    renews = False

    def needs_the_callers(self, container: Any) -> None:
        pass


class Plan:
    """One call: what it is handed, and the changes to those objects that it must see."""

    def __init__(self, function: Any, args: Any, kwargs: Any, sees_all: bool = False) -> None:
        self.world, self.name = current().world, name_of(function)
        self.given = function, tuple(args), tuple(kwargs.items())
        probe = _Probe()
        probe.add(self.given)
        self.handed = self._handed(probe)
        # A function of the user's may look anywhere.
        anywhere = any(_runs_users_code(x) for x in (function, *args, *kwargs.values()))
        self.runs_users_code = anywhere
        self.has_local_code = any(_is_local_code(x) for x in (*args, *kwargs.values()))
        self.changes = [
            change
            for change in changes.pending(self.world)
            if anywhere
            or sees_all
            or self.reaches(change.owner)
            or self._within.names(change.owner.value, change.key)
            or _is_setting_of(change.owner.value, proxies.real(function))
        ]
        probe.add([change.new for change in self.changes])
        self.arrays = [x for views in probe.views.values() for x in views]
        self.containers = [x for x, _ in probe.own.values() if type(x) is not types.CellType]
        self.objects = list(filter(state.has_fields, self.containers))
        self.is_constant = not (self.arrays or probe.values or self.handed)
        self.is_untraced = all(map(self._is_known, self.arrays)) and all(
            current().can_evaluate(value) for value in probe.values
        )
        self.written = [
            box for box in self.world.written() if anywhere or self.reaches(self.world.arrays[box])
        ]
        self.is_untraced &= not self.written
        self.loans = [x for x in self.world.loans if self._within.has(x.copy.value)]

    def reaches(self, ref: Ref) -> bool:
        """Whether the callee can come to an outside object, through what it is handed."""
        return any(map(ref.is_under, self.handed)) or self._within.has(ref.value)

    def may_write(self, array: Ref) -> bool:
        return self.reaches(array) or self._within.may_write(array.value)

    def lends(self, x: Tracer) -> bool:
        """Whether an array is for the callee alone, and not for a change that it must see."""
        return x.box.owner not in self._assigned

    @lazy
    def _assigned(self) -> dict[Box, list[Tracer]]:
        (probe := _Probe()).add([change.new for change in self.changes])
        return probe.views

    @lazy
    def roots(self) -> list[Ref]:
        """What it is handed, with the user's functions."""
        function, args, named = self.given
        code = filter(_runs_users_code, (function, *args, *dict(named).values()))
        return [*self.handed, *filter(None, map(self.world.ref_of, code))]

    @lazy
    def _within(self) -> Within:
        """One of the objects that those hold may have been read by another path."""
        return self.world.within(self.roots)

    def _handed(self, probe: Exporter) -> list[Ref]:
        function = self.given[0]
        refs = [ref for ref in probe.named if not callable(ref.value) or _has_state(ref.value)]
        owner = proxies.real(purity.owner_of(proxies.real(function)))
        if owner is not None and self.world.knows(owner):
            refs += filter(None, [self.world.ref_of(self.world.shadow_of(owner))])
        return refs

    def _is_known(self, x: Tracer) -> bool:
        """Whether the script has an array: it is from outside, or follows from what is."""
        box = x.box.owner
        if box not in self.world.arrays:
            return current().can_evaluate(x.value)
        return box.value.node is None and (
            box in self.world.tensors or box.value in current().examples
        )

    def builder(self, exporter: Exporter, wanted: list[Change]) -> Builder:
        """A function that makes the changes, and then gives the function and its arguments."""
        commit, given = changes.making(exporter, wanted), exporter.add(self.given)

        def build(run: Run) -> Any:
            commit(run)
            return given(run)

        return build


def _runs_users_code(x: Any) -> bool:
    x = proxies.real(x)
    x = x.__func__ if type(x) is types.MethodType else x
    x = x.func if type(x) is functools.partial else x
    if type(x) is not types.FunctionType:
        return callable(x) and not isinstance(x, type) and origins.is_users_class(type(x))
    ref = current().world.ref_of(x)
    is_shadow = ref is not None and ref.value is not x
    return is_shadow or origins.is_users_function(x) or purity.wraps_users_function(x)


def _is_local_code(x: Any) -> bool:
    return _runs_users_code(x) and current().world.ref_of(x) is None


def _is_setting_of(owner: Any, function: Any) -> bool:
    """Whether `owner` is the variables of a module, or a class, in the package of a function."""
    name = owner.get("__name__") if type(owner) is dict else None
    name = owner.__module__ if isinstance(owner, type) else name
    name = "decimal" if type(owner).__module__ == "decimal" else name  # Its context.
    package = origins.package_of(purity.module_of(function))
    return isinstance(name, str) and origins.package_of(name) == package


def _has_state(x: Any) -> bool:
    if type(x) is types.FunctionType:  # PyTorch's schedulers wrap `step` in a closure.
        has_globals = within.library_of(x) is not None
        return (has_globals or x.__closure__ is not None) and not (
            _runs_users_code(x) or purity.is_pure(x)
        )
    return not isinstance(x, type | types.BuiltinFunctionType)


def plan(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan | None:
    """What a call would hand to Python. None if something cannot be, such as an iterator."""
    try:
        return Plan(function, args, kwargs)
    except TraceError:
        return None


def is_untraced(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the script could make this call, with no function of the traced code's to call."""
    found = plan(function, args, kwargs)
    return found is not None and found.is_untraced and not found.has_local_code


def is_stale(x: proxies.Proxy) -> bool:
    """Whether the traced code has changed an outside object, or something that it holds."""
    found = plan(len, (x,), {})
    return found is None or bool(found.changes or found.written)
