"""Checks a GPU against the CPU before it serves, since a driver that miscompiles a kernel gives no error."""

import logging
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nexamux.backends import linux
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import best_isa
from nexamux.backends.device import Device, Step
from nexamux.backends.samples import SAMPLES, Sample
from nexamux.backends.trials import Blocks, identity_of, keep_outcome, outcome_path, paged_in, random_weights
from nexamux.errors import DeviceError, DeviceFullError
from nexamux.sizes import MIB
from nexamux.weights.file import ModelFile

if TYPE_CHECKING:  # pyopencl is slow to import
    from nexamux.backends.opencl.device import OpenCLDevice

SMALLEST_BUDGET = 2 * MIB  # that holds each sample

_GENERATED_TOKENS = 2

log = logging.getLogger(__name__)


def check_agreement(device: "OpenCLDevice") -> None:
    """For a device that has no model yet. A pass is kept on disk.

    A fault in kernels that only some models need costs it only those models.
    """
    passed = outcome_path("agreement", *identity_of(device), [sample.name for sample in SAMPLES])
    with suppress(OSError):  # the cache may lie in another user's home
        if passed.exists():
            return
    faults = {}
    with closing(CPUDevice(64 * MIB, linux.physical_cores()[:1], best_isa())) as cpu:
        for sample in SAMPLES:
            try:
                _compare(device, cpu, sample)
            except DeviceError as error:
                if not sample.feature or isinstance(error, DeviceFullError):
                    raise
                faults[sample.feature] = f"{error} It will run no model that has {sample.feature}."
    for feature, reason in faults.items():
        log.error("%s", reason)
        device.refuse(feature, reason)
    if not faults:
        keep_outcome(passed, b"true")


def _compare(device: Device, cpu: Device, sample: Sample) -> None:
    with random_weights(sample.shapes, sample.negative_floats) as file:
        expected, found = _logits(cpu, file, sample), _logits(device, file, sample)
    error = np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
    if not error < sample.most_error:
        raise DeviceError(
            f"{device.name} gives wrong results: on a test of {sample.name} it differs from the CPU by "
            f"{error:.1%}. Try another version of its driver, and send in the output of `nexamux gpu-report`."
        )


def _logits(device: Device, file: ModelFile, sample: Sample) -> NDArray[np.float32]:
    """After the prompt, and after each generated token."""
    program, tokens = sample.program(file.tensors), sample.prompt_tokens + _GENERATED_TOKENS
    hidden = np.random.default_rng(0).standard_normal((tokens, program.hidden.width), np.float32)
    costs, rows, position = device.costs(program, device.budget_bytes), [], 0
    with paged_in(device, program, file) as runner, closing(Blocks(runner, costs)) as blocks:
        while position < tokens:
            generated = position >= sample.prompt_tokens
            count = 1 if generated else min(costs.step_tokens, sample.prompt_tokens - position)
            runner.begin(Step([blocks.run(position, count, generated)], hidden[position:][:count]))
            runner.run(0, len(program.units))
            rows.append(runner.finish()[0].copy())
            position += count
    return np.array(rows[-1 - _GENERATED_TOKENS :])
