"""Ordinary programs give NumPy's results under `td.jit`, unchanged."""

import runpy
from pathlib import Path

import pytest
from support import agrees

PROGRAMS = runpy.run_path(str(Path(__file__).with_name("programs.py")))["PROGRAMS"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    function, inputs, tolerance = PROGRAMS[name]
    agrees(function, *inputs, tolerance=tolerance)
