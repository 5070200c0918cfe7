"""All that follows from a program and a budget, without a device."""

from itertools import accumulate

from nexamux.backends.device import Costs
from nexamux.backends.opencl.budget import Budget
from nexamux.backends.opencl.parcels import rows_that_fit
from nexamux.backends.opencl.scratch import ScratchLayout
from nexamux.backends.opencl.tiles import UnitLayout
from nexamux.backends.program import Program, Store
from nexamux.weights.tensor import Tensor


class Plan:
    def __init__(self, program: Program, budget_bytes: int) -> None:
        self.program = program
        self.budget = budget = Budget.divide(budget_bytes)
        self.units = [UnitLayout(unit) for unit in program.units]
        # Unit u has the pages from first_pages[u] to first_pages[u + 1] of the weights' address space.
        self.first_pages = [0, *accumulate(budget.pages_for(unit.nbytes) for unit in self.units)]
        self.scratch = ScratchLayout(program, budget, self.first_pages[-1])
        self.block_bytes = [program.block_bytes(store) for store in Store]

        self.runnable = self.scratch.step_tokens > 0 and all(
            rows_that_fit(tiled, budget) > 0 for unit in self.units for tiled in unit.tensors.values()
        )
        kv, window, state = (budget.charge(nbytes) if nbytes else 0 for nbytes in self.block_bytes)
        self.costs = Costs(
            unit_bytes=tuple(budget.charge(unit.nbytes) for unit in self.units),
            kv_block_bytes=kv,
            scratch_bytes=budget_bytes - budget.arena_bytes if self.runnable else budget_bytes + 1,
            step_tokens=max(self.scratch.step_tokens, 1),
            step_outputs=max(self.scratch.step_outputs, 1),
            window_block_bytes=window,
            state_bytes=state,
        )

    def block_pages(self, store: Store) -> int:
        return self.budget.pages_for(self.block_bytes[store])

    def address(self, unit: int, tensor: Tensor) -> int:
        return self.first_pages[unit] * self.budget.page_bytes + self.units[unit].tensors[tensor].offset
