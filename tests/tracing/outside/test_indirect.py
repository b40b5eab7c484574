"""Outside values that a function comes to by a roundabout way, and that then change."""

import builtins
import dataclasses
import decimal
import enum
import functools
import inspect
import operator
import sys
import types
import typing
import weakref

import numpy as np
import pytest
import scipy.sparse
from tracing.outside.twins import X, agree, twins

import treadle as td

TOTAL = 0.0


class Gain:
    def __init__(self, *_):
        self.k, self.w = 2.0, np.ones(3)


def gains():
    """A new class that has a `Gain`'s attributes itself."""

    class Base:
        k, w = 2.0, np.ones(3)

    return Base


def applied(x, gain):
    return x * gain.k * gain.w


def in_a_frozenset():
    members = frozenset([gain := Gain()])
    return gain, lambda x: sum(applied(x, each) for each in members)


def in_a_tuple_subclass():
    class Row(tuple):
        pass

    row = Row([gain := Gain()])
    return gain, lambda x: applied(x, row[0])


def as_an_enums_value():
    class Kind(enum.Enum):
        A = Gain()

    return Kind.A.value, lambda x: applied(x, Kind.A.value)


def on_an_enums_member():
    class Kind(Gain, enum.Enum):
        A = 1

    return Kind.A, lambda x: sum(applied(x, each) for each in Kind) + Kind["A"].k


def on_a_string():
    class Name(Gain, str):
        pass

    name = Name("a")
    return name, lambda x: applied(x, name)


def on_a_partial():
    function = functools.partial(abs)
    vars(function).update(vars(Gain()))
    return function, lambda x: applied(x, function)


def in_a_functions_dict():
    def function():
        pass

    vars(function).update(vars(Gain()))
    return function, lambda x: x * function.__dict__["k"] * vars(function)["w"]


def in_a_classs_dict():
    cls = gains()
    return cls, lambda x: x * cls.__dict__["k"] * vars(cls)["w"]


def in_a_modules_dict():
    module = types.ModuleType("settings")
    vars(module).update(vars(Gain()))
    return module, lambda x: x * module.__dict__["k"] * vars(module)["w"]


def through_bases():
    base = gains()

    class Derived(base):
        pass

    return base, lambda x: applied(x, Derived.__mro__[1])


def through_super():
    base = gains()

    class Derived(base):
        def __call__(self, x):
            return applied(x, super())

    return base, Derived()


def through_a_subclass_made_inside():
    base = gains()

    def function(x):
        class Derived(base):
            pass

        return applied(x, Derived) + applied(x, Derived())

    return base, function


def on_a_metaclass():
    class Meta(type):
        k, w = 2.0, np.ones(3)

    class Made(metaclass=Meta):
        pass

    return Meta, lambda x: applied(x, type(Made))


def as_a_dataclasss_default():
    @dataclasses.dataclass
    class Config:
        gain: Gain = Gain()  # noqa: RUF009

    return Config.gain, lambda x: applied(x, Config().gain)


def from_an_inherited_factory():
    gain = Gain()

    @dataclasses.dataclass
    class Config:
        held: Gain = dataclasses.field(default_factory=lambda: gain)

    class Derived(Config):
        def __init__(self):
            super().__init__()

    return gain, lambda x: applied(x, Config().held) + applied(x, Derived().held)


def as_a_named_tuples_default():
    class Config(typing.NamedTuple):
        gain: Gain = Gain()

    return Config().gain, lambda x: applied(x, Config().gain)


def in_a_partial_method():
    gain = Gain()

    class Layer:
        def apply(self, gain, x):
            return applied(x, gain)

        bound = functools.partialmethod(apply, gain)

    return gain, lambda x: Layer().bound(x)


def in_callables_written_in_c():
    gain = Gain()
    dot, scale = operator.methodcaller("dot", gain.w), np.frompyfunc(lambda v: v * gain.k, 1, 1)
    return gain, lambda x: dot(x) * scale(2.0)


def among_the_members():
    gain = Gain()
    return gain, lambda x: applied(x, types.SimpleNamespace(**dict(inspect.getmembers(gain)[-2:])))


WAYS = [
    in_a_frozenset, in_a_tuple_subclass, as_an_enums_value, on_an_enums_member, on_a_string,
    on_a_partial, in_a_functions_dict, in_a_classs_dict, in_a_modules_dict, through_bases,
    through_super, through_a_subclass_made_inside, on_a_metaclass, as_a_dataclasss_default,
    from_an_inherited_factory, as_a_named_tuples_default, in_a_partial_method,
    in_callables_written_in_c, among_the_members,
]  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
def test_a_changed_number_and_array_are_seen(way):
    gain, function = way()
    compiled = td.jit(function, backend="reference")
    agree(compiled(X), first := function(X))
    gain.k = 5.0
    agree(compiled(X), second := function(X))
    gain.w[:] = 3.0
    agree(compiled(X), third := function(X))
    assert not np.any(first == second) and not np.any(second == third)


@twins(backend="reference")
def test_members_of_a_class_are_replaced(jit):
    class Base:
        __scale__ = 1.0

        def step(self, x):
            return x + 1

        @staticmethod
        def static(x):
            return x + 2

        @classmethod
        def shared(cls, x):
            return x + 3

        @property
        def size(self):
            return 4

    class Middle(Base):
        pass

    class Derived(Middle):
        def step(self, x):
            return super().step(x) * 2

    outside = Derived()

    @jit
    def function(x):
        made = Derived()
        found = [outside.step(x), made.static(x), made.shared(x), made.size, made.__scale__]
        return found, Base.__scale__, bool(outside)

    seen = [function(X)]
    for cls, name, member in [
        (Base, "step", lambda self, x: x - 5),
        (Middle, "step", lambda self, x: x - 6),
        (Base, "static", staticmethod(lambda x: x * 7)),
        (Base, "shared", classmethod(lambda cls, x: x * 8)),
        (Base, "size", property(lambda self: 9)),
        (Base, "__scale__", 10.0),
        (Base, "__bool__", lambda self: False),
    ]:
        setattr(cls, name, member)
        seen.append(function(X))
    return seen


@twins(backend="reference")
def test_a_type_is_registered_for_dispatch(jit):
    @functools.singledispatch
    def weight(x):
        return 1.0

    function = jit(lambda x: x * weight(x))
    before = function(X)
    weight.register(np.ndarray, lambda x: 2.0)
    return before, function(X)


@twins(backend="reference")
def test_a_slice_holds_an_array(jit):
    tail = slice(start := np.array(1), None)
    function = jit(lambda x: x[tail].sum())
    before = function(X)
    start[...] = 2
    return before, function(X)


def test_a_name_that_was_added_to_the_builtins(monkeypatch):
    function = td.jit(lambda x: x * ADDED, backend="reference")  # noqa: F821
    for value in (2.0, 3.0):
        monkeypatch.setattr(builtins, "ADDED", value, raising=False)
        agree(function(X), X * value)


@twins(backend="reference")
def test_globals_are_the_variables_themselves(jit):
    vars(sys.modules[__name__])["TOTAL"] = 0.0

    @jit
    def function(x):
        globals()["TOTAL"] = TOTAL + x[0]
        return TOTAL, "Gain" in globals(), globals().get("absent"), eval("Gain", globals()).__name__

    return function(X), function(X), TOTAL


@twins(backend="reference", compiles=1)
def test_a_factory_is_called_in_every_call(jit):
    numbers = iter(range(9))

    @dataclasses.dataclass
    class Ticket:
        number: int = dataclasses.field(default_factory=numbers.__next__)

    function = jit(lambda x: x * Ticket().number)
    return [function(X) for _ in range(3)]


@twins(backend="reference")
def test_a_list_among_the_arguments_keeps_its_identity(jit):
    nothing = []

    @jit
    def function(x, a, b=nothing):
        return x, a is b, b is nothing

    return function(X, nothing), function(X, []), function(X, [], [])


LONGER = [np.ones(2), np.ones(2), np.ones(5), np.ones(7)]  # The third needs another program.


@twins(backend="reference")
def test_a_change_that_a_query_must_see_is_made_once(jit):
    shown = types.MappingProxyType(counts := {"calls": 0})

    @jit
    def function(x):
        counts["calls"] += 1
        return x * shown["calls"]

    return list(map(function, LONGER)), counts


@twins(backend="reference")
def test_an_operator_in_place_on_a_librarys_object_is_made_once(jit):
    holder = types.SimpleNamespace(matrix=scipy.sparse.csr_array(np.eye(2)))

    @jit
    def function(x):
        holder.matrix *= 2
        return x * holder.matrix.diagonal()[0]

    return list(map(function, LONGER)), holder.matrix.toarray()


@twins(backend="reference")
def test_an_iterator_runs_code_that_shares_the_functions_variables(jit):
    vars(sys.modules[__name__])["TOTAL"] = 0.0
    gain, buffer = Gain(), np.zeros(3)

    def batches():
        while True:
            buffer[:] += 1
            yield TOTAL

    totals, gains = batches(), map(lambda _: gain.k, range(9))  # noqa: C417

    @jit
    def function(x):
        global TOTAL
        before = buffer * x
        TOTAL += 1
        gain.k += 1
        return before, next(gains), next(totals), buffer * x

    return function(X), function(X)


@twins(backend="reference")
def test_a_getter_holds_an_array_that_is_written(jit):
    pick = operator.itemgetter(rows := np.array([0, 1]))

    @jit
    def function(x):
        rows[0] += 1
        return pick(x)

    return function(X), function(X)


@twins(backend="reference")
def test_a_decimal_context(jit):
    @jit
    def function(x):
        with decimal.localcontext() as context:
            context.prec = 2
            return x * float(decimal.Decimal(1) / 3)

    return function(X)


@pytest.mark.parametrize("wrap", [np.ma.array, lambda w: w.flat, lambda w: memoryview(w[:2])])
def test_python_does_not_read_stale_memory_through_a_view(wrap):
    view = wrap(weights := np.ones(3))

    def function(x):
        weights[0] = x[1]
        return view[0]

    with pytest.raises(td.TraceError, match=r"traced value|overlaps"):
        td.jit(function)(X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda gain, fields, _: fields.__setitem__("k", 3.0), "shared dict"),
        (lambda gain, _, weak: setattr(weak, "k", 3.0), "shared dict"),
        (lambda gain, *_: setattr(gain, "__class__", Gain), "__class__"),
        (lambda gain, *_: setattr(applied, "__defaults__", (gain,)), "__defaults__"),
        (lambda gain, *_: setattr(gain.w, "shape", (3, 1)), "shape"),
        (lambda *_: exec("TOTAL = 1", globals()), "exec"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(change, message):
    gain = Gain()
    fields, weak = vars(gain), weakref.proxy(gain)

    def function(x):
        change(gain, fields, weak)
        return x * gain.k

    with pytest.raises(td.TraceError, match=message):
        td.jit(function)(X)
    assert gain.k == 2.0
