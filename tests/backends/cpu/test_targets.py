"""Code for processors other than this one: it is generated and read, and run at their widths."""

import re

import numpy as np
import pytest
from support import agrees, normal, schedule_of

import treadle as td
from treadle.backends.cpu import backend
from treadle.backends.llvm import codegen, target
from treadle.backends.llvm.module import Module

TARGETS = {
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+fma,+avx512f,+avx512vl"),
    "avx2": ("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma"),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}
MULTIPLY_ADD = {
    "avx512": r"vfmadd\d+ps.*%zmm",
    "avx2": r"vfmadd\d+ps.*%ymm",
    "neon": r"fmla\s+v\d+\.4s",
}


def layer(x, w):
    e = np.exp(x @ w / 8)
    return e / e.sum(axis=-1, keepdims=True), x[:1] @ w, (x.astype(np.float64) ** 2).max(axis=0)


ARGS = normal(53, 70, dtype=np.float32), normal(70, 91, seed=1, dtype=np.float32)


@pytest.mark.parametrize("name", TARGETS)
def test_vectors_have_the_targets_width(name):
    target.llvm().initialize_all_targets()
    target.llvm().initialize_all_asmprinters()
    chosen = target.describe(*TARGETS[name])
    plan = schedule_of(td.jit(layer, dynamic=True), *ARGS, target=chosen)
    text = codegen.assembly(Module(plan.functions, chosen).text, chosen)
    assert len(re.findall(MULTIPLY_ADD[name], text)) >= 24


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_their_schedules_are_right(name, dynamic, monkeypatch):
    """LLVM splits or joins the vectors to suit this processor."""
    borrowed = target.host()._replace(machine=target.describe(*TARGETS[name]).machine)
    monkeypatch.setattr(backend, "host", lambda: borrowed)
    agrees(layer, *ARGS, dynamic=dynamic)


@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_small_weights_suit_them(name, monkeypatch):
    w = normal(150, 120, seed=1, dtype=np.float32)
    stored = [w.astype(np.float16), w.astype(td.bfloat16), td.quantize(w, 4)]
    stored += [td.quantize(w, bits, activations=8) for bits in (8, 4)]

    def products(x):
        return [x @ each.T for each in stored]

    chosen = target.describe(*TARGETS[name])
    monkeypatch.setattr(backend, "host", lambda: target.host()._replace(machine=chosen.machine))
    for rows, freeze in [(3, False), (37, True)]:
        x = normal(rows, 120, dtype=np.float32)
        compiled = agrees(products, x, tolerance=0.01, freeze=freeze)
    target.llvm().initialize_all_targets()
    target.llvm().initialize_all_asmprinters()
    plan = schedule_of(compiled, x, target=chosen)
    assert re.search(
        MULTIPLY_ADD[name], codegen.assembly(Module(plan.functions, chosen).text, chosen)
    )


def test_math_functions_call_no_fma_where_the_processor_has_none():
    old = target.describe("x86_64-unknown-linux-gnu", "x86-64", "")
    compiled = td.jit(lambda x: (np.exp(x), np.log(x), np.tanh(x), np.sin(x), x**x))
    assert "fma" not in Module(schedule_of(compiled, normal(99), target=old).functions, old).text
