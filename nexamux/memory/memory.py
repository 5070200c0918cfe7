"""All the memory that the daemon manages: a pager for each device, and the RAM tier that they share."""

from collections.abc import Collection, Sequence

from nexamux.backends.device import Device
from nexamux.backends.probe import Speed
from nexamux.memory.history import History
from nexamux.memory.kv import KVStore
from nexamux.memory.ledger import Ledger
from nexamux.memory.pager import Pager
from nexamux.memory.placement import Range
from nexamux.memory.spread import Spread
from nexamux.memory.staging import Staging
from nexamux.memory.tenant import Tenant


class Memory:
    def __init__(
        self,
        devices: Sequence[Device],
        host_budget_bytes: int = 0,
        speeds: Sequence[Speed] = (),
        shares: Sequence[float] = (),
        standby: bool = False,
    ) -> None:
        """Layers are divided by `shares` if there are any, else by `speeds`. With `standby`, the last
        device runs nothing until the others are lost."""
        self.speeds = list(speeds)
        self.shares = list(shares)
        self.host = Ledger(host_budget_bytes)
        self.staging = Staging(self.host)
        self.kv = KVStore(self.host, self.staging)
        self.history = History()
        self.pagers = [Pager(device, self.kv, self.staging, self.history) for device in devices]
        self.usable = list(range(len(devices) - standby))  # in `pagers`; only nodes can all be lost
        self.awaited: dict[int, Pager] = {}  # lost nodes that may yet be replaced
        self.remote = any(pager.remote for pager in self.pagers)
        self.concurrent = self.remote or len(self.gpus) > 1  # several steps may be in flight
        self.alone = len(devices) == 1 and not self.remote  # so nothing ever moves
        self.models: dict[Spread, None] = {}  # that may hold memory, or are pinned

    @property
    def gpus(self) -> list[int]:
        return [at for at in self.usable if self.pagers[at].device.backend == "opencl"]

    def add(self, device: Device, speed: Speed) -> None:
        """A node that has joined. It takes a lost one's number and share if it can, its own for choice.

        Other threads read the lists, so none names the device before those that it indexes have it.
        """
        lost = [*self.awaited, *(at for at, pager in enumerate(self.pagers) if pager.lost and pager.remote)]
        at = max(lost, key=lambda at: self.pagers[at].device.name == device.name, default=len(self.pagers))
        self.speeds[at : at + 1] = [speed]
        if self.shares and not lost:
            self.shares.append(sum(self.shares) / len(self.shares))
        self.pagers[at : at + 1] = [Pager(device, self.kv, self.staging, self.history)]
        self.remote, self.concurrent, self.alone = True, True, False
        self.usable = sorted([*self.usable, at])
        self.awaited = {other: pager for other, pager in self.awaited.items() if other != at}

    def select(self, model: Spread, busy: Collection[Spread]) -> None:
        """Makes `model` the one that room is made for. The `busy` are spared where possible."""
        self.models[model] = None
        for part in model.parts:
            part.pager.select(part, busy)

    def preload(self, model: Spread, most_seconds: float) -> bool:
        """Pages in what would stay of the selected model, for a while. Returns whether that is done."""
        for part in model.parts:
            with part.pager:
                if not part.pager.preload(most_seconds):
                    return False
        return True

    def unload(self, model: Spread, reason: str) -> None:
        """Gives back all that a model with no sequence has on its devices. Its conversations are spilled."""
        for part in model.parts:
            part.pager.unload(part, reason)
        model.fetching = False

    def forget(self, model: Spread, reason: str) -> None:
        """Unloads a model, and drops its conversations too."""
        self.kv.forget(model)
        for part in model.parts:
            part.pager.forget(part, reason)
            part.close_runner()  # it may have been opened only to fetch
        model.fetching = False
        if not model.pinned:
            self.models.pop(model, None)

    def drop(self, copy: Spread, reason: str) -> None:
        """Forgets one unpinned copy of a model. The origin stays, to be placed again when it is needed."""
        self.forget(copy, reason)
        origin, copy.warming = copy.origin, False
        if copy is origin:
            origin.placed = self.alone or bool(self.shares)
        elif copy in origin.replicas:
            origin.replicas = tuple(replica for replica in origin.replicas if replica is not copy)
            origin.paged_in_before += copy.paged_in_bytes

    def move(self, model: Spread, ranges: tuple[Range, ...], parts: tuple[Tenant, ...] = ()) -> None:
        """For a model whose sequences hold no KV. Its conversations are lost, since each back end has
        its own layout of KV, and so is its pin."""
        model.pinned = False
        self.forget(model, "its layers moved to other devices")
        model.occupy(ranges, parts or model.parts_for(ranges))

    def successors(self, pager: Pager) -> list[int]:
        """The devices that would be left to run on, were this one lost."""
        left = [device for device, other in enumerate(self.pagers) if other is not pager and not other.lost]
        return [device for device in left if device in self.usable] or left

    def lose(self, pager: Pager, notice: str) -> None:
        """Takes a node, or a device that has successors, out of use, once no sequence holds KV on it."""
        if pager.remote:
            self.awaited = self.awaited | {self.pagers.index(pager): pager}
        self.usable = self.successors(pager)
        pager.lost, pager.notice = True, notice
        for model in [model for model in self.models if any(part.pager is pager for part in model.parts)]:
            model.pinned = False
            self.forget(model, "its device failed")
        pager.ledger.budget_bytes = 0
        pager.device.close()

    def close(self) -> None:
        for pager in self.pagers:
            if not pager.lost:
                pager.device.close()
