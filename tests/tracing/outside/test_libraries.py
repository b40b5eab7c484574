"""Installed libraries are converted, and calling them compiled is calling them."""

import collections
import os
import queue
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
import scipy.optimize
import scipy.sparse.linalg
from tracing.outside.twins import X, agree, twins

import treadle as td


def installed(name):
    module = sys.modules[name] = types.ModuleType(name)
    file = Path(__file__).with_name("site-packages") / f"{name}.py"
    module.__file__ = str(file)
    exec(compile(file.read_text(), module.__file__, "exec"), vars(module))
    return module


toolbox, opaque = installed("toolbox"), installed("opaque")


def python_calls(function, *args):
    return function._program_for(*args)[0].traced.outside.calls


@twins(compiles=1)
def test_a_decorated_function_with_a_loop(jit):
    f = jit(lambda x: toolbox.halvings(x))
    return f(X), f(X * 100)


@twins
def test_a_librarys_globals_are_live(jit):
    f, toolbox.calls, toolbox.GAIN = jit(lambda x: toolbox.halvings(toolbox.counted(x))), 0, 2.0
    found = [f(X), f(X)]
    toolbox.GAIN = 3.0
    found += [f(X), toolbox.calls]
    toolbox.GAIN = 2.0
    return found


@twins
def test_tests_of_type_see_no_tracer(jit):
    f = jit(lambda x: (toolbox.weigh(x), toolbox.magnitude(x)))
    return f(X), f(2.0)


def smooth(smoother, zs):
    sizes = []
    for z in zs:
        smoother.predict()
        smoother.update(z)
        sizes.append(smoother.size)
    return np.array(sizes), smoother * 2.0


@twins(compiles=1)
def test_the_callers_object_is_left_as_python_leaves_it(jit):
    f, smoother = jit(smooth), toolbox.Smoother(0.5)
    return f(smoother, X), f(smoother, np.arange(9.0)), vars(smoother)


def test_an_object_that_is_made_inside_needs_no_python():
    def loss(rate, zs):
        return smooth(toolbox.Smoother(rate), zs)[0].sum()

    slope = td.grad(loss)
    assert slope(0.5, X) == pytest.approx((loss(0.5001, X) - loss(0.4999, X)) / 0.0002)
    assert python_calls(slope, 0.5, X) == []


@twins
def test_properties_see_what_was_assigned(jit):
    def f(smoother, x):
        before = smoother.size
        smoother.level = x[:2]
        smoother.percent = x[2]
        first = smoother.first_size
        smoother.level = 2 * x[:2]
        return before, smoother.size, smoother.rate, first, smoother.first_size

    smoother = toolbox.Smoother(0.5)
    return jit(f)(smoother, X), sorted(vars(smoother).items())


@twins
def test_a_subclass_calls_the_librarys_methods(jit):
    class Eager(toolbox.Smoother):
        def __init__(self):
            super().__init__(0.25)

        def update(self, z):
            super().update(2 * z)

    return jit(lambda zs: smooth(Eager(), zs))(X)


@twins
def test_a_subclass_of_dict_comes_back_whole(jit):
    report = jit(lambda x: toolbox.Report(x.sum(), x.max()))(X)
    return report, report.note


@twins
def test_a_dataclasss_post_init_is_converted(jit):
    return vars(jit(lambda x: toolbox.Interval(x[2], x[0]))(X))


def test_a_trial_that_fails_repeats_no_effect():
    reader, writer = os.pipe()
    f = td.jit(lambda x: x * toolbox.write_and_double(writer, 3.0))
    agree([f(X), f(X)], [6 * X, 6 * X])
    os.close(writer)
    assert os.read(reader, 9) == b"xx"
    os.close(reader)


@twins
def test_python_changes_an_object_that_the_function_made(jit):
    def f(x):
        thing, line = types.SimpleNamespace(name="a", items=(items := [1])), collections.deque()
        same = opaque.rename(thing, line)
        items.append(2)
        return x * len(line), thing.name, same is thing, thing.items

    return jit(f)(X)


@twins
def test_python_sees_a_setting_that_the_function_has_changed(jit):
    def f(x):
        opaque.SCALE = 3.0
        return x * opaque.scaled(2.0)

    opaque.SCALE = 1.0
    return jit(f)(X)


@twins
def test_a_property_may_give_something_new_each_time(jit):
    f = jit(lambda meter, x: (meter.ticket, [item * meter.ticket for item in x], meter.ticket))
    return f(meter := opaque.Meter(None), X), meter.total


def test_a_queues_get_is_no_lookup():
    waiting = queue.SimpleQueue()
    for k in range(9):
        waiting.put(k)
    f = td.jit(lambda x: x * waiting.get() + waiting.get())
    agree([f(X), f(X)], [0 * X + 1, 2 * X + 3])
    with pytest.raises(td.TraceError, match="may have an effect"):
        td.jit(lambda x: [item * waiting.get() for item in x])(X)


@twins
def test_filters_of_warnings_hold_in_a_loop(jit):
    f = jit(lambda x: [toolbox.quietly(item) for item in x])
    with warnings.catch_warnings(record=True, action="always") as caught:
        return f(X), [str(warning.message) for warning in caught]


@twins
def test_what_scipy_makes_is_new_in_every_call(jit):
    def slope(t, y):
        return -y

    def f(end):
        solver = scipy.integrate.ode(slope).set_integrator("dopri5").set_initial_value([1.0])
        return solver.integrate(solver.t + end), scipy.sparse.lil_array((2, 2))

    f = jit(f)
    first, matrix = f(1.0)
    matrix[0, 0] = 5.0
    second, matrix = f(1.0)
    return first, second, matrix.toarray()


def pushes(meter, x):
    items = []
    opaque.push(items, x.sum())
    return len(items)


def resets(meter, x):
    meter.total = 1.0
    meter.add(x.sum())


def spreads(meter, x):
    total = 0.0
    for item in x:
        meter.spread(item)
        total += meter.array.sum()
    return total


@pytest.mark.parametrize("function", [pushes, resets, spreads, lambda _, x: toolbox.scribble(x)])
def test_a_change_that_the_native_code_would_miss_is_an_error(function):
    with pytest.raises(td.TreadleError, match=r"test_libraries\.py"):
        td.jit(function)(opaque.Meter(np.zeros(2)), X.copy())


def test_an_error_names_the_library_the_chain_and_the_way_out():
    with pytest.raises(td.UnsupportedError) as caught:
        td.jit(lambda x: toolbox.outer(x))(X)
    first, *rest = str(caught.value).splitlines()
    assert first.startswith("toolbox.outer cannot be compiled: ndarray.tobytes")
    own, outer, inner, way_out = rest[-4:]
    assert "td.jit(lambda x: toolbox.outer(x))" in own
    assert (outer.split(",")[0], inner.split(",")[0]) == (
        "  in toolbox.outer",
        "  in toolbox.inner",
    )
    assert "td.callback" in way_out


@pytest.mark.parametrize(("place", "kind"), [(50, IndexError), (500, ValueError)])
def test_an_error_of_the_run_names_the_chain_too(place, kind):
    with pytest.raises(kind) as caught:
        td.jit(lambda x, k: toolbox.sampled(x, k))(X, np.array([0, place]))
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    _, own, outer, inner = text.splitlines()
    assert "toolbox.sampled(x, k)" in own and outer.endswith("total += element(x, k)")
    assert inner.endswith("return x[k]" if kind is IndexError else 'ValueError("too far")')


def test_scipys_compiled_code_is_named():
    with pytest.raises(td.TreadleError, match=r"(?s)scipy.optimize.brentq cannot.*_brentq"):
        td.jit(lambda x: scipy.optimize.brentq(lambda t: t - x[0], 0, 9))(X)


def test_numpys_error_about_sequences_is_not_shown():
    scope = {"np": np}
    exec("def fill(x):\n    out = np.zeros(3)\n    out[0] = x[0]", scope)
    with pytest.raises(td.TraceError, match="known only at run time"):
        td.jit(lambda x: scope["fill"](x))(X)


def test_compiling_for_every_value_is_explained_once():
    f = td.jit(lambda x, s: x * {0.5: 2.0}.setdefault(s, 3.0), backend="reference")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for s in range(5):
            agree(f(X, s + 0.25), 3 * X)
    (message,) = (str(warning.message) for warning in caught)
    assert "compiles again for every value of s" in message and "setdefault" in message


@twins
def test_scipy_writes_to_its_output(jit):
    def f(x):
        out = np.zeros(3)
        scipy.ndimage.uniform_filter1d(X, 3, output=out)
        return out + x

    return jit(f)(X.copy())


@twins
def test_scipy_calls_a_function_that_counts(jit):
    count = [0]

    def integrand(t):
        count[0] += 1
        return t * t

    f = jit(lambda x, end: x * scipy.integrate.quad(integrand, 0, end)[0] + count[0])
    return f(X, 1.0), f(X, 2.0), count


def solvers(A, b):
    root = scipy.optimize.newton(lambda x: x**3 - b[1], 1.5, lambda x: 3 * x**2)
    least = scipy.optimize.golden(lambda x: (x - b[0]) ** 2, brack=(-9, 0.5, 9))
    return root, least, *scipy.sparse.linalg.cg(A, b)


def decay(rates):
    found = scipy.integrate.solve_ivp(lambda t, y: -rates * y, [0, 5], np.ones(3))
    return found.t, found.y, found.nfev, found.success


@pytest.mark.parametrize(("function", "given"), [(solvers, [np.eye(3) + 0.3]), (decay, [])])
def test_scipys_solvers_compile_from_their_source(function, given):
    f = td.jit(function)
    for b in (X, X / 2):
        for got, want in zip(f(*given, b), function(*given, b), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-7)
    assert (f.compile_count, python_calls(f, *given, X)) == (1, [])


@twins
def test_numpys_polynomials(jit):
    return jit(lambda x, c: np.polynomial.polynomial.polyval(x, c))(X / 4, X)


def test_numbas_functions_are_converted_and_give_pythons_numbers():
    numba = pytest.importorskip("numba")

    @numba.njit
    def total(x):
        found = 0.0
        for k in numba.prange(len(x)):
            found += x[k]
        return found, x[0]

    got = td.jit(lambda x: total(x))(X), td.jit(total)(X)
    agree(got, ((6.0, 1.0), (6.0, 1.0)))
    assert not total.signatures


@pytest.mark.parametrize("signatures", [[], ["float32(float32)"]])
def test_numbas_ufuncs_are_converted(signatures):
    numba = pytest.importorskip("numba")
    fold = numba.vectorize(signatures)(lambda x: -x if x > 1 else x / 2)
    x = X.astype(np.float32 if signatures else float)
    agree(td.jit(lambda x: (fold(x), fold(x[0])))(x), (fold(x), fold(x[0])))


@twins(backend="reference")
def test_settings_that_are_kept_behind_getattr(jit):
    settings = toolbox.Settings(rate=2.0)

    @jit
    def f(x):
        settings.rate = settings.rate + x[0]
        made = toolbox.Settings(gain=1.0)
        made.gain = x[1]
        return x * settings.rate * made.gain

    seen = f(X), f(X), settings.fields, list(vars(settings))
    (later := toolbox.Settings(gain=1.0)).gain = 5.0
    toolbox.Settings.__setters__.clear()
    return seen, later.fields


@twins(backend="reference")
def test_a_decorator_that_binds_a_signature(jit):
    return jit(toolbox.by_name(lambda x, k=2.0: x * k))(X, 3.0)


@twins(backend="reference")
def test_generated_code_takes_a_tracer_for_an_array(jit):
    scope = {"np": np}
    exec("def checked(x): return x * (2 if isinstance(x, np.ndarray) else 3)", scope)
    return jit(scope["checked"])(X)
