"""The methods of SciPy's distributions of one variable, frozen or not."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from scipy import stats

from treadle.errors import located
from treadle.graph import formula as f
from treadle.graph.dtypes import FLOAT64, kind
from treadle.graph.formula import Term, where
from treadle.library.arguments import as_array
from treadle.library.objects.base import Model
from treadle.library.registry import unsupported
from treadle.library.special.formulas import INF, NAN
from treadle.library.stats.families import CONTINUOUS, DISCRETE, Family, log_of
from treadle.tracing.dispatch import DECLINED, FUNCTIONS
from treadle.tracing.operands import broadcast_shapes, broadcast_to, value_of
from treadle.tracing.outside import proxies
from treadle.tracing.source.calls import callee
from treadle.tracing.tracer import wrap

_TAILS = ("cdf", "sf", "logcdf", "logsf")
_FROZEN = (*_TAILS, "pdf", "logpdf", "pmf", "logpmf", "ppf", "isf")


class _Distribution:
    """A family, with a location and, if it is continuous, a scale."""

    def __init__(self, name: str, family: Family, is_discrete: bool) -> None:
        self.name, self.family, self.is_discrete = name, family, is_discrete
        either = inspect.Parameter.POSITIONAL_OR_KEYWORD
        shapes = (getattr(stats, name).shapes or "").replace(",", " ").split()
        defaults = [("loc", 0), ("scale", 1)][: 2 - is_discrete]
        self.parameters = [inspect.Parameter(x, either) for x in shapes]
        self.parameters += [inspect.Parameter(x, either, default=n) for x, n in defaults]

    def bind(self, point: str | None, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        first = [inspect.Parameter(point, self.parameters[0].kind)] if point else []
        try:
            bound = inspect.Signature([*first, *self.parameters]).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(located(f"scipy.stats.{self.name}: {error}")) from None
        bound.apply_defaults()
        return list(bound.args)

    def freeze(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.bind(None, args, kwargs)
        return Frozen(proxies.real(owner), args, kwargs)

    def call(self, method: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_quantile = method in ("ppf", "isf")
        if is_quantile and self.family.quantile is None:
            return DECLINED
        given = self.bind("q" if is_quantile else "k" if self.is_discrete else "x", args, kwargs)
        arrays = [as_array(x) for x in given + [1] * self.is_discrete]
        if any(kind(x.dtype) == "c" for x in arrays):
            unsupported(f"scipy.stats.{self.name} of complex numbers")
        shape = broadcast_shapes(*(x.dims for x in arrays))
        if not is_quantile:  # In the precision that SciPy has for this step.
            shifted = arrays[0] - arrays[-2]
            arrays[0] = shifted if self.is_discrete else shifted / arrays[-1]
        # A scalar stays one, so that what depends only on parameters is found once.
        values = (value_of(x, FLOAT64) for x in arrays)
        x, *shapes, loc, scale = (Term(broadcast_to(y, shape) if y.shape else y) for y in values)
        x = x.broadcast(*shape)
        valid = (scale > 0) & ~f.is_nan(x)
        valid = valid & self.family.valid(*shapes) if shapes else valid
        if is_quantile:
            found = self.quantile(x, shapes, upper=method == "isf") * scale + loc
        elif method in _TAILS:
            found = self.tail(x, shapes, method.endswith("sf"), method.startswith("log"))
        elif method.startswith("log"):
            found = self.density(x, shapes, True) - f.log(scale)
        else:
            found = self.density(x, shapes, False) / scale
        if self.is_discrete and method == "logcdf":  # SciPy's is 0 there, whatever the parameters.
            valid = valid | (x >= self.family.support(*shapes)[1])
        return wrap(where(valid, found, NAN).value)

    def density(self, x: Term, shapes: list[Term], is_log: bool) -> Term:
        family = self.family
        low, high = family.support(*shapes)
        inside = (x > low) & (x < high) if family.is_open else (x >= low) & (x <= high)
        inside = inside & f.floor(x).eq(x) if self.is_discrete else inside
        if is_log:
            return where(inside, family.log_density(x, *shapes), -INF)
        if family.density is None:
            return where(inside, f.exp(family.log_density(x, *shapes)), 0)
        return where(inside, family.density(x, *shapes), 0)

    def tail(self, x: Term, shapes: list[Term], upper: bool, is_log: bool) -> Term:
        family = self.family
        low, high = family.support(*shapes)
        point = f.floor(x) if self.is_discrete else x
        if is_log and family.log_tails is not None:
            found = family.log_tails(point, *shapes)[upper]
        else:
            tails = family.tails(point, *shapes)
            found = log_of(tails[upper], tails[not upper]) if is_log else tails[upper]
        ends = (-INF, 0) if is_log else (0, 1)
        before = x < low if self.is_discrete else x <= low
        return where(x >= high, ends[not upper], where(before, ends[upper], found))

    def quantile(self, q: Term, shapes: list[Term], upper: bool) -> Term:
        assert self.family.quantile is not None
        low, high = self.family.support(*shapes)
        below, above = (1 - q, q) if upper else (q, 1 - q)
        found = self.family.quantile(below, above, *shapes)
        found = where(below.eq(0), low, where(above.eq(0), high, found))
        return where((q >= 0) & (q <= 1), found, NAN)


def _of_frozen(method: str, frozen: Any, /, *given: Any, **named: Any) -> Any:
    args, kwds = (proxies.resolved(x) for x in (frozen.args, frozen.kwds))
    return callee(getattr(frozen.dist, method))(*given, *named.values(), *args, **kwds)


class Frozen(Model):
    what = "a distribution"

    def __init__(self, dist: Any, args: Any, kwds: Any) -> None:
        vars(self).update(dist=dist, args=args, kwds=kwds)

    def __reaches__(self) -> tuple[Any, ...]:
        return self.dist, self.args, self.kwds

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return lambda dist, args, kwds: dist(*args, **kwds), self.__reaches__()

    def __stands_for__(self) -> Any:
        return _example(self.dist)

    def __getattr__(self, name: str) -> Any:
        if name in _FROZEN and hasattr(self.dist, name):
            return functools.partial(_of_frozen, name, self)
        return super().__getattr__(name)


@functools.lru_cache(maxsize=64)
def _example(dist: Any) -> Any:
    return dist(*[1] * dist.numargs)


def register() -> None:
    for families, density in ((CONTINUOUS, "pdf"), (DISCRETE, "pmf")):
        for name, family in families.items():
            ours, cls = _Distribution(name, family, density == "pmf"), type(getattr(stats, name))
            FUNCTIONS[cls, "__call__"] = FUNCTIONS[cls, "freeze"] = ours.freeze
            for method in (*_TAILS, density, f"log{density}", "ppf", "isf"):
                FUNCTIONS[cls, method] = functools.partial(ours.call, method)
    for cls in (type(_example(stats.norm)), type(_example(stats.poisson))):
        FUNCTIONS.update({(cls, name): functools.partial(_of_frozen, name) for name in _FROZEN})
