"""What a cluster costs, on two one-core nodes on loopback.

    python -m benchmarks.cluster [MODEL] [--streams N] [--hop]

A hop is timed on a model so small that its kernels take next to nothing. Throughput is compared with that
of two independent one-core daemons, in turn.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measuring import Table, Timing, cached_model, random_prompt, timed_completion
from nexamux.backends.linux import physical_cores
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from tests.daemon import Daemon, running_daemon, wait_until
from tests.model_files import write_tiny_model

ROUNDS = 3
TOKENS = 40
TINY_TOKENS = 400
TINY_PROMPT = "A hop."


@contextmanager
def daemon_on(models: Sequence[Path], *flags: str, core: int | None = None) -> Iterator[Daemon]:
    under = () if core is None else ("taskset", "--cpu-list", str(core))
    common = ["--backend", "cpu", "--budget", "20%", "--no-speculate"]
    paths = [word for model in models for word in ("--models", model)]
    with running_daemon(*paths, *common, *flags, under=under) as daemon:
        yield daemon


def even_split(path: Path) -> tuple[int, int]:
    """The layers of two ranges that read about as many bytes. The second has the output matrix too."""
    with closing(ModelFile(path)) as file:
        program = load_model(file).program
    whole = program.bytes_read(0)
    cut = min(program.cuts[1:-1], key=lambda cut: abs(program.cut(0, cut).bytes_read(0) - whole / 2))
    return cut, program.layers - cut


def streams(daemons: Sequence[Daemon], path: Path, each: int, tokens: int) -> list[Timing]:
    def stream(daemon: Daemon) -> Timing:
        return timed_completion(daemon, path, random_prompt(4), tokens)

    with ThreadPoolExecutor(len(daemons) * each) as clients:
        return list(clients.map(stream, [*daemons] * each))


def throughput(daemons: Sequence[Daemon], path: Path, each: int) -> float:
    """Tokens a second, while all the streams run."""
    runs = streams(daemons, path, each, TOKENS)
    start, stop = max(run.arrivals[0] for run in runs), min(run.arrivals[-1] for run in runs)
    return sum(start < at <= stop for run in runs for at in run.arrivals) / (stop - start)


def tiny_stream(daemon: Daemon, path: Path) -> Timing:
    """Of one letter, so that every token sends a chunk."""
    return timed_completion(daemon, path, TINY_PROMPT, TINY_TOKENS, logit_bias={ord("a"): 100})


def token_seconds(daemon: Daemon, path: Path) -> float:
    runs = [tiny_stream(daemon, path) for _ in range(ROUNDS)]
    return median(1 / run.decode_rate for run in runs)


def front_seconds(daemon: Daemon, path: Path, count: int) -> float:
    """The front process's CPU time for a token, all its threads and HTTP included, with so many streams."""
    front = psutil.Process(daemon.pid)
    before = sum(front.cpu_times()[:2])
    runs = streams([daemon], path, count, TOKENS)
    return (sum(front.cpu_times()[:2]) - before) / sum(run.tokens for run in runs)


def measure_hop(table: Table, name: str, hops: int, front: Daemon, alone: Daemon, tiny: Path) -> None:
    tiny_stream(front, tiny)
    added = (token_seconds(front, tiny) - token_seconds(alone, tiny)) / hops
    table.row(f"{name}: a hop, of {hops} a token", f"{added * 1e3:.2f} ms", "under 1 ms", added < 1e-3)


def hop_alone(core: int) -> Table:
    table = Table(1)
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny_model(Path(folder, "tiny.gguf"), context=512)
        with (
            daemon_on([tiny], core=core) as alone,
            daemon_on([tiny], "--cluster", "local:1", "--threads", "1") as front,
        ):
            measure_hop(table, "One node", 1, front, alone, tiny)
    return table


def measure(
    table: Table,
    name: str,
    hops: int,
    front: Daemon,
    alone: Sequence[Daemon],
    path: Path,
    tiny: Path,
    each: int,
) -> str:
    """Returns what the front daemon's share of the work was."""
    measure_hop(table, name, hops, front, alone[0], tiny)
    streams([front], path, 1, 2)
    one = front_seconds(front, path, 1)
    streams([front], path, 2 * each, 8)
    wait_until(lambda: len(front.model(path.stem).placements) == 2)
    rates = [(throughput([front], path, 2 * each), throughput(alone, path, each)) for _ in range(ROUNDS)]
    share, rate = median(ours / theirs for ours, theirs in rates), median(ours for ours, _ in rates)
    measured = f"{share:.0%}; {rate:.1f} tokens/s"
    table.row(f"{name}: {2 * each} streams, against two daemons", measured, "85%", share >= 0.85)

    many = front_seconds(front, path, 2 * each)
    return (
        f"{name}: a token takes {one * 1e3:.2f} ms of the front's CPU time in one stream, and "
        f"{many * 1e3:.2f} ms in {2 * each}. That was {many * rate:.1%} of a core, "
        f"so one core serves {2 / (many * rate):.0f} such nodes."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="1.7b:TQ2_0")
    parser.add_argument("--streams", type=int, default=4, choices=range(2, 33), metavar="N", help="a node")
    parser.add_argument("--hop", action="store_true", help="time only a hop, to one node")
    arguments = parser.parse_args()
    if arguments.hop:
        raise SystemExit(bool(hop_alone(physical_cores()[0]).missed))
    path, cores = cached_model(arguments.model), physical_cores()[:2]
    if len(cores) < 2:
        raise SystemExit("This needs two cores.")
    table, notes, (first, second) = Table(1), [], even_split(path)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        tiny = write_tiny_model(Path(folder, "tiny.gguf"), context=512, layers=first + second)
        alone = [stack.enter_context(daemon_on([path, tiny], core=core)) for core in cores]
        streams(alone, path, 1, 2)
        for name, flags, hops in (("Replicas", (), 1), ("Split", ("--split", f"{first},{second}"), 2)):
            with daemon_on([path, tiny], "--cluster", "local:2", "--threads", "1", *flags) as front:
                notes.append(measure(table, name, hops, front, alone, path, tiny, arguments.streams))
    print("", *notes, sep="\n")
    raise SystemExit(bool(table.missed))


if __name__ == "__main__":
    main()
