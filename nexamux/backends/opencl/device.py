"""An OpenCL device that runs the whole forward pass inside a budget."""

from contextlib import ExitStack, suppress

import pyopencl as cl

from nexamux.backends.device import Costs, Runner
from nexamux.backends.opencl.arena import Arena, touched_buffer
from nexamux.backends.opencl.budget import Budget
from nexamux.backends.opencl.discovery import Found
from nexamux.backends.opencl.failures import device_errors
from nexamux.backends.opencl.kernels import Kernels
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.opencl.runner import OpenCLRunner, Shared
from nexamux.backends.opencl.slots import Slots
from nexamux.backends.program import Program
from nexamux.errors import DeviceError
from nexamux.sizes import format_bytes
from nexamux.weights.file import ModelFile


class OpenCLDevice:
    backend = "opencl"

    def __init__(self, found: Found, budget_bytes: int) -> None:
        self.name = found.name
        self.budget_bytes = budget_bytes
        self._shared: Shared | None = None
        budget = Budget.divide(budget_bytes)
        with device_errors("start"), ExitStack() as cleanup:
            _check_size(found, budget_bytes, budget)
            # A budget with no room for scratch still answers `costs`, so users hear what would do.
            if budget.scratch_bytes:
                self._shared = _start(found.handle, budget, cleanup)
            self._cleanup = cleanup.pop_all()

    def costs(self, program: Program, budget_bytes: int) -> Costs:
        return Plan(program, budget_bytes).costs

    def adopt_thread(self) -> None:
        """Nothing to do: any thread may queue work."""

    def resize_scratch(self, scratch_bytes: int) -> None:
        """Nothing to do: scratch is one share of the budget, the same for every model."""

    def open(self, program: Program, file: ModelFile) -> Runner:
        plan = Plan(program, self.budget_bytes)
        if self._shared is None or not plan.runnable:
            raise DeviceError(f"A budget of {format_bytes(self.budget_bytes)} is too small for this model.")
        with device_errors("set up a model"):
            return OpenCLRunner(self._shared, plan, file)

    def close(self) -> None:
        if self._shared:
            with suppress(cl.Error):  # a lost device still gives its memory back
                self._shared.queue.finish()
        self._shared = None
        self._cleanup.close()


def _check_size(found: Found, budget_bytes: int, budget: Budget) -> None:
    memory, largest = found.handle.global_mem_size, found.handle.max_mem_alloc_size
    wanted = f"A budget of {format_bytes(budget_bytes)}"
    if budget_bytes > memory:
        raise DeviceError(f"{wanted} is more than the {format_bytes(memory)} that {found.name} has.")
    if max(budget.buffer_pages * budget.page_bytes, budget.scratch_bytes) > largest:
        raise DeviceError(
            f"{wanted} needs larger buffers than the {format_bytes(largest)} that {found.name} allows."
        )


def _start(handle: cl.Device, budget: Budget, cleanup: ExitStack) -> Shared:
    queue = cl.CommandQueue(cl.Context([handle]))
    scratch = touched_buffer(queue, budget.scratch_bytes)
    cleanup.callback(scratch.release)
    kernels = Kernels(queue, scratch)
    arena = Arena(queue.context, budget)
    cleanup.callback(arena.close)
    slots = Slots(queue, kernels, arena, budget)
    cleanup.callback(slots.close)
    return Shared(queue, kernels, arena, slots, scratch)
