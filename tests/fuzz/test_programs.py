"""The quick run of the program generator. `make fuzz` is the long one."""

import numpy as np
import pytest
from fuzz.checks import SETUPS, fault, shrink, value_fault
from fuzz.programs import generate


@pytest.mark.parametrize("seed", range(64))
def test_a_random_program_agrees_with_numpy(seed):
    program, setup = generate(seed), SETUPS[seed % len(SETUPS)]
    found = fault(program, setup)
    assert found is None, f"{program}# {setup}\n# {found}"


def test_a_seed_always_gives_the_same_program():
    assert str(generate(7)) == str(generate(7)) != str(generate(8))


def test_a_planted_fault_is_found_and_shrunk():
    def check(program):
        faulty = program.function()
        faulty.__globals__["softmax"] = lambda x, axis: np.ones_like(x)
        return value_fault(program, faulty)

    program = next(p for p in map(generate, range(100)) if len(p.statements) > 8 and check(p))
    small = shrink(program, check)
    assert check(small) and "softmax" in small.source and len(small.statements) <= 4
