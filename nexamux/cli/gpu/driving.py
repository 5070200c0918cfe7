"""One sequence on one device with no engine, so that each step can be watched, timed and compared."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from nexamux.backends.cpu.embedding import Embedding
from nexamux.backends.device import Device, Step
from nexamux.backends.stager import Stager
from nexamux.backends.trials import Blocks, all_units
from nexamux.cli.gpu.figures import KernelTime
from nexamux.errors import DeviceError
from nexamux.models import load_model
from nexamux.weights.file import ModelFile

Launch = tuple[str, int, cl.Event]  # the kernel, and its work-groups


class Driven:
    def __init__(self, device: Device, file: ModelFile) -> None:
        network = load_model(file)
        self.program = network.program
        self.units = all_units(self.program)
        self.costs = device.costs(self.program, device.budget_bytes)
        device.resize_scratch(self.costs.scratch_bytes)
        self.runner = device.open(self.program, file)
        self.position = 0
        self._embedding = Embedding(file, network.embedding)
        self._resident: list[int] = []
        self._blocks = Blocks(self.runner, self.costs)

    def load(self) -> None:
        for unit in self.units[len(self._resident) :]:
            self.runner.page_in(unit)
            self._resident.append(unit)

    def unload(self) -> None:
        while self._resident:
            self.runner.evict(self._resident.pop())

    def stage(self, most_seconds: float = 60) -> bool:
        """Puts all of it in the pinned tier, if the device has one."""
        runner = self.runner
        if not isinstance(runner, Stager) or not runner.staging_bytes(0):
            return False
        for unit in self.units:
            runner.stage(unit)
        deadline = time.monotonic() + most_seconds
        while not all(map(runner.is_staged, self.units)):
            if time.monotonic() > deadline:
                raise DeviceError("The driver did not pin enough memory for the model.")
            time.sleep(0.005)
        return True

    def begin(self, tokens: Sequence[int], generated: bool, candidates: int = 0) -> None:
        run = self._blocks.run(self.position, len(tokens), generated, candidates)
        self.runner.begin(Step([run], self._embedding.rows(tokens)))
        self.position += len(tokens)

    def step(
        self, tokens: Sequence[int], generated: bool = False, candidates: int = 0
    ) -> NDArray[np.float32]:
        """The last token's logits. If the model is not loaded, it is streamed, and must have no experts."""
        for start in range(0, len(tokens), self.costs.step_tokens):
            self.begin(tokens[start : start + self.costs.step_tokens], generated, candidates)
            if self._resident:
                self.runner.run(0, len(self.program.units))
            else:
                for unit in self.units:
                    self.runner.page_in(unit)
                    self.runner.run(unit, unit + 1)
                    self.runner.evict(unit)
            logits: NDArray[np.float32] = self.runner.finish()[0].copy()
        return logits

    def close(self) -> None:
        self.unload()
        self._blocks.close()
        self.runner.close()


@contextmanager
def driven(device: Device, path: Path) -> Iterator[Driven]:
    with ExitStack() as cleanup:
        file = cleanup.enter_context(closing(ModelFile(path)))
        yield cleanup.enter_context(closing(Driven(device, file)))


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """From outside, so that the path of a token carries nothing for it."""
    launches: list[Launch] = []
    enqueue = cl.enqueue_nd_range_kernel

    def record(queue: cl.CommandQueue, kernel: cl.Kernel, items: Any, group: Any, *others: Any) -> cl.Event:
        event = enqueue(queue, kernel, items, group, *others)
        launches.append((kernel.function_name, int(np.prod(items) // np.prod(group)), event))
        return event

    with patch.object(cl, "enqueue_nd_range_kernel", record):
        yield launches


def kernel_times(step: str, launches: Sequence[Launch]) -> list[KernelTime]:
    """Of launches that have ended, on a device opened for profiling. The longest comes first."""
    spans = defaultdict(list)
    for kernel, work_groups, event in launches:
        spans[kernel, work_groups].append((event.profile.end - event.profile.start) / 1000)
    times = [KernelTime(step, *key, len(each), sum(each)) for key, each in spans.items()]
    return sorted(times, key=lambda kernel: -kernel.microseconds)
