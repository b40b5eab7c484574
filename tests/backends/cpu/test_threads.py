"""The default number of threads."""

import os

import pytest

from treadle.backends.cpu.host import threads


@pytest.fixture
def default(tmp_path, monkeypatch):
    """The default on sixteen cores, given the files of the control groups."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(threads, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(threads, "_MEMBERSHIP", str(tmp_path / "own"))
    monkeypatch.delenv("TREADLE_NUM_THREADS")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def count(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(threads, "chosen", None)
        return threads.get_num_threads()

    return count


def test_the_tightest_quota_above_the_process_counts(default):
    files = {"own": "0::/a/b/c\n", "a/cpu.max": "250000 100000", "a/b/c/cpu.max": "max 100000"}
    assert default(files | {"a/b/cpu.max": "800000 100000", "other/cpu.max": "1 100000"}) == 3


def test_the_first_version_of_control_groups(default):
    files = {"cpu/job/cpu.cfs_quota_us": "500000", "cpu/job/cpu.cfs_period_us": "100000"}
    assert default(files | {"own": "3:memory:/x\n2:cpu,cpuacct:/job\n"}) == 5


@pytest.mark.parametrize(("text", "count"), [("4", 4), ("4,2", 4), ("64", 16), ("", 16), ("0", 16)])
def test_the_share_that_openmp_is_given(default, monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert default({}) == count
    monkeypatch.setenv("TREADLE_NUM_THREADS", "7")
    assert default({}) == 7
