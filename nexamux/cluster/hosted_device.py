"""One of a node's devices, carrying out the daemon's messages in order."""

import logging
import time
from collections.abc import Sequence
from threading import Condition

from nexamux.backends.device import Costs, Device
from nexamux.backends.program import Program
from nexamux.cluster.costs import covers
from nexamux.cluster.hosted_runner import HostedRunner
from nexamux.cluster.wire import Call
from nexamux.errors import DeviceError, DeviceFullError, ModelError

log = logging.getLogger(__name__)

# The last call's result, its failure, any call's failure, and the device's with its usable bytes.
Reply = tuple[object, str | None, str | None, tuple[str, int | None] | None]


class HostedDevice:
    def __init__(self, device: Device, first_serial: int) -> None:
        self.turn = Condition()
        self.runners: dict[int, HostedRunner] = {}
        self._device = device
        self._first_serial = self._serial = first_serial
        self._spilled: dict[int, object] = {}
        self._call_began: float | None = None

    @property
    def stuck_seconds(self) -> float:
        began, waits = self._call_began, any(runner.waiting for runner in list(self.runners.values()))
        if waits and began is not None:
            began = self._call_began = time.monotonic()
        return 0.0 if began is None else time.monotonic() - began

    def runner(self, number: int) -> HostedRunner:
        """Its weights may come before its first call, or after."""
        if number not in self.runners:
            self.runners.setdefault(number, HostedRunner(self._device, self.turn, self._spilled))
        return self.runners[number]

    def check(self, program: Program, charged: Costs) -> None:
        """A step larger than the scratch would write past it."""
        device = self._device
        if device.backend == "cpu" and not covers(charged, device.costs(program, device.budget_bytes)):
            raise ModelError("it needs more scratch than the daemon allowed for; give both one NEXAMUX_ISA.")

    def carry_out(self, serial: int, calls: Sequence[Call]) -> Reply:
        if serial != self._serial:  # as every message is after one that lost the device
            return None, None, None, ("a message was lost.", None)
        if serial == self._first_serial:
            self._device.adopt_thread()
        try:
            with self.turn:
                reply = self._carry_out(calls)
        except DeviceError as error:
            return (
                None,
                None,
                None,
                (str(error), error.usable_bytes if isinstance(error, DeviceFullError) else None),
            )
        finally:
            self._call_began = None
        self._serial += 1
        return reply

    def _carry_out(self, calls: Sequence[Call]) -> Reply:
        result = last_failure = any_failure = None
        for number, name, *arguments in calls:
            self._call_began = time.monotonic()
            result = last_failure = None
            if not number:
                getattr(self, name)(*arguments)
                continue
            runner = self.runner(number)
            try:
                result = getattr(runner, name)(*arguments)
            except DeviceError:
                raise
            except Exception as error:
                if not isinstance(error, ModelError):
                    log.exception("%s failed.", name)
                runner.fail(
                    error if isinstance(error, ModelError) else ModelError(f"a step failed: {error!r}.")
                )
                last_failure = any_failure = str(runner.error)
        return result, last_failure, any_failure, None

    def resize_scratch(self, scratch_bytes: int) -> None:
        self._device.resize_scratch(scratch_bytes)

    def trim(self) -> None:
        self._device.trim()

    def drop_spilled(self, number: int) -> None:
        self._spilled.pop(number, None)

    def close_runner(self, number: int) -> None:
        if runner := self.runners.pop(number, None):
            runner.close()
