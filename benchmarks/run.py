"""Time treadle beside its peers on the same work, and check every result against NumPy.

Each pair of workload and engine runs in a process of its own with empty compile caches, so
that idle thread pools do not disturb each other and the first call is really cold.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from engines import ENGINES, python_loops
from workloads import DENSE, LOOPS, WORKLOADS


def timed(call, inputs):
    start = time.perf_counter()
    result = call(*inputs)
    return (time.perf_counter() - start) * 1e3, result


def steady(call, inputs, seconds=1.0):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        times.append(timed(call, inputs)[0])
    return statistics.median(times)


def error(got, want):
    return float(np.abs(np.asarray(got) - want).max() / np.abs(want).max())


def measure(workload, engine):
    """Milliseconds for the first call, a steady call, and the first call at another size."""
    built = engine(workload)
    if not built:
        return {}
    call, convert = built
    reference, make_inputs, size = workload(python_loops(np, np.asarray))
    usual, other = make_inputs(size), make_inputs(size - 7)
    inputs = [convert(x) for x in usual]
    first, got = timed(call, inputs)
    run = steady(call, inputs)
    resized, got_other = timed(call, [convert(x) for x in other])
    errors = error(got, reference(*usual)), error(got_other, reference(*other))
    if not all(e < (1e-4 if usual[0].dtype == np.float32 else 1e-8) for e in errors):
        return {"failed": f"wrong result, errors {errors}"}
    return {"run": run, "first": first, "resized": resized}


def in_own_process(script, name, engine):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TREADLE_CACHE_DIR": cache}
        done = subprocess.run(
            [sys.executable, script, "--one", name, engine], capture_output=True, text=True, env=env
        )
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if "Error" in line]
        return {"failed": (lines or [f"exit {done.returncode}"])[-1][:200]}
    return json.loads(done.stdout.splitlines()[-1])


def best_of(rounds):
    """The lowest of each figure over the rounds; a failure in any round stands."""
    failed = [result for result in rounds if "failed" in result]
    return failed[0] if failed else {key: min(r[key] for r in rounds) for key in rounds[0]}


def summarise(ratios):
    kinds = {w.__name__: kind for kind, ws in (("loops", LOOPS), ("dense", DENSE)) for w in ws}
    for kind in dict.fromkeys(kinds.get(name, "all") for name in ratios):
        own = [ratio for name, ratio in ratios.items() if kinds.get(name, "all") == kind]
        print(
            f"\n{kind}: geometric mean {statistics.geometric_mean(own):.2f}, worst {min(own):.2f}"
        )


def report(results, engines):
    units = dict.fromkeys(["run", "first", "first backward", "resized"], "ms") | {"peak": "MB"}
    for figure, unit in units.items():
        if not any(figure in result for row in results.values() for result in row.values()):
            continue
        print(f"\n| {figure}, {unit} | " + " | ".join(engines) + " | best peer / treadle |")
        print("|---" * (len(engines) + 2) + "|")
        ratios = {}
        for name, row in results.items():
            times = {e: row[e][figure] for e in engines if figure in row[e]}
            gaps = {e: "fails" if "failed" in row[e] else "-" for e in engines}
            cells = [f"{times[e]:.4g}" if e in times else gaps[e] for e in engines]
            own = times.get("treadle")
            times = {e: time for e, time in times.items() if not e.startswith("treadle")}
            if own and times:
                ratios[name] = min(times.values()) / own
            ratio = f"{ratios[name]:.2f}" if name in ratios else "-"
            print(f"| {name} | " + " | ".join(cells) + f" | {ratio} |")
        summarise(ratios)
    for name, row in results.items():
        for engine, result in row.items():
            if "failed" in result:
                print(f"{name} on {engine}: {result['failed']}")


def main(script=__file__, workloads=WORKLOADS, engines=ENGINES, measure=measure):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(workloads), help=" ".join(workloads))
    parser.add_argument("--engines", default=",".join(engines))
    parser.add_argument(
        "--rounds", type=int, default=1, help="take turns this often, against noise"
    )
    parser.add_argument("--json", help="also write the figures to this file")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(workloads[args.one[0]], engines[args.one[1]])))
        return
    chosen, results = args.engines.split(","), {}
    for name in args.names:
        print(name, file=sys.stderr, flush=True)
        rounds = [[in_own_process(script, name, e) for e in chosen] for _ in range(args.rounds)]
        results[name] = dict(zip(chosen, map(best_of, zip(*rounds))))
    report(results, chosen)
    if args.json:
        with open(args.json, "w") as file:
            json.dump(results, file, indent=1)


if __name__ == "__main__":
    main()
