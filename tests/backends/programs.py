"""Hand-built programs, and a way to run them through the Device protocol alone."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from nexamux.backends.device import Run, Step
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Store, Unit
from nexamux.sizes import divide_up


def program_of(ops, hidden, logits, output_ops=(), layers=1):
    """The last layer holds `ops`. Any before it are empty."""
    units = [Unit(f"layer {i}", tuple(ops) if i == layers - 1 else ()) for i in range(layers)]
    if output_ops:
        units.append(Unit("output", tuple(output_ops)))
    return Program(tuple(units), layers, hidden, logits)


@dataclass
class Part:
    """The next tokens of a sequence, which is named by anything hashable."""

    sequence: object
    hidden: np.ndarray
    generated: bool = False
    outputs: int | None = None  # all of them
    candidates: int = 0
    forked_from: object = None  # a sequence whose state a new one starts from. It may have no KV


STALE = 10**9  # in place of a window's block that was freed


@dataclass
class Kept:
    """What a sequence has: its length, and its blocks of each store."""

    length: int = 0
    blocks: tuple = field(default_factory=lambda: ([], [], []))

    def mapped(self, change):
        return Kept(
            self.length, tuple([b if b is STALE else change(b) for b in each] for each in self.blocks)
        )


class Loaded:
    """A program with every unit resident, or with `streamed` one at a time."""

    def __init__(self, device, program, file, streamed=False):
        self.program = program
        self.costs = device.costs(program, device.budget_bytes)
        device.resize_scratch(self.costs.scratch_bytes)
        self.runner = device.open(program, file)
        self._resident = [] if streamed else range(len(program.units))
        self._kept = defaultdict(Kept)
        for unit in self._resident:
            self.runner.page_in(unit)

    def step(self, *parts):
        runs = [self._extend(part) for part in parts]
        step = Step(runs, np.concatenate([part.hidden for part in parts], dtype=np.float32))
        assert len(step.hidden) <= self.costs.step_tokens
        assert len(step.output_rows) <= self.costs.step_outputs
        stop = len(self.program.units) if step.output_rows else self.program.layers
        self.runner.begin(step)
        if self._resident:
            self.runner.run(0, stop)
        else:
            for unit in range(stop):
                self.runner.page_in(unit)
                self.runner.run(unit, unit + 1)
                self.runner.evict(unit)
        return self.runner.finish().copy()

    def results(self, hidden, generated=False, chunk=None):
        """A row for every token of a new sequence."""
        sequence, chunk = object(), chunk or self.costs.step_outputs
        starts = range(0, len(hidden), chunk)
        rows = [self.step(Part(sequence, hidden[start : start + chunk], generated)) for start in starts]
        self.forget(sequence)
        return np.concatenate(rows)

    def forget(self, sequence):
        self._kept.pop(sequence).mapped(self.runner.free_kv_block)

    def rewind(self, sequence):
        """Starts it again in the same blocks."""
        self._kept[sequence].length = 0

    def spill(self, sequence):
        """Ends a sequence here, and returns what `restore` needs to go on with it."""
        return self._kept.pop(sequence).mapped(self.runner.spill_kv_block)

    def restore(self, sequence, spilled):
        self._kept[sequence] = spilled.mapped(self.runner.restore_kv_block)

    def close(self):
        for sequence in list(self._kept):
            self.forget(sequence)
        for unit in self._resident:
            self.runner.evict(unit)
        self.runner.close()

    def _extend(self, part):
        kept, count = self._kept[part.sequence], len(part.hidden)
        origin = kept if part.forked_from is None else self._kept[part.forked_from]
        position, kept.length = origin.length, origin.length + count
        kv, window, state = kept.blocks
        for index in range(min((position - self.program.window + 1) // KV_BLOCK_TOKENS, len(window))):
            if window[index] is not STALE:
                self.runner.free_kv_block(window[index])
                window[index] = STALE
        for store, blocks in zip(Store, kept.blocks, strict=True):
            needed = 1 if store is Store.STATE else divide_up(kept.length, KV_BLOCK_TOKENS)
            while self.costs.block_bytes(store) and len(blocks) < needed:
                blocks.append(self.runner.new_kv_block(store))
        outputs = count if part.outputs is None else part.outputs
        states = (origin.blocks[Store.STATE][0] if position else STALE, state[0]) if state else (STALE, STALE)
        return Run(position, count, kv, part.generated, outputs, part.candidates, window, *states)


@contextmanager
def loaded(device, program, file, streamed=False):
    model = Loaded(device, program, file, streamed)
    try:
        yield model
    finally:
        model.close()
