"""`make fuzz-cuda` is the long run."""

import os

import pytest
from fuzz.checks import fault, setups_on
from fuzz.programs import generate
from gpus import BACKEND, spilled_bytes

from treadle.backends.cuda import tuning
from treadle.backends.cuda.backend import Cuda

SEEDS = range(int(os.environ.get("TREADLE_FUZZ_CASES", "3")))
# With these, small programs get the grids, teams, workspaces and cuBLAS calls of large ones.
SHRUNK = {"ONE_BLOCK": 2, "MANY": 2, "PRIVATE_BYTES": 16, "LARGE_PRODUCT": 1, "MOST_BLOCKS": 2}
SHRUNK |= {"WIDEST_ALONE": (1, 3, 8), "WIDEST_AMONG_MANY": (2, 8, 1 << 20)}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_numpy_and_assembles(seed, tmp_path, monkeypatch):
    texts, load = [], Cuda.load
    monkeypatch.setattr(Cuda, "load", lambda own, x: texts.append(own.assembly(x)) or load(own, x))
    program, setup = generate(seed), setups_on(BACKEND)[seed % 4]
    found = fault(program, setup)
    assert found is None, f"{program}# {setup}\n# {found}"
    for text in texts:
        spilled_bytes(text, tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_agrees_under_other_thresholds(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    for name, value in SHRUNK.items():
        monkeypatch.setattr(tuning, name, value)
    program, setup = generate(10_000 + seed), setups_on(BACKEND)[seed % 4]
    found = fault(program, setup)
    assert found is None, f"{program}# {setup}\n# {found}"
