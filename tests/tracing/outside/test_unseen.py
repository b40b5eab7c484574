"""Methods that Python itself calls while tracing, and the variables that they read."""

import bisect
import collections
import copy
import cProfile
import dataclasses
import enum
import functools
import itertools
import operator
import sys
import typing

import numpy as np
import pytest
from tracing.outside.twins import X, agree, twins

import treadle as td

K = 2.0


def gain():
    return K


class Scaled:
    def __init__(self, a=1.0):
        self.a = a * K

    def times(self, a, extra=0):
        return a * K + extra

    def __neg__(self):
        return self.__class__(-self.a)

    def __len__(self):
        return int(self.times(1))

    def __str__(self):
        return "a" * int(self.times(1))

    def __call__(self, a):
        return a * K

    def __contains__(self, a):
        return a < K

    def __copy__(self):
        return self.times(1)

    def __array__(self, dtype=None, copy=None):
        return np.full(3, self.times(1))


class Sequence:
    def __getitem__(self, k):
        return [K, 1.0][k]


class Holder:
    def __init__(self, held):
        self.held = held

    def __abs__(self):
        return self.held.times(1)


class Base:
    def __abs__(self):
        return self.size()


class Derived(Base):
    def size(self):
        return K


@dataclasses.dataclass(frozen=True)
class Record:
    a: object
    made: float = dataclasses.field(default_factory=gain)

    def __post_init__(self):
        object.__setattr__(self, "a", self.a * K)

    def __abs__(self):
        return self.a * gain()


class Pair(typing.NamedTuple):
    a: object

    def __abs__(self):
        return self.a * K


class Colour(enum.Enum):
    RED = 1

    def __abs__(self):
        return K


class Counted(type):
    def __len__(cls):
        return int(K)


class Things(metaclass=Counted):
    pass


@functools.total_ordering
class Near:
    def __init__(self, v):
        self.v = v

    def distance(self):
        return abs(self.v - K)

    def __lt__(self, other):
        return self.distance() < other.distance()


class Defaults(dict):
    def __missing__(self, key):
        return gain()


RECORD, PAIR = Record(1.0), Pair(1.0)
USES = {
    "a helper method": lambda x: x * len(Scaled()),
    "text": lambda x: x * len(str(Scaled())),
    "its own class": lambda x: (-Scaled(x)).a,
    "another object's method": lambda x: x * abs(Holder(Scaled())),
    "a subclass's method": lambda x: x * abs(Derived()),
    "iterating by index": lambda x: x * sum(Sequence()),
    "unpacking": lambda x: x * max(*Sequence()),
    "operator.contains": lambda x: x * operator.contains(Scaled(), 2.5),
    "methodcaller": lambda x: operator.methodcaller("times", x)(Scaled()),
    "methodcaller's keywords": lambda x: operator.methodcaller("times", x, extra=1)(Scaled()),
    "a key": lambda x: x * bisect.bisect([1, 2], 4.5, key=Scaled()),
    "starmap": lambda x: next(itertools.starmap(Scaled, [(x,)])).a,
    "a class that is handed over": lambda x: x * len(next(itertools.starmap(Scaled, [()]))),
    "defaultdict": lambda x: x * collections.defaultdict(Scaled)[0].a,
    "copy": lambda x: x * copy.copy(Scaled()),
    "asarray": lambda x: x * np.asarray(Scaled()),
    "a default factory": lambda x: x * Record(x).made,
    "replace": lambda x: dataclasses.replace(RECORD, a=x).a,
    "replace, with no attribute read": lambda x: abs(dataclasses.replace(RECORD, a=x)),
    "a named tuple": lambda x: abs(Pair(x)),
    "a named tuple from outside": lambda x: x * abs(PAIR),
    "an enum": lambda x: x * abs(Colour.RED),
    "a metaclass": lambda x: x * len(Things),
    "sorting": lambda x: x * min(Near(2), Near(3)).v,
    "total_ordering": lambda x: x * (Near(2) > Near(3)),
    "a missing key": lambda x: x * Defaults()[0],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_change_is_seen(use, monkeypatch):
    f = td.jit(use, backend="reference")
    for value in (2.0, 3.0, 4.0):  # The third call's program was made while watching.
        monkeypatch.setitem(globals(), "K", value)
        agree(f(X), use(X))


@pytest.mark.parametrize("argument", [RECORD, PAIR])
def test_an_arguments_methods(argument, monkeypatch):
    f = td.jit(abs_of := lambda x: abs(x), backend="reference")
    f(argument)
    monkeypatch.setitem(globals(), "K", 3.0)
    assert f(argument) == abs_of(argument)


@twins(compiles=2, backend="reference")
def test_a_number_that_only_converted_code_reads_costs_one_compile(jit):
    class Layer:
        def __call__(self, x):
            return x * rate

    f, seen = jit(lambda x: Layer()(x)), []
    for k in range(5):
        rate = k + 0.5
        seen.append(f(X))
    return seen


@twins(compiles=1, backend="reference")
def test_a_large_array_that_only_converted_code_reads_stays_live(jit):
    class Layer:
        def __call__(self, x):
            return weights @ x

    weights, f = np.ones((1000, 3)), jit(lambda x: Layer()(x))
    before = f(X)
    weights += 1
    return before, f(X)


@twins(compiles=1, backend="reference")
def test_a_constructor_may_count(jit):
    class Ticket:
        made = 0

        def __init__(self):
            Ticket.made += 1
            self.number = Ticket.made

    f = jit(lambda x: x * Ticket().number)
    return f(X), f(X), f(X), Ticket.made


def test_a_profiler_keeps_its_hook(monkeypatch):
    f = td.jit(USES["a helper method"], backend="reference")
    f(X)
    monkeypatch.setitem(globals(), "K", 3.0)
    with cProfile.Profile():
        hook = sys.getprofile()
        agree(f(X), X * 3)
        assert sys.getprofile() is hook


def test_a_change_that_the_method_would_miss_is_refused():
    def f(x):
        global K
        K = 5.0
        return x * abs(Pair(1.0))

    with pytest.raises(td.UnsupportedError, match=r"changes K, which Pair.__abs__ may read"):
        td.jit(f, backend="reference")(X)
    assert K == 2.0


def test_so_is_a_write_to_its_array():
    class First:
        def __float__(self):
            return float(table[0])

    def f(x):
        table[0] = 7
        return x * float(First())

    table = np.ones(2)
    with pytest.raises(td.UnsupportedError, match="changes table"):
        td.jit(f, backend="reference")(X)
