"""Keeping the time axis of recurrent layers symbolic while PyTorch traces them for us.

To learn the shapes of a layer's results PyTorch runs it step by step on fake tensors, which fixes
the length. The kernels here give the shapes alone. They stand aside for any other tracing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.symbolic_convert import tls as dynamo
from torch._subclasses.fake_tensor import FakeTensor

from treadle.torch._metadata import RECURRENT

_capturing: ContextVar[bool] = ContextVar("capturing", default=False)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Mark the tracing that happens meanwhile as ours."""
    token = _capturing.set(True)
    try:
        yield
    finally:
        _capturing.reset(token)


def _is_ours() -> bool:
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return False  # The kernel's own operators are being recorded, so it must be the real one.
    output = getattr(getattr(dynamo, "current_tx", None), "output", None)
    backend = getattr(getattr(output, "compiler_fn", None), "_compiler_name", None)
    return _capturing.get() or backend == "treadle"


def _shapes(x: Any, state: Any, weights: Any, *settings: Any) -> tuple[Any, ...]:
    *_, both_ways, batch_first = settings
    states = state if isinstance(state, tuple | list) else [state]
    # Through this sum, the results require gradients if anything that they depend on does.
    seed = sum(t.sum() for t in (x, *states, *weights))
    x = x.transpose(0, 1) if batch_first else x
    outputs = seed + x.new_empty(x.shape[0], x.shape[1], states[0].shape[-1] * (1 + both_ways))
    finals = [seed + h.new_empty(h.shape) for h in states]
    return outputs.transpose(0, 1) if batch_first else outputs, *finals


def _kernel(original: Callable[..., Any], *args: Any) -> Any:
    return (_shapes if isinstance(args[0], FakeTensor) and _is_ours() else original)(*args)


for _op in RECURRENT:
    for _key, _original in list(_op.py_kernels.items()):
        _op.py_kernels[_key] = functools.partial(_kernel, _original)
    _op._dispatch_cache.clear()
