"""How a node opens its devices, and where it keeps weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import msgspec

from nexamux.sizes import Share

T = TypeVar("T")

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
    usual_folder: str = ""  # of the node's models, which is searched with the daemon's if `models` is unset

    def over(self, daemons: Self) -> Self:
        """These where they are set, else the daemon's. Which devices to use is one choice."""
        unset, own = NodeSettings(), msgspec.structs.asdict(self)
        chosen = {name: value for name, value in own.items() if value != getattr(unset, name)}
        if chosen.keys() & {"backend", "devices"}:
            chosen |= {"backend": self.backend, "devices": self.devices}
        if self.usual_folder and not self.models:
            chosen["models"] = (self.usual_folder, *daemons.models)
        return msgspec.structs.replace(daemons, **chosen)


def to_text(value: msgspec.Struct) -> str:
    """For an argument or a variable. Unlike msgspec's JSON, it takes paths that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(value))


def from_text(text: str, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)


@dataclass(frozen=True)
class Terms:
    """What a daemon asks of every node."""

    settings: NodeSettings
    read_settings: Callable[[], NodeSettings]  # called on a node, and so must be importable there
    stuck_seconds: float  # 0 is no limit
    measure: bool = True
