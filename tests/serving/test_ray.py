import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray  # noqa: F401  # Where it is missing, this says so.

HERE = Path(__file__).parent


@pytest.fixture
def loopback_only():
    """Runs a command that starts Ray in a network namespace that has nothing but loopback.

    Left to its defaults, Ray asks cloud metadata addresses who hosts it (even with usage statistics
    off, unless ~/ray_bootstrap_config.yaml exists), and finds its own address by way of a public
    one.
    """
    if sys.platform != "linux":
        pytest.skip("network namespaces are Linux's own")
    # Not `tmp_path`: Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": home,
            "PYTHONPATH": str(HERE.parent),
        }
        unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
        prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

        def run(*command):
            with subprocess.Popen([*prefix, *command], env=environment, process_group=0) as process:
                try:
                    return process.wait(400)
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

        yield run


def test_replicas_wait_for_slow_readers_and_outlive_the_death_of_one(loopback_only):
    assert loopback_only(sys.executable, HERE / "ray_scenario.py") == 0
