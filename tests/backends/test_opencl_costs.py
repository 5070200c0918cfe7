"""What models cost on OpenCL. None of this needs a driver."""

from bisect import bisect_left

import numpy as np
import pytest

from nexamux.backends.opencl.budget import ARENA_BUFFERS, UPLOAD_SLOTS, Budget
from nexamux.backends.opencl.plan import Plan
from nexamux.backends.program import Store
from nexamux.memory.fit import tokens_that_fit
from nexamux.sizes import MIB
from nexamux.weights.shape import Shape
from nexamux.weights.tensor import TensorType
from tests.model_files import program_without_file

BUDGETS = sorted(int(2**power) for power in np.random.default_rng(0).uniform(10, 37, 40))


def llama(kind, *sizes):
    """A program with no file behind it. The sizes are layers, hidden, ffn, heads, KV heads and head size."""
    return program_without_file(Shape("llama", *sizes, vocab=49152), kind)


SMOL = llama(TensorType.Q8_0, 30, 576, 1536, 9, 3, 64)
LIFT = llama(TensorType.TQ2_0, 30, 2304, 6144, 36, 12, 64)
WIDE_ROWS = llama(TensorType.F32, 1, 80, 100_000, 1, 1, 80)


def context(program, budget_bytes):
    return tokens_that_fit(Plan(program, budget_bytes).costs, budget_bytes)


@pytest.mark.parametrize("budget_bytes", [0, 1, 10 * MIB, 80 << 30, *BUDGETS])
def test_the_parts_of_a_budget_fit_in_it(budget_bytes):
    budget = Budget.divide(budget_bytes)
    beside_arena = budget.scratch_bytes + 2 * UPLOAD_SLOTS * budget.slot_bytes
    assert budget.pages * budget.page_bytes + beside_arena <= budget_bytes
    assert budget.buffer_pages * ARENA_BUFFERS >= budget.pages


@pytest.mark.parametrize("program", [SMOL, WIDE_ROWS], ids=["smol", "wide"])
def test_whatever_is_charged_for_has_pages(program):
    for budget_bytes in BUDGETS:
        plan = Plan(program, budget_bytes)
        costs, page_bytes = plan.costs, plan.budget.page_bytes
        assert (np.diff(plan.first_pages) * page_bytes <= costs.unit_bytes).all()
        assert plan.block_pages(Store.KV) * page_bytes <= costs.kv_block_bytes
        assert (budget_bytes - costs.scratch_bytes) // page_bytes <= plan.budget.pages


@pytest.mark.parametrize("program", [SMOL, WIDE_ROWS], ids=["smol", "wide"])
def test_the_largest_step_fits_in_scratch(program):
    plans = [plan for budget_bytes in BUDGETS if (plan := Plan(program, budget_bytes)).runnable]
    assert plans
    for plan in plans:
        for buffer, offset in plan.scratch.buffers.items():
            rows = plan.costs.step_outputs if buffer.per_output else plan.costs.step_tokens
            assert offset + 4 * rows * buffer.width <= plan.budget.scratch_bytes


@pytest.mark.parametrize(
    ("program", "budget_bytes"), [(SMOL, 14 * MIB), (LIFT, 44 * MIB)], ids=["smol", "lift"]
)
def test_a_model_runs_in_a_tenth_of_its_size(program, budget_bytes):
    assert context(program, budget_bytes) >= 64


@pytest.mark.parametrize("budget_bytes", [60 * MIB, 700 * MIB, 4 << 30, 80 << 30])
def test_little_is_wasted(budget_bytes):
    costs = Plan(LIFT, budget_bytes).costs
    weights = sum(tensor.nbytes for unit in LIFT.units for tensor in unit.tensors())
    assert weights <= sum(costs.unit_bytes) <= 1.02 * weights
    assert costs.kv_block_bytes <= 1.1 * LIFT.block_bytes(0)
    assert costs.scratch_bytes <= budget_bytes / 8


@pytest.mark.parametrize("program", [SMOL, WIDE_ROWS], ids=["smol", "wide"])
def test_a_larger_budget_never_holds_less(program):
    smallest = bisect_left(range(1 << 34), True, key=lambda budget_bytes: context(program, budget_bytes) > 0)
    edges = [smallest, *(1 << power for power in range(26, 35))]  # the page size doubles at powers of two
    budgets = sorted(BUDGETS + [edge + step for edge in edges for step in (-40_000, -1, 0, 1, 40_000)])
    contexts = [context(program, budget_bytes) for budget_bytes in budgets]
    assert contexts == sorted(contexts)


@pytest.mark.parametrize(("gib", "tokens", "outputs"), [(4, 290, 28), (8, 490, 46), (16, 512, 64)])
def test_page_tables_leave_an_8b_model_wide_steps(gib, tokens, outputs):
    shape = Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151669)
    costs = Plan(program_without_file(shape, TensorType.Q2_0), gib << 30).costs
    assert costs.step_tokens >= tokens and costs.step_outputs >= outputs


def test_a_model_that_cannot_run_costs_more_than_the_budget():
    assert Plan(SMOL, MIB).costs.scratch_bytes > MIB  # no room for a row of logits
    assert Plan(WIDE_ROWS, 32 * MIB).costs.scratch_bytes > 32 * MIB  # no room to upload a row of weights
