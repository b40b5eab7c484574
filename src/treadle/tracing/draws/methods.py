"""Finding the compiled version of a generator's method."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.tracing.draws import distributions, picking, python
from treadle.tracing.draws.source import Source
from treadle.tracing.outside import generators, leases, plans, proxies, purity, python_calls
from treadle.tracing.source import choices
from treadle.tracing.source.functions import converted
from treadle.tracing.trace import current


class _Kind(NamedTuple):
    lease: type[leases.Lease]
    methods: dict[str, Callable[..., Any]]


def _named(*functions: Any) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


# By name, so that `numpy.random` need not be imported. A subclass may draw in some other way.
_KINDS = {
    ("numpy.random._generator", "Generator"): _Kind(
        leases.Lease, distributions.GENERATOR | _named(*picking.SHARED, picking.permuted)
    ),
    ("numpy.random.mtrand", "RandomState"): _Kind(
        leases.LegacyLease, distributions.RANDOM_STATE | _named(*picking.SHARED)
    ),
    ("random", "Random"): _Kind(leases.PythonLease, _named(*python.METHODS)),
}


def compiled(function: proxies.Proxy) -> Callable[..., Any] | None:
    """What to call for a method that draws. None for anything else."""
    real = proxies.real(function)
    cls = type(purity.owner_of(real))
    kind = _KINDS.get((cls.__module__, cls.__name__))
    if kind is None or real.__name__ not in kind.methods or current().world.declare is None:
        return None
    return functools.partial(_draw, function, kind)


def _draw(function: Any, kind: _Kind, /, *args: Any, **kwargs: Any) -> Any:
    world, ref = current().world, proxies.remote(function).ref
    owner = world.script.part(ref, "{}.__self__")
    is_once = world.runs_once() and not world.late.effect
    world.habits.draws_in_turn |= not is_once
    if is_once and (world.habits.draws_early or not world.generators.movable):
        is_free = not world.generators.is_drawn([owner])
        if is_free and plans.is_untraced(function, args, kwargs):
            if world.habits.draws_early:
                return python_calls.call(function, args, kwargs)
            world.generators.movable = True
    source = Source(generators.lend(world, owner, kind.lease), kind.lease is leases.LegacyLease)
    method: Any = kind.methods[ref.value.__name__]
    if (own := converted(method)) is not None:
        return own(source, *args, **kwargs)

    def call(*given: Any) -> Any:
        return method(source, *given[: len(args)], **dict(zip(kwargs, given[len(args) :])))

    return choices.apply(call, *map(choices.narrowed, (*args, *kwargs.values())))
