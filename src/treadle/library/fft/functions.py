"""The functions of `np.fft`, and those of `scipy.fft` that have the same names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.errors import located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import COMPLEX128, FLOAT64, kind, real_of
from treadle.graph.formula import Term
from treadle.graph.sizes import Size
from treadle.library.arguments import as_sequence
from treadle.library.fft.transform import IRFFT, RFFT, resized, transformed
from treadle.library.registry import implements
from treadle.library.ufuncs import deliver
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import axes_of, axis_of, length_of, lift, require, size_of, value_of
from treadle.tracing.tracer import python_int, wrap


def _signal(a: Any, axis: Any) -> tuple[Term, int]:
    """The array as complex numbers, with the axis to transform last."""
    own = lift(a).dtype
    dtype = np.result_type(own, np.complex64) if kind(own) in "fc" else COMPLEX128
    axis = axis_of(axis, lift(a).ndim)
    real = own if kind(own) == "c" else real_of(dtype)
    return Term(value_of(a, real)).moved(axis, -1), axis


def _points(n: Size) -> Size:
    require(
        ops.lt(0, ops.size_value(n)),
        ValueError,
        "Invalid number of FFT data points ({}) specified",
        n,
    )
    return sizes.positive(n)


def _scaled(x: Term, n: Size, norm: str | None, inverse: bool) -> Term:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(located(f'norm must be "backward", "ortho" or "forward", not {norm!r}'))
    if norm != "ortho" and (norm == "forward") == inverse:
        return x
    count = f.size_term(n).cast(FLOAT64)
    scale = (1 / (f.sqrt(count) if norm == "ortho" else count)).cast(real_of(x.dtype))
    return f.make_complex(x.real * scale, x.imag * scale) if x.is_complex else x * scale


def _forward(a: Any, n: Any, axis: Any, norm: Any, out: Any, inverse: bool, half: bool) -> Any:
    """The transform of a signal. Of a real one, `half` of it says everything."""
    x, axis = _signal(a, axis)
    if half and x.is_complex:
        raise TypeError(located(f"this transform takes real numbers, not {x.dtype}"))
    count = _points(x.shape[-1] if n is None else size_of(n))
    x = resized(x, count)
    y = Term(ops.emit(RFFT, x.value)[0]) if half else transformed(x, inverse)
    y = y.conj() if half and inverse else y
    return deliver(_scaled(y, count, norm, inverse).moved(-1, axis).value, out)


def _to_real(a: Any, n: Any, axis: Any, norm: Any, out: Any, inverse: bool) -> Any:
    """The transform of the Hermitian sequence whose first half is given."""
    x, axis = _signal(a, axis)
    count = _points(2 * (x.shape[-1] - 1) if n is None else size_of(n))
    x = resized(x, count // 2 + 1).cast(np.result_type(x.dtype, np.complex64))
    (signal,) = ops.emit(IRFFT, (x if inverse else x.conj()).value, count=count)
    y = _scaled(Term(signal), count, norm, inverse)
    y = y.cast(lift(a).dtype) if kind(lift(a).dtype) == "f" else y
    return deliver(y.moved(-1, axis).value, out)


@implements(np.fft.fft)
def fft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return _forward(a, n, axis, norm, out, inverse=False, half=False)


@implements(np.fft.ifft)
def ifft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return _forward(a, n, axis, norm, out, inverse=True, half=False)


@implements(np.fft.rfft)
def rfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return _forward(a, n, axis, norm, out, inverse=False, half=True)


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return _forward(a, n, axis, norm, out, inverse=True, half=True)


@implements(np.fft.irfft)
def irfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return _to_real(a, n, axis, norm, out, inverse=True)


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
    return _to_real(a, n, axis, norm, out, inverse=False)


def _over_axes(
    original: Callable[..., Any], last: Callable[..., Any], others: Callable[..., Any], default: Any
) -> Callable[..., Any]:
    """The function that transforms several axes: the last with `last`, the rest with `others`."""

    def function(
        a: Any, s: Any = None, axes: Any = default, norm: Any = None, out: Any = None
    ) -> Any:
        x = lift(a)
        s, axes = (None if given is None else as_sequence(given) for given in (s, axes))
        if axes is None:
            axes = range(x.ndim) if s is None else range(-len(s), 0)
        lengths: Sequence[Any] = [None] * len(axes) if s is None else s
        if len(lengths) != len(axes):
            raise ValueError(located("Shape and axes have different lengths."))
        steps = [(others, n, axis_of(axis, x.ndim)) for n, axis in zip(lengths, axes)]
        steps[-1:] = [(last, *step[1:]) for step in steps[-1:]]
        for transform, n, axis in steps if last is irfft else reversed(steps):
            if n is not None and not sizes.at_least(size_of(n), 0):  # -1 stands for the whole axis.
                whole, given = f.size_term(x.dims[axis]), f.size_term(size_of(n))
                n = python_int(ops.as_size(f.where(given.eq(-1), whole, given).value))
            x = transform(x, n, axis, norm)
        return deliver(x.value, out)

    function.__name__ = function.__qualname__ = original.__name__
    return implements(original)(function)


fftn = _over_axes(np.fft.fftn, fft, fft, None)
ifftn = _over_axes(np.fft.ifftn, ifft, ifft, None)
rfftn = _over_axes(np.fft.rfftn, rfft, fft, None)
irfftn = _over_axes(np.fft.irfftn, irfft, ifft, None)
fft2 = _over_axes(np.fft.fft2, fft, fft, (-2, -1))
ifft2 = _over_axes(np.fft.ifft2, ifft, ifft, (-2, -1))
rfft2 = _over_axes(np.fft.rfft2, rfft, fft, (-2, -1))
irfft2 = _over_axes(np.fft.irfft2, irfft, ifft, (-2, -1))


def _frequencies(n: Any, d: Any, real: bool) -> Any:
    count = length_of(n)
    index = f.iota([count // 2 + 1 if real else count])
    if not real:
        index = f.where(index * 2 < f.size_term(count), index, index - f.size_term(count))
    return wrap(index.value) * (1.0 / (python_int(count) * d))


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Any:
    return _frequencies(n, d, real=False)


@implements(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Any:
    return _frequencies(n, d, real=True)


def _shifted(x: Any, axes: Any, direction: int) -> Any:
    x = lift(x)
    chosen = axes_of(axes, x.ndim)
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


@implements(np.fft.fftshift)
def fftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(x, axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(x, axes, -1)


def _register_scipy() -> None:
    import scipy.fft

    def like(ours: Callable[..., Any]) -> Callable[..., Any]:
        def call(
            x: Any,
            *args: Any,
            overwrite_x: bool = False,
            workers: Any = None,
            plan: Any = None,
            **options: Any,
        ) -> Any:
            return ours(x, *args[:3], **options)

        return call

    for name in np.fft.__all__:
        ours = FUNCTIONS[getattr(np.fft, name)]
        FUNCTIONS[getattr(scipy.fft, name)] = ours if "freq" in name else like(ours)


FUNCTIONS.when_imported("scipy.fft", _register_scipy)
