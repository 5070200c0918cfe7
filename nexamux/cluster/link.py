"""The daemon's tie to one life of a node's actor. Once it is cut, it stays so."""

from collections.abc import Callable
from math import inf
from threading import Event
from time import monotonic
from typing import Any

from ray.exceptions import RayError

from nexamux.cluster.actor import Actor, Reference, result_of
from nexamux.errors import DeviceError
from nexamux.status import NodeStatus

_GLANCE_SECONDS = 0.25


class Link:
    def __init__(self, actor: Actor, status: NodeStatus, on_cut: Callable[["Link"], None]) -> None:
        self.actor = actor
        self.status = status
        self.is_cut = Event()
        self.reason = ""
        self.actor_died = False
        self.refused = False
        self._on_cut = on_cut

    def cut(self, cause: str, actor_died: bool = False) -> None:
        """`cause` ends a sentence that begins with the node's name."""
        if not self.reason:
            self.reason, self.actor_died = f"Node {self.status.name} {cause}", actor_died
            self.is_cut.set()
            self._on_cut(self)

    def refuse(self, cause: str) -> DeviceError:
        self.refused = True
        self.cut(cause)
        return DeviceError(self.reason)

    def wait(
        self, reference: Reference, seconds: float = inf, get: Callable[[Reference, float], Any] = result_of
    ) -> Any:
        """Raises DeviceError as soon as the link is cut, which a death or the end of `seconds` does."""
        deadline = monotonic() + seconds
        while not self.is_cut.is_set():
            try:
                return get(reference, _GLANCE_SECONDS)
            except TimeoutError:
                if monotonic() > deadline:
                    self.cut(f"has not answered for {seconds:g} s.")
            except RayError as error:
                cause = getattr(error, "cause", None)
                if cause is None or isinstance(cause, AttributeError):  # a new life has no host yet
                    self.cut("stopped, or can't be reached.", actor_died=True)
                else:
                    self.cut(f"failed: {cause!r}.")
        raise DeviceError(self.reason)
