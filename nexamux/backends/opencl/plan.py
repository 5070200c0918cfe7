"""All that follows from a program and a budget, without a device."""

from functools import cached_property
from itertools import accumulate

from nexamux.backends.device import Costs
from nexamux.backends.opencl.budget import Budget
from nexamux.backends.opencl.expert_layout import ExpertSpace
from nexamux.backends.opencl.parcels import rows_that_fit
from nexamux.backends.opencl.scratch import ScratchLayout
from nexamux.backends.opencl.tiles import UnitLayout
from nexamux.backends.ops import Cache
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Store, store_of
from nexamux.weights.tensor import Tensor


class Plan:
    def __init__(self, program: Program, budget_bytes: int) -> None:
        self.program = program
        self.budget = budget = Budget.divide(budget_bytes)
        self.units = [UnitLayout(unit) for unit in program.units]
        # Unit u has the pages from first_pages[u] to first_pages[u + 1] of the weights' address space.
        self.first_pages = [0, *accumulate(budget.pages_for(unit.nbytes) for unit in self.units)]
        self.experts = ExpertSpace(program, budget, self.first_pages[-1])
        self.scratch = ScratchLayout(program, budget, self.experts.first_pages[-1])
        self.block_bytes = [program.block_bytes(store) for store in Store]

        self.runnable = self.scratch.step_tokens > 0 and all(
            rows_that_fit(tiled, budget) > 0
            for unit in (*self.units, *self.experts.layouts.values())
            for tiled in unit.tensors.values()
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
            expert_bytes=self.experts.charges,
        )

    def block_pages(self, store: Store) -> int:
        return self.budget.pages_for(self.block_bytes[store])

    @cached_property
    def cache_places(self) -> dict[Cache, tuple[int, int]]:
        """Where in a block each cache's elements begin, and its scales, as kv.cl lays them out."""
        program, places = self.program, {}
        dimension_bytes = 2 * KV_BLOCK_TOKENS * (2 if program.kv_type == "f16" else 1)
        for store in (Store.KV, Store.WINDOW):
            caches = [kept for kept in program.offsets if isinstance(kept, Cache) and store_of(kept) is store]
            *starts, end = accumulate((dimension_bytes * c.heads * c.head_size for c in caches), initial=0)
            for cache, start in zip(caches, starts, strict=True):
                places[cache] = start, end + program.offsets[cache] - start
        return places

    def page_count(self, unit: int) -> int:
        if unit < len(self.units):
            return self.first_pages[unit + 1] - self.first_pages[unit]
        return self.experts.page_count(unit)

    def layout(self, unit: int) -> UnitLayout:
        """Of any unit, an expert included."""
        return self.units[unit] if unit < len(self.units) else self.experts.layout(unit)

    def address(self, unit: int, tensor: Tensor) -> int:
        page = self.first_pages[unit] if unit < len(self.units) else self.experts.first_page(unit)
        return page * self.budget.page_bytes + self.layout(unit).tensors[tensor].offset
