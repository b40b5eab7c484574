"""The quick run of the programs that mix types. `make fuzz-types` is the long one."""

import pytest
from fuzz.mixtures import backend_for, fault, generate


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_has_pythons_types_and_bits(seed):
    program = generate(seed)
    found = fault(program, backend_for(seed))
    assert found is None, f"{program}# {found}"
