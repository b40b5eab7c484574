"""No vector tail strays outside its array. A process of its own, since one that did would die."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STRAY = """
import numpy as np, treadle as td
from treadle.graph import ops
from treadle.tracing.tracer import wrap
td.jit(lambda x, start: wrap(ops.narrow((x * 2).value, 0, ops.as_size(start.value), 9)).sum() + x)(
    np.ones(9), {}
)
"""


def run(side, *args):
    env = os.environ | {"TREADLE_GUARD_PAGES": side}
    return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(("side", "start"), [("end", 1), ("start", -1)])
def test_a_stray_read_is_fatal(side, start):
    violation = 0xC0000005 if sys.platform == "win32" else -signal.SIGSEGV
    assert run(side, "-c", STRAY.format(start)).returncode == violation


def test_tails_stay_inside():
    chosen = "every_size or every_remainder or gathers or all_at_once"
    files = [str(HERE / f"test_{name}.py") for name in ("kernels", "products", "loops")]
    done = run("end", "-m", "pytest", "-p", "no:cacheprovider", "-k", chosen, *files)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
