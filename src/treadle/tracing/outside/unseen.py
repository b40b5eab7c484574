"""Guards for code that runs as plain Python while tracing, and so reads its variables unseen.

Whatever it may have read is fixed: a change compiles again.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.tracing import foreign
from treadle.tracing.outside.namespaces import Globals, Veiled, names_by
from treadle.tracing.outside.script import Ref
from treadle.tracing.source import origins, state
from treadle.tracing.source.compiling import has_source
from treadle.tracing.tracer import form_of

if TYPE_CHECKING:
    from treadle.tracing.outside.world import World

_SEEN_CALLS = ("__init__", "__call__", "__getitem__", "__setitem__", "__contains__")
_MOST_ITEMS = 64  # Of a longer container only the identity is guarded, unless it holds handlers.
_DEEPEST = 4


def fix_hidden_reads(world: World, cls: type) -> None:
    """Guard the values of the variables that a class's methods read when Python calls them unseen:
    its special methods, and all of them if it has no source."""
    waiting = [
        member
        for base in cls.__mro__
        if origins.is_users_class(base)
        for name, member in vars(base).items()
        if type(member) is types.FunctionType
        and not isinstance(member.__globals__, Globals | Veiled)
        and name not in _SEEN_CALLS
        and (name.startswith("__") or not has_source(member.__code__, member.__globals__))
    ]
    fix_reads(world, waiting)


def fix_reads(world: World, functions: list[Any], owners: Sequence[type] = ()) -> None:
    """Guard some functions' variables, and what those or the `owners` hold under the names in their
    code. The user's functions among these are followed, as are those in tables of handlers."""
    script, waiting, done = world.script, list(functions), set()
    while waiting:
        if (function := waiting.pop()) in done:
            continue
        done.add(function)
        code, space = function.__code__, script.constant(function.__globals__)
        names = sorted(names_by(code, "LOAD_GLOBAL") & function.__globals__.keys())
        refs = [script.read("{}[{}]", name, space, script.constant(name)) for name in names]
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            refs.append(script.read("{}.cell_contents", name, script.constant(cell)))
        for holder in [*refs, *map(script.constant, owners)]:
            held = vars(holder.value) if _holds_settings(holder.value, owners) else {}
            attributes = sorted(names_by(code, "LOAD_ATTR", "LOAD_METHOD") & held.keys())
            refs += [script.attribute(holder, x) for x in attributes if _is_stored(held[x], holder)]
        for ref in (x for x in refs if x.code not in world.fixed_reads):
            world.fixed_reads.add(ref.code)
            parts = list(_parts(ref.value))
            waiting += [y for x in parts for y in _users_functions(x)]
            if len(parts) == 1 and _state_of(ref.value) == id(ref.value):
                script.guard(ref, "{0} is {1}", ref.value)
            elif len(parts) > 1 and all(isinstance(x, dict) or callable(x) for x in parts):
                script.guard(ref, "{0} == {1}", _copy_of_table(ref.value))
            else:  # The parts are kept, so that no other object gets the id of one.
                script.guard(ref, "{1}({0}) == {2}[0]", _outline, (_outline(ref.value), parts))


def _holds_settings(x: Any, owners: Sequence[type]) -> bool:
    if type(x) is types.ModuleType:
        return origins.is_users_module(x.__name__)
    if isinstance(x, type):
        return x in owners or origins.is_users_class(x)
    return state.has_fields(x) and hasattr(x, "__dict__")


def _is_stored(x: Any, holder: Ref) -> bool:
    """Whether reading it gives `x` itself, as a class's properties and methods do not."""
    return not (isinstance(holder.value, type) and hasattr(type(x), "__get__"))


def _is_open(x: Any) -> bool:
    if isinstance(x, dict | types.MappingProxyType):
        return len(x) <= _MOST_ITEMS or all(map(callable, x.values()))
    return type(x) in (list, tuple) and len(x) <= _MOST_ITEMS


def _parts(x: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """An object, and all that is in it if it is a container."""
    yield x
    if depth and _is_open(x):
        for y in x if type(x) in (list, tuple) else [*x, *x.values()]:
            yield from _parts(y, depth - 1)


def _state_of(x: Any) -> Any:
    if x is None or type(x) in (bool, int, float, complex, str):
        return repr(x)
    if _is_open(x):
        return type(x), len(x)
    if form_of(x) is None and (not foreign.is_tensor(x) or foreign.wraps_tensors(x)):
        return id(x)
    array = np.asarray(foreign.on_host(x) if foreign.is_tensor(x) else x)
    trained = getattr(x, "requires_grad", False) and id(x)  # The gradient must reach that one.
    return type(x), trained, array.dtype, array.shape, array.tobytes()


def _copy_of_table(x: Any) -> Any:
    """Comparing dicts of functions with a copy is far quicker than making their outline."""
    return {key: _copy_of_table(y) for key, y in x.items()} if isinstance(x, dict) else x


def _outline(x: Any) -> list[Any]:
    return [_state_of(part) for part in _parts(x)]


def _users_functions(x: Any, depth: int = _DEEPEST) -> list[Any]:
    """`x`, or the user's functions that a library's decorator has put behind it."""
    if type(x) is types.FunctionType and origins.is_users_function(x):
        return [x]
    if type(x) is functools.partial:
        inner = [x.func]
    else:  # Those are its `__wrapped__`, or the `registry` of `singledispatch`.
        inner = [*_parts(vars(x))] if type(x) is types.FunctionType else []
    return [z for y in inner if depth for z in _users_functions(y, depth - 1)]
