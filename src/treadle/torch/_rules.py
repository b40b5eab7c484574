"""Writing an operator that has no converter in terms of simpler ones.

Nearly all the rules are PyTorch's own. They are applied one node at a time, and only where needed,
so that linear layers, attention, norms and recurrent layers reach their converters whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.nn.functional import linear
from torch.utils._pytree import tree_map

from treadle.torch._metadata import RECURRENT, is_random, operators
from treadle.torch._registry import F, overloads

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
OWN: dict[Any, Callable[..., Any]] = {}


def decomposes(names: str) -> Callable[[F], F]:
    """Register a rule, written in PyTorch, for these ATen operators."""

    def register(rule: F) -> F:
        OWN.update({op: rule for named in operators(names) for op in overloads(named)})
        return rule

    return register


def rules_for(op: OpOverload) -> list[Callable[..., Any]]:
    """Functions that compute the same as an operator from other ones, best first."""
    rules = [OWN.get(op), getattr(op, "impl_aten", None)]
    if torch.Tag.view_copy in op.tags:
        view = getattr(torch.ops.aten, op._opname.removesuffix("_copy"))
        rules.append(lambda *args, **kwargs: tree_map(torch.clone, view(*args, **kwargs)))
    if op._can_decompose():
        rules.append(op.decompose)
    if op.has_kernel_for_dispatch_key(_COMPOSITE) and _COMPOSITE in op.py_kernels:
        rules.append(lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs))
    if not is_random(op):  # The table's rules would draw other numbers than the kernels do.
        rules.append(decomposition_table.get(op))
    return [rule for rule in rules if rule is not None]


def _with_constant_statistics(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """In eager a norm's mean and scale have no gradient, though its rule would give them one."""
    result, *statistics = decomposition_table[op](*args, **kwargs)
    return result, *(x.detach() for x in statistics)


for _norm in operators("native_layer_norm native_batch_norm _native_batch_norm_legit"):
    OWN.update({op: functools.partial(_with_constant_statistics, op) for op in overloads(_norm)})


@decomposes("native_dropout")
def _dropout(x: Any, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * (kept / (1 - p) if p < 1 else kept), kept.bool()


@decomposes("bernoulli.p")
def _bernoulli(x: Any, p: float, *, generator: Any = None) -> Any:
    return x.new_empty(x.shape).bernoulli_(p, generator=generator)


@decomposes("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Any:
    like = mean + std
    return like.new_empty(like.shape).normal_(generator=generator) * std + mean


@decomposes("multinomial")
def _multinomial(
    weights: Any, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """A race of exponential clocks, as in PyTorch's kernel."""
    if replacement and count > 1:
        return NotImplemented
    valid = (weights >= 0).all() & weights.isfinite().all() & (weights.sum(-1) > 0).all()
    torch._assert_async(valid, "invalid multinomial distribution")
    race = weights / torch.empty_like(weights).exponential_(generator=generator)
    return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices


def _layer_by_layer(op: Any) -> Callable[..., Any]:
    """A stack of recurrent layers with dropout between them."""

    def rule(x: Any, state: Any, weights: Any, biased: bool, layers: int, *settings: Any) -> Any:
        dropout, train, both_ways, batch_first = settings
        if layers == 1:
            return NotImplemented
        ways, count, finals = 1 + both_ways, len(weights) // layers, []
        x = x.transpose(0, 1) if batch_first else x
        for k in range(layers):
            own = tree_map(lambda h, k=k: h[k * ways : (k + 1) * ways], state)
            x = torch.dropout(x.contiguous(), dropout, train) if k else x
            layer = weights[k * count : (k + 1) * count]
            x, *final = op(x, own, layer, biased, 1, 0.0, train, both_ways, False)
            finals.append(final)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals))

    return rule


OWN.update({op: _layer_by_layer(op) for op in RECURRENT})


@decomposes("lstm_cell")
def _lstm_cell(x: Any, state: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    """PyTorch's own rules for the cells write in place, part by part."""
    write, keep, candidate, read = (linear(x, w_ih, b_ih) + linear(state[0], w_hh, b_hh)).chunk(
        4, 1
    )
    c = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * c.tanh(), c


@decomposes("group_norm")
def _group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    """PyTorch's own rule names strides, which fixes every size."""
    grouped = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (groups, -1))
    axes, by_channel = list(range(2, grouped.ndim)), [-1, *[1] * (x.ndim - 2)]
    centred = grouped - grouped.mean(axes, keepdim=True)
    y = (centred * ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()).flatten(1, 2)
    y = y if weight is None else y * weight.view(by_channel)
    return (y if bias is None else y + bias.view(by_channel)).to(x.dtype)


@decomposes("nll_loss_nd")
def _nll_loss(
    x: Any, target: Any, weight: Any = None, reduction: int = 1, ignore_index: Any = -100
) -> Any:
    """PyTorch's own rule imports SymPy. `reduction` counts none, mean and sum from 0."""
    axis = min(x.ndim - 1, 1)
    if axis < 0 or target.ndim != x.ndim - 1 or target.dtype is not torch.int64:
        return NotImplemented
    sizes = zip([*x.shape[:axis], *x.shape[axis + 1 :]], target.shape)
    if any(m != n for m, n in sizes) or (weight is not None and weight.shape != (x.size(axis),)):
        return NotImplemented
    counts = target != ignore_index
    classes = target.masked_fill(~counts, 0)
    losses, shares = -x.gather(axis, classes.unsqueeze(axis)).squeeze(axis), counts.to(x.dtype)
    if weight is not None:
        shares = weight.gather(0, classes.flatten()).view(classes.shape).masked_fill(~counts, 0)
        losses = losses * shares
    losses = losses.masked_fill(~counts, 0)
    return losses if not reduction else losses.sum() / (shares.sum() if reduction == 1 else 1)


def _reduced(losses: Any, reduction: int) -> Any:
    return losses if not reduction else losses.mean() if reduction == 1 else losses.sum()


@decomposes("mse_loss")
def _mse_loss(x: Any, target: Any, reduction: int = 1) -> Any:
    return _reduced((x - target).square(), reduction)


@decomposes("huber_loss")
def _huber_loss(x: Any, target: Any, reduction: int = 1, delta: Any = 1.0) -> Any:
    gap = (x - target).abs()
    return _reduced(torch.where(gap < delta, gap * gap / 2, delta * (gap - delta / 2)), reduction)


@decomposes("embedding_renorm")
def _embedding_renorm(weight: Any, indices: Any, max_norm: float, norm_type: float) -> Any:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    shrunk = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return weight.index_put((indices.flatten(),), shrunk)


@decomposes("cov")
def _cov(x: Any, *, correction: Any = 1, fweights: Any = None, aweights: Any = None) -> Any:
    """PyTorch's own rule branches on the weights' values."""
    if x.ndim > 2 or x.dtype is torch.bool or (fweights is None and aweights is None):
        return NotImplemented
    x = x if x.ndim == 2 else x.reshape(1, -1)
    given = [w for w in (fweights, aweights) if w is not None]
    for weights, is_real in ((fweights, False), (aweights, True)):
        if weights is not None:
            if weights.shape != x.shape[1:] or weights.is_floating_point() != is_real:
                return NotImplemented
            torch._assert_async((weights >= 0).all(), "cov(): weights cannot be negative")
    weights = given[0] if len(given) == 1 else fweights * aweights
    total = weights.sum()
    torch._assert_async(total != 0, "cov(): weights sum to zero, can't be normalized")
    centred = x - ((x * weights).sum(1) / total)[:, None]
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).t().conj() / (total - lost).clamp(min=0)).squeeze()


@decomposes("gru_cell")
def _gru_cell(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    new, old = linear(x, w_ih, b_ih).chunk(3, 1), linear(h, w_hh, b_hh).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return (h - candidate) * keep + candidate
