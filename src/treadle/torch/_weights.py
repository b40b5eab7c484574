"""Turning a graph's weights into constants."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from treadle.errors import UnsupportedError
from treadle.torch._metadata import inputs_of, written_in

# A module that is compiled for several shapes has one copy of each weight, not one for each graph.
_copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def require_cpu(tensors: Mapping[str, Any]) -> None:
    for name, x in tensors.items():
        if isinstance(x, torch.Tensor) and x.device.type != "cpu":
            raise UnsupportedError(
                f"{name} is on {x.device}, and Treadle runs on the CPU only. Move it with .cpu()."
            )


def frozen_copy(x: torch.Tensor) -> torch.Tensor:
    """The tensor as it is now, in memory that nothing writes to."""
    copy = _copies.get(id(x))
    if copy is None or (copy.dtype, copy.stride()) != (x.dtype, x.stride()) or not _same(copy, x):
        copy = _copies[id(x)] = x.detach().clone()
    return copy


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(a.itemsize)
    return bits is not None and torch.equal(a.view(bits), b.detach().view(bits))


def hold_constants(graph: fx.Graph, weights: Mapping[int, torch.Tensor], count: int) -> list[int]:
    """Make constants of these inputs, by position, except those that the graph writes to.

    Returns the positions, among the first `count`, of those that are still inputs.
    """
    nodes, written, held = inputs_of(graph), written_in(graph.nodes), set()
    for k, x in weights.items():
        if nodes[k] not in written:
            nodes[k].op = "get_attr"
            nodes[k].meta["constant"] = frozen_copy(x) if nodes[k].users else None
            held.add(k)
    return [k for k in range(count) if k not in held]
