"""The long run: `make fuzz`, or `make fuzz ARGS="--first 500 --count 1"` to see one seed again.

Each check runs in a child process, so that a crash or a hang is a fault like any other, and is
shrunk like one.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile

from fuzz.checks import SETUPS, fault, shrink
from fuzz.programs import generate

PATIENCE = 60  # Seconds.


def isolated(program, setups):
    """The first fault under any of the setups, and that setup."""

    def child():
        for setup in setups:
            sender.send(fault(program, setup))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        for setup in setups:
            try:
                found = receiver.recv() if receiver.poll(PATIENCE) else "hang: no answer"
            except EOFError:
                process.join()
                found = f"crash: exit code {process.exitcode}"
            if found:
                return found, setup
        return None, None
    finally:
        process.kill()
        process.join()


def fault_under(setup, program):
    return isolated(program, [setup])[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--backend", choices=["cpu", "reference"], help="only this one")
    parser.add_argument("--one", action="store_true", help="try each program in one way only")
    parser.add_argument("--no-gradients", action="store_true")
    parser.add_argument("--no-shrink", action="store_true")
    options = parser.parse_args()
    setups = [setup for setup in SETUPS if options.backend in (None, setup.backend)]
    setups = [setup for setup in setups if not (setup.gradient and options.no_gradients)]
    faults = 0
    for setup in setups:  # Children then start with everything imported.
        fault(generate(0), setup)
    for seed in range(options.first, options.first + options.count):
        program = generate(seed)
        found, setup = isolated(program, [setups[seed % len(setups)]] if options.one else setups)
        if seed % 50 == 0:
            print(f"# at seed {seed}", file=sys.stderr, flush=True)
        if found is not None:
            faults += 1
            if not options.no_shrink and not found.startswith("hang"):
                program = shrink(program, functools.partial(fault_under, setup))
                found = fault_under(setup, program)
            print(f"{program}# {setup}\n# {found}\n", flush=True)
    print(f"{faults} of {options.count} programs had a fault")
    return bool(faults)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TREADLE_CACHE_DIR"] = cache
        sys.exit(main())
