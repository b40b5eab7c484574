"""Load-tests Treadle's HTTP server beside Mosec and LitServe, on loopback, with `wrk`.

Each request is one JSON row for a 64-256-64 MLP. `make bench-serving` installs the peers in an
environment of their own and runs this. It reads memory from /proc, so it needs Linux.
"""

import argparse
import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from serving_mlp import mlp

ROW = np.random.default_rng(1).normal(size=64).astype(np.float32)
TENSOR = {"name": "x", "shape": [1, 64], "datatype": "FP32", "data": ROW.tolist()}
# The path, the request, and where the row is in the response.
SERVERS = {
    "treadle": ("/v2/models/mlp/infer", {"inputs": [TENSOR]}, lambda r: r["outputs"][0]["data"]),
    "mosec": ("/inference", {"x": ROW.tolist()}, lambda r: r["y"]),
    "litserve": ("/predict", {"x": ROW.tolist()}, lambda r: r["y"]),
}
SCRIPT = """
wrk.method, wrk.body = "POST", [==[%s]==]
wrk.headers["Content-Type"] = "application/json"
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


@contextlib.contextmanager
def running(server, python):
    """Starts a server, checks its answer against NumPy's, and gives its process and port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [python, Path(__file__).with_name("serving_mlp.py"), str(port)]
    environment = os.environ | {"SERVER": server, "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True
    )
    try:
        np.testing.assert_allclose(first_answer(server, process, port), mlp(ROW), atol=1e-4)
        yield process, port
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the peers have worker processes


def first_answer(server, process, port):
    path, request, row_of = SERVERS[server]
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            headers = {"Content-Type": "application/json"}
            connection.request("POST", path, json.dumps(request), headers)
            if (response := connection.getresponse()).status == 200:
                return row_of(json.load(response))
        time.sleep(0.2)
    sys.exit(f"{server} did not start")


def load(server, port, connections, seconds):
    path, request, _ = SERVERS[server]
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(SCRIPT % json.dumps(request), file=script, flush=True)
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "-s", script.name]
        text = subprocess.check_output(["wrk", *options, f"http://127.0.0.1:{port}{path}"])
    count, microseconds, median, p99, errors = map(float, text.splitlines()[-1].split())
    if errors:
        sys.exit(f"{server} failed {errors:.0f} of {count:.0f} requests")
    return {"count": count, "rate": count / microseconds * 1e6, "median": median, "p99": p99}


def resident_mib(process):
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory_report(process, port):
    before, count = resident_mib(process), 0
    while count < 100_000:
        count += load("treadle", port, 64, 2)["count"]
    return f"{before:.1f} MiB, then {resident_mib(process):.1f} MiB after {count:,.0f} requests"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="a Python with Mosec and LitServe")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--seconds", type=int, default=10, help="the length of each measurement")
    parser.add_argument("--rounds", type=int, default=1, help="take turns, and keep the best")
    parser.add_argument("--no-memory", action="store_true", help="skip the 100,000 requests")
    options = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("This benchmark needs wrk, which most Linux distributions package.")
    memory, results = None, {server: [] for server in options.servers}
    for server in options.servers * options.rounds:
        python = sys.executable if server == "treadle" else options.peers
        with running(server, python) as (process, port):
            load(server, port, 64, 2)
            results[server].append([load(server, port, n, options.seconds) for n in (64, 1)])
            if server == "treadle" and not (options.no_memory or memory):
                memory = memory_report(process, port)
    print("| Server | Requests/s, 64 connections | p99 there | Median of a lone request |")
    print("|---|---:|---:|---:|")
    for server, rounds in results.items():
        busy = max((busy for busy, _ in rounds), key=lambda figures: figures["rate"])
        median = min(lone["median"] for _, lone in rounds)
        times = f"{busy['p99'] / 1000:.1f} ms | {median / 1000:.2f} ms"
        print(f"| {server} | {busy['rate']:,.0f} | {times} |")
    if memory:
        print(f"\nTreadle's resident memory: {memory}")


if __name__ == "__main__":
    main()
