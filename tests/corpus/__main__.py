"""Run the corpus, or the entries whose library and name contain one of some words."""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import treadle as td
from corpus import checks, table
from corpus.entries import LIBRARIES, entries_of

RESULTS = Path(__file__).parents[2] / "build" / "corpus.json"


def attempt(check, entry, pipe, seconds):
    def give_up(*_):
        pipe.send({"status": "fails", "why": f"it takes over {seconds} s", "detail": ""})
        signal.raise_signal(signal.SIGKILL)

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        pipe.send({"status": "matches", **check(entry)})
    except Exception as error:
        status = "DIFFERS" if isinstance(error, checks.Differs) else "fails"
        why = f"{type(error).__name__}: {error}"
        pipe.send({"status": status, "why": why, "detail": traceback.format_exc(-12)})


def isolated(check, entry, seconds):
    """In a process of its own, so that a crash or an endless compile costs one entry."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=attempt, args=(check, entry, theirs, seconds)
    )
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return {"status": "fails", "why": "the process crashed", "detail": ""}
    finally:
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="as filterpy, or scipy:newton")
    parser.add_argument("--failed", action="store_true", help="skip what matched when last run")
    parser.add_argument("--check", action="append", choices=checks.NAMES)
    parser.add_argument("--seconds", type=int, default=120, help="of processor time for an entry")
    parser.add_argument("--verbose", "-v", action="store_true", help="show tracebacks")
    parser.add_argument("--table", action="store_true", help="rewrite the manual's table")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    td.set_num_threads(1)
    cache = tempfile.TemporaryDirectory()  # So that every first call compiles.
    os.environ["TREADLE_CACHE_DIR"] = cache.name
    os.environ["NUMBA_THREADING_LAYER"] = "workqueue"  # OpenMP's does not survive a fork.
    td.jit(lambda x: x + 1.0)(1.0)  # Each entry's process then has the compiler imported.
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    for library in LIBRARIES:
        words = [w.partition(":")[2] for w in options.words if w.partition(":")[0] in library]
        for entry in entries_of(library) if words or not options.words else ():
            if words and not any(word in entry.name for word in words):
                continue
            found = results.setdefault(library, {}).setdefault(entry.name, {})
            for check in options.check or ["values", "gradient"]:
                is_done = options.failed and found.get(check, {}).get("status") == "matches"
                if is_done or (check == "gradient" and not entry.grad):
                    continue
                found[check] = result = isolated(getattr(checks, check), entry, options.seconds)
                RESULTS.write_text(json.dumps(results))
                said = result.get("detail" if options.verbose else "why") or result.get("why", "")
                print(f"{result['status']:8}{library}:{entry.name} ({check}) {said}", flush=True)
    print(table.summary(results))
    if options.table:
        table.write(results)
    return table.falls_short(results)


if __name__ == "__main__":
    sys.exit(main())
