"""Hand-built programs, and a way to run them through the Device protocol alone."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nexamux.backends.device import Run, Step
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Unit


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


class Loaded:
    """A program with every unit resident, or with `streamed` one at a time."""

    def __init__(self, device, program, file, streamed=False):
        self.program = program
        self.costs = device.costs(program, device.budget_bytes)
        device.resize_scratch(self.costs.scratch_bytes)
        self.runner = device.open(program, file)
        self._resident = [] if streamed else range(len(program.units))
        self._lengths = defaultdict(int)
        self._blocks = defaultdict(list)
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
        for block in self._blocks.pop(sequence):
            self.runner.free_kv_block(block)
        del self._lengths[sequence]

    def spill(self, sequence):
        """Ends a sequence here, and returns what `restore` needs to go on with it."""
        blocks = [self.runner.spill_kv_block(block) for block in self._blocks.pop(sequence)]
        return self._lengths.pop(sequence), blocks

    def restore(self, sequence, spilled):
        self._lengths[sequence], blocks = spilled
        self._blocks[sequence] = [self.runner.restore_kv_block(block) for block in blocks]

    def close(self):
        for sequence in list(self._blocks):
            self.forget(sequence)
        for unit in self._resident:
            self.runner.evict(unit)
        self.runner.close()

    def _extend(self, part):
        position, count = self._lengths[part.sequence], len(part.hidden)
        self._lengths[part.sequence] += count
        blocks = self._blocks[part.sequence]
        while self.costs.kv_block_bytes and len(blocks) * KV_BLOCK_TOKENS < position + count:
            blocks.append(self.runner.new_kv_block())
        outputs = count if part.outputs is None else part.outputs
        return Run(position, count, blocks, part.generated, outputs, part.candidates)


@contextmanager
def loaded(device, program, file, streamed=False):
    model = Loaded(device, program, file, streamed)
    try:
        yield model
    finally:
        model.close()
