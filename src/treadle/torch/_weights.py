"""Turning a graph's weights into constants."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from treadle.errors import UnsupportedError
from treadle.torch._metadata import inputs_of, written_in
from treadle.torch._passes import copy_of

# A module that is compiled for several shapes has one copy of each weight, not one for each graph.
_copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def check_devices(tensors: Mapping[str, Any]) -> None:
    for name, x in tensors.items():
        if isinstance(x, torch.Tensor) and x.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(
                f"{name} is on {x.device}, not the CPU or an NVIDIA GPU. Move it with .cpu()."
            )


def frozen_copy(x: torch.Tensor) -> torch.Tensor:
    """The tensor as it is now, in memory that nothing writes to."""
    if (copy := _copies.get(id(x))) is x:
        return x
    if copy is None or (copy.dtype, copy.stride()) != (x.dtype, x.stride()) or not _same(copy, x):
        copy = _copies[id(x)] = x.detach().clone()
        _copies[id(copy)] = copy
    return copy


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(a.itemsize)
    return bits is not None and torch.equal(a.view(bits), b.detach().view(bits))


def with_constants(graph: fx.Graph, weights: Mapping[int, Any]) -> tuple[fx.Graph, list[int]]:
    """A copy of the graph in which the inputs at these positions are constants, unless written to.

    Also gives the positions of the inputs that a caller must still pass.
    """
    copy, live = copy_of(graph), []
    written = written_in(copy.nodes)
    for k, node in enumerate(inputs_of(copy)):
        if k in weights and node not in written:
            node.op = "get_attr"
            node.meta["constant"] = frozen_copy(weights[k]) if node.users else None
        elif "draw" not in node.meta:
            live.append(k)
    return copy, live


def for_each_instance(
    positions: Sequence[int], make: Callable[[dict[int, Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """A function that is made anew for each set of tensors that it is given at these positions.

    Dynamo shares one graph among all modules of a class, and each has weights of its own to freeze.
    """
    made: dict[tuple[int, ...], Callable[..., Any]] = {}

    def call(*given: Any) -> Any:
        key = tuple([id(given[k]) for k in positions])
        if key not in made:
            made[key] = make({k: given[k] for k in positions})
            for k in positions:
                weakref.finalize(given[k], made.pop, key, None)
        return made[key](*given)

    return call


def home_of(module: torch.nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The table that holds a parameter or a buffer, and its key there."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    return owner._parameters if key in owner._parameters else owner._buffers, key
