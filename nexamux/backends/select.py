"""Chooses the devices that the daemon runs on, and their budgets."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from nexamux.backends import linux
from nexamux.backends.agreement import check_agreement
from nexamux.backends.choice import Choice, parse_devices, parse_split
from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import best_isa
from nexamux.backends.device import Device
from nexamux.backends.probe import Speed, speed_of
from nexamux.errors import DeviceError, NexaMuxError
from nexamux.sizes import Share, format_bytes, resolve_budget

if TYPE_CHECKING:
    from nexamux.backends.opencl.discovery import Found

Backend = Literal["auto", "cpu", "opencl"]
Budget = int | Share | None

RAM_SHARE = Share(0.40)
_GPU_SHARE = Share(0.85)
CPU_HOST_SHARE = Share(0.10)
_GPU_HOST_SHARE = Share(0.40)
_ASSUMED_SPEEDS = {"cpu": Speed(2e10, 1e-5, 2e10, 1e11), "opencl": Speed(2e11, 5e-5, 1e10, 2e12)}
_NO_DRIVER = "No OpenCL driver was found: install your GPU's to use it."

log = logging.getLogger(__name__)


@dataclass
class Selection:
    devices: list[Device] = field(default_factory=list)  # the preferred one first
    speeds: list[Speed] = field(default_factory=list)  # of each, where placing needs them
    shares: list[float] = field(default_factory=list)  # of every model's layers, where the user fixed them
    standby: bool = False  # the last device only takes over from failed ones
    failed: list[tuple[str, str]] = field(default_factory=list)  # GPUs that would not start: name and reason


def open_devices(
    backend: Backend,
    budget: Budget,
    threads: int | None,
    devices: Sequence[str] = (),
    split: Sequence[str] = (),
) -> Selection:
    """The last two are settings as the user wrote them."""
    choices = _choices(devices)
    shares = parse_split(split, len(choices))
    if choices:
        return _open_chosen(backend, budget, threads, choices, shares)
    return _open_best(backend, budget, threads, alone=False)


def open_device(backend: Backend, budget: Budget, threads: int | None) -> Device:
    """Only the preferred one."""
    return _open_best(backend, budget, threads, alone=True).devices[0]


def resolve_host_budget(devices: Sequence[Device], budget: Budget) -> int:
    default = CPU_HOST_SHARE if all(device.backend == "cpu" for device in devices) else _GPU_HOST_SHARE
    return resolve_budget(default if budget is None else budget, linux.available_memory())


def _choices(devices: Sequence[str]) -> list[Choice]:
    try:
        return parse_devices(devices)
    except NexaMuxError as error:
        raise NexaMuxError(f"{error} {_list_devices(_find())}") from None


def _open_chosen(
    backend: Backend, budget: Budget, threads: int | None, choices: list[Choice], shares: list[float]
) -> Selection:
    found = _find() if any(choice.backend == "opencl" for choice in choices) else []
    for choice in choices:
        if backend not in ("auto", choice.backend):
            raise NexaMuxError(f"`devices` names {choice.name}, but `backend` is {backend}; leave that out.")
        if choice.backend == "opencl" and choice.number >= len(found):
            raise DeviceError(f"There is no device {choice.name}. {_list_devices(found)}")
    in_ram = sum(choice.backend == "cpu" or found[choice.number].kind != "discrete" for choice in choices)
    ram_share = Share(RAM_SHARE.fraction / max(in_ram, 1))
    selection = Selection(shares=shares)
    with ExitStack() as cleanup:
        for choice in choices:
            size = choice.budget or budget
            if choice.backend == "cpu":
                device = _open_cpu(size or ram_share, threads)
            else:
                device = _open_opencl(found[choice.number], size, ram_share)
            selection.devices.append(cleanup.enter_context(closing(device)))
        if len(choices) > 1 and not shares:
            selection.speeds = speeds_of(selection.devices)
        cleanup.pop_all()
    return selection


def _open_best(backend: Backend, budget: Budget, threads: int | None, alone: bool) -> Selection:
    best_isa()  # a wrong NEXAMUX_ISA is an error on any back end
    selection = Selection()
    gpus = [] if backend == "cpu" else _best_gpus(any_kind=backend == "opencl")[: 1 if alone else None]
    for gpu in gpus:
        try:
            selection.devices.append(_open_opencl(gpu, budget, RAM_SHARE))
        except DeviceError as error:
            selection.failed.append((gpu.name, str(error)))
    if backend == "opencl" and not selection.devices:
        raise DeviceError(selection.failed[0][1] if gpus else _NO_DRIVER)
    for name, reason in selection.failed:
        log.warning("%s is not used. %s", name, reason)
    if not selection.devices:
        selection.devices.append(_open_cpu(budget or RAM_SHARE, threads))
    elif backend == "auto" and gpus[0].kind == "integrated":
        _keep_the_faster(selection, _open_cpu(budget or RAM_SHARE, threads), alone)
    elif backend == "auto" and not alone:
        # `budget` was meant for the GPU, so it may lower the CPU's share of RAM but never raise it.
        sizes = (resolve_budget(size, linux.available_memory()) for size in (budget or RAM_SHARE, RAM_SHARE))
        selection.devices.append(_open_cpu(min(sizes), threads))
    if len(selection.devices) > 1 and not selection.standby:
        selection.speeds = speeds_of(selection.devices)
    return selection


def speeds_of(devices: Sequence[Device]) -> list[Speed]:
    try:
        return [speed_of(device) for device in devices]
    except DeviceError as error:
        log.warning("%s Layers are placed by typical speeds instead.", error)
        return [_ASSUMED_SPEEDS[device.backend] for device in devices]


def _best_gpus(any_kind: bool) -> list["Found"]:
    """Every discrete one, the roomiest first, or else the best of another kind."""
    found = _find()
    if not found or (found[0].kind == "other" and not any_kind):
        if not any_kind:
            advice = f"OpenCL offers no GPU; `--backend opencl` would use {found[0].name}." if found else ""
            log.info("%s Running on the CPU.", advice or _NO_DRIVER)
        return []
    if found[0].kind != "discrete":
        return found[:1]
    # Two drivers may offer the same card, and its memory must not be counted twice.
    cards = [
        gpu for gpu in found if gpu.kind == "discrete" and gpu.handle.platform == found[0].handle.platform
    ]
    return sorted(cards, key=lambda gpu: -gpu.free_bytes)


def _keep_the_faster(selection: Selection, cpu: Device, alone: bool) -> None:
    """An integrated GPU and the CPU share one memory, so to use both would gain no room."""
    [gpu] = selection.devices
    gpu_speed, cpu_speed = speeds_of([gpu, cpu])
    if not gpu_speed.beats(cpu_speed):
        log.info("The CPU is faster than %s, which `--backend opencl` would use.", gpu.name)
        gpu.close()
        selection.devices = [cpu]
    elif alone:
        cpu.close()
    else:
        selection.devices.append(cpu)
        selection.standby = True


def _find() -> list["Found"]:
    from nexamux.backends.opencl.discovery import find_devices

    return find_devices()


def _list_devices(found: Sequence["Found"]) -> str:
    gpus = [f"opencl:{at} ({gpu.name}, {format_bytes(gpu.free_bytes)} free)" for at, gpu in enumerate(found)]
    return f"This machine has {', '.join([*gpus, 'cpu'])}." + ("" if found else f" {_NO_DRIVER}")


def _open_opencl(found: "Found", budget: Budget, ram_share: Share) -> Device:
    from nexamux.backends.opencl.device import OpenCLDevice
    from nexamux.backends.opencl.kernels import is_gpu

    if found.kind == "discrete":
        size = resolve_budget(budget or _GPU_SHARE, found.free_bytes)
    else:  # any other kind takes its memory from the system's
        size = resolve_budget(budget or ram_share, min(found.free_bytes, linux.available_memory()))
    with ExitStack() as cleanup:
        device = cleanup.enter_context(closing(OpenCLDevice(found, size)))
        if is_gpu(found.handle):
            check_agreement(device)
        cleanup.pop_all()
    return device


def _open_cpu(budget: int | Share, threads: int | None) -> Device:
    cores = linux.physical_cores()
    if threads is not None and threads > len(cores):
        log.warning("Using %d threads, not %d: that is how many cores this process has.", len(cores), threads)
    return CPUDevice(resolve_budget(budget, linux.available_memory()), cores[:threads], best_isa())
