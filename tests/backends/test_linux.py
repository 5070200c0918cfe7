"""Cores and memory, read from imitations of /sys and /proc."""

import os

import pytest

from nexamux.backends import linux


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Two performance cores with two threads each, after two efficiency cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 4, 5})
    for cpu, siblings in enumerate(["0", "1", "2-3", "2-3", "4-5", "4-5"]):
        write(tmp_path, f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
    write(tmp_path, "sys/devices/cpu_atom/cpus", "0-1")
    write(tmp_path, "proc/self/cgroup", "0::/outer/inner")
    return tmp_path


def write(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text + "\n")


def test_one_cpu_a_core_with_performance_cores_first(root):
    assert linux.physical_cores(root) == [2, 4, 0, 1]


def test_a_quota_on_any_enclosing_cgroup_limits_the_cores(root):
    write(root, "sys/fs/cgroup/outer/inner/cpu.max", "max 100000")
    write(root, "sys/fs/cgroup/outer/cpu.max", "250000 100000")
    assert linux.physical_cores(root) == [2, 4]


def test_available_memory_respects_a_cgroup(root):
    write(root, "sys/fs/cgroup/outer/memory.max", "5000")
    write(root, "sys/fs/cgroup/outer/memory.stat", "anon 1000\nfile 3000")
    assert linux.available_memory(root) == 4000
