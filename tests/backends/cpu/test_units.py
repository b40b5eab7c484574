"""A program whose code is generated in several units."""

import platform
import re

import numpy as np
import pytest
from support import schedule_of

import treadle as td
from treadle.backends.llvm import codegen
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 assembly")
def test_units_reach_each_other_from_any_distance():
    def layers(x, w):
        return np.tanh(np.exp(x @ w).cumsum(1) @ w).sum(0)

    x = np.ones((512, 512), np.float32)
    module = Module(schedule_of(td.jit(layers), x, x).functions, host())
    references = []
    for unit in module.units(4):
        parsed, machine = codegen.optimized(unit, host())
        assembly = machine.emit_assembly(parsed)
        for name in re.findall(r"declare .*@((?:task|pack|product)\w+)\(", unit):
            references += re.findall(rf"\b{name}\b(@\w+)?", assembly)
    assert set(references) == {"@PLT", "@GOTPCREL"}
