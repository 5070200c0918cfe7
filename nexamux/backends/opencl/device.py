"""An OpenCL device that runs the whole forward pass inside a budget."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import cast

import pyopencl as cl

from nexamux.backends import linux
from nexamux.backends.device import Costs, Runner
from nexamux.backends.opencl.arena import Arena
from nexamux.backends.opencl.budget import ARENA_BUFFERS, Budget, largest_budget
from nexamux.backends.opencl.discovery import Found
from nexamux.backends.opencl.driver import Driver, Pinned, abandon
from nexamux.backends.opencl.expert_runner import ExpertRunner
from nexamux.backends.opencl.failures import device_errors
from nexamux.backends.opencl.kernels import Kernels
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.opencl.shared import Shared
from nexamux.backends.opencl.slots import Slots
from nexamux.backends.opencl.tuning import tune
from nexamux.backends.program import Program
from nexamux.errors import DeviceError, DeviceFullError
from nexamux.sizes import format_bytes
from nexamux.weights.file import ModelFile

_MOST_READERS = 8


class OpenCLDevice:
    backend = "opencl"

    def __init__(
        self, found: Found, budget_bytes: int, profiling: bool = False, kernels: Kernels | None = None
    ) -> None:
        self.name = found.name
        self.found = found
        self.driver_version = found.handle.driver_version
        self.budget_bytes, self.notice = _fit(found, budget_bytes)
        self._budget = Budget.divide(self.budget_bytes)
        self.vet: Callable[[Program, ModelFile], None] | None = None  # may refuse a model as it is opened
        self._kernels = kernels
        self._shared: Shared | None = None
        self._shared_memory = ExitStack()
        # A new thread would otherwise inherit the engine's one core.
        cpus = tuple(linux.allowed_cpus())
        self._readers = ThreadPoolExecutor(min(len(cpus), _MOST_READERS), "uploader", linux.pin_thread, cpus)
        self._stager: ThreadPoolExecutor | None = None
        with device_errors("start"):
            properties = cast(
                cl.command_queue_properties, cl.command_queue_properties.PROFILING_ENABLE * profiling
            )
            context = kernels.context if kernels else cl.Context([found.handle])
            # A twin may borrow the memory that a full arena leaves to others.
            self._driver = Driver(cl.CommandQueue(context, properties=properties), spares_memory=not kernels)
            self._arena = Arena(self._driver, self._budget)
            if kernels:
                return
            # An integrated GPU's memory is the host's, where a pinned tier would be a second copy.
            if found.kind != "integrated" and self._driver.find_free_pinning():
                self._stager = ThreadPoolExecutor(1, "stager", linux.pin_thread, cpus)
            # A budget with no room for scratch still answers `costs`, so users hear what would do.
            if self._budget.scratch_bytes:
                tune(self._share(), self.budget_bytes)

    def costs(self, program: Program, budget_bytes: int) -> Costs:
        return Plan(program, budget_bytes).costs

    def adopt_thread(self) -> None:
        """Nothing to do: any thread may queue work."""

    def resize_scratch(self, scratch_bytes: int) -> None:
        """Nothing to do: scratch is one share of the budget, the same for every model."""

    def twin(self, budget_bytes: int) -> "OpenCLDevice":
        """The very same kernels with memory of their own, to be tried while this one's is all in use."""
        return OpenCLDevice(self.found, budget_bytes, kernels=self._kernels)

    def open(self, program: Program, file: ModelFile) -> Runner:
        plan = Plan(program, self.budget_bytes)
        if not plan.runnable:
            raise DeviceError(f"A budget of {format_bytes(self.budget_bytes)} is too small for this model.")
        if self.vet:
            self.vet(program, file)
        with device_errors("set up a model"):
            shared = self._share()
            runner = ExpertRunner(shared, plan, file)
        shared.runners.add(runner)
        return runner

    @property
    def kernels(self) -> Kernels:
        return self._share().kernels

    @property
    def build(self) -> object:
        """What this start chose for its kernels. With another choice, the driver compiles other code."""
        return self._kernels and (self._kernels.sizes, self._kernels.dot_path)

    @property
    def pinning(self) -> str:
        return self._driver.pinning

    def wait(self) -> None:
        """For all that was queued."""
        with device_errors("finish its work"):
            self._driver.queue.finish()

    def trim(self) -> None:
        if not self._shared:
            return
        self._shared.scratch_user = None  # pages may move
        with device_errors("give memory back"):
            if not self._driver.drain():
                raise DeviceError("The OpenCL device has stopped responding.")
            self._arena.trim()
        if not self._shared.runners:
            self._unshare()

    def regrow(self) -> int:
        if not self._shared:
            return self.budget_bytes  # it holds nothing, and the next model to run finds out
        with device_errors("allocate memory"):
            return self._arena.regrow()

    def close(self) -> None:
        for threads in filter(None, (self._readers, self._stager)):
            threads.shutdown(wait=False, cancel_futures=True)
        if self._driver.drain():
            self._unshare()
            self._arena.close()
        else:
            abandon(self)

    def _share(self) -> Shared:
        if self._shared:
            return self._shared
        driver, budget = self._driver, self._budget
        with ExitStack() as memory:

            def buffer(nbytes: int) -> cl.Buffer:
                if not (made := driver.buffer(nbytes)):
                    needed = format_bytes(budget.total_bytes - budget.arena_bytes)
                    message = f"Other programs are using the device's memory: not even {needed} is to be had."
                    raise DeviceFullError(message, 0)
                memory.callback(_release, made)
                return made

            scratch = buffer(budget.scratch_bytes)
            kernels = self._kernels = self._kernels or Kernels(driver.queue, scratch)
            landings = [buffer(budget.slot_bytes) for _ in range(budget.landings)]
            stagings: list[Pinned] = []
            memory.callback(driver.unpin, stagings)
            stagings.extend(driver.pinned(budget.slot_bytes) for _ in range(budget.stagings))
            slots = Slots(driver, kernels, self._arena, budget, stagings, landings, self._readers)
            integrated = self.found.kind == "integrated"
            self._shared = Shared(
                driver, driver.queue, kernels, self._arena, slots, scratch, self._stager, integrated
            )
            self._shared_memory = memory.pop_all()
        return self._shared

    def _unshare(self) -> None:
        self._shared = None
        self._shared_memory.close()


def _release(buffer: cl.Buffer) -> None:
    with suppress(cl.Error):
        buffer.release()


def _fit(found: Found, budget_bytes: int) -> tuple[int, str | None]:
    """The budget that the device can hold, and why, if that is less."""
    memory, largest = found.handle.global_mem_size, found.handle.max_mem_alloc_size
    wanted = format_bytes(budget_bytes)
    if budget_bytes > memory:
        raise DeviceError(
            f"A budget of {wanted} is more than the {format_bytes(memory)} that {found.name} has."
        )
    held = largest_budget(budget_bytes, largest)
    if held == budget_bytes:
        return held, None
    return held, (
        f"The budget is {format_bytes(held)}, not {wanted}: the driver's buffers hold at most "
        f"{format_bytes(largest)}, and a kernel takes {ARENA_BUFFERS} of them."
    )
