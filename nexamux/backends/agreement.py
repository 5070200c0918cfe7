"""Checks a GPU's kernels against the CPU before they serve: a driver that miscompiles gives no error."""

from collections.abc import Iterable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nexamux.backends import linux
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import best_isa
from nexamux.backends.device import Device, Step
from nexamux.backends.samples import COMMON_SAMPLES, Sample, samples_for
from nexamux.backends.trials import Blocks, identity_of, keep_outcome, outcome_path, paged_in, random_weights
from nexamux.errors import DeviceError, DeviceFullError
from nexamux.sizes import MIB
from nexamux.weights.file import ModelFile

if TYPE_CHECKING:  # pyopencl is slow to import
    from nexamux.backends.opencl.device import OpenCLDevice

TRIAL_BUDGET = 4 * MIB  # holds each sample

_GENERATED_TOKENS = 3
_CANDIDATES = 16  # all that is read of the last token's row


def check_agreement(device: "OpenCLDevice") -> None:
    """Now for the kernels that all models need, and for each of the others when a model first has it."""
    _check(device, COMMON_SAMPLES)
    device.vet = lambda program, file: _check(device, samples_for(program, file))


def _check(device: "OpenCLDevice", samples: Iterable[Sample]) -> None:
    """A pass is kept on disk."""
    for sample in samples:
        passed = outcome_path("agreement", *identity_of(device), device.build, sample.name)
        with suppress(OSError):  # the cache may lie in another user's home
            if passed.exists():
                continue
        try:
            with closing(device.twin(TRIAL_BUDGET)) as twin:
                error = _difference(twin, sample)
        except DeviceFullError as full:  # whose figures are the twin's
            problem = "Other programs are using the device's memory: there is none to check its kernels in."
            raise DeviceFullError(problem, device.budget_bytes) from full
        if error is None:
            continue
        if not error < sample.most_error:
            raise DeviceError(
                f"{device.name} gives wrong results: on a test of {sample.name} it differs from the CPU by "
                f"{error:.1%}. Try another version of its driver, and send in the output of "
                "`nexamux gpu-report`."
            )
        keep_outcome(passed, b"true")


def _difference(device: Device, sample: Sample) -> float | None:
    """None if the weights that it took from a model are zeros or not numbers, and so show nothing."""
    cpu = CPUDevice(64 * MIB, linux.physical_cores()[:1], best_isa())
    with closing(cpu), random_weights(sample.shapes, sample.negative_floats, sample.stock) as file:
        expected, found = (_logits(each, file, sample).astype(np.float64) for each in (cpu, device))
    sizes = np.linalg.norm(expected, axis=1)
    if not (np.isfinite(sizes).all() and sizes.all()):
        return None
    # What was not read is right only if it is below every candidate.
    unread = np.minimum(expected, np.sort(found)[:, [-_CANDIDATES]])
    found = np.where(found == -np.inf, unread, found)
    return float(np.max(np.linalg.norm(found - expected, axis=1) / sizes))


def _logits(device: Device, file: ModelFile, sample: Sample) -> NDArray[np.float32]:
    """After the prompt, and after each generated token."""
    program, tokens = sample.program(file.tensors), sample.prompt_tokens + _GENERATED_TOKENS
    hidden = np.random.default_rng(0).standard_normal((tokens, program.hidden.width), np.float32)
    costs, rows, position = device.costs(program, device.budget_bytes), [], 0
    with paged_in(device, program, file) as runner, closing(Blocks(runner, costs)) as blocks:
        while position < tokens:
            generated = position >= sample.prompt_tokens
            count = 1 if generated else min(costs.step_tokens, sample.prompt_tokens - position)
            run = blocks.run(position, count, generated, _CANDIDATES * (position == tokens - 1))
            runner.begin(Step([run], hidden[position:][:count]))
            runner.run(0, len(program.units))
            rows.append(runner.finish()[0].copy())
            position += count
    return np.array(rows[-1 - _GENERATED_TOKENS :])
