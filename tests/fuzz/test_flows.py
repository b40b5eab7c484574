"""The quick run of the programs with `try` and containers. `make fuzz-flow` is the long one."""

import pytest
from fuzz.flows import CONTAINERS, fault, generate


@pytest.mark.parametrize("seed", range(len(CONTAINERS)))
def test_a_random_program_does_what_python_does(seed):
    found = fault(program := generate(seed), seed)
    assert found is None, f"{''.join(map(str, program))}# {found}"
