"""Kernels with their arguments bound. Only how many work-groups they get differs from step to step."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import pyopencl as cl

from nexamux.backends.device import Run, Step
from nexamux.backends.opencl.budget import ARENA_BUFFERS
from nexamux.backends.opencl.geometry import GENERATED_TILE, is_ragged
from nexamux.backends.opencl.kernels import Kernels
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.ops import Buffer, Norm, Source
from nexamux.sizes import divide_up
from nexamux.weights.tensor import Tensor

UINT = struct.Struct("<I")
ULONG = struct.Struct("<Q")
NORM = struct.Struct("<Qf4x")  # these two as in common.cl
SOURCE = struct.Struct(f"<2Q{NORM.size}s5I4x")

_ABSENT = 2**64 - 1


class Counts(NamedTuple):
    """All that launches need to know of a step."""

    generated: int = 0  # tokens
    generated_runs: int = 0
    generated_tiles: int = 0  # of the longest context
    prompt: int = 0
    prompt_runs: int = 0
    longest_prompt_run: int = 0
    outputs: int = 0
    output_tiles: int = 0  # of the longest context with an output

    @property
    def runs(self) -> int:
        return self.generated_runs + self.prompt_runs

    def rows(self, buffer: Buffer) -> int:
        return self.outputs if buffer.per_output else self.generated + self.prompt

    @classmethod
    def of(cls, step: Step) -> Self:
        generated = [run for run in step.runs if run.generated]
        prompts = [run.count for run in step.runs if not run.generated]
        return cls(
            len(step.hidden) - sum(prompts),
            len(generated),
            _tiles(generated),
            sum(prompts),
            len(prompts),
            max(prompts, default=0),
            sum(run.outputs for run in step.runs),
            _tiles([run for run in step.runs if run.outputs]),
        )


def _tiles(runs: list[Run]) -> int:
    return divide_up(max([run.position + run.count for run in runs], default=0), GENERATED_TILE)


Grid = Callable[[Counts], tuple[int, int]]  # work-groups each way; with none, the kernel is not launched


class Launch(NamedTuple):
    kernel: cl.Kernel
    group_size: int
    grid: Grid
    of_experts: bool = False  # it reads their weights, or serves only those that do


def set_arguments(kernel: cl.Kernel, first: int, *arguments: bytes | cl.Buffer | cl.LocalMemory) -> None:
    for index, argument in enumerate(arguments, first):
        kernel.set_arg(index, argument)  # type: ignore[arg-type]  # the stubs leave out LocalMemory


@dataclass(frozen=True, slots=True)
class Binder:
    """Sets every argument but the arena's, for the ops of one unit."""

    kernels: Kernels
    scratch: cl.Buffer
    plan: Plan
    unit: int

    def bind(self, kernel: cl.Kernel, size: int, grid: Grid, *arguments: bytes | cl.LocalMemory) -> Launch:
        weight_table = ULONG.pack(self.plan.scratch.weight_table)
        set_arguments(kernel, ARENA_BUFFERS + 1, self.scratch, weight_table, *arguments)
        return Launch(kernel, size, grid)

    def norm(self, norm: Norm | None) -> bytes:
        return NORM.pack(self.address(norm.weight), norm.eps) if norm else NORM.pack(_ABSENT, -1)

    def source(self, source: Source) -> bytes:
        value, gate = source.value, source.gate
        return SOURCE.pack(
            *(self.offset(value), self.offset(gate), self.norm(source.norm)),
            *(value.width, source.activation.value, value.whole.width, (gate or value).whole.width),
            is_ragged(source),
        )

    def address(self, tensor: Tensor | None) -> int:
        return self.plan.address(self.unit, tensor) if tensor else _ABSENT

    def offset(self, buffer: Buffer | None) -> int:
        return self.plan.scratch.buffers[buffer.whole] + 4 * buffer.first_column if buffer else _ABSENT
