"""The examples that train and fit."""

import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_gru_learns():
    train = runpy.run_path(str(EXAMPLES / "char_gru.py"))["train"]
    losses, sample = train("the quick brown fox jumps. " * 20, 150, hidden=32, batch=8, length=24)
    assert losses[0] > 2.5 and losses[-1] < 0.3
    assert "quick brown" in sample


def test_the_fit_through_the_solver_finds_the_rates():
    example = runpy.run_path(str(EXAMPLES / "ode_fit.py"))
    np.testing.assert_allclose(example["main"](), example["TRUE_RATES"], rtol=0.03)
    assert example["misfit"].compile_count == 1
