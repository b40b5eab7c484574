"""Tensors on a GPU. A call that has one runs there, and all the tensors that it makes are there.

PyTorch's own code still sees operands on the CPU, so a GPU that is named is exchanged for that.
"""

from __future__ import annotations

from typing import Any

import torch

from treadle.errors import UnsupportedError, located
from treadle.torch._source.session import session
from treadle.tracing.gpu_arrays import is_on_gpu

CPU = torch.device("cpu")


def _gpu() -> torch.device | None:
    world = session().world
    if (ref := world.gpu) is None:
        return None
    ordinal = world.script.read("{}.origin.ordinal", f"the device of {ref.name}", ref)
    return torch.device("cuda", world.script.fix(ordinal))


def device_of(x: Any) -> torch.device:
    is_callers_on_cpu = x._ref is not None and not is_on_gpu(x._ref.value)
    return CPU if is_callers_on_cpu else _gpu() or CPU


def _named(device: Any) -> torch.device:
    return torch.device("cuda", device) if type(device) is int else torch.device(device)


def for_operands(device: Any) -> Any:
    """What PyTorch is told in place of a device that the function names."""
    if device is None or (wanted := _named(device)).type != "cuda":
        return device
    if (gpu := _gpu()) is not None and wanted.index is None:
        wanted = torch.device("cuda", session().ask(torch.cuda.current_device, "the current GPU"))
    if wanted != gpu:
        problem = f"a tensor cannot be on {wanted}: this call runs on {gpu or 'the CPU'}"
        raise UnsupportedError(located(problem))
    return CPU


def for_move(x: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of `x.to`, which must copy where PyTorch's does."""
    first = args[0] if args else kwargs.get("device", kwargs.get("other"))
    if isinstance(first, str | int | torch.device):
        wanted = _named(first)
        args = (for_operands(first), *args[1:]) if args else args
    elif isinstance(first, torch.Tensor):
        wanted = first.device
    else:
        return args, kwargs
    if wanted.type == "cpu" and device_of(x) != CPU:
        problem = "a tensor cannot leave the GPU inside a compiled function"
        raise UnsupportedError(located(f"{problem}. Move the result afterwards."))
    moves = wanted.type == "cuda" and device_of(x) == CPU
    return args, kwargs | ({"copy": True} if moves else {})


def _casts() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def refuse_autocast(in_each_call: bool = False) -> None:
    """Its rules for a GPU are not those that operands on the CPU get."""
    if session().ask(_casts, "autocast") if in_each_call else _casts():
        advice = 'Use torch.compile(backend="treadle"), or tensors of the narrow dtype.'
        raise UnsupportedError(located(f"autocast cannot be compiled for a GPU. {advice}"))
