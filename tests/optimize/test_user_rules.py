import numpy as np
import pytest
from support import agrees, normal

import treadle as td

X = normal(20, 30)


def kept(function, *args, **options):
    """The rules whose nodes are in the optimized graph, which still agrees with NumPy."""
    compiled = agrees(function, *args, backend="reference", tolerance=1e-6, **options)
    return set(compiled.explain(*args).egraph.chosen)


def exp_product(**options):
    rule = td.rewrite(lambda a, b: np.exp(a) * np.exp(b), name="exp-product", **options)
    return rule(lambda a, b: np.exp(a + b))


def both(x):
    return np.exp(x) * np.exp(x[::-1])


def test_a_rule_applies_at_any_rank_and_in_loops_until_it_is_removed():
    def looped(x):
        return td.fori_loop(0, 3, lambda i, x: both(x) / 100, x)

    with exp_product():
        for x in (X, X[0], X.reshape(2, 10, 30).astype(np.float32)):
            assert kept(both, x) == kept(both, x, dynamic=True) == {"exp-product"}
        assert td.jit(looped).explain(X).optimized.count("exp(") == 1
    assert kept(both, X) == set()


def test_exact_takes_only_rules_that_say_they_are():
    with exp_product():
        assert kept(both, X, exact=True) == set()
    with td.rewrite(lambda x: abs(abs(x)), exact=True, name="abs-abs")(lambda x: abs(x)):
        assert td.jit(lambda x: abs(abs(x)), exact=True).explain(X).optimized.count("abs") == 1


def test_constants_axes_and_repeated_arguments_must_agree():
    @td.rewrite(lambda x: (x * 3).sum(axis=0))
    def scale_after(x):
        return x.sum(axis=0) * 3

    with scale_after, td.rewrite(lambda x: np.sqrt(x * x), name="root")(lambda x: abs(x)):
        assert kept(lambda x: (3 * x).sum(axis=0), X) == {"scale_after"}
        assert kept(lambda x: (x * 5).sum(axis=0), X) == set()
        assert kept(lambda x: (x * 3).sum(axis=1), X) == set()
        assert kept(lambda x: np.sqrt(x * x), X) == {"root"}
        assert kept(lambda x, y: np.sqrt(x * y), X, 2 * X) == set()


def test_a_rule_can_have_a_condition_and_examples():
    @td.rewrite(lambda x: x % 8, like=[np.arange(3)], exact=True)
    def mask(x):
        return x & 7 if x.dtype.kind == "i" else None

    with mask:
        assert kept(lambda x: x % 8, np.arange(-20, 20)) == {"mask"}
        assert kept(lambda x: x % 8, X) == set()


def test_a_dearer_form_is_not_used():
    with td.rewrite(lambda x: x + x, name="dear")(lambda x: x / 0.5 + np.tanh(x) * 0):
        report = td.jit(lambda x: x + x, backend="reference").explain(X)
    assert report.egraph.applied["dear"] == 1 and report.optimized == report.graph


def test_a_bad_rule_is_an_error_at_its_own_line():
    with pytest.raises(td.TraceError, match="all its arguments"):
        td.rewrite(lambda x, y: np.exp(x))(lambda x, y: x)
    with pytest.raises(td.UnsupportedError, match="cannot look for `loop`"):
        td.rewrite(lambda x: np.cumsum(x, axis=0))(lambda x: x)
    with pytest.raises(TypeError, match="1 examples"):
        td.rewrite(lambda x: -x, like=[X, X])(lambda x: x)
    with td.rewrite(lambda x: -x, name="rows")(lambda x: x[0]):
        with pytest.raises(td.TraceError, match=r"(?s)'rows' gives f64\[30\].*test_user_rules"):
            td.jit(lambda x: -x)(X)
    with td.rewrite(lambda x: -x)(lambda x: np.cumsum(x, axis=0)):
        with pytest.raises(td.UnsupportedError, match="cannot use `loop`"):
            td.jit(lambda x: -x)(X)
