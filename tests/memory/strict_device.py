"""A device that computes nothing, and objects to every misuse of its memory."""

from dataclasses import replace
from functools import partial
from itertools import count, islice
from types import SimpleNamespace

import numpy as np

from nexamux.backends.device import Costs
from nexamux.backends.program import KV_BLOCK_TOKENS, Store
from nexamux.errors import DeviceError, DeviceFullError

NO_FILE = SimpleNamespace(locate=lambda offset: (-1, offset))


class StrictProgram:
    """Its last unit is the output matrix, unless it is a range that ends before that.

    `stores` says where each layer keeps its part, by default in KV. A store's layers share its bytes equally.
    """

    def __init__(self, costs: Costs, is_last=True, encoder_context=0, stores=None, window=0):
        self.encoder_context = encoder_context
        self.costs = costs
        unit = SimpleNamespace(tensors=lambda: [SimpleNamespace(offset=0, nbytes=0)], experts=None)
        self.units = [unit] * len(costs.unit_bytes)
        self.layers = len(self.units) - is_last
        self.hidden = SimpleNamespace(width=64)
        self.cuts = tuple(range(self.layers + 1))
        self.stores = stores or [Store.KV] * self.layers
        self.window = window * (Store.WINDOW in self.stores)
        self.layer_bytes = tuple(
            tuple(costs.block_bytes(own) // self.stores.count(own) * (store is own) for store in Store)
            for own in self.stores
        )

    def block_bytes(self, store):
        return sum(parts[store] for parts in self.layer_bytes)

    def tensors_of(self, unit):
        return self.units[0].tensors()

    def cut(self, first, stop):
        is_last = stop == self.layers
        if is_last and not first:
            return self
        kv, window, state = map(sum, zip(*self.layer_bytes[first:stop], strict=True))
        costs = replace(
            self.costs,
            unit_bytes=self.costs.unit_bytes[first : stop + is_last],
            kv_block_bytes=kv,
            window_block_bytes=window,
            state_bytes=state,
        )
        is_last &= not self.encoder_context
        return StrictProgram(costs, is_last, self.encoder_context, self.stores[first:stop], self.window)


class StrictDevice:
    name = backend = "strict"
    notice = None

    def __init__(self, budget_bytes):
        self.budget_bytes = budget_bytes
        self.usable_bytes = budget_bytes  # what another program leaves
        self.broken = False
        self.hiccups = 0  # steps that will find it full when they are all but done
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
    """What it keeps of a token is the token, and which kernels it took. Every store must tell the same story.

    A row of logits is a digest of the tokens seen, how many were decoded, and how many at the end in a row.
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
        assert self.costs.block_bytes(store)
        slots = [None] * KV_BLOCK_TOKENS
        return self.restore_kv_block(SimpleNamespace(program=self.program, store=store, slots=slots))

    def free_kv_block(self, block):
        self.device.allocate(-self.costs.block_bytes(self.blocks.pop(block).store))

    def spill_kv_block(self, block):
        self.device.check()
        spilled = self.blocks[block]
        self.free_kv_block(block)
        return spilled

    def restore_kv_block(self, spilled):
        assert spilled.program is self.program
        self.device.allocate(self.costs.block_bytes(spilled.store))
        self.blocks[handle := next(self.handles)] = spilled
        return handle

    def begin(self, step):
        generated = [run.generated for run in step.runs]
        assert generated == sorted(generated, reverse=True)
        assert len(step.hidden) == sum(run.count for run in step.runs) <= self.costs.step_tokens
        rows = (len(step.runs), len(step.output_rows), sum(run.count * run.generated for run in step.runs))
        assert max(rows) <= self.costs.step_outputs
        assert self.device.scratch >= self.costs.scratch_bytes
        self.step, self.next_unit = step, 0
        self.states = [[] for _ in step.runs]
        if self.costs.state_bytes:
            for at, run in enumerate(step.runs):
                assert sum(run.next_state in (other.state, other.next_state) for other in step.runs) == 1
                self.states[at] = self.contents(run.state, Store.STATE)[0] if run.position else []
                self.contents(run.next_state, Store.STATE)[0] = None  # as a step that fails may leave it

    def run(self, first_unit, stop_unit):
        assert first_unit == self.next_unit
        assert self.resident.issuperset(range(first_unit, stop_unit))
        self.next_unit = stop_unit

    def finish(self):
        self.device.check()
        if self.device.hiccups:
            self.device.hiccups -= 1
            raise DeviceFullError("It was full for a moment.", self.device.usable_bytes)
        assert self.next_unit == (len(self.program.units) if self.step.output_rows else self.program.layers)
        hidden, rows = iter(self.step.hidden), []
        for run, state in zip(self.step.runs, self.states, strict=True):
            tokens, earlier_digests = zip(*islice(hidden, run.count), strict=True)
            own = [2 * token + run.generated for token in tokens]
            keep = {
                Store.KV: self.keep_kv,
                Store.WINDOW: self.keep_window,
                Store.STATE: partial(self.keep_state, state),
            }
            views = [keep[store](run, own) for store in Store if self.costs.block_bytes(store)]
            seen, *others = ([value >> 1 for value in view] for view in views)
            assert len(seen) == run.position + run.count and all(other == seen for other in others)
            own_digest = digest(seen)
            assert set(earlier_digests) <= {None, own_digest}
            if self.is_last:
                for stop in range(len(seen) - run.outputs + 1, len(seen) + 1):
                    decoded = [bytes(value & 1 for value in view[:stop]) for view in views]
                    trailing = min(stop - len(flags.rstrip(b"\1")) for flags in decoded)
                    rows.append((digest(seen[:stop]), max(map(sum, decoded)), trailing))
            else:
                rows += [(token, own_digest) for token in tokens]
        return np.array(rows) if self.is_last else rows

    def contents(self, block, store):
        assert self.blocks[block].store is store
        return self.blocks[block].slots

    def keep_kv(self, run, own):
        for position, value in enumerate(own, run.position):
            self.contents(run.kv_blocks[position // KV_BLOCK_TOKENS], Store.KV)[
                position % KV_BLOCK_TOKENS
            ] = value
        return [value for block in run.kv_blocks for value in self.contents(block, Store.KV)][
            : run.position + run.count
        ]

    def keep_window(self, run, own):
        """A slot holds all that its token saw. Only the latest is trusted for what lies before the window."""

        def slots(position):
            return self.contents(run.window_blocks[position // KV_BLOCK_TOKENS], Store.WINDOW)

        first = max(0, run.position - self.program.window + 1)
        behind = [slots(position)[position % KV_BLOCK_TOKENS] for position in range(first, run.position)]
        assert list(map(len, behind)) == list(range(first + 1, run.position + 1))
        view = [*(behind[-1][:first] if behind else ()), *(slot[-1] for slot in behind), *own]
        for position in range(run.position, len(view)):
            slots(position)[position % KV_BLOCK_TOKENS] = view[: position + 1]
        return view

    def keep_state(self, state, run, own):
        self.contents(run.next_state, Store.STATE)[0] = view = state + own
        return view

    def close(self):
        assert not (self.resident or self.blocks)


def digest(tokens):
    return hash(tuple(tokens))


def embed(tokens):
    return [(token, None) for token in tokens]
