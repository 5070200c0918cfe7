"""Starts a daemon on many models with a 151k vocabulary: `python -m benchmarks.many_models`."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from cyclopts import run

from benchmarks.measuring import Table, cached_model, random_prompt, timed_completion
from nexamux.backends.linux import physical_cores
from nexamux.sizes import MIB
from tests.daemon import running_daemon, wait_until


def main(model: str = "1.7b:TQ2_0", count: int = 200) -> int:
    """Serves `count` links to one file. Each has its header read as a separate file would."""
    source = cached_model(model).resolve()
    table = Table(len(physical_cores()))
    with TemporaryDirectory() as folder:
        links = [Path(folder, f"model-{index:04}.gguf") for index in range(count)]
        for link in links:
            link.symlink_to(source)
        arguments = ("--models", folder, "--backend", "cpu", "--budget", "2GiB")
        _start_idle(table, arguments, count)
        _start_busy(table, arguments, links[-1])
    return int(table.missed > 0)


def _start_idle(table: Table, arguments: tuple[str, ...], count: int) -> None:
    started = time.perf_counter()
    with running_daemon(*arguments) as daemon:
        healthy = daemon.call("/health").status == 200
        seconds = time.perf_counter() - started
        table.row(f"Start to /health, {count} models", f"{seconds:.2f} s", "2 s", healthy and seconds <= 2)

        asked = time.perf_counter()
        listed = len(daemon.call("/v1/models").json()["data"])
        seconds = time.perf_counter() - asked
        table.row(
            "First /v1/models", f"{listed} in {seconds:.2f} s", "all in 3 s", listed == count and seconds <= 3
        )

        wait_until(lambda: not daemon.status().unread)
        seconds = time.perf_counter() - started
        read = len(daemon.status().models)
        table.row("Start to every header read", f"{read} in {seconds:.1f} s", "all", read == count)

        resident = psutil.Process(daemon.pid).memory_info().rss / MIB
        table.row("Idle resident set", f"{resident:.0f} MiB", "250 MiB", resident <= 250)


def _start_busy(table: Table, arguments: tuple[str, ...], last: Path) -> None:
    with running_daemon(*arguments) as daemon:
        early = timed_completion(daemon, last, random_prompt(8), 64)
        unread = daemon.status().unread
        measured = f"{early.first_token_seconds:.2f} s, with {unread} unread"
        table.row("First token of the last model, at start", measured, "before the rest are read", unread > 0)

        wait_until(lambda: not daemon.status().unread)
        share = early.decode_rate / timed_completion(daemon, last, random_prompt(8), 64).decode_rate
        table.row("Decode while headers are read", f"{share:.0%} of its later speed", "80%", share >= 0.8)


if __name__ == "__main__":
    run(main)
