"""Each call reads what is outside the function afresh."""

import collections
import dataclasses
import enum
import functools
import gc
import math
import os
import sys
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
from tracing.outside.twins import X, twins

import treadle as td

WEIGHTS, RATE = np.ones(3), 1.0


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


@twins(compiles=1)
def test_globals(jit):
    global WEIGHTS, RATE
    WEIGHTS, RATE = np.ones(3), 1.0
    f = jit(lambda x: RATE * (x @ WEIGHTS))
    seen = [f(X)]
    WEIGHTS -= 0.5
    seen.append(f(X))
    WEIGHTS, RATE = X * 2, -3.0
    return [*seen, f(X)]


@twins(compiles=1)
def test_closure_variables_of_helpers(jit):
    scale, count = 2.0, 3

    def helper(x):
        for _ in range(count):
            x = x * scale
        return x

    f = jit(lambda x: helper(x) + count)
    before = f(X)
    scale, count = 0.5, 7
    return before, f(X)


@twins(compiles=1)
def test_nested_attributes_and_items(jit):
    model = Box(
        layers=[Box(w=np.eye(3), b=1.0), Box(w=np.ones((3, 3)), b=0.0)], config={"k": (2, 3.0)}
    )

    @jit
    def f(x):
        for layer in model.layers:
            x = x @ layer.w + layer.b
        return x * model.config["k"][0] / model.config["k"][1]

    before = f(X)
    model.layers[0].w[0, 1] = 4
    model.layers[1] = Box(w=np.eye(3) * 3, b=5.0)
    model.config = {"other": "key", "k": (5, 7.0)}
    return before, f(X)


@twins(compiles=4)
def test_structure_dtypes_and_static_values_compile_again(jit):
    model = Box(layers=[np.ones(3)], mode="add")

    @jit
    def f(x):
        for w in model.layers:
            x = x + w if model.mode == "add" else x * w
        return x

    seen = [f(X)]
    for change in ({"mode": "mul"}, {"layers": [X, X]}, {"layers": [X, X.astype("f4")]}):
        vars(model).update(change)
        seen.append(f(X))
    model.layers, model.mode = [X], "add"
    return [*seen, f(X)]


@twins(compiles=2)
def test_a_size_compiles_once_more_when_it_first_changes(jit):
    data, n = None, None
    f = jit(lambda x: np.zeros(n) + data.sum() * x[0])
    seen = []
    for n in (2, 3, 9, 4):
        data = np.ones(n + 1)
        seen.append(f(X))
    return seen


@twins(compiles=1)
def test_instances_share_a_program(jit):
    class Model:
        def __init__(self, k):
            self.w, self.k = X * k, k

        @property
        def twice(self):
            return self.w * 2

        @jit
        def predict(self, x):
            return x @ self.twice + self.k

    return [Model(k).predict(X) for k in range(4)]


@twins(compiles=1)
def test_lambdas_made_anew_share_a_program(jit):
    apply = jit(lambda f, x: f(f(x)))

    def scaling(k):
        return lambda x: x * k

    return [apply(scaling(k), X) for k in (1.0, 2.0, 3.0)]


@twins
def test_classes_modules_and_imports(jit):
    class Base:
        rate = 1.0

        @classmethod
        def scaled(cls, x):
            return x * cls.rate

    class Derived(Base):
        def apply(self, x):
            return x + self.rate

    module = types.ModuleType("treadle_test_settings")
    module.gain = 1.0

    @jit
    def f(x):
        from treadle_test_settings import gain

        return Derived.scaled(x), Derived().apply(x), x * module.gain, x * gain

    with mock.patch.dict(sys.modules, {module.__name__: module}):
        before = f(X)
        Base.rate, module.gain = 2.0, 5.0
        return before, f(X)


@twins
def test_functions_and_methods_that_are_replaced(jit):
    class Model:
        def act(self, x):
            return x

    model, helper = Model(), np.sin
    f = jit(lambda x: helper(model.act(x)))
    seen = [f(X)]
    helper = functools.partial(np.multiply, 3.0)
    seen.append(f(X))
    Model.act = lambda self, x: -x
    seen.append(f(X))
    model.act = np.cos
    return [*seen, f(X)]


@twins
def test_defaults_partials_and_wrappers(jit):
    w, model = np.ones(3), Box(k=1.0)

    def helper(x, w=w, *, shift=w):
        return x * w + shift

    inner = jit(lambda x: x * model.k)
    each = np.vectorize(lambda v: v * model.k)
    bound = functools.partial(np.add, w)
    f = jit(lambda x: (helper(x), inner(x), each(x), each(np.ones(2)), bound(x)))
    before = f(X)
    w += 1
    model.k = 4.0
    return before, f(X)


@twins
def test_special_methods_and_descriptors(jit):
    class Scaled:
        def __get__(self, instance, owner):
            return instance.data * gain

    class Bag:
        scaled = Scaled()

        def __init__(self):
            self.data = np.ones(3)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, k):
            return self.data[k] * gain

        def __iter__(self):
            yield from (self.data, self.data * gain)

        def __rmul__(self, k):
            return k * self.data

        def __neg__(self):
            return self.data * -gain

        def __getattr__(self, name):
            if name != "other":
                raise AttributeError(name)
            return gain

    bag, gain = Bag(), 1.0

    @jit
    def f(x):
        found = len(bag), bag[1], sum(bag), 2 * bag, -bag, bag.other, bag.scaled, hasattr(bag, "no")
        return found, -Bag() + x

    before = f(X)
    bag.data, gain = X.copy(), 3.0
    return before, f(X)


@twins
def test_missing_attributes_and_keys(jit):
    model, options = Box(), {}
    f = jit(lambda x: x * getattr(model, "k", 1.0) + options.get("shift", 0.0) + ("a" in options))
    seen = [f(X)]
    model.k = 2.0
    seen.append(f(X))
    options.update(shift=4.0, a=None)
    return [*seen, f(X)]


@twins(compiles=1)
def test_a_long_list_of_numbers_is_one_input(jit):
    table = [float(k) for k in range(100)]
    f = jit(lambda ids: sum(table[i] for i in ids) + sum(table))
    before = f(np.array([3, 50]))
    table[50] = -1.0
    return before, f(np.array([3, 50]))


@twins
def test_large_plain_data(jit):
    edges, words = [(k, [k + 1, "a"]) for k in range(50)], {str(k): k for k in range(100)}
    f = jit(lambda x: x * sum(b[0] for _, b in edges) + max(words.values()))
    before = f(X)
    edges[3][1][0], words["7"] = 1000, 555
    return before, f(X)


@twins
def test_other_containers(jit):
    Pair = collections.namedtuple("Pair", "a b")
    Mode = enum.Enum("Mode", "FAST SLOW")
    s = Box(pair=Pair(X, 1), seen={1, 2}, recent=collections.deque([1.0, 2.0]), mode=Mode.FAST)
    s.counts = collections.Counter("aab")

    @jit
    def f(x):
        x = x * s.pair.a + s.pair.b + (2 in s.seen) + sum(s.recent) + s.counts["a"] + s.counts["z"]
        return x if s.mode is Mode.FAST else -x

    before = f(X)
    s.pair, s.mode = Pair(-X, 5), Mode.SLOW
    s.seen.discard(2), s.recent.append(9.0), s.counts.update("az")
    return before, f(X)


@twins
def test_a_dataclass_from_outside_is_a_pytree(jit):
    @dataclasses.dataclass
    class Params:
        w: np.ndarray
        parts: list

    params = Params(np.ones(3), [1.0, 2.0])

    @jit
    def f(x):
        last, _ = td.scan(lambda p, v: (dataclasses.replace(p, w=p.w * v), v), params, x)
        return last.w + last.parts[1], dataclasses.asdict(params)["w"]

    before = f(X)
    params.w[0], params.parts[1] = 5, 7.0
    return before, f(X)


@twins
def test_identity_of_objects(jit):
    s = Box(a=Box(), b=Box())
    f = jit(lambda x: x if s.a is s.b else -x)
    before = f(X)
    s.b = s.a
    return before, f(X)


@twins
def test_values_that_python_itself_needs(jit):
    s = Box(order=np.array([1, 0]), axis=0, digits=2, names=["a", "b"])
    steps = [np.sin, np.cos]

    @jit
    def f(m):
        for k in s.order.tolist():
            m = steps[k](m)
        return m.sum(axis=s.axis), f"{s.digits:03d}{s.names[s.order[0]]}".upper()

    m = np.arange(6.0).reshape(2, 3)
    before = f(m)
    s.order[:], s.axis, s.digits = 0, 1, 7
    return before, f(m)


@twins(compiles=1)
def test_scipy_on_outside_arrays_is_called_again(jit):
    a = np.diag([4.0, 9.0, 16.0])
    f = jit(lambda x: scipy.linalg.sqrtm(a @ a.T) @ x)
    before = f(X)
    a[0, 0] = 25
    return before, f(X)


@twins
def test_the_environment(jit):
    f = jit(lambda x: [v * float(os.environ.get("TREADLE_TEST_RATE", "1")) for v in x])
    before = f(X)
    with mock.patch.dict(os.environ, TREADLE_TEST_RATE="3"):
        return before, f(X)


@twins
def test_functions_without_source(jit):
    scope = {"np": np, "W": np.ones(3), "calls": 0, "log": []}
    text = """
class Config:
    rate = 1.0
    def __init__(self): self.w = np.ones(3)
    def apply(self, x): return x * self.w * W
model = Config()
def helper(x): return x + W.sum()
def f(x):
    global calls
    calls += 1
    model.last = x.sum()
    log.append(calls)
    return helper(model.apply(x)) * Config.rate + Config().apply(x)
"""
    exec(text, scope)
    f = jit(scope["f"])
    before = f(X)
    scope["W"][0], scope["Config"].rate, scope["model"].w[1] = 3, 2.0, 7
    return before, f(X), scope["calls"], scope["log"], scope["model"].last


def test_transformations_read_afresh():
    batch = np.ones(3)
    loss = lambda w: (w * w * batch).sum()  # noqa: E731
    functions = [td.grad(loss), td.jit(td.grad(loss)), td.jit(lambda w: td.grad(loss)(w))]
    functions += [td.hessian(loss), td.vmap(lambda v: v * batch)]
    before = [f(X) for f in functions]
    batch *= 2
    for f, old in zip(functions, before):
        np.testing.assert_allclose(f(X), 2 * old)
        assert f.compile_count == 1


def test_a_program_keeps_no_object_alive():
    class Model:
        def __init__(self):
            self.w = np.ones(3)

        @td.jit
        def predict(self, other, x):
            return x @ self.w + other.w

    a, b = Model(), Model()
    a.predict(b, X)
    watched = [weakref.ref(x) for x in (a, b, a.w, b.w)]
    del a, b
    gc.collect()
    assert [ref() for ref in watched] == [None] * 4


def test_freeze_copies_arrays_until_the_cache_is_cleared():
    s = Box(w=np.ones(3), k=1.0)
    f = td.jit(lambda x: x @ s.w * s.k, freeze=True)
    assert f(X) == 6
    s.w[0], s.k = 2, 2.0
    assert f(X) == 12 and f.compile_count == 1
    f.clear_cache()
    assert f(X) == 14
    s.w = np.zeros(3)
    assert f(X) == 0


def test_freeze_leaves_live_the_arrays_that_are_written():
    w, total = np.ones(3), np.zeros(3)

    @td.jit(freeze=True)
    def add(x):
        total[:] += x * w

    add(X)
    w[:] = 5
    add(X)
    assert total.tolist() == [2, 4, 6]


def test_saving_freezes_and_refuses_changes(tmp_path):
    s = Box(w=np.ones(3), calls=0)
    td.save(tmp_path / "f", lambda x: (x @ s.w, len(x)), X)
    s.w[:] = 0
    total, length = td.load(tmp_path / "f")(X)
    assert (total, length, type(length)) == (6, 3, int)

    def counting(x):
        s.calls += 1
        return x

    with pytest.raises(td.UnsupportedError, match=r"assigns to s\.calls"):
        td.save(tmp_path / "g", counting, X)
    assert s.calls == 0


def test_widths_from_outside_do_not_swell_a_deep_stack_of_slices():
    half = 2

    def layers(x):
        for _ in range(12):
            low, high = x[:, :half], x[:, half:]
            x = np.concatenate([high.reshape(-1, 2 * half).reshape(high.shape), low + 1], axis=1)
        return x

    compiled, x = td.jit(layers), np.arange(24.0).reshape(6, 4)
    np.testing.assert_array_equal(compiled(x), layers(x))
    half = 1
    np.testing.assert_array_equal(compiled(x), layers(x))


@twins(backend="reference")
def test_patched_variables_of_numpy_and_pythons_library(jit):
    @jit
    def f(x):
        return np.tanh(x) * math.pi + np.linalg.norm(x)

    seen = [f(X)]
    patches = {"numpy.tanh": np.sin, "math.pi": 3.0, "numpy.linalg.norm": lambda x: x[0] + 7}
    for name, new in patches.items():
        with mock.patch(name, new):
            seen.append(f(X))
    return [*seen, f(X)]


@twins(backend="reference")
def test_a_patched_built_in(jit):
    @jit
    def f(x):
        print("step")
        return x + 1

    f(X)
    said = []
    with mock.patch("builtins.print", lambda text: said.append(text)):
        f(X)
    f(X)
    return said
