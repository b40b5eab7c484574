"""`make fuzz-cuda` is the long run."""

import os

import pytest
from fuzz.checks import fault, setups_on
from fuzz.programs import generate
from gpus import BACKEND, spilled_bytes

from treadle.backends.cuda.backend import Cuda


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREADLE_FUZZ_CASES", "4"))))
def test_a_random_program_agrees_with_numpy_and_assembles(seed, tmp_path, monkeypatch):
    texts, load = [], Cuda.load
    monkeypatch.setattr(Cuda, "load", lambda own, x: texts.append(own.assembly(x)) or load(own, x))
    program, setup = generate(seed), setups_on(BACKEND)[seed % 4]
    found = fault(program, setup)
    assert found is None, f"{program}# {setup}\n# {found}"
    for text in texts:
        spilled_bytes(text, tmp_path)
