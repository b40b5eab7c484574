"""Tests verify every pass, have threads to race with, and never touch the user's disk cache."""

import os

import pytest

os.environ.setdefault("TREADLE_VERIFY", "1")
os.environ.setdefault("TREADLE_NUM_THREADS", "2")


@pytest.fixture(autouse=True, scope="session")
def _private_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE_DIR", str(tmp_path_factory.mktemp("disk_cache")))
        yield
