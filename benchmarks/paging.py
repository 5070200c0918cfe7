"""Simulates the bytes that the eviction policy pages in, against the optimum with the same room.

    python -m benchmarks.paging
    python -m benchmarks.paging --seeds 20 --first-seed 100 --models 40

Each seed draws its own number of models, their sizes, the calls and three budgets from 40% to 90% of
the total. A request needs all of its model, so evicting the bytes needed furthest ahead is optimal.
"Partial" LRU takes only the bytes needed; "whole-model" LRU unloads models, as other servers do.
Each figure is bytes paged in over the optimum's: the mean, then the worst run, on which the targets
are judged. The exit status is 1 if one is missed.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from statistics import mean

from benchmarks.traces import RANDOM, REPEATING, Traffic, fixed_cycle
from nexamux.memory.forecast import Forecast

SIZES_MIB = [450, 590, 1000, 2100]  # ternary models from 1.7B to 8B
TARGETS: dict[Traffic, float] = {fixed_cycle: 1.1} | dict.fromkeys(REPEATING, 1.3)
# Where nothing can be foreseen, any change of order wins some runs and loses others by this much.
LUCK = 1.01

Orders = list[list[int]]  # for each call, all models with the first to give way first


@dataclass(frozen=True)
class Run:
    """Bytes paged in over the optimum's."""

    whole_lru: float
    partial_lru: float
    forecast: float

    def meets_target(self, traffic: Traffic) -> bool:
        return self.forecast <= TARGETS.get(traffic, self.partial_lru * LUCK)


def paged_in(calls: list[int], orders: Orders, sizes: list[int], budget: int, whole: bool = False) -> int:
    held = [0] * len(sizes)
    total = 0
    for model, order in zip(calls, orders, strict=True):
        total += sizes[model] - held[model]
        held[model] = sizes[model]
        excess = sum(held) - budget
        for victim in order:
            if excess <= 0:
                break
            if victim != model:
                taken = held[victim] if whole else min(excess, held[victim])
                held[victim] -= taken
                excess -= taken
    return total


def least_recent(calls: Sequence[int], models: int) -> Orders:
    orders = [list(range(models))]
    for model in calls:
        orders.append([other for other in orders[-1] if other != model] + [model])
    return orders[1:]


def furthest_ahead(calls: list[int], models: int) -> Orders:
    """It is LRU with time running backwards."""
    return least_recent(calls[::-1], models)[::-1]


def forecast_orders(calls: list[int], models: int) -> Orders:
    forecast: Forecast[int] = Forecast()
    orders = []
    for model in calls:
        forecast.record(model)
        orders.append(forecast.eviction_order(range(models))[0])
    return orders


def simulate(traffic: Traffic, seed: int, most_models: int = 12, requests: int = 3000) -> Iterator[Run]:
    rng = Random(seed)
    sizes = rng.choices(SIZES_MIB, k=rng.randint(4, most_models))
    calls = list(islice(traffic(rng, len(sizes)), requests))
    best, lru, ours = (
        policy(calls, len(sizes)) for policy in (furthest_ahead, least_recent, forecast_orders)
    )
    for _ in range(3):
        budget = max(*sizes, int(sum(sizes) * rng.uniform(0.4, 0.9)))
        optimum = paged_in(calls, best, sizes, budget)
        yield Run(
            whole_lru=paged_in(calls, lru, sizes, budget, whole=True) / optimum,
            partial_lru=paged_in(calls, lru, sizes, budget) / optimum,
            forecast=paged_in(calls, ours, sizes, budget) / optimum,
        )


def report(traffic: Traffic, runs: list[Run]) -> bool:
    def spread(ratios: list[float]) -> str:
        return f"{mean(ratios):.2f}, {max(ratios):.2f}"

    met = all(run.meets_target(traffic) for run in runs)
    worst_over_lru = max(run.forecast / run.partial_lru for run in runs)
    cells = [
        traffic.__name__.replace("_", " "),
        spread([run.whole_lru for run in runs]),
        spread([run.partial_lru for run in runs]),
        spread([run.forecast for run in runs]),
        f"{TARGETS[traffic]}"
        if traffic in TARGETS
        else f"within {LUCK} of partial LRU: {worst_over_lru:.3f}",
        "met" if met else "missed",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--models", type=int, default=12, help="the most that a seed draws; the fewest is 4")
    parser.add_argument("--requests", type=int, default=3000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print("| Traffic | Whole-model LRU | Partial LRU | NexaMux | Target | |\n|---|---|---|---|---|---|")
    missed = False
    for traffic in [*TARGETS, *RANDOM]:
        runs = [run for seed in seeds for run in simulate(traffic, seed, options.models, options.requests)]
        missed |= not report(traffic, runs)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
