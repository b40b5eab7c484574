"""`np.fft` under `jit`."""

import numpy as np
import pytest
import scipy.fft
from numpy import fft
from support import agrees, assert_same, normal

import treadle as td
from treadle.backends.cpu import backend
from treadle.backends.llvm.target import host


def signal(*shape):
    return normal(*shape) + 1j * normal(*shape, seed=1)


@pytest.mark.parametrize("n", [1, 31, 67, 1024, 2 * 3 * 5 * 7 * 11])
def test_fixed_lengths(n):
    agrees(lambda z: (fft.fft(z), fft.rfft(z[0].real)), signal(2, n))


@pytest.mark.parametrize(
    ("n", "dtype", "width"),
    [
        (32, "f4", 64),
        (2 * 13 * 9, "f4", 32),
        (1000, "f8", 32),
        (4096, "f8", 64),
        (45, "f8", 64),
        (2 * 67, "f4", 32),
        (2 * 7 * 11, "f8", 16),
    ],
)
def test_passes_of_each_radix_at_each_width(n, dtype, width, monkeypatch):
    machine = host().machine._replace(vector_bytes=width, vector_registers=max(width // 2, 16))
    monkeypatch.setattr(backend, "host", lambda: host()._replace(machine=machine))

    def several(x, z):
        return fft.ifft(z), fft.rfft(x), fft.irfft(z, n), fft.hfft(z[0], n), fft.ihfft(x[0])

    agrees(several, normal(70, n, dtype=dtype), signal(3, n).astype(np.result_type(dtype, "c8")))


def test_any_length_from_one_compile():
    compiled = td.jit(lambda z: fft.ifft(z), dynamic=True)
    # The last is a prime whose transform, as one matrix, would take a terabyte.
    for n in [*range(1, 70), 2 * 67, 59 * 17, 4096, 262147]:
        assert_same(compiled(signal(2, n)), fft.ifft(signal(2, n)))
    assert compiled(np.zeros((0, 5), complex)).shape == (0, 5)
    assert compiled.compile_count == 1
    with pytest.raises(ValueError, match="number of FFT data points"):
        compiled(np.zeros((2, 0), complex))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_signals_of_any_length(dtype):
    def both(x, z):
        return fft.rfft(x), fft.irfft(z, x.shape[1])

    compiled = td.jit(both, dynamic=True)
    for n in [*range(1, 40), 97, 2 * 97, 1001, 4096, 20014]:
        args = normal(5, n, dtype=dtype), signal(3, n).astype(np.result_type(dtype, "c8"))
        assert_same(compiled(*args), both(*args))
    assert compiled.compile_count == 1


def test_the_definition_at_any_length():
    compiled = td.jit(lambda z: fft.fft(z), dynamic=True, backend="reference")
    for n in (1, 12, 59 * 2, 67):
        assert_same(compiled(signal(2, n)), fft.fft(signal(2, n)))


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_lengths_axes_and_scaling(dtype):
    def several(x):
        return (
            fft.fft(x, 4, 0, "ortho"),
            fft.ifft(x, 9, norm="forward"),
            fft.irfft(fft.rfft(x)),
            fft.irfft(x * 1j + 1, 7),
            fft.hfft(fft.ihfft(x, axis=0), 5, 0),
        )

    agrees(several, (10 * normal(5, 6)).astype(dtype), backend="reference")


def test_several_axes():
    def several(x):
        return (
            fft.fft2(x),
            fft.ifftn(x, (4, -1), (0, 2)),
            fft.irfftn(fft.rfftn(x)),
            fft.irfft2(x, (2, 5)),
        )

    agrees(several, normal(3, 4, 6), backend="reference")


def test_frequencies_and_shifts():
    def several(x, d):
        rows, columns = x.shape
        shifted = fft.fftshift(x), fft.ifftshift(x, 0)
        return td.fft.fftfreq(rows, d), td.fft.fftfreq(columns), td.fft.rfftfreq(rows, d), shifted

    agrees(several, normal(5, 4), 0.1, dynamic=True)


def test_whole_numbers_stay_exact_at_a_length_of_four():
    assert td.jit(fft.fft)(np.arange(4)).tolist() == [6, -2 + 2j, -2, -2 - 2j]


def test_scipy_names():
    agrees(lambda x: scipy.fft.irfft(scipy.fft.rfft(x, 8, workers=2), norm="ortho"), normal(3, 6))


def test_scipy_takes_one_axis_for_several():
    agrees(lambda x: scipy.fft.fftn(x, 5, 0, plan=None), signal(3, 4), backend="reference")


def test_a_prime_length_does_not_overflow_on_its_way():
    for where in ("cpu", "reference"):
        agrees(lambda x: np.fft.ifft(x), np.full(67, 1e306 + 0j), backend=where)
