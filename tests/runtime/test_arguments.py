"""What goes into a compiled function and what comes out: arrays, scalars, pytrees and writes."""

import array
import dataclasses
import types
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from helpers import equal, raises_at
from support import agrees, assert_same, normal

import treadle as td


def unaligned(x):
    made = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    made[...] = x
    return made


def strided(x):
    made = np.zeros((2 * len(x), 3 * x.shape[1]), x.dtype)[::-2, 1::3]
    made[...] = x
    return made


WRITABLE = [np.copy, np.asfortranarray, strided, unaligned, lambda x: x.astype(">f8")]


def test_any_layout_is_read():
    def function(x):
        return x * 2, x.sum(0), x.T @ x, x[1, 2]

    x = normal(5, 9)
    compiled = agrees(function, x)
    for given in [*(layout(x) for layout in WRITABLE), np.broadcast_to(x[0], x.shape)]:
        given.flags.writeable = False
        assert_same(compiled(given), function(given.astype(np.float64)))


def test_a_write_reaches_the_callers_array_in_any_layout():
    @td.jit
    def bump(x):
        x[1:, ::2] += 1

    want = normal(5, 9)
    want[1:, ::2] += 1
    for layout in WRITABLE:
        x = layout(normal(5, 9))
        assert bump(x) is None
        equal(x, want)
    x.flags.writeable = False
    with raises_at(ValueError, "bump(x)", match="read-only"):
        bump(x)


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def test_dlpack_and_buffer_objects_mix_with_arrays():
    add = td.jit(lambda a, b, c, d: a + b + c + d)
    x = np.arange(3.0)
    got = add(x, OnlyDLPack(x), array.array("d", x), memoryview(x))
    assert type(got) is np.ndarray
    equal(got, 4 * x)


@pytest.mark.parametrize("is_old", [False, True])
def test_bfloat16_through_dlpack_alone(is_old):
    import torch

    tensor = torch.tensor([[1.5, -2.0], [3e20, 0.25]], dtype=torch.bfloat16).T
    offered = OnlyDLPack(tensor)
    if is_old:
        offered.__dlpack__ = lambda stream=None: tensor.__dlpack__()
    got = td.jit(lambda x: x * 2)(offered)
    assert got.dtype == td.bfloat16
    equal(got.astype(np.float32), (tensor * 2).float().numpy())
    with pytest.raises(td.UnsupportedError, match="OnlyDLPack cannot be read"):
        td.jit(lambda x: x * 2)(OnlyDLPack(tensor.to(torch.float8_e4m3fn)))


def test_a_buffer_is_not_copied():
    @td.jit
    def clear(x):
        x[1] = 0

    numbers = array.array("i", [7, 8, 9])
    clear(numbers)
    assert list(numbers) == [7, 0, 9]


def test_one_tensor_makes_the_results_tensors():
    import torch

    both = td.jit(lambda a, b: (a + b, a.sum()))
    total, scalar = both(np.ones(3, np.float32), torch.arange(3.0))
    assert torch.equal(total, torch.tensor([1.0, 2, 3])) and torch.equal(scalar, torch.tensor(3.0))
    assert type(both(np.ones(3, np.float32), np.ones(3, np.float32))[0]) is np.ndarray


def test_tracers_answer_numpy_and_the_array_api():
    def function(x):
        assert x.__array_namespace__() is td
        return np.add(x, 1), np.sum(x), x.mean(), x.__array_namespace__().exp(x)

    x = normal(4)
    assert_same(td.jit(function)(x), (x + 1, x.sum(), x.mean(), np.exp(x)))
    assert type(td.exp(x)) is np.ndarray
    assert_same(td.exp(x), np.exp(x))


class Point(NamedTuple):
    x: object
    y: object


@dataclasses.dataclass
class State:
    level: object
    extra: object = None


def test_pytrees_go_in_and_out():
    def function(tree, *rest, scale=2, **named):
        point, state = tree["b"]
        total = tree["a"][0] + point.y + state.level + rest[0]
        return {"z": [Point(total * scale, None)], "a": State(total, (named.get("k"), "text"))}

    x = np.arange(3.0)
    tree = {"b": (Point(None, x), State(2.0)), "a": [x]}
    got = td.jit(function)(tree, x, k=x)
    assert list(got) == ["z", "a"] and type(got["z"][0]) is Point and type(got["a"]) is State
    assert got["z"][0].y is None and got["a"].extra[1] == "text"
    equal([got["z"][0].x, got["a"].level, got["a"].extra[0]], [6 * x + 4, 3 * x + 2, x])


def test_a_dicts_order_is_kept():
    first = td.jit(lambda table: next(iter(table.values())) + 0)
    assert (first({"a": 1, "b": 2}), first({"b": 2, "a": 1})) == (1, 2)


def test_python_numbers_are_weak_run_time_values():
    def function(x, k, a, z):
        return x * k, x * a, x * z, x.astype(np.int8) + k, k * a

    x = normal(5, dtype=np.float32)
    compiled = agrees(function, x, 2, 0.5, 1j)
    assert_same(compiled(x, -7, 3.25, 2 + 1j), function(x, -7, 3.25, 2 + 1j))
    assert compiled.compile_count == 1
    with raises_at(OverflowError, "np.int8"):
        compiled(x, 300, 1.0, 1j)
    agrees(lambda x, a: x * a, x, np.float64(2))


def test_a_number_that_python_needs_is_guarded():
    def function(x, axis, k):
        return x.sum(axis) * [x[0, 0], "unused", x[1, 1]][k]

    compiled, x = td.jit(function), normal(3, 4)
    for axis, k in [(0, 0), (1, 0), (0, 2), (0, 0), (1, 0)]:
        assert_same(compiled(x, axis, k), function(x, axis, k))
    assert compiled.compile_count == 3


def test_strings_bools_dtypes_and_callables_are_static():
    def function(x, mode, flag, dtype, step):
        return step(x + len(mode) if flag is True else x).astype(dtype)

    compiled, x = td.jit(function), np.arange(3.0)
    calls = [
        ("a", True, np.float32, np.negative),
        ("ab", True, np.float32, np.negative),
        ("a", False, np.float32, np.negative),
        ("a", True, np.dtype("i2"), np.negative),
        ("a", True, np.float32, np.square),
    ]
    for args in calls * 2:
        assert_same(compiled(x, *args), function(x, *args))
    assert compiled.compile_count == len(calls)


def test_an_object_among_the_arguments_is_read_in_every_call():
    class Settings:
        pass

    def function(x, settings, part, skipped):
        return x[part] * settings.inner.gain + settings.table + len(skipped)

    settings, skipped, x = Settings(), {"a"}, np.arange(3.0)
    settings.inner, settings.table = types.SimpleNamespace(gain=2.0), np.zeros(1)
    compiled = td.jit(function)
    for count, change in [
        (1, lambda: None),
        (1, lambda: None),
        (1, lambda: setattr(settings.inner, "gain", 3.0)),
        (1, lambda: setattr(settings, "table", np.ones(1))),
        (1, lambda: skipped.add("b")),
    ]:
        change()
        args = x, settings, slice(1, None), skipped
        equal(compiled(*args), function(*args))
        assert compiled.compile_count == count


def test_an_int_beyond_64_bits_is_static_and_exact():
    assert td.jit(lambda n: n + 1)(2**70).bit_count() == 2


@pytest.mark.parametrize("dtype", [*"?bhilBHILefdFD", ml_dtypes.bfloat16])
def test_every_dtype(dtype):
    x = (np.arange(19) % 5).astype(dtype)
    got = td.jit(lambda x, s: (x + x[::-1] * s, x[3], s, x == s))(x, x[2])
    for a, b in zip(got, (x + x[::-1] * x[2], x[3], x[2], x == x[2])):
        assert (type(a), a.dtype) == (type(b), b.dtype)
        equal(a, b)


@pytest.mark.parametrize("x", [np.array(["a"]), np.array([None])])
def test_other_dtypes_are_refused(x):
    with raises_at(td.TreadleError, "(x)", match="dtype"):
        td.jit(lambda y: y)(x)


def test_a_masked_array_is_not_read_without_its_mask():
    assert td.jit(lambda x: x.sum())(np.ma.masked_array([1.0, 2.0], [True, False])) == 2


def test_results_share_memory_only_where_numpy_would():
    table, x = np.arange(4.0), np.arange(4.0)

    def function(x):
        y = x + 1
        return x, x[1:], table, y, y, y[::2], x + 1, x.copy(), td.zeros(4), td.zeros(4)

    def sharing(f):
        arrays = [x, table, *f(x), *f(x)]
        return [[a.flags.writeable, *(np.shares_memory(a, b) for b in arrays)] for a in arrays]

    assert sharing(td.jit(function)) == sharing(function)


def test_a_returned_argument_that_was_written_is_itself():
    @td.jit
    def bump(x):
        x += 1
        return x

    x = np.zeros(100)
    assert bump(x) is x
    equal(x, np.ones(100))


GAIN = 2.0


def amplify(x):
    return x * GAIN


def test_rebinding_is_noticed(monkeypatch):
    offset = np.zeros(2)
    compiled, x = td.jit(lambda x: amplify(x) + offset), np.ones(2)
    equal(compiled(x), [2, 2])
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    equal(compiled(x), [3, 3])
    offset = np.ones(2)
    equal(compiled(x), [4, 4])
    monkeypatch.setitem(globals(), "amplify", np.negative)
    equal(compiled(x), [0, 0])


@pytest.mark.parametrize("n", [2, 100_000])
def test_a_write_inside_a_frozen_array_waits_for_clear_cache(n):
    table = np.ones(n)
    compiled = td.jit(lambda x: x.sum() * table, freeze=True)
    equal(compiled(np.ones(1)), np.ones(n))
    table[:] = 5
    equal(compiled(np.ones(1)), np.ones(n))
    compiled.clear_cache()
    equal(compiled(np.ones(1)), table)


def test_control_flow_and_transformations_outside_jit_are_never_stale():
    table = np.ones(2)

    def step(carry, x):
        return carry + x * table[0], None

    def loss(x):
        return (x * table).sum()

    slope = td.grad(loss)
    for value in (1, 5):
        table[:] = value
        assert td.scan(step, 0.0, np.ones(3))[0] == 3 * value
        equal(slope(np.ones(2)), table)


def test_writes_go_through_views_helpers_and_out():
    def scale(row):
        row *= 2

    def function(a, b):
        corner = a.T[1:]
        scale(corner[0])
        np.add(a[0], b, out=b)
        old, new = b, np.zeros_like(b)
        for _ in range(3):
            new[1:] = old[:-1] + 1
            old, new = new, old
        return corner, old

    agrees(function, normal(4, 6), normal(6))


def test_a_slice_of_a_new_axis_is_no_broadcast():
    def function(x, k):
        x[:, None][:, 1:] = 7
        x[:, None][:, k:] += 1

    agrees(function, normal(3), 0)


def test_a_write_that_cannot_keep_its_meaning_is_refused():
    def through_a_reshape(x):
        x.T.reshape(-1)[0] = 1
        return x

    with raises_at(td.TraceError, "reshape"):
        td.jit(through_a_reshape)(np.ones((2, 3)))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_write_through_an_alias_that_depends_on_a_branch(sign):
    def function(x):
        y = x if x[0] > 0 else x + 1
        y[0] = 5
        return y

    agrees(function, np.full(3, sign))


def test_arguments_that_interleave_do_not_overlap():
    @td.jit
    def copy(target, source):
        target[...] = source

    z = np.arange(6)
    copy(z[::2], z[1::2])
    equal(z, [1, 1, 3, 3, 5, 5])
    with raises_at(td.TraceError, "copy(z, z[::-1])", match="overlaps"):
        copy(z, z[::-1])


@pytest.mark.parametrize("layout", [np.asfortranarray, strided])
def test_a_reshape_is_a_view_only_of_a_dense_argument(layout):
    def write_through(x):
        x.reshape(-1)[0] = 1

    def read_after(x):
        flat = x.reshape(-1)
        x += 1
        return flat.sum()

    for function in (write_through, read_after):
        compiled = agrees(function, np.zeros((2, 3)), backend="reference")
        with pytest.raises(td.TraceError, match="may or may not copy"):
            compiled(layout(np.zeros((2, 3))))


def test_a_dataclass_keeps_what_post_init_adds():
    @dataclasses.dataclass
    class Circle:
        radius: float

        def __post_init__(self):
            self.area = np.pi * self.radius**2

    compiled = td.jit(lambda circle: 2 * circle.area, backend="reference")
    assert [compiled(Circle(r)) for r in (1.0, 2.0)] == [2 * np.pi, 8 * np.pi]
    assert compiled.compile_count == 1


def test_setting_a_slot_makes_another_static_argument():
    class Settings:
        __slots__ = ("gain",)

    compiled, settings = td.jit(lambda s, x: s.gain * x, backend="reference"), Settings()
    for settings.gain in (1, 2):
        assert compiled(settings, 3.0) == 3 * settings.gain


def test_a_huge_int_after_a_small_one():
    compiled = td.jit(lambda x, n: x * n)
    assert [compiled(1.0, n) for n in (1, 2**70)] == [1.0, 2.0**70]
