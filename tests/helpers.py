"""What the core's tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support import assert_same

import treadle as td

THREADED = 300_007  # Long enough to be split over threads, and no multiple of any vector.


def equal(got, want):
    """Exactly these values and this shape, with zeros of the same sign."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    np.testing.assert_array_equal(got, want)
    if got.dtype.kind == want.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


def at_every_length(function, *patterns, tolerance=0, **options):
    """Compare with NumPy on the patterns repeated, both for symbolic sizes and for fixed ones."""

    def cut(n):
        return [np.resize(pattern, n) for pattern in patterns]

    def compare(got, n):
        with np.errstate(all="ignore"):
            assert_same(got, function(*cut(n)), tolerance)

    symbolic = td.jit(function, dynamic=True, **options)
    for n in [*range(2, 34), 1, THREADED]:
        compare(symbolic(*cut(n)), n)
    lengths = [1, 3, 8, 21]
    fixed = td.jit(lambda calls: [function(*args) for args in calls], **options)
    for got, n in zip(fixed([cut(n) for n in lengths]), lengths):
        compare(got, n)


@contextlib.contextmanager
def raises_at(error, line, match=None):
    """The error is raised, and quotes a line of the test that holds this text."""
    with pytest.raises(error, match=match) as caught:
        yield
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert any("test_" in row and ".py:" in row and line in row for row in text.split("\n")), text


def start_script(folder, text, *args, **environment):
    """Start a Python program, from a file so that its functions have source text."""
    path = folder / "script.py"
    text = "import numpy as np\nimport treadle as td\n" + textwrap.dedent(text)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return subprocess.Popen(
        [sys.executable, "-B", path, *args],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """The words that a program prints. It must end, cleanly and with nothing on stderr."""
    with process:
        try:
            out, errors = process.communicate(timeout=180)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, ""), f"status {process.returncode}\n{errors}"
    return out.split()


def run_script(folder, text, *args, **environment):
    return output_of(start_script(folder, text, *args, **environment))
