"""All the random-program testers in turn: `make fuzz-all`, or `ARGS="--count 4000 --first 9"`.

A round has 2,000 programs, with seeds of its own, so a run can be stopped and taken up again.
"""

import argparse
import os
import subprocess
import sys
import tempfile

PATIENCE = 600  # Seconds, for one tester's part of a round.
VIEWS = "tests/tracing/source/test_random_views.py"
# Each tester's programs in a round, and its arguments. The slow ones get fewer.
TESTERS = {
    "arrays, native": (200, "-m fuzz --first {first} --count {count} --one --backend cpu"),
    "arrays, reference": (300, "-m fuzz --first {first} --count {count} --one --backend reference"),
    "arrays, CUDA's simulator": (20, "-m fuzz.kernels --first {first} --count {count}"),
    "elements": (160, "-m fuzz.elements {first} {count}"),
    "grids": (50, "-m fuzz.grids {first} {count}"),
    "types": (160, "-m fuzz.mixtures {first} {count}"),
    "ints": (60, "tests/fuzz/integers.py {first} {stop}"),
    "state": (300, "-m fuzz.worlds {first} {count}"),
    "try and containers": (10, "-m fuzz.flows {first} {count}"),
    "views": (
        740,
        f"-m pytest -q {VIEWS}::test_a_write_reaches_what_it_reaches_in_numpy_or_is_refused",
    ),
}
ROUND = sum(count for count, _ in TESTERS.values())


def passes(command, first, count, guarded):
    """Whether a tester finds no fault. Prints its refusals, or after a fault all that it said."""
    arguments = command.format(first=first, count=count, stop=first + count).split()
    with tempfile.TemporaryDirectory() as cache:
        settings = {"TREADLE_FUZZ_FIRST": str(first), "TREADLE_FUZZ_CASES": str(count)}
        settings |= {"TREADLE_CACHE_DIR": cache} | (
            {"TREADLE_GUARD_PAGES": "end"} if guarded else {}
        )
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": PATIENCE}
        try:
            done = subprocess.run(
                [sys.executable, *arguments], env=os.environ | settings, check=True, **options
            )
        except subprocess.SubprocessError as error:
            print(error, (error.output or b"").decode(), sep="\n", flush=True)
            return False
    for line in done.stdout.decode().splitlines():
        if "('refused'" in line:
            print(line)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="of programs")
    parser.add_argument("--first", type=int, default=0, help="the first round")
    options, failed = parser.parse_args(), 0
    for k in range(options.first, options.first - options.count // -ROUND):
        first, guarded = 3_000_000 + k * ROUND, k % 4 == 3
        faulty = [name for name, (n, how) in TESTERS.items() if not passes(how, first, n, guarded)]
        print(f"Round {k}: faults in {faulty}" if faulty else f"Round {k}: all agree", flush=True)
        failed += bool(faulty)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
