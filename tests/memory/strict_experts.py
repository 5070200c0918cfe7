"""The strict device, with experts whose choices a test decides."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from tests.memory.strict_device import StrictDevice, StrictProgram, StrictRunner


class MixedProgram(StrictProgram):
    """`counts` has each layer's number of experts. `choose(layer, rows)` gives how many rows chose each."""

    def __init__(self, costs, counts, used, choose, is_last=True):
        super().__init__(costs, is_last)
        self.counts, self.used, self.choose = counts, used, choose
        self._firsts = list(accumulate(counts, initial=len(self.units)))
        for layer, count in enumerate(counts):
            matrices = [SimpleNamespace(nbytes=costs.expert_bytes[layer])]
            op = SimpleNamespace(count=count, used=min(used, count), matrices=lambda _, m=matrices: m)
            self.units[layer] = SimpleNamespace(
                tensors=self.units[layer].tensors, experts=op if count else None
            )

    def expert_units(self, layer):
        return range(*self._firsts[layer : layer + 2])

    def cut(self, first, stop):
        if (plain := super().cut(first, stop)) is self:
            return self
        counts = self.counts[first:stop]
        costs = replace(plain.costs, expert_bytes=self.costs.expert_bytes[first:stop] * any(counts))
        if not any(counts):
            return StrictProgram(costs, stop == self.layers)
        return MixedProgram(
            costs,
            counts,
            self.used,
            lambda layer, rows: self.choose(first + layer, rows),
            stop == self.layers,
        )


class MixedDevice(StrictDevice):
    def __init__(self, budget_bytes):
        super().__init__(budget_bytes)
        self.calls = Counter()
        self.stepping = False

    def resize_scratch(self, size):
        assert not self.stepping
        super().resize_scratch(size)

    def allocate(self, size):
        try:
            super().allocate(size)
        except Exception:
            self.stepping = False
            raise

    def open(self, program, file):
        return (MixedRunner if isinstance(program, MixedProgram) else StrictRunner)(self, program)


class MixedRunner(StrictRunner):
    def __init__(self, device, program):
        super().__init__(device, program)
        each = (
            size
            for size, count in zip(self.costs.expert_bytes, program.counts, strict=True)
            for _ in range(count)
        )
        self.costs = replace(self.costs, unit_bytes=(*self.costs.unit_bytes, *each))
        self.waiting = None  # the chosen experts that have yet to run

    def begin(self, step):
        super().begin(step)
        self.waiting, self.device.stepping = None, True

    def run(self, first_unit, stop_unit):
        assert self.waiting is None and first_unit < stop_unit
        for layer in range(first_unit, min(stop_unit, self.program.layers)):
            assert self.resident.issuperset(self.program.expert_units(layer))
        self.device.calls["run"] += 1
        super().run(first_unit, stop_unit)

    def route(self, layer):
        assert self.waiting is None and layer == self.next_unit and layer in self.resident
        assert not self.resident.issuperset(self.program.expert_units(layer))
        rows = np.asarray(self.program.choose(layer, len(self.step.hidden)), np.int32)
        self.waiting = set(np.flatnonzero(rows).tolist())
        self.device.calls["route"] += 1
        return rows

    def run_experts(self, layer, experts):
        assert experts and layer == self.next_unit and layer in self.resident
        for expert in experts:
            assert self.program.expert_units(layer)[expert] in self.resident
            self.waiting.remove(expert)
        self.device.calls["run_experts"] += 1

    def mix(self, layer):
        assert self.waiting == set() and layer == self.next_unit and layer in self.resident
        self.waiting, self.next_unit = None, layer + 1

    def finish(self):
        self.device.stepping = False
        return super().finish()


class Router:
    """Each row draws its experts by `weights`, which have a row for each layer and may be replaced."""

    def __init__(self, counts, used, skew=1.0, seed=0):
        self.rng, self.used = np.random.default_rng(seed), used
        self.weights = [self.rng.permutation(np.arange(1.0, count + 1) ** -skew) for count in counts]
        self.choices = []  # (layer, expert), once a step each

    def __call__(self, layer, rows):
        weights = self.weights[layer]
        races = self.rng.exponential(size=(rows, len(weights))) / weights
        counts = np.bincount(races.argsort()[:, : self.used].ravel(), minlength=len(weights))
        self.choices += [(layer, expert) for expert in np.flatnonzero(counts).tolist()]
        return counts
