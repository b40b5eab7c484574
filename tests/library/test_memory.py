"""What libraries ask of an array's memory, and the masked arrays that they make of inputs."""

import numpy as np
import pytest
from tracing.outside.twins import X, twins

import treadle as td


@twins(backend="reference")
def test_require_copies_only_what_it_must(jit):
    def f(x):
        y = np.require(x, float, "W")
        y[0] = 9.0
        return y.sum(), x.flags.writeable, x.flags["C"], (x + 1).flags.writeable

    locked, f = X.copy(), jit(f)
    locked.flags.writeable = False
    arrays = [X.copy(), locked, np.arange(3), np.arange(6.0)[::2]]
    return [f(x) for x in arrays], arrays


@twins
def test_a_shape_is_set_under_every_name(jit):
    def f(x):
        y = z = np.ndarray(len(x))
        y[:] = x
        flat = y[:]
        y.shape = -1, 1
        y[0, 0] = 5.0
        x.shape = len(x)
        for item in x:
            cell = np.atleast_1d(item)
            cell.shape = 1, 1
            z += cell
        return z, flat

    return jit(f)(X)


@pytest.mark.parametrize("view", ["reshape(3)", "ravel()", "view()", "T", "transpose()"])
def test_a_views_shape_is_its_own(view):
    def f(x):
        y = x + 1
        name, _, rest = view.partition("(")
        z = getattr(y, name)(*[3] * ("3" in rest)) if rest else getattr(y, name)
        z.shape = 3, 1
        return y.shape, z.shape

    assert td.jit(f, backend="reference")(X) == f(X)


def in_a_branch(x):
    y = x + 1
    if x[0] < 5:
        y.shape = 3, 1
    return y


def of_an_argument(x):
    x.shape = 3, 1


@pytest.mark.parametrize("function", [in_a_branch, of_an_argument])
def test_a_shape_that_others_would_see_is_refused(function):
    with pytest.raises(td.TraceError, match="reshape"):
        td.jit(function)(X.copy())


@twins
def test_a_masked_array_with_nothing_masked(jit):
    def f(x):
        rows, out = np.ma.atleast_2d(x).T, np.zeros((len(x), 1))
        for t in range(len(rows)):
            if not np.any(np.ma.getmask(rows[t])):
                out[t] = np.dot(np.eye(1), 1.0 - rows[t])
        return out, isinstance(rows, np.ma.MaskedArray), np.ma.asarray(x) * 2

    *rest, masked = jit(f)(X)
    return rest, type(masked), masked.data


@pytest.mark.parametrize("use", [np.log, np.mean, lambda m: 1 / m, lambda m: m.sum()])
def test_what_could_mask_an_element_is_refused(use):
    with pytest.raises(td.UnsupportedError, match="masked array"):
        td.jit(lambda x: use(np.ma.asarray(x)))(X)


@twins(backend="reference")
def test_bottlenecks_reductions(jit):
    bn = pytest.importorskip("bottleneck")
    x = np.array([[1.0, np.nan, 4.0], [2.0, 3.0, 9.0]])
    return jit(lambda x: (bn.nanmean(x), bn.nanstd(x, 1, ddof=1), bn.nanargmax(x[0], 0)))(x)


def test_may_share_memory_says_whether_a_conversion_has_copied():
    def f(x):
        same, wider, own = np.asarray(x), np.asarray(x, complex), x + 1
        pairs = (same, x), (wider, x), (x[1:], x), (own.T, own), (own, x), (x[:0], x), (x.sum(), x)
        pairs += ((np.asarray(row := x[0][None]), row),)
        return [np.may_share_memory(a, b) for a, b in pairs]

    for x in (np.ones((3, 2)), np.ones((1, 2))):
        assert td.jit(f, backend="reference", dynamic=True)(x) == f(x)
    for unsure in (
        lambda x, y: (x, y),
        lambda x, y: (x[:1], x[2:]),
        lambda x, y: (x if x[0] else y + 1, x),
    ):
        with pytest.raises(td.UnsupportedError, match="may_share_memory of these two"):
            td.jit(lambda *given, f=unsure: np.may_share_memory(*f(*given)))(np.ones(3), np.ones(3))
