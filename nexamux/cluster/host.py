"""All that a node does for one daemon. It lives in a Ray actor, and ends with it."""

import os
import pickle
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from nexamux.backends.cpu.kernels import best_isa
from nexamux.backends.select import open_devices, resolve_host_budget, speeds_of
from nexamux.cluster.cache import Cache
from nexamux.cluster.hosted_device import HostedDevice
from nexamux.cluster.settings import VARIABLE, NodeSettings, from_text
from nexamux.cluster.weight_receiver import WeightReceiver
from nexamux.cluster.wire import MOST_DEVICES, DeviceFacts, NodeFacts, Pulse, Welcome
from nexamux.errors import NexaMuxError


class Host:
    def __init__(self, welcome: Welcome, read_settings: Callable[[], NodeSettings]) -> None:
        """`read_settings` is for a node that Ray's own command started."""
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        given = os.environ.get(VARIABLE)
        own = from_text(given, NodeSettings) if given else read_settings()
        settings = own.over(welcome.settings)
        selection = open_devices(settings.backend, settings.budget, settings.threads, settings.devices)
        if selection.standby:
            selection.devices.pop().close()
        devices = selection.devices[:MOST_DEVICES]
        speeds = (selection.speeds or speeds_of(devices)) if welcome.measure else []
        host_bytes = resolve_host_budget(devices, settings.host_budget) // len(devices)
        self._devices = [HostedDevice(device, welcome.first_serial) for device in devices]
        cache = Cache(platformdirs.user_cache_path("nexamux") / "weights", settings.cache_budget)
        self._receiver = WeightReceiver(
            self._devices, [Path(path).expanduser() for path in settings.models], cache
        )
        self.facts = NodeFacts(
            [
                DeviceFacts(
                    d.name,
                    d.backend,
                    d.budget_bytes,
                    host_bytes,
                    d.notice,
                    best_isa(),
                    speeds[at] if speeds else None,
                )
                for at, d in enumerate(devices)
            ],
            self._receiver.cache_bytes,
            cache.budget_bytes,
            " ".join(f"{name} is not used. {reason}" for name, reason in selection.failed) or None,
        )

    def step(self, message: bytes) -> bytes:
        device, serial, calls = pickle.loads(message)
        return pickle.dumps(self._devices[device].carry_out(serial, calls))

    def weights(self, name: str, *arguments: Any) -> tuple[object, str | None]:
        """A method of the weight receiver: its result, or why it failed."""
        try:
            return getattr(self._receiver, name)(*arguments), None
        except NexaMuxError as error:
            return None, str(error)
        except Exception as error:
            return None, f"{error!r}."

    def pulse(self) -> Pulse:
        lacking = [
            (index, number, runner.waiting)
            for index, device in enumerate(self._devices)
            for number, runner in list(device.runners.items())
            if runner.lacks_weights()
        ]
        return Pulse(
            max(device.stuck_seconds for device in self._devices), lacking, self._receiver.cache_bytes
        )
