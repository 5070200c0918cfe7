"""Carries out what `popularity.py` decides, for the pager, which keeps the accounts."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from nexamux.memory.staging import Staging
from nexamux.memory.tenant import Tenant


def run_routed(
    tenant: Tenant,
    layer: int,
    choices: NDArray[np.int32],
    room_bytes: int,
    arrivals: Callable[[Sequence[int]], Iterator[int]],
    page_in: Callable[[int], None],
    displace: Callable[[int], None],
) -> None:
    """Runs a layer that lacks some experts. The resident ones go first, while the others are on their way."""
    runner, experts, first = tenant.runner, tenant.experts, tenant.expert_units[layer].start
    present, missing = experts.observe(layer, choices)
    coming, size = arrivals(missing), tenant.costs.expert_bytes[layer]
    if present:
        runner.run_experts(layer, [unit - first for unit in present])
    waiting: list[int] = []  # to run, and until then not to be evicted

    def release() -> None:
        while waiting:
            experts.resident.mark(waiting.pop(), True)

    def run_waiting() -> None:
        runner.run_experts(layer, [unit - first for unit in waiting])
        release()

    try:
        for unit in coming:
            while tenant.resident_expert_bytes + size > room_bytes:
                if (victim := experts.victim(unit, len(waiting) * size, room_bytes)) is None:
                    run_waiting()
                else:
                    displace(victim)
            page_in(unit)
            experts.resident.mark(unit, False)
            waiting.append(unit)
        if waiting:
            run_waiting()
    finally:
        release()
    runner.mix(layer)


def offer_expert(staging: Staging, tenant: Tenant, unit: int, now: float) -> None:
    """The coldest are evicted first, and would keep the pinned tier to themselves if none were replaced."""
    experts, staged = tenant.experts, staging.offer(tenant, unit, now)
    if not staged and (rival := experts.rival_in_staging(unit)) is not None:
        staging.withdraw(tenant, rival)
        experts.staged.mark(rival, False)
        staged = staging.offer(tenant, unit, now)
    experts.offered(unit, staged)
