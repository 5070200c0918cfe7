"""How fast a device is, from a short run of its own ternary kernels. The answer is kept on disk."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
import numpy as np

from nexamux.backends.device import Device, Run, Runner, Step
from nexamux.backends.ops import Buffer, Linear, Projection, Source
from nexamux.backends.program import Program, Unit
from nexamux.backends.stager import Stager
from nexamux.backends.trials import (
    MATRIX_TYPE,
    identity_of,
    keep_outcome,
    outcome_path,
    paged_in,
    random_weights,
)
from nexamux.errors import DeviceError
from nexamux.sizes import MIB
from nexamux.weights.file import ModelFile

_OPS_A_LAYER = 5
# Layers, and the side of each matrix.
_EMPTY = (4, 64)
_SMALL = [(1, 1024), (1, 256)]
_LARGE = [(8, 4096), (4, 4096), (2, 4096), (2, 2048)]  # the first is beyond most caches
_SLOW_BYTES_PER_SECOND = 1e9  # a slower device would take long over a large trial
_TYPICAL_LAYER_BYTES = 32 * MIB
_ROUNDS = 3
_OWN_FIELDS = 4  # of a Speed, before the link's


class Speed(msgspec.Struct, frozen=True):
    read_bytes_per_second: float  # weights through the decode kernel
    layer_seconds: float  # what a layer costs however small it is
    upload_bytes_per_second: float  # paging in, from the pinned tier if there is one
    prefill_bytes_per_second: float  # weights times tokens through the prefill kernel
    # Of the link to another machine, which are never kept on disk.
    hop_seconds: float = 0.0  # an empty step's round trip
    link_seconds_per_byte: float = 0.0

    def beats(self, other: "Speed") -> bool:
        """At generating, on a typical layer."""
        own, others = (
            _TYPICAL_LAYER_BYTES / s.read_bytes_per_second + s.layer_seconds for s in (self, other)
        )
        return own < others


def speed_of(device: Device) -> Speed:
    """For a device that has no model yet."""
    small, large = (next((s for s in sizes if _fits(s, device)), None) for sizes in (_SMALL, _LARGE))
    if not small:
        raise DeviceError(f"The budget of {device.name} is too small to measure its speed in.")
    path = outcome_path("speeds", *identity_of(device), small, large)
    with suppress(OSError, msgspec.DecodeError):
        kept = msgspec.json.decode(path.read_bytes(), type=Speed)
        if min(msgspec.structs.astuple(kept)[:_OWN_FIELDS]) > 0:
            return kept
    speed = _measure(device, small, large)
    keep_outcome(path, msgspec.json.encode(speed))
    return speed


def _weight_bytes(layers: int, side: int) -> int:
    return layers * _OPS_A_LAYER * MATRIX_TYPE.bytes_for(side * side)


def _fits(size: tuple[int, int], device: Device) -> bool:
    return 2 * _weight_bytes(*size) < device.budget_bytes


def _measure(device: Device, small: tuple[int, int], large: tuple[int, int] | None) -> Speed:
    with _trial(device, *_EMPTY) as trial:
        layer_seconds = trial.step_seconds(1, _EMPTY[0]) / _EMPTY[0]

    def at(layers: int, side: int, most_tokens: int) -> Speed:
        with _trial(device, layers, side) as trial:
            seconds, tokens = trial.step_seconds(1, layers), min(most_tokens, trial.step_tokens)
            return Speed(
                _weight_bytes(layers, side) / max(seconds - layers * layer_seconds, seconds / 2),
                layer_seconds,
                _weight_bytes(1, side) / trial.upload_seconds(),
                _weight_bytes(1, side) * tokens / trial.step_seconds(tokens, 1),
            )

    speed = at(*small, 32)
    return at(*large, 128) if large and speed.read_bytes_per_second > _SLOW_BYTES_PER_SECOND else speed


class _Trial:
    def __init__(self, runner: Runner, width: int, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self._runner = runner
        self._hidden = np.random.default_rng(0).standard_normal((step_tokens, width), np.float32)

    def step_seconds(self, tokens: int, layers: int) -> float:
        return best_seconds(partial(self._step, tokens, layers))

    def upload_seconds(self) -> float:
        """Of the first layer."""
        runner = self._runner
        if isinstance(runner, Stager) and runner.staging_bytes(0):
            runner.stage(0)
            deadline = time.monotonic() + 1
            while not runner.is_staged(0) and time.monotonic() < deadline:
                time.sleep(0.001)
        total = best_seconds(self._reload)
        return max(total - self.step_seconds(1, 1), total / 10)

    def _reload(self) -> None:
        self._runner.evict(0)
        self._runner.page_in(0)
        self._step(1, 1)

    def _step(self, tokens: int, layers: int) -> None:
        self._runner.begin(Step([Run(0, tokens, (), tokens == 1, 0)], self._hidden[:tokens]))
        self._runner.run(0, layers)
        self._runner.finish()


def best_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(1 + _ROUNDS):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


@contextmanager
def _trial(device: Device, layers: int, side: int) -> Iterator[_Trial]:
    with random_weights({str(index): (side, side) for index in range(layers * _OPS_A_LAYER)}) as file:
        program = _program(file, layers, side)
        tokens = device.costs(program, device.budget_bytes).step_tokens
        with paged_in(device, program, file) as runner:
            yield _Trial(runner, side, tokens)


def _program(file: ModelFile, layers: int, side: int) -> Program:
    hidden, out = Buffer("hidden", side), Buffer("out", side)
    ops = [Linear(Source(hidden), (Projection(matrix, out),)) for matrix in file.tensors.values()]
    units = tuple(
        Unit(f"layer {i}", tuple(ops[i * _OPS_A_LAYER : (i + 1) * _OPS_A_LAYER])) for i in range(layers)
    )
    logits = Buffer("logits", 16, per_output=True)
    return Program(units, layers, hidden, logits)
