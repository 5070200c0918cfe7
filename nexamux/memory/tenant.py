"""A range of a model's layers, as the memory of the device that runs it sees it."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from nexamux.backends.device import Costs, Runner
from nexamux.backends.program import Program
from nexamux.memory.fit import working_bytes
from nexamux.weights.file import ModelFile

if TYPE_CHECKING:
    from nexamux.memory.pager import Pager


class Tenant:
    def __init__(self, pager: "Pager", program: Program, costs: Costs, file: ModelFile) -> None:
        self.pager = pager
        self.program = program
        self.file = file
        self.costs = costs
        self.unit_bytes = self.costs.unit_bytes
        self.weight_bytes = sum(self.unit_bytes)
        self.resident: set[int] = set()
        self.kv_bytes = 0  # on the device
        self.spilled_bytes = 0
        self.paged_in_bytes = 0
        # Its model's. A reference to that would be a cycle, and keep a deleted file open.
        self.name = ""
        self.pinned = False
        self.priority = 0
        self._streaming_bytes = working_bytes(costs)

    def bytes_of(self, units: Collection[int]) -> int:
        return sum(self.unit_bytes[unit] for unit in units)

    @property
    def kv_room_beside_pins(self) -> int:
        """What all the device's busy KV may take while this tenant runs."""
        room = self.pager.ledger.budget_bytes - self.pager.pinned_bytes
        return room - (self.costs.scratch_bytes if self.pinned else self._streaming_bytes)

    @property
    def kv_room_without_pins(self) -> int:
        return self.pager.ledger.budget_bytes - self._streaming_bytes

    def kv_room(self, sequence_blocks: int) -> int:
        """Pins give way to a sequence that began before them, and has no other way to finish."""
        if sequence_blocks * self.costs.kv_block_bytes <= (room := self.kv_room_beside_pins):
            return room
        return self.pager.ledger.budget_bytes - self._streaming_bytes

    @cached_property
    def probes(self) -> list[int]:
        """For each unit, a byte of the file far from its neighbours, to tell whether it is cached."""
        largest = (max(unit.tensors(), key=lambda tensor: tensor.nbytes) for unit in self.program.units)
        return [tensor.offset + tensor.nbytes // 2 for tensor in largest]

    @cached_property
    def runner(self) -> Runner:
        return self.pager.device.open(self.program, self.file)

    def close_runner(self) -> None:
        if runner := self.__dict__.pop("runner", None):
            runner.close()
