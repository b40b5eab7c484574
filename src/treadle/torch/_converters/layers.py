"""Matrix products, convolution, normalisation and attention, which are imported whole."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import treadle as td
from treadle.graph import ops, sizes
from treadle.graph.dtypes import BOOL
from treadle.library.nn import rows, windows
from treadle.torch._converters.arguments import converted, decline_if, is_constant, scaled, working
from treadle.torch._importer import as_array, result_dtype
from treadle.torch._registry import converts
from treadle.tracing.tracer import Tracer, python_int
from treadle.transforms.custom import stop_gradient

converts("matmul mm.default bmm.default mv dot")(lambda a, b: working(a) @ working(b))


@converts("_int_mm.default")
def _int_mm(a: Any, b: Any) -> Any:
    """In float32, where `b` is read as it is stored. So many products of bytes add up exactly."""
    a, b, most = a.astype(np.float32), b.astype(np.float32), 512
    starts = range(0, max(operator.index(python_int(b.shape[0])), 1), most)
    parts = [(a[:, k : k + most] @ b[k : k + most]).astype(np.int32) for k in starts]
    return sum(parts[1:], parts[0])


@converts("linear")
def _linear(x: Tracer, weight: Tracer, bias: Any = None) -> Any:
    product = working(x) @ working(weight).T
    return product if bias is None else product + working(bias)


def _term(x: Any, scale: Any, skips: Any = True) -> Any:
    """`scale * x`. Where PyTorch `skips` a term whose scale is 0, a NaN in it does not spread."""
    if skips is False or (not isinstance(scale, Tracer) and scale != 0):
        return scaled(x, scale)
    return td.where(td.logical_and(scale == 0, skips), 0, scaled(x, scale))


def _is_blas(a: Tracer, b: Tracer) -> Any:
    """Whether PyTorch leaves this product to BLAS, which skips it if `alpha` is 0."""
    if result_dtype().char not in ("fd" if b.ndim == 1 else "fdFD"):
        return False
    return a.ndim < 3 or a.shape[1] * a.shape[2] * b.shape[2] >= 400


@converts("addmm.default baddbmm.default addmv")
def _add_product(bias: Tracer, a: Tracer, b: Tracer, *, beta: Any = 1, alpha: Any = 1) -> Any:
    # Rows that were flattened for this product are not, so that their reshape back cancels.
    flat = a.value.made_by(ops.RESHAPE) if b.ndim == 2 and bias.ndim < 2 else None
    if flat is not None and flat.inputs[0].shape[-1:] == a.dims[-1:]:
        whole = _add_product(bias, as_array(flat.inputs[0]), b, beta=beta, alpha=alpha).value
        return as_array(ops.reshape(whole, (a.dims[0], whole.shape[-1])))
    product = _term(working(a) @ working(b), alpha, is_constant(alpha, 1) or _is_blas(a, b))
    return product if is_constant(beta, 0) else product + _term(bias, beta)


@converts("addbmm")
def _addbmm(bias: Tracer, a: Tracer, b: Tracer, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _term(td.sum(working(a) @ working(b), 0), alpha, result_dtype().char in "fdFD")
    return product if is_constant(beta, 0) else product + _term(bias, beta)


@converts("addr")
def _addr(bias: Tracer, a: Tracer, b: Tracer, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = scaled(a, alpha)[:, None] * working(b)
    return product if is_constant(beta, 0) else product + _term(bias, beta)


@converts("bilinear")
def _bilinear(a: Tracer, b: Tracer, weight: Tracer, bias: Any = None) -> Any:
    product = _einsum("...i,oij,...j->...o", [a, weight, b])
    return product if bias is None else product + working(bias)


@converts("einsum")
def _einsum(equation: str, operands: Sequence[Tracer], *, path: Any = None) -> Any:
    return np.einsum(equation, *map(working, operands))


@converts("conv1d conv2d conv3d")
def _conv(x: Tracer, weight: Tracer, bias: Any = None, *settings: Any) -> Any:
    return windows.conv(working(x), working(weight), working(bias), *settings)


def _convolve(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = settings
    if transposed:
        return windows.conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    return windows.conv(x, weight, bias, stride, padding, dilation, groups)


@converts("convolution")
def _convolution(x: Tracer, weight: Tracer, bias: Any, *settings: Any) -> Any:
    return _convolve(working(x), working(weight), working(bias), *settings)


@converts("convolution_backward")
def _convolution_backward(gradient: Any, x: Any, weight: Any, _: Any, *rest: Any) -> Any:
    *settings, wanted = rest

    def forward(x: Any, weight: Any) -> Any:
        return _convolve(x, weight, None, *settings)

    of_bias = td.sum(gradient, (0, *range(2, gradient.ndim)))
    parts = [*td.vjp(forward, x, weight)[1](gradient), of_bias]
    return [part if needed else None for part, needed in zip(parts, wanted)]


@converts("layer_norm")
def _layer_norm(
    x: Tracer, shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Any:
    return rows.layer_norm(working(x), list(shape), working(weight), working(bias), eps)


@converts("rms_norm")
def _rms_norm(x: Tracer, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return rows.rms_norm(working(x), list(shape), working(weight), eps)


@converts("batch_norm")
def _batch_norm(x: Any, weight: Any, bias: Any, means: Any, variances: Any, *settings: Any) -> Any:
    training, momentum, eps, _ = settings
    x, others = working(x), (0, *range(2, x.ndim))
    shape = (x.shape[1], *[1] * (x.ndim - 2))

    def by_channel(values: Any) -> Any:
        wide = converted(values, x.dtype)
        return wide.reshape(shape)

    if training:
        mean, variance = td.mean(x, others), td.var(x, others)
        count = python_int(sizes.product(x.dims[k] for k in others))
        unbiased = variance * count / converted(count - 1, x.dtype)
        for running, seen in ((means, mean), (variances, unbiased)):
            if running is not None:
                new = running * (1 - momentum) + as_array(stop_gradient(seen.value)) * momentum
                running.assign(converted(new, running.dtype).value)
    else:
        mean, variance = means, variances
    scale = 1 / td.sqrt(by_channel(variance) + eps)
    scale = scale if weight is None else scale * by_channel(weight)
    if training:
        result = (x - by_channel(mean)) * scale
        return result if bias is None else result + by_channel(bias)
    shift = -by_channel(mean) * scale
    return x * scale + (shift if bias is None else shift + by_channel(bias))


@converts("scaled_dot_product_attention")
def _attention(
    query: Tracer,
    key: Tracer,
    value: Tracer,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    decline_if(not is_constant(dropout_p, 0), "dropout")
    query, key, value = (converted(x, result_dtype()) for x in (query, key, value))
    return rows.attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: Any, key: Any, value: Any, *settings: Any, attn_mask: Any = None, scale: Any = None
) -> Any:
    """Attention, and the logarithm of each row's total weight."""
    result = _attention(query, key, value, attn_mask, *settings, scale=scale)
    keys = np.repeat(working(key), int(query.shape[-3]) // int(key.shape[-3]), -3)
    scores = working(query) @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if settings[1:] == (True,):
        scores = td.where(np.tri(*scores.shape[-2:], dtype=BOOL), scores, -math.inf)
    return result, rows.logsumexp(scores if attn_mask is None else scores + attn_mask, -1)
