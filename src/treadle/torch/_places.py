"""The places outside its arguments that a module reads: attributes, items, globals and cells.

A walk from the module follows only the names that its code mentions. The result is compiled to one
function, which fetches the tensors for a call and checks that all else is as it was exported.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import inspect
import operator
import re
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.torch._holders import Opener, opener_of
from treadle.tracing.outside.namespaces import names_by
from treadle.tracing.source.origins import (
    is_users_class,
    is_users_function,
    is_users_module,
    package_of,
)

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
_SEQUENCES = (list, tuple, collections.deque)
_OPAQUE = (torch.Tensor, np.ndarray, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
# What is read by code that the walk leaves out: `nn.Module`'s own, and the standard library's.
_ALWAYS = {"forward", "training", "_parameters", "_buffers", "_modules", *_HOOKS}
_ALWAYS |= {"data", "func", "maps"}
# A recurrent layer rebuilds these from its parameters.
DERIVED = {"_flat_weights", "_flat_weight_refs"}
_NEVER = vars(torch.nn.Module()).keys() - _ALWAYS | DERIVED
_REFLECTIVE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_NOT_CALLED = {"__init__", "__new__", "__init_subclass__", "__setstate__", "__repr__", "__dir__"}
_PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


@dataclass(eq=False)
class Place:
    """`parent[key]`, or the attribute `key`. Without a parent, it is the value itself."""

    parent: Place | None
    key: Any
    value: Any
    name: str
    is_attribute: bool = False
    is_namespace: bool = False  # A table of attributes or globals, of which only some are read.
    opener: Opener | None = None  # If set, it is the tuple that this gives for the parent.
    same_as: Place | None = None  # Where the walk met this object first.

    @property
    def path(self) -> tuple[Any, ...]:
        return (self.name,) if self.parent is None else (*self.parent.path, self.key)


def is_plain(x: Any) -> bool:
    return isinstance(x, (*_PLAIN, torch.dtype, torch.device, torch.Size))


def is_dense(x: Any) -> bool:
    return (
        isinstance(x, torch.Tensor)
        and x.layout == torch.strided
        and not (x.is_nested or torch.nn.parameter.is_lazy(x))
    )


def same(a: Any, b: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and holds for a NaN."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()
    return repr(a) == repr(b)


@functools.lru_cache(maxsize=4096)
def _names_read(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that code may read. A string may be a name, for `getattr`."""
    stores = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")
    steps = [x for x in dis.get_instructions(code) if x.opname not in stores]
    inner = (_names_read(x) for x in code.co_consts if isinstance(x, types.CodeType))
    texts = [x.argval for x in steps if isinstance(x.argval, str)]
    fields = (re.findall(r"\.(\w+)", x) for x in texts if "{" in x)  # As in `"{0.rate}".format(x)`.
    return frozenset(texts).union(*inner, *fields)


def _is_standard(cls: type) -> bool:
    package = package_of(cls.__module__) if isinstance(cls.__module__, str) else "builtins"
    return package in sys.stdlib_module_names


def _is_foreign(cls: type) -> bool:
    """Whether a class is an installed library's, whose helpers may read any attribute."""
    return not (_is_standard(cls) or is_users_class(cls) or package_of(cls.__module__) == "torch")


class Places:
    """All that can be reached from `root`, parents before their children."""

    def __init__(self, root: Any, name: str) -> None:
        self.found: list[Place] = []
        self.names = set(_ALWAYS)
        self.packages: set[str] = set()  # The installed ones that define parts of the module.
        self._first: dict[int, Place] = {}
        self._followed: set[tuple[Place, Any]] = set()
        self._waiting: dict[str, list[Place]] = {}  # Attributes that no code has named so far.
        self._reflects = False
        self._queue: collections.deque[Place] = collections.deque()
        if inspect.isfunction(root):
            self._adopt(root.__module__)
        self._add(None, None, root, name)
        for hooks in GLOBAL_HOOKS:
            self._add(None, None, hooks, "the hooks of all modules")
        self._walk()

    def notice(self, code: types.CodeType, scope: dict[str, Any], is_users: bool) -> None:
        """Take in what this code reads, since it runs as part of the module."""
        self._read_by(code, scope, is_users)
        self._walk()

    def _walk(self) -> None:
        while self._queue:
            self._enter(self._queue.popleft())

    def _add(self, parent: Place | None, key: Any, value: Any, name: str, **kinds: Any) -> Place:
        place = Place(parent, key, value, name, **kinds)
        self.found.append(place)
        if isinstance(value, tuple):  # Equal tuples may or may not be one object.
            self._queue.append(place)
        elif not is_plain(value):
            if self._first.setdefault(id(value), place) is not place:
                place.same_as = self._first[id(value)]
            elif not place.is_namespace:
                self._queue.append(place)
        return place

    def _attribute(self, parent: Place, key: str, **kinds: Any) -> Place:
        value = getattr(parent.value, key)
        return self._add(parent, key, value, parent.name, is_attribute=True, **kinds)

    def _follow(self, table: Place, key: str) -> None:
        if key in table.value and (table, key) not in self._followed:
            self._followed.add((table, key))
            is_own = key in ("_parameters", "_buffers", "_modules")
            name = table.name if is_own else f"{table.name}.{key}".removeprefix(".")
            self._add(table, key, table.value[key], name)

    def _enter(self, place: Place) -> None:
        x = place.value
        if isinstance(x, dict):
            for key, item in x.items():
                self._add(place, key, item, f"{place.name}.{key}")
        elif isinstance(x, _SEQUENCES) and not _is_table(x):
            for k, item in enumerate(x):
                self._add(place, k, item, f"{place.name}[{k}]")
        if isinstance(x, types.FunctionType):
            self._enter_function(place)
        elif type(x) in _PARTS:
            for part in _PARTS[type(x)]:
                self._attribute(place, part)
        elif isinstance(x, types.ModuleType):
            if "__file__" in vars(x) and is_users_module(x.__name__):
                self._enter_namespace(self._scope(vars(x)))
        elif isinstance(x, type):
            if not _is_standard(x) and x is not torch.nn.Module:
                self._enter_namespace(self._attribute(place, "__dict__", is_namespace=True))
                for base in x.__bases__:
                    self._enter_class(base)
        elif not isinstance(x, _OPAQUE):
            self._enter_object(place)

    def _enter_class(self, cls: type) -> None:
        if id(cls) not in self._first:
            self._add(None, None, cls, cls.__name__)

    def _adopt(self, module: str) -> None:
        if package_of(module) not in ("torch", *sys.stdlib_module_names):
            self.packages.add(package_of(module))

    def _enter_object(self, place: Place) -> None:
        x, cls = place.value, type(place.value)
        if isinstance(x, torch.nn.Module):
            for base in cls.__mro__:
                self._adopt(base.__module__)
        self._enter_class(cls)
        if cls is operator.attrgetter:
            self._name(".".join(x.__reduce__()[1]).split("."))
        if (opener := opener_of(x)) is not None:
            self._add(place, None, opener(x), place.name, opener=opener)
        has_attributes = cls.__dictoffset__ or isinstance(x, threading.local)
        if has_attributes and not (isinstance(x, dict | set) and _is_standard(cls)):
            table = self._attribute(place, "__dict__", is_namespace=True)
            self._enter_namespace(table.same_as or table, everything=_is_foreign(cls))
        for slot in slots_of(x):
            self._add(place, slot, getattr(x, slot), f"{place.name}.{slot}", is_attribute=True)

    def _enter_namespace(self, table: Place, everything: bool = False) -> None:
        is_class = isinstance(table.value, types.MappingProxyType)
        for key, x in list(table.value.items()):
            if not isinstance(key, str) or key in _NEVER:
                continue
            if key.startswith("__") and key.endswith("__"):  # Python's syntax calls these.
                is_called = is_class and inspect.isfunction(x) and key not in _NOT_CALLED
                if is_called or (key in self.names and isinstance(x, float | int)):
                    self._follow(table, key)
            elif everything or key in self.names or (self._reflects and _is_instances(table)):
                self._follow(table, key)
            else:
                self._waiting.setdefault(key, []).append(table)

    def _enter_function(self, place: Place) -> None:
        function, is_users = place.value, is_users_function(place.value)
        is_model = is_users or package_of(function.__module__) in self.packages
        self._read_by(function.__code__, function.__globals__, is_users)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                inside = cell.cell_contents
            except ValueError:  # It has no value yet.
                continue
            if id(cell) not in self._first and (is_model or callable(inside)):
                self._first[id(cell)] = held = Place(None, None, cell, name)
                self.found.append(held)
                self._attribute(held, "cell_contents")
        for part in ("__defaults__", "__kwdefaults__") if is_users else ():
            if getattr(function, part):
                self._attribute(place, part)
        if is_users:
            self._attribute(place, "__code__")
            self._enter_namespace(self._attribute(place, "__dict__", is_namespace=True))

    def _scope(self, scope: dict[str, Any]) -> Place:
        return self._first.get(id(scope)) or self._add(None, None, scope, "", is_namespace=True)

    def _read_by(self, code: types.CodeType, scope: dict[str, Any], is_users: bool) -> None:
        strings = (x for x in code.co_consts if isinstance(x, str))
        names = _names_read(code) if is_users else {*code.co_names, *strings}
        if is_users or package_of(scope.get("__name__")) in self.packages:
            table = self._scope(scope)
            for name in sorted(names & scope.keys()):
                if is_users or is_plain(scope[name]) or is_dense(scope[name]):
                    self._follow(table, name)
        for name in sorted(names_by(code, "IMPORT_NAME") if is_users else ()):
            if name in sys.modules and id(sys.modules[name]) not in self._first:
                self._add(None, None, sys.modules[name], name)
        self._name(names)
        if is_users and not self._reflects and not _REFLECTIVE.isdisjoint(names):
            self._reflects = True
            for name, tables in self._waiting.items():
                for table in filter(_is_instances, tables):
                    self._follow(table, name)

    def _name(self, names: Collection[str]) -> None:
        self.names.update(names)
        for name in sorted(self._waiting.keys() & names):
            for table in self._waiting.pop(name):
                self._follow(table, name)

    def reader(
        self, wanted: Sequence[Place], loose: Iterable[Place], probes: Iterable[Callable[[], Any]]
    ) -> Callable[[], Any]:
        """A function that gives the values now at the `wanted` places, or the name of a stale one.

        Nothing is asked of the `loose` places. Each probe must give what it gives now.
        """
        scope: dict[str, Any] = {"same": same, "names": self.names}
        variables = {place: f"v{k}" for k, place in enumerate(self.found)}
        passed, free, lines = set(wanted), set(loose), []

        def constant(x: Any) -> str:
            scope[name := f"c{len(scope)}"] = x
            return name

        for place, v in variables.items():
            if place.parent is None:
                scope[v] = place.value
            elif place.opener is not None:
                lines.append(f"{v} = {constant(place.opener)}({variables[place.parent]})")
            elif place.is_attribute:
                lines.append(f"{v} = {variables[place.parent]}.{place.key}")
            else:
                lines.append(f"{v} = {variables[place.parent]}[{constant(place.key)}]")
            if (place.same_as or place) in free:
                continue
            if place.same_as is not None:
                tests = [f"{v} is {variables[place.same_as]}"]
            elif is_dense(x := place.value) and place in passed:
                layout = constant((type(x), x.dtype, x.shape, x.stride()))
                tests = [f"(type({v}), {v}.dtype, {v}.shape, {v}.stride()) == {layout}"]
                if x.is_complex() or not x.is_contiguous():  # It may be a lazy view of a conjugate.
                    tests.append(f"({v}.is_conj(), {v}.is_neg()) == {x.is_conj(), x.is_neg()}")
            else:
                tests = list(self._tests(place, v, constant))
            if tests:
                lines.append(f"if not ({' and '.join(tests)}): return {place.name!r}")
        for probe in probes:
            lines.append(f"if {constant(probe)}() != {constant(probe())}: return 'a setting'")
        lines.append(f"return [{', '.join(variables[place] for place in wanted)}]")
        body = "\n  ".join(lines)
        missing = "except (AttributeError, LookupError, ValueError, RuntimeError)"
        exec(f"def read():\n try:\n  {body}\n {missing}: return 'a part'", scope)
        read: Callable[[], Any] = scope["read"]
        return read

    def _tests(self, place: Place, v: str, constant: Callable[[Any], str]) -> Iterator[str]:
        """What must hold of the value `v`, apart from what its own places say."""
        x = place.value
        if place.is_namespace:
            if place.parent is not None:  # A new attribute may hide a method, or answer `hasattr`.
                present = constant(x.keys() & self.names)
                yield f"(len({v}) == {len(x)} or names.intersection({v}) == {present})"
        elif is_plain(x):
            yield f"({v} is {constant(x)} or same({v}, {constant(x)}))"
        elif isinstance(x, np.ndarray):
            yield f"same({v}, {constant(x.copy())})"
        elif not _is_told_by_parts(x):
            yield f"{v} is {constant(x)}"
        else:
            yield f"type({v}) is {constant(type(x))}"
            if isinstance(x, (dict, set, *_SEQUENCES)) and not len(x):
                yield f"not {v}"
            elif isinstance(x, dict | set) or _is_table(x):
                yield f"[*{v}] == {constant([*x])}"
            elif isinstance(x, _SEQUENCES):
                yield f"len({v}) == {len(x)}"


def slots_of(x: Any) -> list[str]:
    """The filled slots of an object of the user's."""
    tables = [
        vars(cls) for cls in type(x).__mro__ if "__slots__" in vars(cls) and is_users_class(cls)
    ]
    members = [k for t in tables for k, d in t.items() if isinstance(d, types.MemberDescriptorType)]
    return [name for name in members if hasattr(x, name)]


def _is_instances(table: Place) -> bool:
    return table.parent is not None and isinstance(table.value, dict)


def _is_table(x: Any) -> bool:
    """Whether this is a long run of numbers or strings, which is compared whole."""
    return isinstance(x, _SEQUENCES) and len(x) > 32 and all(map(is_plain, x))


def _is_told_by_parts(x: Any) -> bool:
    """Whether another object of its type with the same parts would do as well."""
    if isinstance(x, enum.Enum | type | torch.Tensor | torch.jit.ScriptModule):
        return False
    whole = (dict, set, *_SEQUENCES, *_PARTS, types.SimpleNamespace, torch.nn.Module)
    return isinstance(x, whole) or (not _is_standard(type(x)) and is_users_class(type(x)))
