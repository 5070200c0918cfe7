"""A range of a model's layers, as the memory of the device that runs it sees it."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from nexamux.backends.device import Costs, Runner
from nexamux.backends.program import Program
from nexamux.memory.fit import working_bytes
from nexamux.memory.popularity import Popularity
from nexamux.weights.file import ModelFile

if TYPE_CHECKING:
    from nexamux.memory.pager import Pager


class Tenant:
    def __init__(self, pager: "Pager", program: Program, costs: Costs, file: ModelFile) -> None:
        self.pager = pager
        self.program = program
        self.file = file
        self.costs = costs
        self.unit_bytes = costs.unit_bytes  # without the experts
        self.expert_units = [program.expert_units(layer) for layer in range(len(costs.expert_bytes))]
        self.expert_bytes = sum(
            len(units) * size for units, size in zip(self.expert_units, costs.expert_bytes, strict=True)
        )
        self.weight_bytes = sum(self.unit_bytes) + self.expert_bytes
        self.resident: set[int] = set()  # experts included
        self.resident_bytes = 0
        self.resident_expert_bytes = 0
        self.kv_bytes = 0  # on the device
        self.spilled_bytes = 0
        self.paged_in_bytes = 0
        # Its model's. A reference to that would be a cycle, and keep a deleted file open.
        self.name = ""
        self.pinned = False
        self.priority = 0
        self._streaming_bytes = working_bytes(costs)
        self._probes: dict[int, int] = {}

    @cached_property
    def experts(self) -> Popularity:
        """It outlives an unloading, so that a preload brings the popular ones back."""
        ops = (unit.experts for unit in self.program.units[: self.program.layers])
        return Popularity(self.expert_units, self.costs.expert_bytes, [op.used if op else 0 for op in ops])

    def is_expert(self, unit: int) -> bool:
        return unit >= len(self.unit_bytes)

    def size_of(self, unit: int) -> int:
        if self.is_expert(unit):
            return self.costs.expert_bytes[self.experts.layer_of[unit]]
        return self.unit_bytes[unit]

    def bytes_of(self, units: Collection[int]) -> int:
        return sum(map(self.size_of, units))

    def lacks_experts(self, unit: int) -> bool:
        """For any thread."""
        if unit >= len(self.expert_units):
            return False
        # Only the engine's thread makes `experts`, and it has if any is resident.
        held = self.experts.resident.counts[unit] if self.resident_expert_bytes else 0
        return held < len(self.expert_units[unit])

    def note(self, unit: int, resident: bool) -> None:
        """It has just been paged in, or evicted."""
        (self.resident.add if resident else self.resident.remove)(unit)
        change = self.size_of(unit) * (1 if resident else -1)
        self.resident_bytes += change
        if self.is_expert(unit):
            self.resident_expert_bytes += change
            self.experts.resident.mark(unit, resident)

    @property
    def kv_room_beside_pins(self) -> int:
        """What all the device's busy KV may take while this tenant runs."""
        room = self.pager.ledger.budget_bytes - self.pager.pinned_bytes
        return room - (self.costs.scratch_bytes if self.pinned else self._streaming_bytes)

    @property
    def kv_room_without_pins(self) -> int:
        return self.pager.ledger.budget_bytes - self._streaming_bytes

    def probe(self, unit: int) -> int:
        """A byte of the file far from the unit's neighbours, to tell whether it is cached."""
        if unit not in self._probes:
            largest = max(self.program.tensors_of(unit), key=lambda tensor: tensor.nbytes)
            self._probes[unit] = largest.offset + largest.nbytes // 2
        return self._probes[unit]

    @cached_property
    def runner(self) -> Runner:
        return self.pager.device.open(self.program, self.file)

    def close_runner(self) -> None:
        if runner := self.__dict__.pop("runner", None):
            runner.close()
