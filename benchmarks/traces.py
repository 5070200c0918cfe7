"""Seeded orders in which clients call models. Each function yields, without end, numbers below `models`."""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from random import Random

Calls = Iterator[int]
Traffic = Callable[[Random, int], Calls]


def fixed_cycle(rng: Random, models: int) -> Calls:
    return cycle(_shuffled(rng, models))


def agent_loop(rng: Random, models: int) -> Calls:
    """A B A C A D: a planner between its workers."""
    planner, *workers = _shuffled(rng, models)
    return cycle([model for worker in workers for model in (planner, worker)])


def there_and_back(rng: Random, models: int) -> Calls:
    """A B C D C B: each hands down to the next, and the answer comes back up."""
    order = _shuffled(rng, models)
    return cycle(order + order[-2:0:-1])


def nested_loops(rng: Random, models: int) -> Calls:
    """A B C A B C A B C D E."""
    inner, outer = _split(rng, models)
    return cycle(inner * rng.randint(2, 6) + outer)


def long_script(rng: Random, models: int) -> Calls:
    """Random calls, each model's five times over, which then repeat."""
    return cycle(rng.sample(range(models), 5 * models, counts=[5] * models))


def changing_cycle(rng: Random, models: int) -> Calls:
    """Every 10 to 40 rounds the order changes, and one model may sit out."""
    while True:
        yield from _shuffled(rng, models)[rng.randint(0, 1) :] * rng.randint(10, 40)


def cycle_with_strays(rng: Random, models: int) -> Calls:
    """One call in twenty is followed by a stray one, to any model."""
    for model in fixed_cycle(rng, models):
        yield model
        if rng.random() < 0.05:
            yield rng.randrange(models)


def two_pipelines(rng: Random, models: int) -> Calls:
    """Two cycles of different models, merged as their clients happen to arrive."""
    pipelines = [cycle(part) for part in _split(rng, models)]
    while True:
        yield from islice(pipelines[0], rng.randint(1, 2))
        yield from islice(pipelines[1], rng.randint(1, 2))


def zipf(rng: Random, models: int, power: int = 1) -> Calls:
    order, weights = _shuffled(rng, models), [rank**-power for rank in range(1, models + 1)]
    while True:
        yield from rng.choices(order, weights, k=100)


def shifting(rng: Random, models: int) -> Calls:
    """Strong favorites, which change every 100 calls."""
    while True:
        yield from islice(zipf(rng, models, power=2), 100)


def uniform(rng: Random, models: int) -> Calls:
    return zipf(rng, models, power=0)


def _shuffled(rng: Random, models: int) -> list[int]:
    return rng.sample(range(models), models)


def _split(rng: Random, models: int) -> tuple[list[int], list[int]]:
    order, cut = _shuffled(rng, models), rng.randint(2, models - 2)
    return order[:cut], order[cut:]


REPEATING: list[Traffic] = [
    agent_loop,
    there_and_back,
    nested_loops,
    long_script,
    changing_cycle,
    cycle_with_strays,
    two_pipelines,
]
RANDOM: list[Traffic] = [zipf, shifting, uniform]
