"""Checks a GPU against the CPU before it serves, since a driver that miscompiles a kernel gives no error."""

from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray

from nexamux.backends import linux
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import best_isa
from nexamux.backends.device import Device, Run, Step
from nexamux.backends.ops import Attention, Buffer, Cache, Linear, Norm, Projection, Rope, Select, Source
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Unit
from nexamux.backends.trials import identity_of, keep_outcome, outcome_path, random_weights, resident
from nexamux.errors import DeviceError
from nexamux.sizes import MIB, divide_up
from nexamux.weights.file import ModelFile

SMALLEST_BUDGET = 2 * MIB  # that holds the test model

_WIDTH, _HEAD = 256, 64
_SHAPES = {
    **dict.fromkeys(["q", "attended", "gate", "up", "down", "output"], (_WIDTH, _WIDTH)),
    **dict.fromkeys(["k", "v"], (_HEAD, _WIDTH)),
    **dict.fromkeys(["first norm", "second norm", "last norm"], (_WIDTH,)),
}
_PROMPT_TOKENS, _GENERATED_TOKENS = 140, 2  # enough for attention to split the context
_MOST_ERROR = 0.05  # of a row's size; a value that rounds to another int8 moves it far less


def check_agreement(device: Device) -> None:
    """For a device that has no model yet. A pass is kept on disk."""
    passed = outcome_path("agreement", *identity_of(device))
    with suppress(OSError):  # the cache may lie in another user's home
        if passed.exists():
            return
    with (
        random_weights(_SHAPES) as file,
        closing(CPUDevice(64 * MIB, linux.physical_cores()[:1], best_isa())) as cpu,
    ):
        expected, found = _logits(cpu, file), _logits(device, file)
    error = np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
    if not error < _MOST_ERROR:
        raise DeviceError(
            f"{device.name} gives wrong results: on a test model it differs from the CPU by {error:.0%}. "
            "Try another version of its driver, and send in the output of `nexamux gpu-report`."
        )
    keep_outcome(passed, b"true")


def _logits(device: Device, file: ModelFile) -> NDArray[np.float32]:
    """After the prompt, and after each generated token."""
    program, tokens = _program(file), _PROMPT_TOKENS + _GENERATED_TOKENS
    hidden = np.random.default_rng(0).standard_normal((tokens, _WIDTH), np.float32)
    rows, position = [], 0
    with resident(device, program, file, divide_up(tokens, KV_BLOCK_TOKENS)) as (runner, blocks):
        chunk = device.costs(program, device.budget_bytes).step_tokens
        while position < tokens:
            generated = position >= _PROMPT_TOKENS
            count = 1 if generated else min(chunk, _PROMPT_TOKENS - position)
            runner.begin(Step([Run(position, count, blocks, generated, 1)], hidden[position:][:count]))
            runner.run(0, len(program.units))
            rows.append(runner.finish()[0].copy())
            position += count
    return np.array(rows[-1 - _GENERATED_TOKENS :])


def _program(file: ModelFile) -> Program:
    """A layer with no residual, so that no op's result can hide behind its input."""
    out = {name: Buffer(name, shape[0]) for name, shape in _SHAPES.items()}
    hidden, mixed = Buffer("hidden", _WIDTH), Buffer("mixed", _WIDTH)
    final, logits = (Buffer(name, _WIDTH, per_output=True) for name in ("final", "logits"))

    def norm(name: str) -> Norm:
        return Norm(file.tensors[f"{name} norm"], 1e-6)

    def linear(source: Source, *names: str) -> Linear:
        return Linear(source, tuple(Projection(file.tensors[name], out[name]) for name in names))

    rope = Rope(1e4 ** -np.linspace(0, 1, _HEAD // 2), interleaved=False)
    layer = (
        linear(Source(hidden, norm=norm("first")), "q", "k", "v"),
        Attention(out["q"], out["k"], out["v"], mixed, Cache(0, 1, _HEAD), rope),
        linear(Source(mixed), "attended"),
        linear(Source(out["attended"], norm=norm("second")), "gate", "up"),
        linear(Source(out["up"], out["gate"]), "down"),
        Select(out["down"], norm("last"), final),
    )
    head = Linear(Source(final), (Projection(file.tensors["output"], logits),))
    return Program((Unit("layer", layer), Unit("output", (head,))), 1, hidden, logits)
