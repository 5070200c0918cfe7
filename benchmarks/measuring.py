"""What the benchmarks share: models, a timed HTTP client, and the table of figures against targets."""

import json
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cpuinfo import get_cpu_info
from platformdirs import user_cache_path

from benchmarks.families import SHAPES, write_family
from benchmarks.make_model import make_model
from nexamux.backends.cpu.bandwidth import read_passes
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import best_isa
from nexamux.backends.select import open_device
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import TensorType
from tests.daemon import Daemon

# Random weights may settle on a token that has no text, and so sends no chunk to time.
PLAIN_TOKEN = 1000


def cached_model(spec: str) -> Path:
    """`spec` is a file, `smol:TYPE`, `lift:TYPE` or, for random weights, `SHAPE:TYPE[:SEED]`."""
    if Path(spec).is_file():
        return Path(spec)
    kind, type_name, *seed = spec.split(":")
    path = user_cache_path("nexamux-benchmarks", ensure_exists=True) / f"{spec.replace(':', '-')}.gguf"
    if not path.exists():
        if kind in ("smol", "lift"):
            make_model(kind, type_name, path)
        elif kind in SHAPES:
            write_family(kind, TensorType[type_name], path)
        else:
            make_model("noise", type_name, path, kind, int(seed[0]) if seed else 0)
    return path


@contextmanager
def pinned_cpu(threads: int | None = None) -> Iterator[tuple[CPUDevice, ThreadPoolExecutor]]:
    """A CPU device in this process, and the pinned thread to drive it from."""
    with (
        closing(open_device("cpu", 8 << 30, threads)) as device,
        ThreadPoolExecutor(1, initializer=device.adopt_thread) as leader,
    ):
        yield device, leader


def read_rates(path: Path, threads: int, passes: int = 7) -> list[float]:
    """Bytes a second of some bare passes over the file, on pinned threads."""
    with closing(ModelFile(path)) as file, pinned_cpu(threads) as (device, leader):
        return leader.submit(read_passes, device, load_model(file).program, file, passes).result()


def random_prompt(length: int) -> list[int]:
    """Never the same twice, so nothing is cached. Every model here has these tokens."""
    return random.choices(range(100, 32_000), k=length)


@dataclass(frozen=True)
class Timing:
    started: float
    arrivals: list[float]  # of each chunk of text
    tokens: int
    text: str

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.started

    @property
    def decode_rate(self) -> float:
        return (self.tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


def timed_completion(
    daemon: Daemon,
    model: Path,
    prompt: list[int] | str,
    tokens: int,
    after_chunk: Callable[[], object] | None = None,
    **options: object,
) -> Timing:
    """Streams a completion. Nothing is parsed until it ends, since this process shares the cores."""
    body = {"model": model.stem, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **options}
    if not (options or isinstance(prompt, str)):
        body["logit_bias"] = {PLAIN_TOKEN: 100}
    with closing(daemon.connect()) as connection:
        started = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        lines = []
        for line in response:
            if line.startswith(b"data: {"):
                lines.append((time.perf_counter(), line))
                if after_chunk:
                    after_chunk()
    *chunks, last = [json.loads(line[6:]) for _, line in lines]
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    return Timing(started, [at for at, _ in lines[:-1]], last["usage"]["completion_tokens"], text)


class Table:
    def __init__(self, threads: int) -> None:
        self.missed = 0
        print(f"{get_cpu_info().get('brand_raw')}, {best_isa()}, {threads} threads\n")
        print("| Work | Measured | Target | |\n|---|---|---|---|")

    def row(self, work: str, measured: str, target: str, met: bool) -> None:
        self.missed += not met
        print(f"| {work} | {measured} | {target} | {'met' if met else 'missed'} |", flush=True)
