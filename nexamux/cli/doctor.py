"""`nexamux doctor`."""

import getpass
import os
from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path

from cyclopts import CycloptsError

from nexamux.backends import linux
from nexamux.backends.cpu.kernels import best_isa
from nexamux.cli import defaults, unit
from nexamux.cli.accounts import Account
from nexamux.cli.daemon import parse_settings
from nexamux.cli.graphics import NVIDIA, VENDORS, Card, Driver, Machine
from nexamux.cli.installation import Installation
from nexamux.cli.probe import Offered, Probe, drivers, probe
from nexamux.cli.settings import Settings, check_variables
from nexamux.cli.terminal import printable
from nexamux.errors import NexaMuxError
from nexamux.server.listener import PortTakenError, listen
from nexamux.sizes import format_bytes

_HIDING_VARIABLES = (
    "OCL_ICD_VENDORS",
    "OPENCL_VENDOR_PATH",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)
_KINDS = {"discrete": "a discrete GPU", "integrated": "an integrated GPU"}


def doctor(*, config: Path | None = None) -> None:
    """Show what this machine offers, and why a GPU isn't used. Fails if the daemon could not start.

    Parameters
    ----------
    config
        The daemon's config file, if it is not in the usual place.
    """
    arguments = [f"--config={config}"] if config else []
    check_variables()
    try:
        settings = parse_settings(arguments)
    except CycloptsError as error:
        raise NexaMuxError(" ".join(str(error).splitlines())) from None
    memory = format_bytes(linux.available_memory())
    _show(
        "Processor",
        [f"{best_isa()} kernels on {len(linux.physical_cores())} cores; {memory} of RAM available"],
    )
    installed, tried = drivers(), probe(arguments)
    _show("OpenCL drivers", map(_driver_line, installed))
    _show("OpenCL devices", starmap(_device_line, enumerate(tried.offered)))
    machine = Machine(Path("/"), _user_name(), _may_open)
    _show("GPUs", gpu_lines(machine, installed, tried.offered))
    _show("The daemon would run on", _choice_lines(settings, tried))
    if service := Installation.find():
        _show("Service", _service_lines(service, installed))
    _show("Settings", _settings_lines(settings))
    if tried.failure:
        raise NexaMuxError(tried.failure)


def gpu_lines(machine: Machine, installed: list[Driver], offered: list[Offered]) -> Iterator[str]:
    cards = list(machine.cards())
    gpus = [VENDORS.get(device.vendor_id) for device in offered if device.kind in _KINDS]
    hidden = False
    for card in cards:
        # OpenCL gives no PCI address that all drivers agree on, so cards are matched by maker.
        siblings = [other for other in cards if other.vendor is card.vendor]
        obstacles = {other.address: list(machine.obstacles(other, installed)) for other in siblings}
        usable = sum(not found for found in obstacles.values())
        count = gpus.count(card.vendor)
        if count >= len(siblings) or (not obstacles[card.address] and count >= usable):
            yield f"{_title(card)}: OpenCL offers it."
            continue
        hidden = True
        if obstacles[card.address] or not count:
            yield f"{_title(card)}: OpenCL does not offer it."
        else:
            yield f"{_title(card)}: OpenCL offers only {count} of this maker's {usable}."
        unexplained = "Nothing is missing, so its OpenCL driver may be too old or too new for it."
        yield from (f"  {line}" for line in obstacles[card.address] or [unexplained])
    if hidden:
        for name in filter(os.environ.__contains__, _HIDING_VARIABLES):
            yield f"{name} is set, and may hide a GPU. Try without it."
    if not cards and not gpus:
        yield _why_none(machine)


def _why_none(machine: Machine) -> str:
    if machine.in_wsl:
        return "WSL hides the GPU behind /dev/dxg, and NVIDIA offers no OpenCL there. Intel's driver does."
    none = "The PCI bus has no NVIDIA, AMD or Intel GPU."
    if machine.in_container:
        return f"{none} To give the container one of NVIDIA's: {VENDORS[NVIDIA].container_flags}"
    return f"{none} A virtual machine needs one passed through."


def _title(card: Card) -> str:
    return f"{card.name} at {card.address}"


def _driver_line(driver: Driver) -> str:
    return (
        f"{driver.library} ({driver.source}): {f'fails, as {driver.failure}' if driver.failure else 'loads'}"
    )


def _device_line(number: int, device: Offered) -> str:
    kind = _KINDS.get(device.kind, "not a GPU")
    free = format_bytes(device.free_bytes)
    return f"opencl:{number} is {device.name}: {kind}, {free} free, driver {device.driver_version}"


def _choice_lines(settings: Settings, tried: Probe) -> Iterator[str]:
    if settings.cluster:
        yield "A cluster's nodes, which `nexamux cluster check` shows. As one of them, this machine offers:"
    yield from tried.chosen
    yield from tried.remarks
    if any(device.kind in _KINDS for device in tried.offered):
        if settings.devices:
            yield "The `devices` setting leaves out any other."
        elif settings.backend == "cpu":
            yield "The `backend` setting is cpu. Set it to auto to use a GPU."


def _service_lines(service: Installation, installed: list[Driver]) -> Iterator[str]:
    yield f"{service.unit_file}, which reads {service.config_file}"
    if service.user:
        return
    if os.geteuid():
        yield f"It runs as the user {unit.ACCOUNT}. Run this with sudo to check that user's access to GPUs."
        return
    account = Account.named(unit.ACCOUNT, service.root)

    def may_open(node: Path) -> bool:
        with account.acting():
            return _may_open(node)

    machine = Machine(service.root, account.name, may_open)
    for card in machine.cards():
        problems = list(machine.node_obstacles(card, installed))
        yield from problems or [f"The user {account.name} may open {_title(card)}."]


def _settings_lines(settings: Settings) -> Iterator[str]:
    paths = settings.model_paths() if settings.models else [defaults.models_folder()]  # which it would make
    yield f"Config: {settings.config_file() or 'none'}"
    yield f"Models: {', '.join(map(str, paths))}"
    yield f"API keys: {len(keys := settings.api_keys())}"
    try:
        listen(settings.host, settings.port, has_key=bool(keys)).close()
        yield f"Port {settings.port} is free."
    except PortTakenError:
        yield f"Port {settings.port} is taken. `nexamux status` tells whether by a running daemon."


def _may_open(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK, effective_ids=True)


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def _show(title: str, lines: Iterable[str]) -> None:
    print(title)
    line = None
    for line in lines:
        print(f"  {printable(line)}", flush=True)
    if line is None:
        print("  None")
