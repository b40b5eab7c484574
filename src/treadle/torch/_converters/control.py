"""PyTorch's higher-order operators as Treadle's loops and branches.

Each takes its subgraphs as functions, then flat lists of operands. `extra` is what the body closes
over. The `dim` and `reverse` of a scan are already moves and flips around it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle.api import control
from treadle.torch._registry import converts
from treadle.tracing.operands import truth
from treadle.tracing.regions import trace_branches

Body = Callable[..., Any]
Operands = Sequence[Any]


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


@converts("higher_order::scan")
def _scan(body: Body, init: Operands, xs: Operands, extra: Operands = (), **_: Any) -> Any:
    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _listed(body(*carry, *x, *extra))
        return results[: len(init)], results[len(init) :]

    carry, ys = control.scan(step, list(init), list(xs))
    return [*carry, *ys]


@converts("higher_order::associative_scan")
def _associative_scan(body: Body, xs: Operands, extra: Operands = ()) -> Any:
    return control.associative_scan(lambda a, b: _listed(body(*a, *b, *extra)), list(xs))


@converts("higher_order::map_impl")
def _map(body: Body, xs: Operands, extra: Operands = ()) -> Any:
    return control.map(lambda x: _listed(body(*x, *extra)), list(xs))


@converts("higher_order::while_loop")
def _while_loop(test: Body, body: Body, init: Operands, extra: Operands = (), **_: Any) -> Any:
    return control.while_loop(
        lambda state: _listed(test(*state, *extra))[0],
        lambda state: _listed(body(*state, *extra)),
        list(init),
    )


@converts("higher_order::cond")
def _cond(pred: Any, if_true: Body, if_false: Body, operands: Operands = ()) -> Any:
    results: list[Any] = []

    def run(branch: Body) -> list[Any]:
        results[:] = _listed(branch(*operands))
        return [x for x in results if x is not None]

    def names() -> list[str]:
        return [f"result {k} of torch.cond" for k, x in enumerate(results) if x is not None]

    branches = [functools.partial(run, branch) for branch in (if_false, if_true)]
    chosen = iter(trace_branches(truth(pred), branches, names, resizable=True))
    return [x if x is None else next(chosen) for x in results]
