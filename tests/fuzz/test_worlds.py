"""The quick run of the programs with state outside them. `make fuzz-state` is the long one."""

import pytest
from fuzz.worlds import backend_for, fault, generate


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_leaves_the_world_as_python_does(seed):
    program = generate(seed)
    found = fault(program, backend_for(seed, 4))
    assert found is None, f"{program}# {found}"
