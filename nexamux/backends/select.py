"""Chooses the device that the daemon runs on."""

import logging
from typing import Literal

from nexamux.backends import linux
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import best_isa
from nexamux.backends.device import Device
from nexamux.errors import DeviceError
from nexamux.sizes import Share, resolve_budget

Backend = Literal["auto", "cpu", "opencl"]

_CPU_SHARE = Share(0.40)
_GPU_SHARE = Share(0.85)
_CPU_HOST_SHARE = Share(0.10)
_GPU_HOST_SHARE = Share(0.40)

log = logging.getLogger(__name__)


def open_device(backend: Backend, budget: int | Share | None, threads: int | None) -> Device:
    isa = best_isa()
    if backend != "cpu":
        try:
            return _open_opencl(budget, any_kind=backend == "opencl")
        except DeviceError as error:
            if backend == "opencl":
                raise
            log.info("%s Running on the CPU.", error)
    return CPUDevice(resolve_budget(budget or _CPU_SHARE, linux.available_memory()), _cores(threads), isa)


def resolve_host_budget(device: Device, budget: int | Share | None) -> int:
    default = _CPU_HOST_SHARE if device.backend == "cpu" else _GPU_HOST_SHARE
    return resolve_budget(default if budget is None else budget, linux.available_memory())


def _open_opencl(budget: int | Share | None, any_kind: bool) -> Device:
    from nexamux.backends.opencl.device import OpenCLDevice
    from nexamux.backends.opencl.discovery import find_devices

    found = find_devices()
    if not found:
        raise DeviceError("No OpenCL driver was found: install your GPU's to use it.")
    best = found[0]
    if best.kind != "discrete" and not any_kind:
        raise DeviceError(f"OpenCL offers no discrete GPU; `--backend opencl` would use {best.name}.")
    if best.kind == "discrete":
        return OpenCLDevice(best, resolve_budget(budget or _GPU_SHARE, best.free_bytes))
    # Any other kind takes its memory from the system's.
    return OpenCLDevice(
        best, resolve_budget(budget or _CPU_SHARE, min(best.free_bytes, linux.available_memory()))
    )


def _cores(threads: int | None) -> list[int]:
    cores = linux.physical_cores()
    if threads is not None and threads > len(cores):
        log.warning("Using %d threads, not %d: that is how many cores this process has.", len(cores), threads)
    return cores[:threads]
