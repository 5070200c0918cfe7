"""What a model is charged on a node's device, worked out by the daemon so that it need never wait to hear."""

from dataclasses import replace
from functools import cache

from nexamux.backends.cpu.device import CPUDevice
from nexamux.backends.cpu.kernels import INSTRUCTION_SETS, best_isa
from nexamux.backends.device import Costs
from nexamux.backends.program import Program

# Wider kernels pad their input to larger tiles, so that the same step needs up to this much more scratch.
_WIDER_SCRATCH = 2


def costs_on(backend: str, isa: str, program: Program, budget_bytes: int) -> Costs:
    """Exact, or an upper bound if the node has kernels that this processor can't run."""
    if backend != "cpu":
        from nexamux.backends.opencl.plan import Plan

        return Plan(program, budget_bytes).costs
    if INSTRUCTION_SETS.index(isa) <= INSTRUCTION_SETS.index(best_isa()):
        return _idle_cpu(isa).costs(program, budget_bytes)
    costs = _idle_cpu(best_isa()).costs(program, budget_bytes // _WIDER_SCRATCH)
    return replace(costs, scratch_bytes=_WIDER_SCRATCH * (costs.scratch_bytes + 1))  # 1 for the rounding


def covers(charged: Costs, true: Costs) -> bool:
    """Whether the steps that `charged` allows fit the device's scratch, and that scratch the charge."""
    steps_fit = charged.step_tokens <= true.step_tokens and charged.step_outputs <= true.step_outputs
    return steps_fit and charged.scratch_bytes >= true.scratch_bytes


@cache
def _idle_cpu(isa: str) -> CPUDevice:
    return CPUDevice(0, [0], isa)
