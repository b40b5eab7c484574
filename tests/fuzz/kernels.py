"""Random programs in the CUDA simulator, with every kernel assembled: `make fuzz-cuda`.

`ARGS="--first 500 --count 1"` shows one seed again. A program counts only if it has been compiled
and compared, which leaves out those whose values overflow in NumPy.
"""

import argparse
import gc
import itertools
import os
import sys
import tempfile
from pathlib import Path

import pytest
from fuzz.__main__ import BATCH, isolated
from fuzz.checks import Setup, fault, setups_on, shrink
from fuzz.programs import generate
from gpus import BACKEND, spilled_bytes

from treadle.backends.cuda import tuning
from treadle.backends.cuda.backend import Cuda

# With these, small programs get the grids, teams, workspaces and cuBLAS calls of large ones.
SHRUNK = {"ONE_BLOCK": 2, "MANY": 2, "PRIVATE_BYTES": 16, "LARGE_PRODUCT": 1, "MOST_BLOCKS": 2}
SHRUNK |= {"WIDEST_ALONE": (1, 3, 8), "WIDEST_AMONG_MANY": (2, 8, 1 << 20)}


def kernel_fault(program, shrunk):
    """What goes wrong, as `fault` says it; or else how many kernels ran, or None if none could."""
    texts, load = [], Cuda.load
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("TREADLE_CACHE_DIR", folder)  # Its keys leave out the thresholds.
        patch.setattr(Cuda, "load", lambda own, x: texts.append(own.assembly(x)) or load(own, x))
        for name, value in SHRUNK.items() if shrunk else ():
            patch.setattr(tuning, name, value)
        setup = setups_on(BACKEND)[program.seed % 4]
        found = fault(program, setup)
        if found is None and not texts:  # Only smooth float64 programs have their slope checked.
            found = fault(program, setup := Setup(BACKEND))
        if found is not None:
            return f"{found}\n# {setup}"
        try:
            for text in texts:
                spilled_bytes(text, Path(folder))
        except AssertionError as error:
            return f"ptxas refuses it: {error}"
    return sum(text.count(".entry ") for text in texts) if texts else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--shrunk", action="store_true", help="with the thresholds of large sizes")
    parser.add_argument("--no-shrink", action="store_true", help="print a faulty program whole")
    options = parser.parse_args()

    def fault_of(program):
        (found,) = isolated([(program, options.shrunk)], kernel_fault)
        return found if isinstance(found, str) else None

    kernel_fault(generate(0), False)  # Children then start with everything imported.
    gc.freeze()
    seeds, agreed, faulty, kernels = itertools.count(options.first), 0, 0, 0
    while left := options.count - agreed - faulty:
        programs = [generate(seed) for seed in itertools.islice(seeds, min(left, BATCH))]
        outcomes = list(isolated([(x, options.shrunk) for x in programs], kernel_fault))
        for program, found in zip(programs, outcomes):
            if isinstance(found, str):
                faulty += 1
                if not (options.no_shrink or found.startswith("hang")) and fault_of(program):
                    found = fault_of(program := shrink(program, fault_of))
                print(f"{program}# {found}\n")
            elif found is not None:
                agreed, kernels = agreed + 1, kernels + found
        summary = f"{agreed} agree, with {kernels} kernels, and {faulty} had a fault"
        print(f"# up to seed {programs[-1].seed}: {summary}", flush=True)
    return bool(faulty)


if __name__ == "__main__":
    os.environ.setdefault("TREADLE_NUM_THREADS", "1")
    sys.exit(main())
