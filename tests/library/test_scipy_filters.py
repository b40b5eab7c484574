"""`lfilter` and `sosfilt`."""

import numpy as np
import pytest
from helpers import raises_at
from scipy import signal
from support import agrees, assert_same, assert_slopes, normal

import treadle as td

B, A = signal.butter(3, 0.2)
SOS = signal.butter(5, 0.2, output="sos")


def test_filters_have_scipys_bits_at_any_length():
    def both(x):
        return signal.lfilter(B, A, x), signal.sosfilt(SOS, x), signal.lfilter([1], [2, -0.9], x)

    compiled = agrees(both, normal(50), tolerance=0)
    for n in (1, 2, 3000):
        assert_same(compiled(normal(n)), both(normal(n)), 0)
    assert compiled.compile_count == 1


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_axes_states_and_types(dtype):
    def several(b, a, sos, x, zi):
        recursive = signal.lfilter(b, a, x, 1, zi), signal.lfilter(b[:2], a, x, axis=0)
        finite = signal.lfilter(b, 2, x, 1, zi[:1]), signal.lfilter(b[:1], a[:1], x)
        states = np.stack([zi[:, :2]] * 3)
        return recursive, finite, signal.sosfilt(sos, x, 1, states), signal.lfilter(b, a[:2], x > 0)

    given = (y.astype(dtype) for y in (B, A, SOS, normal(2, 9, 4), normal(2, 3, 4)))
    agrees(several, *given, backend="reference")


def test_slopes():
    def loss(b, a, sos, x, zi):
        y, last = signal.lfilter(b, a, x, zi=zi)
        sections = np.concatenate([sos[:, :3], np.ones((3, 1)), sos[:, 4:]], 1)
        return (signal.sosfilt(sections, y) * signal.lfilter(b, 1, x)).sum() + last @ last

    assert_slopes(loss, B, A, SOS, normal(12), normal(3))


def test_bad_coefficients():
    with raises_at(ValueError, "lfilter", "must not be zero"):
        td.jit(lambda a: signal.lfilter([1], a, a))(np.array([0.0, 1]))
    with raises_at(ValueError, "sosfilt", "ones"):
        td.jit(lambda sos: signal.sosfilt(sos, sos[0]))(2 * SOS)
    with raises_at(ValueError, "lfilter", "each delay"):
        td.jit(lambda x: signal.lfilter(B, A, x, zi=x))(normal(5))


def test_an_object_that_scipy_makes_from_live_numbers_keeps_its_attributes():
    def f(x, rate):
        return signal.periodogram(x, rate), signal.zoom_fft(x, rate / 4)

    compiled, x = td.jit(f, backend="reference"), np.sin(np.arange(12.0))
    for rate in (1.0, 2.5):
        assert_same(compiled(x, rate), f(x, rate), 1e-9)


def test_compiled_code_that_declines_a_traced_array_is_named():
    with pytest.raises(td.UnsupportedError, match="_local_maxima_1d cannot be compiled"):
        td.jit(lambda x: signal.find_peaks(x)[0])(np.ones(5))
