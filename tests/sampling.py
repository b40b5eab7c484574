"""A pytest plugin for other environments: fewer tests, and none that need a missing package.

`tools/platforms.py` loads it. `make test` does not, so there a missing package is a failure.
"""

import hashlib
from pathlib import Path
from traceback import extract_tb

import pytest

# Treadle's own code may need these only in the parts that an extra is for.
_EXTRAS = ("/treadle/torch/", "/treadle/serving/", "/treadle/backends/cuda/host/")


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run one test in so many")
    parser.addoption("--share", type=int, default=0, help="which of those equal shares to run")
    parser.addoption("--whole", action="append", default=[], help="run all whose names start so")


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        digest = hashlib.sha256(item.nodeid.encode()).digest()
        is_drawn = (int.from_bytes(digest) - config.option.share) % config.option.one_in == 0
        return is_drawn or item.nodeid.startswith(tuple(config.option.whole))

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


def _lacking(error):
    """The package that a test needs and does not have, if that is why it failed."""
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if error is None or (error.name or "treadle").startswith("treadle"):
        return None
    files = [Path(frame.filename).as_posix() for frame in extract_tb(error.__traceback__)]
    own = [file for file in files if "/src/treadle/" in file]
    return error.name if not own or any(part in own[-1] for part in _EXTRAS) else None


def _skip_if_lacking(report, call):
    if report.failed and call.excinfo and (name := _lacking(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"{name} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return _skip_if_lacking((yield), call)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _skip_if_lacking(report, report.call)
