"""Timing steps of a made-up model, whose weights are whatever its pages happen to hold."""

import time
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from nexamux.backends.device import Run, Step
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.opencl.runner import OpenCLRunner
from nexamux.backends.opencl.shared import Shared
from nexamux.backends.ops import Attention, Buffer, Cache, Linear, Projection, Rope, Source
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Unit
from nexamux.sizes import divide_up
from nexamux.weights.file import ModelFile
from nexamux.weights.tensor import Tensor, TensorType

_HEAD_SIZE = 128
_ROUNDS = 3


class Scene(NamedTuple):
    """A program, and the step of it to time."""

    program: Program
    position: int
    tokens: int  # one is generated, and more are a prompt


def matrices(shapes: Sequence[tuple[int, int]]) -> Program:
    """A ternary matrix of each (rows, columns)."""
    ops = []
    for index, (rows, columns) in enumerate(shapes):
        matrix = Tensor(str(index), TensorType.TQ2_0, (rows, columns), 0)
        ops.append(Linear(Source(Buffer("in", columns)), (Projection(matrix, Buffer("out", rows)),)))
    return _program(Unit("matrices", tuple(ops)), ops[0].source.value)


def attention(kv_heads: int, sharing: int, repeats: int) -> Program:
    q, out = (Buffer(name, kv_heads * sharing * _HEAD_SIZE) for name in ("q", "out"))
    k, v = (Buffer(name, kv_heads * _HEAD_SIZE) for name in "kv")
    rope = Rope(np.ones(_HEAD_SIZE // 2), interleaved=False)
    return _program(
        Unit("attention", (Attention(q, k, v, out, Cache(0, kv_heads, _HEAD_SIZE), rope),) * repeats), q
    )


def _program(unit: Unit, hidden: Buffer) -> Program:
    return Program((unit,), 1, hidden, Buffer("logits", 1, per_output=True))


class _Rehearsal(OpenCLRunner):
    def page_in(self, unit: int) -> None:
        self._resident[unit] = self._shared.arena.take(self._plan.first_pages[-1])

    def close(self) -> None:
        for unit in list(self._resident):
            self.evict(unit)
        for block in list(self._kv_blocks):
            self.free_kv_block(block)
        super().close()


def step_seconds(shared: Shared, budget_bytes: int, scene: Scene) -> float:
    """The best of a few, with the kernels' present sizes. The first also binds the arguments."""
    plan = Plan(scene.program, budget_bytes)
    tokens = min(scene.tokens, plan.costs.step_tokens)
    runner = _Rehearsal(shared, plan, cast(ModelFile, None))
    try:
        runner.page_in(0)
        count = divide_up(scene.position + tokens, KV_BLOCK_TOKENS) if plan.costs.kv_block_bytes else 0
        blocks = [runner.new_kv_block() for _ in range(count)]
        hidden = np.ones((tokens, scene.program.hidden.width), np.float32)
        step, seconds = Step([Run(scene.position, tokens, blocks, scene.tokens == 1, 0)], hidden), []
        for _ in range(1 + _ROUNDS):
            runner.begin(step)
            started = time.perf_counter()
            runner.run(0, 1)
            runner.finish()
            seconds.append(time.perf_counter() - started)
        return min(seconds)
    finally:
        runner.close()
