"""Discrete Fourier transforms. `treadle.fft` is their public name."""

from treadle.library.fft import functions
