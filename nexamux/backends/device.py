"""What the engine asks of a back end.

A back end keeps no accounts and makes no choices: it states its costs, and the pager charges
them before it calls anything that allocates. After construction, one thread makes every call
but `costs`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.program import Program, Store
from nexamux.weights.file import ModelFile


@dataclass(frozen=True, slots=True)
class Costs:
    """What a model is charged on a device, and the largest step that its scratch holds."""

    unit_bytes: tuple[int, ...]  # of `Program.units`
    kv_block_bytes: int
    scratch_bytes: int  # everything else the device allocates while this model runs
    step_tokens: int
    step_outputs: int  # bounds a step's rows of logits, its runs and its generated tokens
    window_block_bytes: int = 0
    state_bytes: int = 0
    expert_bytes: tuple[int, ...] = ()  # of one expert, for each layer; empty if no layer has any

    def block_bytes(self, store: Store) -> int:
        """0 if the program's is. Else that, plus either the same for any range or less than a page."""
        return (self.kv_block_bytes, self.window_block_bytes, self.state_bytes)[store]


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive tokens of one sequence. Its blocks of a store that the program doesn't use are ignored."""

    position: int  # of the first
    count: int
    kv_blocks: Sequence[int]  # the sequence's blocks in order, enough for position + count tokens
    generated: bool  # these take the decode kernels, and prompt tokens the prefill kernels
    outputs: int  # logits are wanted for this many of the last tokens
    candidates: int = 0  # if not 0, all but this many of a row's largest logits may come back as -inf
    # Numbered as `kv_blocks` are. Those wholly before position - program.window + 1 may be any integer.
    window_blocks: Sequence[int] = ()
    state: int = 0  # the block to start from; at position 0 it is ignored, and the state is zeros
    next_state: int = 0  # is written whole. Unless it is `state`, that is only read, and runs may share it
    # Gives a row's token, from the row and that token's position. If so, the others may come back as -inf.
    chooser: Callable[[NDArray[np.float32], int], int] | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """A token's result never depends on the other runs, or on how its sequence was cut into runs."""

    runs: Sequence[Run]  # generated ones first, and at most one for each sequence
    hidden: NDArray[np.float32]  # (tokens, width), in the order of the runs

    @property
    def positions(self) -> NDArray[np.int32]:
        return np.array([p for r in self.runs for p in range(r.position, r.position + r.count)], np.int32)

    @property
    def output_rows(self) -> list[int]:
        rows: list[int] = []
        end = 0
        for run in self.runs:
            end += run.count
            rows += range(end - run.outputs, end)
        return rows


class Runner(Protocol):
    """One model, or a range of its layers, on one device. It holds no charged memory until told to.

    A call that allocates may raise DeviceFullError. Any other DeviceError means that the device has
    failed, after which `evict`, `free_kv_block` and `close` still work.
    """

    def page_in(self, unit: int) -> None:
        """One of `Program.units`, or of its `expert_units`."""

    def evict(self, unit: int) -> None:
        """May come straight after `run`: work already asked for still sees the unit."""

    def new_kv_block(self, store: Store = Store.KV) -> int:
        """A handle, unique among all stores. Never asked of a store whose blocks have no bytes."""

    def free_kv_block(self, block: int) -> None: ...

    def spill_kv_block(self, block: int) -> object:
        """Frees the block, and returns its contents in host memory, no larger than its charge."""

    def restore_kv_block(self, spilled: object) -> int:
        """A new block with what any runner of this program spilled, which is then used no more."""

    def begin(self, step: Step) -> None: ...

    def run(self, first_unit: int, stop_unit: int) -> None:
        """Run resident units, in order, with all their experts resident too. A step with no outputs stops
        after the layers."""

    def route(self, layer: int) -> NDArray[np.int32]:
        """In place of `run`, for a layer that lacks some experts: runs it up to its Experts op, and waits.

        Returns how many rows chose each expert. The layer's own unit stays resident until `mix`.
        """

    def run_experts(self, layer: int, experts: Sequence[int]) -> None:
        """Resident ones, numbered from 0. Each that was chosen is run once, in any order and grouping."""

    def mix(self, layer: int) -> None:
        """Sums the experts' results, and runs the rest of the layer."""

    def finish(self) -> NDArray[np.float32]:
        """Wait for the step. Its logits, (outputs, vocabulary), are valid until the device's next call.

        A range that ends before the output matrix returns the hidden state, a row for every token.
        """

    def close(self) -> None:
        """Called once nothing is resident and no KV block is left."""


class Device(Protocol):
    name: str
    backend: str
    budget_bytes: int
    notice: str | None  # what users should know of it

    def costs(self, program: Program, budget_bytes: int) -> Costs:
        """Pure, and for any budget, so that the smallest one that fits can be searched for."""

    def adopt_thread(self) -> None:
        """Called first by a thread that will do nothing but run this device's steps."""

    def resize_scratch(self, scratch_bytes: int) -> None:
        """Called between steps, with at least the `scratch_bytes` of the model that runs next."""

    def trim(self) -> None:
        """Between steps: gives the driver back what holds nothing."""

    def regrow(self) -> int:
        """Between steps, after a DeviceFullError: tries for more, and returns the usable bytes."""

    def open(self, program: Program, file: ModelFile) -> Runner: ...

    def close(self) -> None: ...
