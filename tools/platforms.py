"""Runs the tests on other versions and platforms. docs/platforms.md says what each needs.

Python and PyTorch's CPU build come from conda-forge where it has them, and the rest from PyPI.
Environments are kept between runs.
Whatever follows `--` goes to pytest, in place of the usual choice of tests.
"""

import argparse
import contextlib
import itertools
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOME = Path(os.environ.get("TREADLE_ENVIRONMENTS", Path.home() / ".cache/treadle-platforms"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UV = [sys.executable, "-m", "uv", "--quiet"]
PYTEST = ["-m", "pytest", "-p", "sampling", "-p", "no:cacheprovider", "--tb=short"]
MINGW = "x86_64-w64-mingw32-gcc"
TESTERS = ["pytest", "hypothesis", "mpmath"]

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
MATRIX = list(map("-".join, itertools.product(PYTHONS, ("lowest", "newest"), ("core", "extras"))))
# A quick run takes a sample of the rest, and all of these. They read bytecode, frames, source or
# the layout of objects, or depend on what NumPy has and exports.
SENSITIVE = [
    "tests/runtime/test_entries.py",
    "tests/tracing/source/test_sources.py",
    "tests/tracing/source/test_failing.py",
    "tests/tracing/draws/test_methods.py::test_many_counts",
    "tests/tracing/draws/test_methods.py::test_numpy_exports",
    "tests/library/test_numpy_namespace.py",
    "tests/library/test_numpy_sorting.py::test_descending",
]
SLOW = ["tests/serving/test_ray.py", "tests/backends/cpu/test_guard_pages.py::test_tails"]
# Under an emulator: one test in so many of each file, and every test whose name starts so.
WINDOWS = {
    "tests/runtime/test_processes.py": [
        "test_sixteen",
        "test_fork",
        "test_exit",
        "test_a_call",
        "test_ctrl_c",
    ],
    "tests/runtime/test_arguments.py": [],
    "tests/runtime/test_entries.py": ["test"],
    "tests/api/test_control_flow.py": [],
    "tests/backends/test_disk_cache.py": ["test_a_damaged", "test_processes", "test_a_warm"],
    "tests/backends/cpu/test_guard_pages.py": ["test_a_stray"],
    "tests/backends/cpu/test_products.py": [],
    "tests/backends/cpu/test_small_weights.py": [],
    "tests/explain/test_report.py": [],
    "tests/library/test_linalg.py": [],
    "tests/loops/test_math.py": [],
    "tests/saving/test_saving.py": [],
    "tests/tracing/draws/test_methods.py": ["test_many_counts", "test_numpy_exports"],
    "tests/tracing/source/test_failing.py": [],
    "tests/cli/test_commands.py": [],
}
AARCH64 = {
    "tests/runtime/test_processes.py": ["test_sixteen", "test_a_call"],
    "tests/backends/cpu/test_products.py": ["test_a_product_cut_into_pieces"],
    "tests/backends/cpu/test_small_weights.py": ["test_every_half"],
    "tests/backends/cpu/test_kernels.py": [],
    "tests/backends/cpu/test_grids.py": [],
    "tests/api/test_quantize.py": [],
    "tests/library/test_numpy_sorting.py": ["test_many_rows", "test_quantiles"],
    "tests/library/test_fft.py": [],
    "tests/library/test_linalg.py": [],
    "tests/loops/test_math.py": [],
    "tests/tracing/draws/test_methods.py": ["test_numpy_exports"],
}

# An export for Windows, with threads, a result whose size comes from data, and a failure.
EXPORT = """
import numpy as np, treadle as td
td.export("f", lambda x, k: np.sqrt(x * x + 9)[x > 3][k:] + x[k], np.arange(9.0), 1)
"""
CALLER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "f.h"
static double x[1000000];
int main(void) {
    double *found;
    int64_t count;
    char message[256];
    for (int k = 0; k < 1000000; k++) x[k] = k % 5;
    f_set_threads(3);
    if (f(1000000, x, 2, &found, &count, message)) return 1;
    if (count != 199998 || found[0] != 7 || found[count - 1] != 7) return 2;
    free(found);
    if (!f(9, x, 77, &found, &count, message) || !strstr(message, "index 77")) return 3;
    return puts("An export ran from C.") < 0;
}
"""


def run(*command, check=True, **options):
    return subprocess.run(list(map(str, command)), check=check, **{"cwd": ROOT} | options)


def conda(name, *packages, platform=()):
    """The folder of an environment, or None if conda-forge cannot give these packages."""
    if not (folder := HOME / name).joinpath("conda-meta/history").exists():
        create = ["micromamba", "create", "-yq", "--override-channels", "-c", "conda-forge"]
        if run(*create, "-p", folder, *platform, *packages, check=False).returncode:
            return None
    return folder


def required(folder):
    return folder or sys.exit("conda-forge could not supply this Python")


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


def extra(name):
    """Its requirements, with those of the extras that it names."""
    for requirement in PROJECT["optional-dependencies"][name]:
        if own := re.fullmatch(r"treadle\[(.*)\]", requirement):
            yield from itertools.chain(*map(extra, own[1].split(",")))
        else:
            yield requirement


def lowest(python, requirements):
    """Pins of the oldest releases that have wheels for this Python."""
    options = ["--resolution=lowest", "--no-deps", "--only-binary=:all:", "--no-annotate"]
    command = [*UV[:-1], "pip", "compile", "-", "--python", python, "--no-header", *options]
    pins = run(*command, input="\n".join(requirements), stdout=subprocess.PIPE, text=True).stdout
    return pins.split()


def environment(name):
    """The Python of one cell of the matrix."""
    version, age, contents = name.split("-")
    ours, testers, base = PROJECT["dependencies"], TESTERS, None
    if contents == "extras":
        ours = ours + list(extra("ray")) + [x for x in extra("cuda") if "cublas" not in x]
        testers = [x for x in extra("dev") if name_of(x) not in ("torch", "mypy", "ruff")]
        (wanted,) = extra("torch")
        torch = wanted.replace("torch", "pytorch")
        torch = re.sub(r">=([\d.]+).*", r"=\1", torch) if age == "lowest" else torch
        base = conda(f"{version}-{age}-torch", f"python={version}", torch, "pytorch=*=cpu*")
        if base is None:  # PyPI's build for Linux brings gigabytes of CUDA, so it comes second.
            ours = [wanted, *(x for x in ours if not x.startswith("cuda"))]  # It picks its own.
    base = base or required(conda(version, f"python={version}"))
    python = HOME / name / "bin/python"
    options = ["--allow-existing", "--system-site-packages", "--python", base / "bin/python"]
    run(*UV, "venv", *options, HOME / name)
    ours = ours + lowest(python, ours) if age == "lowest" else ours
    run(*UV, "pip", "install", "--upgrade", "--python", python, *ours, *testers)
    run(*UV, "pip", "install", "--no-deps", "--python", python, "-e", ROOT)
    return python


def describe(python, **options):
    script = """if True:
        import importlib.metadata as m, sys
        names = "numpy scipy llvmlite ml_dtypes torch".split()
        found = [f"{x} {each.version}" for x in names for each in [*m.distributions(name=x)][:1]]
        print("Python " + sys.version.split()[0], *found, sep=", ")
    """
    return run(*python, "-c", script, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def matrix(names, quick, tests, cache):
    """The environments share a disk cache, so LLVM compiles each text once, as a user's would."""
    lines, settings = [], os.environ | {"TREADLE_TEST_CACHE": cache}
    for name in names or MATRIX:
        python, chosen = environment(name), tests
        if quick and not tests:
            share = MATRIX.index(name) // 2  # The same with and without the extras.
            chosen = [f"--one-in={quick}", f"--share={share}", *(f"--whole={x}" for x in SENSITIVE)]
            chosen += [f"--deselect={x}" for x in SLOW]
        failed = run(python, *PYTEST, *chosen, env=settings, check=False).returncode
        lines.append(f"{'FAILED' if failed else 'passed'}  {name}: {describe([python])}")
        print(lines[-1], flush=True)
    print(*lines, sep="\n")
    return any(line.startswith("FAILED") for line in lines)


def sample(files, one_in):
    whole = [f"--whole={file}::{name}" for file, names in files.items() for name in names]
    return [*files, f"--one-in={one_in}", *whole, *(f"--deselect={x}" for x in SLOW)]


def foreign(name, version, platform, wheels, packages, *more):
    """Another platform's Python, with its wheels and a path to this checkout."""
    folder = required(conda(name, f"python={version}", *more, platform=["--platform", platform]))
    options = ["--python-version", version, "--python-platform", wheels, "--only-binary=:all:"]
    options += ["--python", sys.executable, "--upgrade", "--target", folder / packages]
    run(*UV, "pip", "install", *options, *PROJECT["dependencies"], *TESTERS)
    return folder


@contextlib.contextmanager
def wine():
    """Yields the variables of a Wine whose server is running."""
    settings = os.environ | {
        "WINEPREFIX": str(HOME / "wine"),
        "WINEDEBUG": "-all",
        # Microsoft's C library comes with Python. Wine 8 lacks parts of it, and of WMI.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;wbemprox,winedbg.exe,mscoree,mshtml=d",
        "PYTHONPATH": f"Z:{ROOT / 'src'}",
    }
    (HOME / "wine").mkdir(exist_ok=True)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    run("wineserver", "--persistent", env=settings, check=False, **quiet)
    try:
        run("wine", "winecfg", "-v", "win10", env=settings, **quiet)
        yield settings
    finally:
        run("wineserver", "--kill", env=settings, check=False)


def windows(one_in, tests):
    folder = foreign("windows", "3.13", "win-64", "x86_64-pc-windows-msvc", "Lib/site-packages")
    # Rust's programs, such as safetensors, take random bytes from a library that Wine 8 lacks.
    (folder / "forward.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    run(
        MINGW,
        "-shared",
        "-nostdlib",
        "-Wl,-e,0",
        "forward.def",
        "-obcryptprimitives.dll",
        cwd=folder,
    )
    python = ["wine", folder / "python.exe"]
    with wine() as settings:
        failed = piped(*python, *PYTEST, *(tests or sample(WINDOWS, one_in)), env=settings)
        with tempfile.TemporaryDirectory() as name:
            Path(name, "main.c").write_text(CALLER)
            piped(*python, "-c", EXPORT, env=settings, cwd=name)
            run(MINGW, "-Wall", "main.c", "f.o", "-o", "main.exe", cwd=name)
            failed |= piped("wine", "main.exe", env=settings, cwd=name)
        print("Under Wine:", describe(python, env=settings, input="", stderr=subprocess.STDOUT))
    return failed


def piped(*command, **options):
    """Under Wine, Python starts only if its streams are pipes or a terminal."""
    line = f"true | {shlex.join(map(str, command))} 2>&1 | cat"
    return run("bash", "-o", "pipefail", "-c", line, check=False, **options).returncode


def aarch64(one_in, tests):
    wheels, packages = "aarch64-manylinux_2_28", "lib/python3.12/site-packages"
    folder = foreign("aarch64", "3.12", "linux-aarch64", wheels, packages, "sysroot_linux-aarch64")
    # Tests start `sys.executable`, so that must be something that this kernel can run.
    python, libraries = folder / "bin/emulated-python", folder / "aarch64-conda-linux-gnu/sysroot"
    command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", libraries, "-0", python]
    command = shlex.join(map(str, [*command, folder / "bin/python3.12"]))
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    settings = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    failed = run(
        python, *PYTEST, *(tests or sample(AARCH64, one_in)), env=settings, check=False
    ).returncode
    print("Under QEMU:", describe([python], env=settings))
    return failed


def install():
    """The README's example, from a wheel and from a git URL, far from the checkout."""
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)[1]
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("example.py").write_text(example)
        run(*UV, "build", "--out-dir", folder)  # The wheel is built from the source archive.
        run("git", "clone", "--quiet", ROOT, folder / "clone")
        sources = {"wheel": next(folder.glob("*.whl")), "git": f"git+file://{folder}/clone"}
        for kind, source in sources.items():
            settings = os.environ | {"TREADLE_CACHE_DIR": str(folder / f"{kind}-cache")}
            settings.pop("PYTHONPATH", None)
            run(sys.executable, "-m", "venv", folder / kind)
            print(f"From {source}:", flush=True)
            for program, *arguments in [
                ("pip", "install", "--quiet", "--no-compile", source),
                ("python", "example.py"),
                ("treadle", "info"),
            ]:
                run(folder / kind / "bin" / program, *arguments, cwd=folder, env=settings)


def main():
    own, tests = sys.argv[1:], []
    if "--" in own:
        own, tests = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["matrix", "windows", "aarch64", "install"])
    parser.add_argument("cells", nargs="*", help=f"of the matrix, such as {MATRIX[-1]}")
    parser.add_argument("--quick", type=int, metavar="N", help="sample one test in N")
    given = parser.parse_intermixed_args(own)
    if unknown := set(given.cells) - set(MATRIX):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(MATRIX)}")
    HOME.mkdir(parents=True, exist_ok=True)
    if given.what == "matrix":
        with tempfile.TemporaryDirectory() as cache:
            return matrix(
                given.cells, given.quick, tests, os.environ.get("TREADLE_TEST_CACHE", cache)
            )
    return install() if given.what == "install" else globals()[given.what](given.quick or 8, tests)


if __name__ == "__main__":
    sys.exit(main())
