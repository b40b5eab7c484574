"""Functions that normalise along axes: softmax, the norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from treadle.errors import ShapeError, TraceError, located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL, DType, kind
from treadle.graph.formula import Term
from treadle.graph.sizes import Shape
from treadle.library.nn.arguments import finished, float_type, working
from treadle.library.registry import compiled
from treadle.tracing.operands import (
    axes_of,
    broadcast_all,
    broadcast_shapes,
    broadcast_to,
    conform,
    describe,
    lift,
    shape_of,
    value_of,
)
from treadle.tracing.trace import current
from treadle.transforms.custom import stop_gradient
from treadle.transforms.partials import with_slopes_of


def _peak(x: Term, axes: Sequence[int]) -> Term:
    """The largest element, which is subtracted to keep `exp` in range and cancels afterwards."""
    return Term(stop_gradient(x.value)).reduce("maximum", *axes, keep=True)


def _mask(where: Any, x: Term) -> Term:
    return Term(broadcast_to(value_of(where, BOOL), x.shape, "cannot broadcast the mask from"))


def _logits(x: Any, axis: Any, where: Any) -> tuple[Term, tuple[int, ...], DType]:
    """`x` less its peak, and -inf where it is masked."""
    dtype = float_type(x)
    term = working(x, dtype)
    if where is not None:
        term = f.where(_mask(where, term), term, -math.inf)
    axes = axes_of(axis, term.rank) if term.rank else ()
    return term - _peak(term, axes), axes, dtype


@compiled
def softmax(x: Any, axis: Any = -1, where: Any = None) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`. Elements outside the mask `where` give 0."""
    logits, axes, dtype = _logits(x, axis, where)
    result = f.exp(logits) / f.exp(logits).reduce("add", *axes, keep=True)
    return finished(result if where is None else f.where(_mask(where, result), result, 0), dtype)


@compiled
def log_softmax(x: Any, axis: Any = -1, where: Any = None) -> Any:
    """The logarithm of `softmax`, without its underflow."""
    logits, axes, dtype = _logits(x, axis, where)
    result = logits - f.log(f.exp(logits).reduce("add", *axes, keep=True))
    if where is not None:
        result = f.where(_mask(where, result), result, -math.inf)
    return finished(result, dtype)


@compiled
def logsumexp(
    a: Any,
    axis: Any = None,
    b: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: Any = None,
) -> Any:
    """`log(sum(b * exp(a)))` without overflow. `return_sign` takes the sum's sign apart."""
    dtype = float_type(a, b)
    x = working(a, dtype)
    weights = x.like(1)
    if b is not None:
        x, weights = map(Term, broadcast_all([x.value, working(b, dtype).value]))
    if where is not None:
        x = f.where(_mask(where, x), x, -math.inf)
    axes = axes_of(axis, x.rank) if x.rank else ()
    peak = _peak(x if b is None else f.where(weights.eq(0), -math.inf, x), axes)
    peak = f.where(f.is_finite(peak), peak, 0)
    if b is not None:  # A term of no weight has a slope in that weight, but must not add a NaN.
        x = f.where(weights.eq(0) & ~f.is_finite(f.exp(x - peak)), -math.inf, x)
    terms = weights * f.exp(x - peak)

    def summed(y: Term) -> Term:
        return y.reduce("add", *axes, keep=True)

    def log(y: Term) -> Term:
        return f.log(abs(y) if return_sign else y)

    # The largest terms are summed apart, so that `log1p` sees others that are far smaller.
    most, rest = summed(f.where(x.eq(peak), weights, 0)), summed(f.where(x.eq(peak), 0, terms))
    total, apart = most + rest, f.log1p(rest / most) + log(most)
    value = f.where(f.is_finite(apart), apart, log(total))
    if b is not None:  # Weights may overflow their sum.
        value = f.where(f.is_inf(total), log(summed(terms * 2.0**-64)) + 64 * math.log(2), value)
    results = [with_slopes_of(value, log(summed(terms))) + peak]
    if return_sign:
        results.append(f.where(total > 0, 1, f.where(total < 0, -1, total)))
    left = [n for k, n in enumerate(x.shape) if k not in axes]
    arrays = tuple(finished(y if keepdims else y.reshape(*left), dtype) for y in results)
    return arrays if return_sign else arrays[0]


@compiled
def plain_logsumexp(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """As PyTorch computes it, which takes less time, and has fewer digits in a result near 0."""
    x = working(a, dtype := float_type(a))
    axes = axes_of(axis, x.rank) if x.rank else ()
    peak = f.where(f.is_finite(peak := _peak(x, axes)), peak, 0)
    result = f.log(f.exp(x - peak).reduce("add", *axes, keep=True)) + peak
    left = [n for k, n in enumerate(x.shape) if k not in axes]
    return finished(result if keepdims else result.reshape(*left), dtype)


def _is_array(shape: Any) -> bool:
    """Whether what stands in the place of `normalized_shape` is a weight."""
    return hasattr(shape, "dtype") and kind(lift(shape).dtype) == "f"


def _normalised(
    x: Any, shape: Any, weight: Any, bias: Any, eps: Any, axis: Any, centred: bool
) -> Any:
    dtype = float_type(x, weight, bias)
    term = working(x, dtype)
    if shape is not None:
        if axis is not None:
            raise TraceError(located("a norm takes normalized_shape or axis, not both"))
        last = shape_of(shape)
        kept = term.shape[: max(term.rank - len(last), 0)]
        conform(term.value, (*kept, *last), "normalized_shape must match the last axes")
        axis = tuple(range(-len(last), 0))
    axes = sorted(axes_of(-1 if axis is None else axis, term.rank))
    count = f.size_term(sizes.product(term.shape[k] for k in axes)).cast(term.dtype)

    def parameter(given: Any, name: str) -> Term:
        value, what = working(given, dtype).value, f"cannot broadcast the {name} from"
        if value.rank > len(axes):
            return Term(broadcast_to(value, term.shape, what))
        value = broadcast_to(value, tuple(term.shape[k] for k in axes), what)
        return Term(ops.broadcast(value, term.shape, axes))

    if centred:
        term = term - term.reduce("add", *axes, keep=True) / count
    spread = (term * term).reduce("add", *axes, keep=True) / count
    term = term * (1 / f.sqrt(spread + working(eps, dtype)))
    term = term if weight is None else term * parameter(weight, "weight")
    return finished(term if bias is None else term + parameter(bias, "bias"), dtype)


@compiled
def layer_norm(
    x: Any,
    normalized_shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *,
    axis: Any = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, by default over the last axis.

    `normalized_shape` names the last axes by their sizes. It may be left out, as in
    `layer_norm(x, weight, bias)`.
    """
    if _is_array(normalized_shape):
        if weight is not None and bias is not None:
            eps, bias = bias, None
        bias = weight if bias is None else bias
        normalized_shape, weight = None, normalized_shape
    return _normalised(x, normalized_shape, weight, bias, eps, axis, centred=True)


@compiled
def rms_norm(
    x: Any, normalized_shape: Any = None, weight: Any = None, eps: Any = None, *, axis: Any = None
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`. The axes are given as for `layer_norm`.

    `eps` defaults to the machine epsilon of float32, or of float64 for that dtype.
    """
    if _is_array(normalized_shape):
        eps = weight if eps is None else eps
        normalized_shape, weight = None, normalized_shape
    if eps is None:
        eps = 2.0 ** (-52 if float_type(x, weight).itemsize == 8 else -23)
    return _normalised(x, normalized_shape, weight, None, eps, axis, centred=False)


def _shared_heads(q: Term, k: Term, v: Term) -> tuple[Term, Term, Term, Shape]:
    """The operands with equal leading axes, and the leading axes of the result.

    Where several query heads share a key head, the head axis is split in two, and the keys and
    values repeat along the second part.
    """
    trace, group = current(), None
    if q.rank > 2 and k.rank > 2:
        heads, shared = trace.example(q.shape[-3]), trace.example(k.shape[-3])
        if heads and shared and heads != shared and 1 not in (heads, shared):
            if heads % shared:
                counts = f"{heads} query heads cannot be shared among {shared} key heads"
                raise ShapeError(located(f"attention: {counts}"))
            trace.is_zero(q.shape[-3] - heads), trace.is_zero(k.shape[-3] - shared)
            group = (shared, heads // shared)
    if group is None:
        lead = broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
        q, k, v = (Term(broadcast_to(x.value, (*lead, *x.shape[-2:]))) for x in (q, k, v))
        return q, k, v, lead
    batch = broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    lead = (*batch, group[0] * group[1])
    q = Term(broadcast_to(q.value, (*lead, *q.shape[-2:])))
    k, v = (Term(broadcast_to(x.value, (*batch, group[0], *x.shape[-2:]))) for x in (k, v))
    k, v = (x.new_axis(-3).broadcast(*batch, *group, *x.shape[-2:]) for x in (k, v))
    return q.reshape(*batch, *group, *q.shape[-2:]), k, v, lead


@compiled
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    bias: Any = None,
    is_causal: bool = False,
    scale: Any = None,
    attn_mask: Any = None,
) -> Any:
    """`softmax(query @ key.mT * scale + bias) @ value`, on arrays `[..., heads, length, depth]`.

    A bool `mask` (or `attn_mask`) is true where a query may look; any other is added, like `bias`.
    `is_causal` lets query `i` see keys up to `i`. Keys and values may have fewer heads than the
    queries, each shared by a run of them. A query that sees no key gives zeros. `scale` is
    `depth ** -0.5` by default.
    """
    dtype = float_type(query, key, value)
    q, k, v = (working(x, dtype) for x in (query, key, value))
    shapes = ", ".join(describe(x.shape) for x in (q, k, v))
    if min(q.rank, k.rank, v.rank) < 2:
        raise ShapeError(located(f"attention needs arrays [..., length, depth], not {shapes}"))
    k = Term(conform(k.value, (*k.shape[:-1], q.shape[-1]), "queries and keys need one depth"))
    lengths = (*v.shape[:-2], k.shape[-2], v.shape[-1])
    v = Term(conform(v.value, lengths, "keys and values need one length"))
    q, k, v, lead = _shared_heads(q, k, v)
    depth = f.size_term(q.shape[-1]).cast(q.dtype)
    scores = (q @ k.mT) * (1 / f.sqrt(depth) if scale is None else working(scale, dtype))
    masks = [lift(x) for x in (bias, mask, attn_mask) if x is not None]
    for given in masks:
        shape, what = (*lead, *scores.shape[-2:]), "cannot broadcast the attention mask from"
        extra = given.value if given.dtype == BOOL else working(given, dtype).value
        term = Term(broadcast_to(extra, shape, what)).reshape(*scores.shape)
        scores = f.where(term, scores, -math.inf) if given.dtype == BOOL else scores + term
    if is_causal:
        scores = f.where(f.iota(scores.shape, -1) <= f.iota(scores.shape, -2), scores, -math.inf)
    peak = _peak(scores, [-1])
    weights = f.exp(scores - (f.where(peak.eq(-math.inf), 0, peak) if masks else peak))
    total = weights.reduce("add", -1, keep=True)
    # Scaling the product takes `depth` multiplications a query; scaling the weights, `length`.
    result = (weights @ v) * (1 / f.where(total.eq(0), 1, total))
    return finished(result.reshape(*lead, *result.shape[-2:]), dtype)
