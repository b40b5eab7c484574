"""What an argument or a result keeps as it crosses into or out of a compiled function."""

import collections
import dataclasses
import math
import statistics
import types

import numpy as np
import pytest
from tracing.outside.twins import X, twins

import treadle as td


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_arrays_are_told_apart_as_in_python(library):
    make = pytest.importorskip(library).ones
    held, other = make(2), make(2)
    table = {id(held): "held"}

    def function(a, b):
        return a is b, a is held, table.get(id(b), "other")

    compiled = td.jit(function, backend="reference")
    for args in [(other, make(2)), (other, other), (held, other), (held, held), (other, held)]:
        assert compiled(*args) == function(*args)


def test_comparing_the_ids_of_new_arrays_does_not_compile_for_each():
    compiled = td.jit(lambda a, b: a * (2 if id(a) == id(b) else 3), backend="reference")
    arrays = [np.ones(2) for _ in range(6)]
    assert [compiled(a, arrays[3])[0] for a in arrays] == [3, 3, 3, 2, 3, 3]
    assert compiled.compile_count <= 3


@twins(backend="reference")
def test_keys_that_are_equal_but_not_alike(jit):
    function = jit(lambda table: [(type(key).__name__, math.copysign(1, key)) for key in table])
    return [function({key: 1.0}) for key in (0, 0.0, -0.0, False)]


@twins(backend="reference")
def test_constants_that_are_equal_but_not_alike(jit):
    function = jit(lambda x, span, choices: (x * span.stop, list(choices)))
    spans = range(0, 3, 2), range(0, 4, 2), slice(1), slice(1.0)
    return [function(np.arange(2), s, frozenset(c)) for s in spans for c in ([0, 8], [8, 0], [0.0])]


@twins(backend="reference")
def test_an_object_that_is_a_key_stays_live(jit):
    class Term:
        weight = 2.0

    terms = {(term := Term()): 3.0}
    term.weight = 4.0
    function = jit(lambda terms: sum(key.weight * x for key, x in terms.items()))
    before = function(terms)
    term.weight = 5.0
    return before, function(terms)


@twins(backend="reference")
def test_a_dataclass_keeps_its_identity_and_all_its_attributes(jit):
    @dataclasses.dataclass(eq=False)
    class State:
        x: float
        count: int = dataclasses.field(default=0, init=False)

    class Slotted(State):
        __slots__ = ("extra",)

    first, second, third = State(1.0), State(2.0), Slotted(3.0)
    second.extra, third.extra, known = 4.0, 5.0, [first]
    extra, is_known = jit(lambda s: getattr(s, "extra", s.x)), jit(lambda s: s in known)
    return [(extra(state), is_known(state)) for state in (first, second, third)]


def defines_a_class(x):
    class Local:
        def get(self):
            return x

    return Local()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: collections.UserDict(a=x),
        lambda x: collections.ChainMap({"a": x}),
        lambda x: types.MappingProxyType({"a": x}),
        lambda x: {"a": x}.values(),
        lambda x: ValueError("at", x[0]),
        defines_a_class,
    ],
)
def test_no_tracer_leaves_inside_an_opaque_object(function):
    with pytest.raises(td.TraceError, match="holds traced values"):
        td.jit(function)(X)


def test_each_call_has_an_object_of_its_own():
    function = td.jit(lambda x: (np.poly1d([1.0, 2.0]), collections.UserList([1])))
    polynomial, items = function(X)
    polynomial.coeffs[:], items[0] = 9, 9
    polynomial, items = function(X)
    assert polynomial.coeffs.tolist() == [1, 2] and items == [1]


def test_draws_of_the_statistics_module_are_new_in_each_call():
    function = td.jit(lambda x: x * statistics.NormalDist().samples(1)[0])
    assert function(1.0) != function(1.0)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x.view(">u2"), "u1"),
        (lambda x: x.astype(">u2"), "u1"),
        (lambda x: x.view("u1"), ">u2"),
        (lambda x: x.view("=u2"), ">u2"),
    ],
)
def test_the_other_byte_order_is_not_ignored(function, dtype):
    with pytest.raises(td.UnsupportedError, match=r">u2|byte order"):
        td.jit(function)(np.arange(4, dtype=dtype))
