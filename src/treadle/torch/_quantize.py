"""Storing a module's linear and embedding weights in 8 or 4 bits."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from treadle.api import quantizing
from treadle.errors import UnsupportedError, located
from treadle.graph.quantized import Format, decode
from treadle.pages import aligned_copy
from treadle.torch._registry import converter
from treadle.tracing.operands import conform, dequantized
from treadle.tracing.tracer import wrap

M = TypeVar("M", bound=nn.Module)


def _dequantize(
    blocks: torch.Tensor, rows: int, columns: int, bits: int, group: int, rounds: bool
) -> torch.Tensor:
    form = Format(rows, columns, bits, group, rounds)
    return torch.from_numpy(decode(blocks.numpy(), **form._asdict()))


def _shape(blocks: torch.Tensor, rows: int, columns: int, *options: Any) -> torch.Tensor:
    return blocks.new_empty((rows, columns), dtype=torch.float32)


# `torch.library.custom_op` would look through every imported module for this one's source.
_LIBRARY = torch.library.Library("treadle", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "dequantize(Tensor blocks, SymInt rows, SymInt columns, SymInt bits, SymInt group, bool rounds)"
    " -> Tensor"
)
_LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_LIBRARY.impl("dequantize", _shape, "Meta")  # type: ignore[no-untyped-call]


@converter(torch.ops.treadle.dequantize.default)
def _convert(blocks: Any, *fields: Any) -> Any:
    form = Format(*fields)
    stored = conform(blocks.value, form.stored_shape, "a quantized weight has changed its shape")
    return dequantized(wrap(stored), form)


class Dequantize(nn.Module):
    """The parametrization that makes a weight of its blocks."""

    def __init__(self, form: Format) -> None:
        super().__init__()
        self.fields = tuple(form)

    def forward(self, blocks: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = torch.ops.treadle.dequantize(blocks, *self.fields)
        return weight


def quantize(module: M, bits: int = 8, *, group: int = 32, activations: int | None = None) -> M:
    """Stores the float32 weights of each `nn.Linear` and `nn.Embedding` as `td.quantize` does.

    The module is changed in place, and returned. Each `weight` is then decoded when it is read,
    and gets no gradient; compiled code reads it as it is stored. Tied weights stay tied.
    """
    layers = [
        (name, layer)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Embedding)
        and not parametrize.is_parametrized(layer, "weight")
        and getattr(layer, "max_norm", None) is None  # That writes to the weight.
        and layer.weight.numel()
    ]
    made: dict[int, tuple[nn.Parameter, Format]] = {}
    for name, layer in layers:  # Nothing changes until every weight has been found fit.
        if layer.weight.dtype != torch.float32:
            message = f"{name or 'the module'} has {layer.weight.dtype} weights"
            raise UnsupportedError(located(f"{message}. Call .float() on the module first."))
        if id(layer.weight) not in made:
            small = quantizing.quantize(layer.weight, bits, group=group, activations=activations)
            blocks = nn.Parameter(
                torch.from_numpy(aligned_copy(small._blocks)), requires_grad=False
            )
            made[id(layer.weight)] = blocks, small._format
    for layer, (blocks, form) in [(layer, made[id(layer.weight)]) for _, layer in layers]:
        layer.weight = blocks
        parametrize.register_parametrization(layer, "weight", Dequantize(form), unsafe=True)
    return module
