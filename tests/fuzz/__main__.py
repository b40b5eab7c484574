"""The long run: `make fuzz`, or `make fuzz ARGS="--first 500 --count 1"` to see one seed again.

Checks run in a child process, so that a crash or a hang is a fault like any other, and is
shrunk like one.
"""

import argparse
import functools
import gc
import multiprocessing
import os
import sys
import tempfile

from fuzz.checks import SETUPS, fault, shrink
from fuzz.programs import generate

BATCH = 50  # Programs to a child.
PATIENCE = 60  # Seconds.


def isolated(checks, fault=fault):
    """Yields what each `(program, setup)` finds. A child that crashes or hangs is replaced."""

    def child():
        for check in checks:
            sender.send(fault(*check))

    while checks:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        sender.close()
        try:
            while checks:
                checks = checks[1:]
                try:
                    # By the second, so that a run which was paused is not taken for a hang.
                    if not any(receiver.poll(1) for _ in range(PATIENCE)):
                        yield "hang: no answer"
                        break
                    yield receiver.recv()
                except EOFError:
                    process.join()
                    yield f"crash: exit code {process.exitcode}"
                    break
        finally:
            process.kill()
            process.join()


def fault_under(setup, program):
    (found,) = isolated([(program, setup)])
    return found


def report(program, setup, found, shrinking):
    if shrinking and not found.startswith("hang") and fault_under(setup, program):
        program = shrink(program, functools.partial(fault_under, setup))
        found = fault_under(setup, program)
    print(f"{program}# {setup}\n# {found}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--backend", choices=["cpu", "reference"], help="only this one")
    parser.add_argument("--one", action="store_true", help="one of the four ways for each back end")
    parser.add_argument("--no-shrink", action="store_true")
    options = parser.parse_args()
    setups = [setup for setup in SETUPS if options.backend in (None, setup.backend)]
    for setup in setups:  # Children then start with everything imported.
        fault(generate(0), setup)
    gc.freeze()
    faulty, seeds = set(), range(options.first, options.first + options.count)
    for start in range(0, len(seeds), BATCH):
        print(f"# at seed {seeds[start]}", file=sys.stderr, flush=True)
        checks = [
            (program, setup)
            for program in map(generate, seeds[start : start + BATCH])
            for setup in (setups[program.seed % 4 :: 4] if options.one else setups)
        ]
        for (program, setup), found in zip(checks, list(isolated(checks))):
            if found is not None and program.seed not in faulty:
                faulty.add(program.seed)
                report(program, setup, found, not options.no_shrink)
    print(f"{len(faulty)} of {options.count} programs had a fault")
    return bool(faulty)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TREADLE_CACHE_DIR"] = cache
        sys.exit(main())
