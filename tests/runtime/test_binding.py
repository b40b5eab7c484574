"""Which arguments a function gets: behind a decorator, and after it has been redefined in place."""

import functools

import numpy as np
import pytest
from tracing.outside.twins import X, agree, twins

import treadle as td


def scaled(x, k=1.0, *, shift=0.0):
    return x * k + shift


@functools.wraps(scaled)
def passes_on(*args, **kwargs):
    return scaled(*args, **kwargs)


@functools.wraps(scaled)
def sets_defaults(*args, **kwargs):
    return scaled(*args, **{"k": 3.0, "shift": 5.0} | kwargs)


@functools.wraps(scaled)
def has_its_own_default(x, k=4.0):
    return scaled(x, k)


@functools.wraps(lambda weights, x: None)
def supplies_an_argument(*args, **kwargs):
    return scaled(2.0, *args, **kwargs)


@functools.wraps(scaled)
def takes_another_keyword(*args, times=2, **kwargs):
    return scaled(*args, **kwargs) * times + len(args) + 10 * len(kwargs)


class Wrapper:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, x, k=7.0):
        return self.__wrapped__(x, k)


DECORATED = [
    passes_on,
    sets_defaults,
    has_its_own_default,
    supplies_an_argument,
    takes_another_keyword,
    Wrapper(scaled),
    functools.update_wrapper(functools.partial(scaled, k=3.0), scaled),
]


@pytest.mark.parametrize("function", DECORATED)
def test_a_wrapper_gets_the_arguments_as_they_were_given(function):
    compiled = td.jit(function, backend="reference")
    agree(compiled(X), function(X))
    agree(td.jit(compiled, backend="reference")(X), function(X))
    agree(td.vmap(compiled)(X), function(X))
    agree(td.grad(compiled)(1.0), np.float64(function(2.0) - function(1.0)))


@twins(backend="reference")
def test_a_wrapper_tells_keywords_from_positions(jit):
    function = jit(takes_another_keyword)
    return function(X, 2.0), function(X, k=2.0), function(x=X), function(X, times=5)


@twins(backend="reference")
def test_a_decorated_method(jit):
    def with_own_shift(method):
        @functools.wraps(method)
        def wrapper(self, *args, **kwargs):
            return method(self, *args, **{"shift": self.shift} | kwargs)

        return wrapper

    class Layer:
        shift = 3.0

        @jit
        @with_own_shift
        def apply(self, x, *, shift=0.0):
            return x + shift

    return Layer().apply(X), Layer().apply(X, shift=1.0)


def test_a_wrapper_borrows_the_names(tmp_path):
    compiled = td.jit(passes_on, shapes={"x": "3"})
    with pytest.raises(td.ShapeError, match="x has shape"):
        compiled(X[:2])
    agree(td.grad(passes_on)(x=1.0, k=3.0), np.float64(3.0))
    td.save(path := tmp_path / "f.td", sets_defaults, X, k=2.0)
    agree(td.load(path)(x=X, k=4.0), sets_defaults(X, k=4.0))
    agree(td.load(path)(X, 6.0), sets_defaults(X, k=6.0))


def test_a_custom_rule_takes_the_wrappers_own_default():
    function = td.custom_vjp(has_its_own_default)
    function.defvjp(lambda x, k: (x * k, k), lambda k, g: (g * k, None))
    assert td.value_and_grad(lambda x: function(x))(2.0) == (8.0, 4.0)


@twins
def test_a_function_is_redefined_in_place(jit):
    def function(x, k=2.0):
        return x * k

    def later(x, k, extra):
        return x + k + extra

    compiled = jit(function)
    seen = [compiled(X)]
    function.__defaults__ = (3.0,)
    seen.append(compiled(X))
    function.__code__, function.__defaults__ = later.__code__, (4.0, 5.0)
    return seen, compiled(X), compiled(X, 1.0), compiled(X, extra=1.0)


@twins(backend="reference")
def test_keyword_defaults_are_changed(jit):
    scaled.__kwdefaults__["shift"] = 0.0
    bound = functools.partial(scaled, k=2.0)
    functions = jit(scaled), jit(lambda x: scaled(x)), jit(bound)
    before = [function(X) for function in functions]
    scaled.__kwdefaults__["shift"], bound.keywords["k"] = 1.0, 3.0
    try:
        return before, [function(X) for function in functions]
    finally:
        scaled.__kwdefaults__["shift"] = 0.0
