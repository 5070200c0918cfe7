"""How a node opens its devices, and where it keeps weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import msgspec

from nexamux.sizes import Share

VARIABLE = "_NEXAMUX_NODE"  # holds a node's own settings, in the environment of its Ray processes
FRONT_LABEL = "nexamux-front"  # of a Ray node that only connects a daemon to the cluster


class NodeSettings(msgspec.Struct, frozen=True, kw_only=True):
    models: tuple[str, ...] = ()
    budget: int | Share | None = None
    host_budget: int | Share | None = None
    cache_budget: int | Share | None = None
    backend: Literal["auto", "cpu", "opencl"] = "auto"
    devices: tuple[str, ...] = ()
    threads: int | None = None

    def over(self, daemons: Self) -> Self:
        """These where they are set, else the daemon's. Which devices to use is one choice."""
        unset, own = NodeSettings(), msgspec.structs.asdict(self)
        chosen = {name: value for name, value in own.items() if value != getattr(unset, name)}
        if chosen.keys() & {"backend", "devices"}:
            chosen |= {"backend": self.backend, "devices": self.devices}
        return msgspec.structs.replace(daemons, **chosen)


@dataclass(frozen=True)
class Terms:
    """What a daemon asks of every node."""

    settings: NodeSettings
    read_settings: Callable[[], NodeSettings]  # called on a node, and so must be importable there
    stuck_seconds: float  # 0 is no limit
    measure: bool = True
