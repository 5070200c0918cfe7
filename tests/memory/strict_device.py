"""A device that computes nothing, and objects to every misuse of its memory."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np

from nexamux.backends.device import Costs
from nexamux.backends.program import KV_BLOCK_TOKENS
from nexamux.errors import DeviceError, DeviceFullError

NO_FILE = SimpleNamespace(locate=lambda offset: (-1, offset))


class StrictProgram:
    """Its last unit is the output matrix, unless it is a range that ends before that."""

    def __init__(self, costs: Costs, is_last=True, encoder_context=0):
        self.encoder_context = encoder_context
        self.costs = costs
        self.window = 0
        unit = SimpleNamespace(tensors=lambda: [SimpleNamespace(offset=0, nbytes=0)])
        self.units = [unit] * len(costs.unit_bytes)
        self.layers = len(self.units) - is_last
        self.kv_layer_bytes = costs.kv_block_bytes // self.layers
        self.layer_bytes = [(self.kv_layer_bytes, 0, 0)] * self.layers

    def cut(self, first, stop):
        is_last = stop == self.layers
        if is_last and not first:
            return self
        units = self.costs.unit_bytes[first : stop + is_last]
        costs = replace(self.costs, unit_bytes=units, kv_block_bytes=(stop - first) * self.kv_layer_bytes)
        return StrictProgram(costs, is_last and not self.encoder_context, self.encoder_context)


class StrictDevice:
    name = backend = "strict"
    notice = None

    def __init__(self, budget_bytes):
        self.budget_bytes = budget_bytes
        self.usable_bytes = budget_bytes  # what another program leaves
        self.broken = False
        self.allocated = 0
        self.scratch = 0

    def check(self):
        if self.broken:
            raise DeviceError("It broke.")

    def allocate(self, size):
        assert 0 <= self.allocated + size <= self.budget_bytes
        if size > 0:
            self.check()
            if self.allocated + size > self.usable_bytes:
                raise DeviceFullError("It is full.", self.usable_bytes)
        self.allocated += size

    def costs(self, program, budget_bytes):
        return program.costs

    def adopt_thread(self):
        pass

    def resize_scratch(self, size):
        self.allocate(size - self.scratch)
        self.scratch = size

    def trim(self):
        self.check()

    def regrow(self):
        return self.usable_bytes

    def open(self, program, file):
        return StrictRunner(self, program)

    def close(self):
        assert not self.allocated


class StrictRunner:
    """A token's KV is the token. Its logits are a digest of all the KV that it sees.

    The hidden state is the tokens again, with the digest of their run, which the next range checks.
    """

    handles = count()

    def __init__(self, device, program):
        self.device, self.program, self.costs = device, program, device.costs(program, device.budget_bytes)
        self.is_last = len(program.units) > program.layers
        self.resident, self.blocks = set(), {}

    def page_in(self, unit):
        assert unit not in self.resident
        self.device.allocate(self.costs.unit_bytes[unit])
        self.resident.add(unit)

    def evict(self, unit):
        self.resident.remove(unit)
        self.device.allocate(-self.costs.unit_bytes[unit])

    def new_kv_block(self, store):
        return self.restore_kv_block((self.program, [None] * KV_BLOCK_TOKENS))

    def free_kv_block(self, block):
        self.device.allocate(-self.costs.kv_block_bytes)
        del self.blocks[block]

    def spill_kv_block(self, block):
        self.device.check()
        self.device.allocate(-self.costs.kv_block_bytes)
        return self.program, self.blocks.pop(block)

    def restore_kv_block(self, spilled):
        assert spilled[0] is self.program
        self.device.allocate(self.costs.kv_block_bytes)
        self.blocks[handle := next(self.handles)] = spilled[1]
        return handle

    def begin(self, step):
        generated = [run.generated for run in step.runs]
        assert generated == sorted(generated, reverse=True)
        assert len(step.hidden) == sum(run.count for run in step.runs) <= self.costs.step_tokens
        rows = (len(step.runs), len(step.output_rows), sum(run.count * run.generated for run in step.runs))
        assert max(rows) <= self.costs.step_outputs
        assert self.device.scratch >= self.costs.scratch_bytes
        self.step, self.next_unit = step, 0

    def run(self, first_unit, stop_unit):
        assert first_unit == self.next_unit
        assert self.resident.issuperset(range(first_unit, stop_unit))
        self.next_unit = stop_unit

    def finish(self):
        self.device.check()
        assert self.next_unit == (len(self.program.units) if self.step.output_rows else self.program.layers)
        hidden, rows = iter(self.step.hidden), []
        for run in self.step.runs:
            for position in range(run.position, run.position + run.count):
                index, slot = divmod(position, KV_BLOCK_TOKENS)
                token, earlier_digest = next(hidden)
                self.blocks[run.kv_blocks[index]][slot] = token
            stop = run.position + run.count
            seen = [kv for block in run.kv_blocks for kv in self.blocks[block]][:stop]
            own_digest = digest(seen)
            assert earlier_digest in (None, own_digest)
            if self.is_last:
                rows += [digest(seen[: last + 1]) for last in range(stop - run.outputs, stop)]
            else:
                rows += [(token, own_digest) for token in seen[run.position :]]
        return np.array(rows) if self.is_last else rows

    def close(self):
        assert not (self.resident or self.blocks)


def digest(tokens):
    return hash(tuple(tokens))


def embed(tokens):
    return [(token, None) for token in tokens]
