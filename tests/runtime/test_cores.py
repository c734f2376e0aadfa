"""The number of threads follows a container's limits."""

import os

import psutil
import pytest

from graphkiln.runtime import cores


@pytest.mark.parametrize(
    ("allowed", "quota", "expected"),
    [
        (64, None, 32),
        (64, "max 100000\n", 32),
        (64, "250000 100000\n", 3),
        (64, "5000 100000\n", 1),
        (4, "800000 100000\n", 4),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, allowed, quota, expected):
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    assert cores.usable_cores.__wrapped__() == expected
