"""`td.jit` and its options: when a function compiles, and what it is afterwards."""

import copy
import gc
import inspect
import logging
import pickle
import weakref

import numpy as np
import pytest
from helpers import THREADED, equal, raises_at, run_script
from support import agrees, assert_same, normal

import treadle as td


def running_sum(xs):
    """Add up the rows."""
    return td.scan(lambda total, x: (total + x,) * 2, 0.0, xs)[1]


def test_a_compiled_function_looks_like_its_function():
    for compiled in (td.jit(running_sum), td.jit()(running_sum), td.jit(exact=True)(running_sum)):
        assert (compiled.__name__, compiled.__doc__) == ("running_sum", "Add up the rows.")
        assert inspect.signature(compiled) == inspect.signature(running_sum)
        assert compiled.compile_count == 0
    equal(compiled(xs=np.ones(2)), [1, 2])
    with raises_at(TypeError, "compiled()", match="xs"):
        compiled()


def test_bad_options_are_refused_at_once():
    with raises_at(ValueError, "gpu", match="backend"):
        td.jit(running_sum, backend="gpu")
    with raises_at(TypeError, "td.jit(3)", match="function"):
        td.jit(3)
    with raises_at(TypeError, "shapes=", match="ys"):
        td.jit(running_sum, shapes={"ys": "n"})
    with raises_at(ValueError, "shapes=", match="n,"):
        td.jit(running_sum, shapes={"xs": "n, d"})


class Scaler:
    def __init__(self, gain):
        self.gain = np.full(3, gain)

    @td.jit
    def apply(self, x):
        return x * self.gain

    @staticmethod
    @td.jit
    def double(x):
        return 2 * x

    @classmethod
    @td.jit
    def named(cls, x):
        return x + len(cls.__name__)


def test_each_instance_has_its_own_method():
    a, b, x = Scaler(2.0), Scaler(3.0), np.ones(3)
    equal([a.apply(x), b.apply(x), a.apply(x), Scaler.apply(b, x)], np.outer([2, 3, 2, 3], x))
    equal([a.double(x), Scaler.named(x)], [2 * x, 7 * x])
    assert a.apply.compile_count == 1
    a.gain = x * 9
    a.apply.clear_cache()
    equal(a.apply(x), 9 * x)
    alive = weakref.ref(a)
    del a
    gc.collect()
    assert alive() is None


def test_compiled_functions_inline():
    inner = td.jit(lambda x: x * 2)
    equal(td.jit(lambda x: inner(inner(x)) + 1)(np.ones(2)), [5, 5])
    assert inner.compile_count == 0


def test_an_inlined_function_keeps_its_shapes_and_hooks():
    seen = []
    inner = td.jit(lambda x: td.hook("h", x), shapes={"x": "n 2"}, hooks={"h": seen.append})
    outer = td.jit(lambda x: inner(x + 1))
    outer(np.ones((1, 2)))
    equal(seen, [[[2, 2]]])
    with raises_at(td.ShapeError, "inner(x + 1)", match="n 2"):
        outer(np.ones((1, 3)))


def test_a_loops_length_never_compiles():
    compiled = td.jit(running_sum)
    counted = td.jit(lambda n: td.fori_loop(0, n, lambda i, total: total + i, 0))
    until = td.jit(lambda x: td.while_loop(lambda i: i < x.shape[0], lambda i: i + 1, 0))
    for n in (5, 1, 0, 100):
        equal(compiled(np.ones((n, 3))), np.ones((n, 3)).cumsum(0))
        assert (counted(n), until(np.ones(n))) == (sum(range(n)), n)
    assert compiled.compile_count == counted.compile_count == until.compile_count == 1


def test_an_axis_that_changes_is_symbolic_for_good(caplog):
    compiled = td.jit(lambda x: x.sum(1))
    with caplog.at_level(logging.INFO, "treadle"):
        for rows in (3, 3, 5, 9, 1, 0, 3):
            equal(compiled(np.ones((rows, 3))), np.full(rows, 3))
    assert compiled.compile_count == len(caplog.records) == 2
    assert "(5, 3)" in caplog.records[1].getMessage()


def test_axes_that_are_equal_by_chance_are_not_tied():
    compiled = td.jit(lambda a, b: a[:, None] * b)
    for n, m in [(2, 2), (3, 3), (4, 7), (7, 4)]:
        assert compiled(np.ones(n), np.ones(m)).shape == (n, m)
    assert compiled.compile_count == 2


@pytest.mark.parametrize("first", [0, 1, 6])
def test_dynamic_covers_every_size(first):
    def function(x, y):
        return (x + y).sum(0), x[1:].T @ y[:-1], x.reshape(-1)

    compiled = td.jit(function, dynamic=True)
    for shape in [(first, first), (4, 9), (0, 3), (1, 1), (3, 0), (17, 1)]:
        x, y = normal(*shape), normal(*shape, seed=1)
        assert_same(compiled(x, y), function(x, y))
    assert compiled.compile_count == 1


def test_only_broadcasting_a_size_of_one_makes_a_new_dynamic_program():
    add = td.jit(lambda x, y: x + y, dynamic=True)
    for n, m, count in [(3, 3, 1), (1, 1, 1), (1, 4, 2), (1, 7, 2), (5, 1, 3), (0, 0, 3)]:
        equal(add(np.ones(n), np.ones(m)), np.ones(n) + np.ones(m))
        assert add.compile_count == count


def test_declared_shapes_are_symbolic_and_checked_at_each_call():
    @td.jit(shapes={"x": "... time 4", "w": "time"})
    def weigh(x, w):
        return (x * w[:, None]).sum(-2)

    for batch, time in [(2, 3), (5, 1), (1, 8)]:
        equal(weigh(np.ones((batch, time, 4)), np.ones(time)), np.full((batch, 4), time))
    assert weigh.compile_count == 1
    equal(weigh(np.ones((2, 4)), np.ones(2)), [2] * 4)
    for x, w, words in [
        ((2, 3, 4), (5,), "time is 3 in x, but 5 in w"),
        ((2, 3, 4), (1,), "time is 3 in x, but 1 in w"),
        ((2, 3, 5), (3,), "time 4"),
        ((4,), (3,), "time 4"),
        ((3, 4), (3, 1), "w has shape"),
    ]:
        with raises_at(td.ShapeError, "weigh(", match=words):
            weigh(np.ones(x), np.ones(w))


def test_a_shape_error_uses_the_declared_names():
    with raises_at(td.ShapeError, "a @ b", match="depth"):
        td.jit(lambda a, b: a @ b, shapes={"a": "n depth", "b": "k m"})(normal(2, 3), normal(4, 5))


@pytest.mark.parametrize(
    "options", [{"backend": "reference"}, {"optimize": False}, {"exact": True}]
)
def test_options_keep_the_answer(options):
    agrees(lambda x: np.tanh(x @ x.T).cumsum(1) * 3 + 1, normal(5, 7), **options)


def test_exact_code_rounds_as_numpy_does():
    def function(a, b, c):
        return a * b + c, a / 3, (a + b) + c, a * b + a * c

    agrees(function, *(normal(1000, seed=k) for k in range(3)), exact=True, tolerance=0)


def test_disabling_runs_the_plain_python(monkeypatch):
    monkeypatch.setenv("TREADLE_DISABLE", "1")
    seen = []
    compiled = td.jit(lambda x: seen.append(type(x)) or running_sum(x))
    equal(compiled(np.ones(3)), [1, 2, 3])
    assert seen == [np.ndarray] and compiled.compile_count == 0


def test_explain_has_every_stage():
    report = td.jit(lambda a, b: np.tanh(a @ b)).explain(normal(8, 16), normal(16, 4))
    for stage in ("graph", "optimized", "loops", "llvm", "assembly"):
        assert isinstance(getattr(report, stage), str) and getattr(report, stage)
    assert isinstance(report.kernels, list) and report.kernels
    assert report.flops >= 2 * 8 * 16 * 4
    assert report.egraph.stop_reason == "saturated"
    assert str(report) and "<html" in report.html()


@td.jit(shapes={"x": "n"})
def decorated(x):
    return x + 1


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
)
def test_pickling_and_copying(clone):
    x, wrapped = np.ones(3), td.jit(running_sum, shapes={"xs": "n"})
    wrapped(x)
    assert clone(decorated) is decorated
    equal(clone(wrapped)(x), [1, 2, 3])
    with pytest.raises(td.ShapeError):
        clone(wrapped)(np.ones((2, 2)))
    scaler = Scaler(2.0)
    scaler.apply(x)
    equal([clone(scaler.apply)(x), clone(scaler).apply(x)], [2 * x, 2 * x])


def test_the_thread_count_compiles_nothing_and_results_repeat():
    before = td.get_num_threads()
    total, x = td.jit(lambda x: np.exp(x).sum()), normal(THREADED, dtype=np.float32)
    try:
        for count in (1, 2, 3, 7):
            td.set_num_threads(count)
            (result,) = {total(x) for _ in range(20)}
            assert result == pytest.approx(np.exp(x).sum(dtype=np.float64), rel=1e-6)
        with raises_at(ValueError, "set_num_threads(0)"):
            td.set_num_threads(0)
    finally:
        td.set_num_threads(before)
    assert total.compile_count == 1


def test_the_default_thread_count_follows_affinity_and_the_import_is_light(tmp_path):
    script = """
        import os, sys
        print(*{"torch", "scipy", "ml_dtypes", "pandas"} & set(sys.modules))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(td.get_num_threads())
    """
    assert run_script(tmp_path, script, TREADLE_NUM_THREADS="") == ["1"]
    assert run_script(tmp_path, script, TREADLE_NUM_THREADS=5) == ["5"]


def test_errors_have_the_promised_bases():
    for error, base in [
        (td.TraceError, TypeError),
        (td.ShapeError, ValueError),
        (td.CheckError, ValueError),
        (td.UnsupportedError, NotImplementedError),
        (td.FormatError, Exception),
    ]:
        assert issubclass(error, td.TreadleError) and issubclass(error, base)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_function_works_after_a_wrong_shape(dynamic):
    def function(a, b):
        product = a @ b
        return product.reshape(2, -1)

    compiled = agrees(function, normal(2, 3), normal(3, 4), dynamic=dynamic)
    with raises_at(td.ShapeError, "a @ b", match="5"):
        compiled(normal(2, 3), normal(5, 4))
    with raises_at(td.ShapeError, "reshape"):
        compiled(normal(3, 3), normal(3, 3))
    assert_same(compiled(normal(4, 3), normal(3, 3)), function(normal(4, 3), normal(3, 3)))


@pytest.mark.filterwarnings("error")
def test_no_floating_point_warning_is_issued():
    compiled = td.jit(lambda x: (1 / x, np.log(x - 1), np.exp(x + 1000)))
    with np.errstate(all="warn"):
        equal(compiled(np.zeros(1)), [[np.inf], [np.nan], [np.inf]])
        equal(np.ones(1) + 1, [2])


@pytest.mark.parametrize("shapes", [["n 3"], {"x": ("n", 3)}])
def test_shapes_of_the_wrong_kind_say_what_is_wanted(shapes):
    with pytest.raises(TypeError, match="a string for each name"):
        td.jit(lambda x: x, shapes=shapes)
