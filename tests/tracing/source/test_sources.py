"""Functions are converted wherever their source is, and never from source that is not theirs."""

import functools
import importlib.util
import linecache
import operator
import sys
import textwrap
import types

import numpy as np
import pytest
from helpers import run_script
from support import assert_same

import treadle as td

X = np.array([0.5, -1.5, 2.5])
SOURCE = """
import numpy as np

def helper(x):
    return x if x[0] > 0 else -x

def f(x):
    return helper(x) * 2
"""


def module_at(path, text=SOURCE, name="project"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_lambdas_on_one_line_are_told_apart():
    functions = [lambda x: x, lambda x: -x, lambda x: (x,), lambda x: x if x[0] < 0 else x * 2]
    for function in functions:
        assert_same(td.jit(function, backend="reference")(X), function(X))


class Base:
    def step(self, x):
        return x if x[0] > 0 else -x


class Model(Base):
    __gain = 3.0

    def __call__(self, x, *, shift=0.0):
        for _ in range(len(x)):
            x = super().step(x - shift) * self.__gain
        return x

    @staticmethod
    def positive(x):
        return x[0] > 0 and x[1] > 0


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) if args[0].sum() > 0 else args[0]

    return wrapper


def test_methods_objects_partials_and_decorated_functions(same):
    for function in (
        Model(),
        functools.partial(Model(), shift=1.0),
        Model.positive,
        logged(Model()),
    ):
        same(lambda x, function=None, f=[function]: f[0](x), X, -X, backend="reference")
        same(function, X, backend="reference")


def test_a_notebook_cell(same):
    name, space = "<ipython-input-3-0123456789ab>", {"__name__": "__main__"}
    linecache.cache[name] = len(SOURCE), None, SOURCE.splitlines(keepends=True), name
    exec(compile(SOURCE, name, "exec"), space)
    same(space["f"], X, -X, backend="reference")


def test_functions_typed_at_the_prompt(same, monkeypatch):
    statements = [
        "def f(x):\n    return x if x[0] > 0 else -x",
        "old = f",
        "@functools.singledispatch\ndef f(x):\n    return 2 * x if x[0] > 0 else x",
        "class Model:\n    def step(self, x):\n        return old(x) if x[1] > 0 else f(x)",
        "pair = (lambda x: x + 1 if x[0] > 0 else x,\n    2,\n)",
    ]
    history, space = "\n".join(statements).splitlines(), {"functools": functools}
    readline = types.SimpleNamespace(
        get_current_history_length=lambda: len(history), get_history_item=lambda k: history[k - 1]
    )
    monkeypatch.setitem(sys.modules, "readline", readline)
    for statement in statements:
        exec(compile(statement + "\n", "<stdin>", "single"), space)
    for function in (space["old"], space["Model"]().step, space["pair"][0]):
        same(function, X, -X, backend="reference")


def test_a_function_given_on_the_command_line(same, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", SOURCE])
    exec(SOURCE, space := {})
    same(space["f"], X, -X, backend="reference")


def test_an_installed_project_is_converted(same, tmp_path):
    project = module_at(tmp_path / "site-packages" / "project.py")
    same(project.f, X, -X, backend="reference")
    same(lambda x: project.f(x), X, -X, backend="reference")


def test_without_source_the_protocols_still_work(same):
    space = {}
    exec("def f(x):\n    return sum(x[k] for k in range(len(x))) if len(x) > 1 else x[0]", space)
    same(space["f"], X, X[:1], backend="reference")


def test_an_error_names_the_function_whose_source_is_missing(tmp_path):
    def notes(function):
        with pytest.raises(td.TraceError, match="run time") as caught:
            td.jit(function)(X)
        return "".join(getattr(caught.value, "__notes__", []))

    space = {}
    exec(SOURCE + "def fine(x): return x + 1", space)
    edited = module_at(path := tmp_path / "edited.py")
    path.write_text("")
    assert "source of `helper` was not found" in notes(space["f"])
    assert "source of `helper` was not found" in notes(edited.f)
    assert "source of `helper` was not found" in notes(lambda x: space["helper"](x))
    assert "source of" not in notes(lambda x: operator.truth(space["fine"](x)[0]))


def test_a_file_that_changed_after_import_is_not_trusted(tmp_path):
    module = module_at(path := tmp_path / "edited.py", "def f(x):\n    return x + 1\n")
    path.write_text("def f(x):\n    return x - 1\n")
    assert_same(td.jit(module.f, backend="reference")(X), X + 1)


def test_a_cache_filled_while_tracing_holds_a_plain_array():
    cache = {}

    def f(x):
        if "window" not in cache:
            cache["window"] = np.hanning(3) + 1
        return x * cache["window"]

    assert_same(td.jit(f, backend="reference")(X), f(X))
    assert type(cache["window"]) is np.ndarray


def test_disabled_code_runs_as_plain_python(monkeypatch):
    seen = []

    def f(x):
        def step(carry, value):
            seen.append(type(value))
            return carry + value, {"y": carry * np.ones(2)}

        return (
            td.scan(step, 0.0, x, reverse=True, axis=-1),
            td.associative_scan(lambda a, b: a * 2 + b, x, reverse=True),
            td.while_loop(lambda y: y.sum() < 9, lambda y: y * 2, x),
            td.fori_loop(1, 4, lambda i, y: y * i, x),
            td.cond(x[0] > 0, np.sin, np.cos, x),
            td.switch(7, [np.sin, np.cos], x),
            td.map(np.exp, x),
            [x[tile].sum() for tile in td.tiles(3, 2)],
        )

    want = td.jit(f, backend="reference")(X)
    seen.clear()
    monkeypatch.setenv("TREADLE_DISABLE", "1")
    assert_same(td.jit(f)(X), want)
    assert seen == [np.float64] * 3


def test_the_source_of_other_peoples_functions_is_found_in_this_pythons_bytecode():
    """Each release of Python compiles a function a little differently in different surroundings."""
    import argparse
    import fractions

    from scipy.optimize import _zeros_py

    from treadle.tracing.source.compiling import converted_code

    def functions(code):
        for inner in code.co_consts:
            if isinstance(inner, type(code)):
                is_written = inner.co_name == "<lambda>" or inner.co_name.isidentifier()
                if is_written and inner.co_flags & 1 and inner.co_name != "__annotate__":
                    yield inner
                yield from functions(inner)

    for module in (argparse, fractions, _zeros_py):
        codes = list(functions(module.__loader__.get_code(module.__name__)))
        lost = [x.co_qualname for x in codes if converted_code(x, vars(module)) is None]
        assert len(codes) > 20 and lost == []


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is newer")
def test_the_syntax_of_newer_pythons(tmp_path):
    script = """
        type Number = float

        class Filter[T]:
            def run[U](self, xs: U, rate: Number = 0.5) -> T:
                def step[V](level: V, x: Number) -> V:
                    return level + rate * (x - level)

                type Local = list[T]
                level: Local = 0.0
                for x in xs:
                    name = f"{"a"!r:>{3}}"
                    level = step(level, x) if x > 0 else sum([level * k for k in range(len(name))])
                return level

        xs = np.sin(np.arange(20.0))
        compiled = td.jit(Filter().run)
        print(*(np.isclose(compiled(xs[:n]), Filter().run(xs[:n])) for n in (9, 20)))
    """
    assert run_script(tmp_path, script) == ["True", "True"]
