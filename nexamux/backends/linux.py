"""Every Linux-only call in the Python code: cores, cgroup limits, anonymous memory and the page cache."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from nexamux._native import lib

ROOT = Path("/")
_MADV_POPULATE_WRITE = 23


def physical_cores(root: Path = ROOT) -> list[int]:
    """One allowed CPU of each core, performance cores first, and no more than the CPU quota pays for."""
    efficient = _cpu_list(_read(root / "sys/devices/cpu_atom/cpus"))
    ranks: dict[str, tuple[bool, int, int]] = {}
    for cpu in allowed_cpus():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        ranks.setdefault(siblings, (cpu in efficient, -int(_read(folder / "cpu_capacity") or 0), cpu))
    cores = [cpu for *_, cpu in sorted(ranks.values())]
    for group in _cgroups(root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if quota.isdigit():
            cores = cores[: max(1, int(quota) // int(period))]
    return cores


def available_memory(root: Path = ROOT) -> int:
    available = psutil.virtual_memory().available
    for group in _cgroups(root):
        for limit in (_read(group / "memory.max"), _read(group / "memory.high")):
            if limit.isdigit():
                # The group's page cache can be reclaimed, so only its anonymous memory is in the way.
                used = dict(map(str.split, _read(group / "memory.stat").splitlines())).get("anon", "0")
                available = min(available, max(0, int(limit) - int(used)))
    return available


def boot_id() -> str:
    """Differs between machines, and after a reboot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def pin_thread(*cpus: int) -> None:
    with suppress(OSError):  # a sandbox may forbid it, which costs only speed
        os.sched_setaffinity(0, cpus)


def is_cached(fd: int, offset: int) -> bool:
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # a file system that can't tell is left alone
    return True


def read_into_cache(fd: int, offset: int, count: int) -> None:
    lib.nx_read_into_cache(fd, offset, offset + count)


def anonymous_memory(size: int, populate: bool = False) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if populate:
        with suppress(OSError):  # older kernels refuse these, and fault the pages in on first use
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory.madvise(_MADV_POPULATE_WRITE)
    return memory


def release_from(memory: mmap.mmap, start: int) -> None:
    memory.madvise(mmap.MADV_DONTNEED, start)


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroup (version 2) and those above it, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        if line.startswith("0::"):
            group = Path(line.removeprefix("0::/"))
            yield from (root / "sys/fs/cgroup" / part for part in (group, *group.parents))


def _cpu_list(text: str) -> set[int]:
    spans = (span.split("-") for span in text.split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    return path.read_text().strip() if path.is_file() else ""
