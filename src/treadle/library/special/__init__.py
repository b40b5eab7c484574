"""`erf`, `rsqrt`, and the functions of `scipy.special`, once the user has imported it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from treadle.graph import formula as f
from treadle.graph import ops
from treadle.graph.dtypes import FLOAT64, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Value
from treadle.library.arguments import as_array
from treadle.library.elements.elementwise import where
from treadle.library.memory_order import with_numpys_order
from treadle.library.nn import activations, rows
from treadle.library.nn.arguments import finished, float_type, working
from treadle.library.registry import compiled, unsupported
from treadle.library.special import beta, formulas
from treadle.library.ufuncs import Ufunc
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift, value_of
from treadle.tracing.tracer import wrap
from treadle.transforms.partials import digamma


@compiled
def erf(x: Any) -> Any:
    """The error function."""
    return finished(f.erf(working(x, float_type(x))), float_type(x))


@compiled
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    dtype = lift(x).dtype if kind(lift(x).dtype) == "c" else float_type(x)
    return finished(1 / f.sqrt(working(x, dtype)), dtype)


# These are accurate in the precision of their operands.
_DIRECT: dict[str, Callable[..., Term]] = {
    "cbrt": f.lifted(ops.cbrt),
    "erf": f.erf,
    "erfc": f.erfc,
    "exp10": lambda x: f.power(10, x),
    "exp2": f.lifted(ops.exp2),
    "expit": activations.logistic,
    "expm1": f.expm1,
    "gammaln": lambda x: f.where(f.is_inf(x), x, f.lgamma(x)),
    "gammasgn": formulas.gammasgn,
    "huber": formulas.huber,
    "log1p": f.log1p,
    "log_expit": lambda x: -activations.log1p_exp(-x),
    "logit": formulas.logit,
    "xlog1py": lambda x, y: formulas.times_log(x, y, f.log1p, 0),
    "xlogy": lambda x, y: formulas.times_log(x, y, f.log, 1),
}
# These work in float64.
_WIDE: dict[str, Callable[..., Term]] = {
    "beta": formulas.beta,
    "betainc": lambda a, b, x: beta.betainc(a, b, x)[0],
    "betaincc": lambda a, b, x: beta.betainc(a, b, x)[1],
    "betaln": formulas.betaln,
    "binom": formulas.binom,
    "boxcox": lambda x, power: formulas.boxcox(x, f.log(x), power),
    "boxcox1p": lambda x, power: formulas.boxcox(1 + x, f.log1p(x), power),
    "chdtr": lambda df, x: formulas.incomplete_gamma(0.5 * df, 0.5 * x)[0],
    "chdtrc": lambda df, x: formulas.incomplete_gamma(0.5 * df, 0.5 * x)[1],
    "digamma": lambda x: f.where(
        x.eq(0), -1 / x, f.where(formulas.is_pole(x), math.nan, digamma(x))
    ),
    "entr": formulas.entr,
    "erfcinv": formulas.erfcinv,
    "erfcx": formulas.erfcx,
    "erfinv": formulas.erfinv,
    "exprel": formulas.exprel,
    "fdtr": lambda dfn, dfd, x: beta.fisher(dfn, dfd, x)[0],
    "fdtrc": lambda dfn, dfd, x: beta.fisher(dfn, dfd, x)[1],
    "gamma": formulas.gamma,
    "gammainc": lambda a, x: formulas.incomplete_gamma(a, x)[0],
    "gammaincc": lambda a, x: formulas.incomplete_gamma(a, x)[1],
    "kl_div": formulas.kl_div,
    "log_ndtr": formulas.log_ndtr,
    "loggamma": lambda x: f.where(x < 0, math.nan, f.lgamma(x)),
    "ndtr": formulas.ndtr,
    "ndtri": formulas.ndtri,
    "pdtr": lambda k, m: f.where(k < 0, math.nan, formulas.incomplete_gamma(f.floor(k) + 1, m)[1]),
    "pdtrc": lambda k, m: f.where(k < 0, math.nan, formulas.incomplete_gamma(f.floor(k) + 1, m)[0]),
    "rel_entr": formulas.rel_entr,
    "rgamma": formulas.rgamma,
    "stdtr": beta.stdtr,
}


def _builder(name: str) -> Callable[..., Value]:
    def build(*values: Value) -> Value:
        dtype = values[0].dtype
        if kind(dtype) != "f":
            unsupported(f"scipy.special.{name} of {dtype} numbers")
        if name in _DIRECT:
            return _DIRECT[name](*map(Term, values)).value
        return _WIDE[name](*(Term(x).cast(FLOAT64) for x in values)).cast(dtype).value

    return build


def _factorial(n: Any, exact: bool = False) -> Any:
    if exact:
        unsupported("scipy.special.factorial with exact=True")
    x = Term(value_of(n, FLOAT64))
    return wrap(f.where(x < 0, 0, formulas.gamma(x + 1)).value)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    """SciPy's, in which what is finite beside an infinity has no share."""
    x = as_array(x)
    is_lost = (x.max(axis, keepdims=True) == math.inf) & (x < math.inf)
    return where(is_lost, -math.inf, rows.log_softmax(x, axis))[()]


def _register() -> None:
    from scipy import special

    binom = Ufunc(special.binom, _builder("binom"))

    def comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
        if exact:
            unsupported("scipy.special.comb with exact=True")
        n, k = as_array(N), as_array(k)
        if repetition:
            return where((k == 0) & (n >= 0), 1, binom(n + k - 1, k))[()]
        return where((k >= 0) & (k <= n), binom(n, k), 0)[()]

    for name in _DIRECT | _WIDE:
        Ufunc(getattr(special, name), _builder(name))
    others: dict[str, Callable[..., Any]] = {
        "comb": comb,
        "factorial": _factorial,
        "log_softmax": _log_softmax,
        "logsumexp": rows.logsumexp,
        "softmax": lambda x, axis=None: rows.softmax(x, axis),
        "softplus": lambda x: activations.softplus(x),
    }
    for name, function in others.items():
        if hasattr(special, name):
            FUNCTIONS[getattr(special, name)] = with_numpys_order(name, function)


FUNCTIONS.when_imported("scipy.special", _register)
