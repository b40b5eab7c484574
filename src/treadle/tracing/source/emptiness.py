"""The truth of text that is put together at run time, without putting it together."""

from __future__ import annotations

import functools
from typing import Any

from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.source import branches, choices
from treadle.tracing.source.deferred import Call, Field, Text, is_traced
from treadle.tracing.source.functions import run_prelude
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.tracer import Tracer


def _has_number(x: Any) -> bool:
    if isinstance(x, list | tuple | dict):
        return any(map(_has_number, x.values() if isinstance(x, dict) else x))
    return isinstance(x, Tracer | TracedTensor) or choices.holds_numbers(x)


def _shows(render: Any, x: Any) -> Any:
    """Whether one piece is not empty. A number never is."""
    if not is_traced(x):
        return bool(render(x))
    if isinstance(render, Field):
        is_bare = isinstance(x, Text) and render in (Field(), Field(ord("s")))
        return _truth(x) if is_bare else True
    assert isinstance(render, Call)
    if getattr(render.function, "__name__", "") == "join":
        return run_prelude("joins_to_something", render.function.__self__, *x[0])  # type: ignore[attr-defined]
    if render.function is str and len(x[0]) == 1:
        return choices.apply(_shows, Field(), *x[0])
    return _has_number(x) or bool(str(Text([render], [x])))


def _truth(text: Text, start: int = 0) -> Any:
    if start == len(text.renders):
        return False
    first = choices.apply(_shows, text.renders[start], text.operands[start])
    return branches.or_(first, functools.partial(_truth, text, start + 1))


FUNCTIONS[Text, "__bool__"] = _truth
