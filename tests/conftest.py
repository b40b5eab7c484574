"""Tests verify every pass, have threads to race with, and never touch the user's disk cache."""

import os

import pytest

os.environ.setdefault("TREADLE_VERIFY", "1")
os.environ.setdefault("TREADLE_NUM_THREADS", "2")


@pytest.fixture(autouse=True, scope="session")
def _private_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shared = os.environ.get("TREADLE_TEST_CACHE")  # Among the environments of the matrix.
        patch.setenv("TREADLE_CACHE_DIR", shared or str(tmp_path_factory.mktemp("disk_cache")))
        if shared:
            patch.setattr("treadle.backends.cache.LIMIT_BYTES", 8 << 30)
        yield
