"""Objects that Treadle cannot see into give what plain Python gives, or an error."""

import collections
import functools
import itertools
import json
import operator
import pickle
import string
import types

import numpy as np
import pytest
import scipy.sparse
from tracing.outside.twins import X, twins

import treadle as td

quick = twins(backend="reference")


@quick
def test_a_loop_that_changes_one_is_unrolled(jit):
    def f(x):
        items, cells = collections.UserList(), np.zeros(1, object)
        matrix, chain = scipy.sparse.lil_array((1, 1)), collections.ChainMap({"total": 0.0})
        for item in x:
            items.append(item)
        for _ in x:
            cells[0] += 1
        for _ in x:
            matrix[0, 0] += 1
        for item in x:
            chain["total"] = chain["total"] + item
        return len(items), cells[0], matrix.toarray(), chain["total"]

    return jit(f)(X)


def test_a_branch_that_changes_one_is_refused():
    def f(x):
        names = np.array(["a", "b"])
        if x[0] > 5:
            names[0] = "c"
        return str(names[0])

    with pytest.raises(td.TraceError, match="cannot change this ndarray"):
        td.jit(f)(X)


@pytest.mark.parametrize("make", [collections.UserList, type("Items", (list,), {})])
def test_one_cannot_be_read_after_it_is_handed_a_traced_value(make):
    def f(items, x):
        items[0] = x.sum()
        return items[0]

    with pytest.raises(td.TraceError, match="comes after"):
        td.jit(f)(make([1.0]), X)


@quick
def test_an_array_of_objects_holds_no_tracer(jit):
    def f(x):
        cells = np.empty(2, object)
        cells[0], cells[1] = x[0], x + 1
        return cells

    return list(jit(f)(X))


@quick
def test_a_subclass_of_dict_has_attributes_too(jit):
    class Tally(dict):
        pass

    def f(x):
        tally = Tally()
        tally.total = 0.0
        for item in x:
            tally.total += item
        return tally.total

    return jit(f)(X)


@quick
def test_pythons_own_library_sees_no_tracer(jit):
    def f(x):
        text = json.dumps({"a": x[0]}, default=str), string.Template("$a").substitute(a=x[1])
        text += operator.attrgetter("__class__", "dtype.name")(x), "box" in dir(x)
        return text, ascii(x[2]), list(itertools.filterfalse(np.isscalar, [x, x[0]]))

    return jit(f)(X)


@quick
def test_python_sees_a_change_made_under_another_name(jit):
    inner = types.SimpleNamespace(scale=1.0)
    outer = types.SimpleNamespace(inner=inner)

    def f(x):
        inner.scale = 5.0
        return x * pickle.loads(pickle.dumps(outer)).inner.scale

    return jit(f)(X)


@quick
def test_an_id_is_the_objects_own(jit):
    thing = types.SimpleNamespace()
    scales = {id(thing): 3.0}
    return jit(lambda x: x * scales.get(id(thing), 0.0))(X)


@quick
def test_a_cached_property_is_computed_once(jit):
    class Lazy:
        count = 0

        @functools.cached_property
        def scale(self):
            self.count += 1
            return 2.0

    f, lazy = jit(lambda lazy, x: x * lazy.scale * lazy.scale), Lazy()
    return f(lazy, X), f(lazy, X), vars(lazy)


@quick
def test_locals_are_the_functions_own(jit):
    def f(x):
        given = dict(locals())
        sign = 1
        if x[0] < 0:
            sign = -1
        return sorted(given), locals()["sign"]

    return jit(f)(X)
