"""What the CUDA back end's tests share. With `TREADLE_TEST_GPU=1` they run on a real device."""

import importlib.metadata
import os
import re
import subprocess

import pytest
import support

HAS_GPU = bool(os.environ.get("TREADLE_TEST_GPU"))
EVERYTHING = bool(os.environ.get("TREADLE_TEST_ALL"))
BACKEND = "cuda" if HAS_GPU else "cuda-simulator"


def agrees(function, *args, **options):
    return support.agrees(function, *args, backend=BACKEND, **options)


def launches(compiled, *args):
    """How each of a call's kernels is launched."""
    return compiled._program_for(*args)[0].executable.artifact.entries.values()


def spilled_bytes(ptx, folder):
    """Assemble for two generations of device."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("ptxas is not installed")
    (ptxas,) = (file.locate() for file in files if file.name == "ptxas")
    (path := folder / "kernels.ptx").write_text(ptx)
    total = 0
    for device in ("sm_80", "sm_90"):
        command = [ptxas, "-v", f"-arch={device}", path, "-o", folder / "kernels.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        total += sum(map(int, re.findall(r"(\d+) bytes spill", done.stderr)))
    return total
