"""What paging costs: a switch between models, a model ten times the budget, and one that is not in RAM.

    python -m benchmarks.switching [--backend opencl]

Each is held against the bare operation on the same bytes, in the same run: on the CPU, populating and
dropping a mapping; on OpenCL, reading the file into pinned memory and copying it to the device.
The exit status is 1 if a target is missed.
"""

import argparse
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.measuring import Table, cached_model, random_prompt, timed_completion
from nexamux.backends.linux import physical_cores
from nexamux.sizes import MIB
from tests.daemon import Daemon, running_daemon

_MADV_POPULATE_READ = 22
_PIECE = 4 * MIB
_TOKENS = 12


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def populate_and_drop(path: Path) -> float:
    """Seconds a byte."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        advice = (_MADV_POPULATE_READ, mmap.MADV_DONTNEED)
        return seconds(lambda: [mapping.madvise(each) for each in advice]) / len(mapping)


def read_and_copy(path: Path) -> float:
    """Seconds a byte."""
    import pyopencl as cl

    from nexamux.backends.opencl.discovery import find_devices

    queue = cl.CommandQueue(cl.Context([find_devices()[0].handle]))
    pinned = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, _PIECE)
    staging, _ = cl.enqueue_map_buffer(queue, pinned, cl.map_flags.WRITE, 0, _PIECE, np.uint8)
    size = path.stat().st_size
    targets = [cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, _PIECE) for _ in range(0, size, _PIECE)]

    def copy() -> None:
        with path.open("rb", buffering=0) as file:
            for target in targets:
                file.readinto(staging)
                cl.enqueue_copy(queue, target, staging)

    copy()
    return seconds(copy) / size


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(path: Path) -> float:
    """Bytes a second of a sequential read in large pieces, past the page cache."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        piece, size = mmap.mmap(-1, 16 * _PIECE), path.stat().st_size
        return size / seconds(lambda: [file.readinto(piece) for _ in range(0, size, len(piece))])


def paged(daemon: Daemon, action: Callable[[], float]) -> tuple[float, int]:
    """What the action returns, and the bytes that it paged in."""
    before = daemon.status().devices[0].paged_in_bytes
    return action(), daemon.status().devices[0].paged_in_bytes - before


def first_token(daemon: Daemon, path: Path) -> float:
    return timed_completion(daemon, path, random_prompt(1), 1).first_token_seconds


def step(daemon: Daemon, path: Path, after_chunk: Callable[[], object] | None = None) -> float:
    return 1 / timed_completion(daemon, path, random_prompt(1), _TOKENS, after_chunk).decode_rate


def uncached(daemon: Daemon, path: Path, requests: int) -> float:
    """Seconds for the requests, with the file dropped from the page cache after each token of the last."""
    drop = partial(drop_from_cache, path)
    drop()
    with ThreadPoolExecutor(requests) as clients:
        return seconds(
            lambda: list(clients.map(partial(step, daemon, path), [None] * (requests - 1) + [drop]))
        )


class Bench:
    def __init__(self, backend: str, rounds: int) -> None:
        self.backend, self.rounds = backend, rounds
        self.bare = populate_and_drop if backend == "cpu" else read_and_copy
        self.table = Table(len(physical_cores()))

    def daemon(self, share: float, *paths: Path) -> AbstractContextManager[Daemon]:
        """With a budget of that share of one file."""
        models = [argument for path in paths for argument in ("--models", path)]
        budget = f"{int(paths[0].stat().st_size * share)}B"
        return running_daemon(*models, "--budget", budget, "--backend", self.backend, "--no-speculate")

    def switch(self, *paths: Path) -> None:
        added, bare = [], []
        with self.daemon(1.08 if self.backend == "cpu" else 1.2, *paths) as daemon:
            for path in paths * (1 + self.rounds):
                switched, size = paged(daemon, partial(first_token, daemon, path))
                added.append(switched - first_token(daemon, path))
                bare.append(size * self.bare(path))
        cost, limit = median(added[2:]), median(bare[2:])
        floor = 0.030 if self.backend == "cpu" else 0
        measured = f"adds {cost * 1000:.1f} ms for {size / MIB:.0f} MiB; bare {limit * 1000:.1f} ms"
        self.table.row(
            "Switch", measured, "30 ms or " * bool(floor) + "1.2x", cost <= max(floor, 1.2 * limit)
        )

    def ten_times_the_budget(self, path: Path) -> None:
        runs = []
        with self.daemon(0.1, path) as small, self.daemon(1.5, path) as large:
            step(small, path), step(large, path)
            for _ in range(self.rounds):
                streamed, size = paged(small, partial(step, small, path))
                runs.append((streamed, step(large, path), size / _TOKENS * self.bare(path)))
        streamed, compute, transfer = (1000 * median(column) for column in zip(*runs, strict=True))
        ratio = median(run[0] / (run[1] + run[2]) for run in runs)
        measured = f"{streamed:.1f} ms a token / ({compute:.1f} compute + {transfer:.1f} bare) = {ratio:.2f}x"
        self.table.row("Ten times the budget", measured, "1.2x", ratio <= 1.2)

    def from_disk(self, path: Path) -> None:
        """Here the transfer dominates, so eight requests should cost little more than one."""
        runs = []
        with self.daemon(0.1, path) as daemon:
            step(daemon, path)
            for _ in range(self.rounds):
                limit = disk_rate(path)
                drop_from_cache(path)
                taken, size = paged(daemon, partial(first_token, daemon, path))
                runs.append((size / taken, limit))
            one, eight = (uncached(daemon, path, requests) for requests in (1, 8))
        rate, limit = (median(column) / 1e9 for column in zip(*runs, strict=True))
        share = median(ours / bare for ours, bare in runs)
        self.table.row("Not in RAM", f"{rate:.2f} / {limit:.2f} GB/s = {share:.0%}", "80%", share >= 0.8)
        measured = f"{eight:.1f} / {one:.1f} s = {eight / one:.2f}x"
        self.table.row("Not in RAM, 8 requests against one", measured, "1.5x", eight / one <= 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=["cpu", "opencl"], default="cpu")
    parser.add_argument(
        "--switched", default="1.7b:TQ2_0", help="SHAPE:TYPE of the two models that take turns"
    )
    parser.add_argument("--streamed", default="4b:TQ2_0", help="the model that is ten times the budget")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    bench = Bench(options.backend, options.rounds)
    bench.switch(cached_model(options.switched), cached_model(f"{options.switched}:1"))
    bench.ten_times_the_budget(cached_model(options.streamed))
    bench.from_disk(cached_model(options.streamed))
    raise SystemExit(bool(bench.table.missed))


if __name__ == "__main__":
    main()
