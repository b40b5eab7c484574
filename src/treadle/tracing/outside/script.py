"""The Python that runs before a program: it reads from outside, checks, and makes calls.

Tracing runs each line as it writes it, so the trace and later calls cannot read differently.
"""

from __future__ import annotations

import collections
import functools
import keyword
import marshal
import re
import types
from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle.errors import Source

# From the compiled function, its arguments' leaves and a `Log`, to those leaves and all that the
# script hands over; or to the name of something that is no longer as it was.
Gather: TypeAlias = Callable[[Any, Sequence[Any], Any], Any]
_VARIABLE = re.compile(r"\w*")


class Ref(NamedTuple):
    """The way to one outside object."""

    code: str  # An expression of the script.
    path: str  # The same in every script that reaches the object in the same way.
    name: str  # As the user would write it.
    value: Any  # In the call being traced.
    constant: bool = False  # Every call finds this very object.

    def is_under(self, other: Ref) -> bool:
        return other.path in self.path


class Raised(NamedTuple):
    error: Exception


def caught(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception as error:
        # Its traceback would keep the script's frame, and all that it has read, until a collection.
        return Raised(error.with_traceback(None))


def identical(a: Any, b: Any) -> bool:
    """Whether two immutable values are alike in every way. The zeros differ, and NaN is itself."""
    if type(a) is not type(b):
        return False
    if isinstance(a, float | complex | np.inexact):
        return repr(a) == repr(b)
    return bool(a == b) and (type(a) not in (frozenset, range, slice) or repr(a) == repr(b))


def same_bits(array: Any, bits: bytes) -> bool:
    return np.asarray(array).tobytes() == bits


class Log:
    """What one call has read and done so far.

    A script may make a call and then find that its program does not fit. The next script, or a new
    trace, then meets the world as the first did, and makes no call twice.
    """

    def __init__(self) -> None:
        self.found: dict[Any, Any] = {}
        self.has_effects = False
        self.entered: list[Any] = []  # The context managers that are open.
        self.held: list[Any] = []  # Memory that must last as long as the call.

    def read(self, key: Any, action: Callable[[], Any]) -> Any:
        if key not in self.found:
            self.found[key] = caught(action)
        return self.found[key]

    def call(self, key: Any, action: Callable[[], Any]) -> Any:
        self.has_effects = True
        return self.read(key, action)

    def close(self, error: BaseException | None = None) -> None:
        """Leave the context managers that an error has cut short."""
        while self.entered:
            self.entered.pop().__exit__(error and type(error), error, error and error.__traceback__)


LOG: ContextVar[Log] = ContextVar("log")  # That of the call which is running.


class _Read(NamedTuple):
    variable: str
    code: str
    key: Any
    method: str  # Of `Log`.
    raises: bool


class _Test(NamedTuple):
    code: str
    name: str
    describes: str | None  # The object whose class, dtype or shape this is all about.


_HELPERS = {
    "Raised": Raised, "caught": caught, "identical": identical, "same_bits": same_bits, "np": np,
    "dumps": marshal.dumps,
}  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _as_code(how: str, count: int) -> Any:
    """An expression as a function of its `{}`. Most lines are alike, and compiling each is slow."""
    names = [f"part{k}" for k in range(count)]
    return eval(f"lambda {', '.join(names)}: {how.format(*names)}").__code__


class Script:
    def __init__(self, function: Any, leaves: Sequence[Any], log: Log) -> None:
        self.log, self.has_effects = log, False
        self._lines: list[_Read | _Test] = []
        self._tests: set[str] = set()
        self._constants: dict[str, Any] = dict(_HELPERS)
        self._by_id: dict[int, Ref] = {}
        self._now = {**_HELPERS, "function": function, "leaves": leaves, "log": log}
        self._reads: dict[Any, Ref] = {}
        self._keys: dict[str, Any] = {}  # By variable.
        self._calls: collections.Counter[Any] = collections.Counter()
        self._era: Any = None  # The last call that may have changed what a read finds.
        self._first_handed = len(leaves)
        self._handed: dict[str, int] = {}

    def constant(self, value: Any, name: str = "") -> Ref:
        if id(value) not in self._by_id:
            code = f"c{len(self._by_id)}"
            self._constants[code] = self._now[code] = value
            path = repr(value) if type(value) in (str, int) else f"<{id(value)}>"
            self._by_id[id(value)] = Ref(code, path, name or type(value).__name__, value, True)
        return self._by_id[id(value)]

    def read(self, how: str, name: str, *parts: Ref) -> Ref:
        """What an expression gives, with these parts for its `{}`. It raises as that does."""
        path = f"({how.format(*(part.path for part in parts))})"
        # One path may have led to one object before a call, and to another after it.
        origins = () if self._era is None else tuple(map(self._origin, parts))
        return self._step("read", how, (self._era, path, *origins), path, name, parts)

    def _origin(self, ref: Ref) -> Any:
        """The key of the step that found an object, or what holds it."""
        return self._keys.get(_VARIABLE.match(ref.code)[0])  # type: ignore[index]

    def attribute(self, owner: Ref, name: str) -> Ref:
        if name.isidentifier() and not keyword.iskeyword(name):
            return self.read(f"{{}}.{name}", f"{owner.name}.{name}", owner)
        return self.read("getattr({}, {})", f"{owner.name}.{name}", owner, self.constant(name))

    def item(self, owner: Ref, key: Any) -> Ref:
        return self.read("{}[{}]", f"{owner.name}[{key!r}]", owner, self.constant(key))

    def part(self, owner: Ref, how: str, name: str = "") -> Ref:
        """Something that an object holds for good, such as a method's `self`."""
        if owner.constant:
            return self.constant(eval(how.format(owner.code), self._now), name or owner.name)
        return self.read(how, name or owner.name, owner)

    def call(
        self, site: Source | None, how: str, name: str, parts: Sequence[Ref], kind: str
    ) -> Ref:
        """`read`, for a call: a "query" changes nothing, an "output" nothing that can be read."""
        self._calls[site, kind] += 1
        key = (site, kind, self._calls[site, kind])
        self.has_effects |= kind != "query"
        self._era = key if kind == "effect" else self._era
        return self._step("read" if kind == "query" else "call", how, key, f"({key})", name, parts)

    def _step(
        self, method: str, how: str, key: Any, path: str, name: str, parts: Sequence[Ref]
    ) -> Ref:
        if key not in self._reads:
            variable, code = f"v{len(self._reads)}", how.format(*(part.code for part in parts))
            action = functools.partial(self._evaluate, how, parts)
            self._now[variable] = value = getattr(self.log, method)(key, action)
            self._reads[key] = ref = Ref(variable, path, name, value)
            self._keys[variable] = key
            self._lines.append(_Read(variable, code, key, method, type(value) is Raised))
            if type(value) is Raised:
                self.guard(ref, "type({0}) is Raised and type({0}.error) is {1}", type(value.error))
        if type((ref := self._reads[key]).value) is Raised:
            ref.value.error.__context__ = None  # It may have been raised before, in another trace.
            raise ref.value.error.with_traceback(None)
        return ref

    def _evaluate(self, how: str, parts: Sequence[Ref]) -> Any:
        now = self._now
        values = [now[x.code] if x.code in now else eval(x.code, now) for x in parts]
        return types.FunctionType(_as_code(how, len(parts)), now)(*values)

    def guard(self, ref: Ref, test: str, *constants: Any) -> None:
        """Use the program only if a test holds. Its `{0}` is the object, and the rest constants."""
        if not ref.constant:
            self.test(test.format(ref.code, *(self.constant(x).code for x in constants)), ref.name)

    def describe(self, ref: Ref, test: str, *constants: Any) -> None:
        """`guard`, for what the type of the graph's input for this object says too."""
        if not ref.constant:
            code = test.format(ref.code, *(self.constant(x).code for x in constants))
            self.test(code, ref.name, ref.code)

    def test(self, code: str, name: str, describes: str | None = None) -> None:
        if code not in self._tests:
            self._tests.add(code)
            self._lines.append(_Test(code, name, describes))

    def require_item(self, space: dict[str, Any], key: str, name: str) -> None:
        """A variable that hardly ever changes must hold the very object that it does now."""
        self.test(f"{self.constant(space).code}[{key!r}] is {self.constant(space[key]).code}", name)

    def fix(self, ref: Ref) -> Any:
        """An immutable value, which every call must then have."""
        is_unique = ref.value is None or type(ref.value) is bool
        self.guard(ref, "{0} is {1}" + " or identical({0}, {1})" * (not is_unique), ref.value)
        return ref.value

    def hand(self, ref: Ref) -> int:
        """The object's position among the leaves that the script gives."""
        if (argument := re.fullmatch(r"leaves\[(\d+)\]", ref.code)) is not None:
            return int(argument[1])
        return self._handed.setdefault(ref.code, self._first_handed + len(self._handed))

    def handed_now(self) -> list[Any]:
        """What the script gives for the call that is being traced."""
        return [*self._now["leaves"], *(eval(code, self._now) for code in self._handed)]

    def finished(self) -> Lines:
        return Lines(self._lines, list(self._handed), self._constants, self.has_effects)


class Lines(NamedTuple):
    """A script without the objects of the call that was traced."""

    lines: list[_Read | _Test]
    handed: list[str]
    constants: dict[str, Any]
    has_effects: bool

    def compiled(self, described: Container[str | None] = ()) -> Gather | None:
        """As a function, which takes the `described` on trust. None if it has nothing to do."""
        if not self.lines and not self.handed:
            return None
        scope, lines = dict(self.constants), []
        for line in self.lines:
            if isinstance(line, _Test):
                if line.describes not in described:
                    lines.append(f"if not ({line.code}): return {line.name!r}")
            elif self.has_effects:
                scope[key := f"{line.variable}_key"] = line.key
                lines.append(f"{line.variable} = log.{line.method}({key}, lambda: {line.code})")
                if not line.raises:
                    lines.append(f"if type({line.variable}) is Raised: return 'an error'")
            else:
                code = f"caught(lambda: {line.code})" if line.raises else line.code
                lines.append(f"{line.variable} = {code}")
        handed = "".join(f"{code}, " for code in self.handed)
        lines.append(f"return (*leaves, {handed})" if handed else "return leaves")
        body = "".join(f"        {line}\n" for line in lines)
        ending = "    except Exception:\n        return 'something that it reads'"
        exec(f"def gather(function, leaves, log):\n    try:\n{body}{ending}", scope)
        gather: Gather = scope.pop("gather")
        return gather
