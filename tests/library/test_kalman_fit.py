"""The examples that fit a Kalman filter's noise."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from support import assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "kalman_fit.py"


def test_the_fit_finds_the_noise_and_is_plotted(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    start, (_, measured) = np.log([0.3, 0.7]), example["simulate"](120)

    def plain(log_noise):
        return example["kalman_filter"](log_noise, measured)[0]

    loss, gradient = example["loss_and_gradient"](start, measured)
    assert_same(loss, plain(start), 1e-10)
    assert_same(gradient, approx_fprime(start, plain), 1e-5)
    np.testing.assert_allclose(example["main"](tmp_path / "fit.png"), example["TRUE_NOISE"], 0.15)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_filterpys_own_filter_is_fitted():
    pytest.importorskip("filterpy")
    example = runpy.run_path(str(EXAMPLE.with_name("filterpy_fit.py")))
    np.testing.assert_allclose(example["main"](), example["TRUE_NOISE"], 0.1)
