"""`make fuzz-cuda` is the long run."""

import pytest
from fuzz.kernels import kernel_fault
from fuzz.programs import generate
from gpus import HAS_GPU


@pytest.mark.parametrize("shrunk", [False, True])
@pytest.mark.parametrize("seed", range(200 if HAS_GPU else 3))
def test_a_random_program_agrees_with_numpy_and_assembles(seed, shrunk):
    found = kernel_fault(program := generate(seed + 10_000 * shrunk), shrunk)
    assert not isinstance(found, str), f"{program}# {found}"
