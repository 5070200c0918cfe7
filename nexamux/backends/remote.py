"""What a device adds if it works on its own, as another machine does, so that the engine need never wait.

Its calls, and its runners', return at once and are carried out later, in the order in which they were made.
So it numbers its own blocks, and a failure shows only in a future. A ModelError there fails one model,
whose units and blocks are then evicted and freed as if all had gone well. Any DeviceError loses the
device for good. Even then no call raises, every future is resolved, and `costs` still works.
"""

from concurrent.futures import Future
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


class Outcome(NamedTuple):
    values: NDArray[np.float32]  # as `Runner.finish` returns, but the engine's to keep
    paging_seconds: float = 0.0  # that it spent fetching and paging in since the last outcome


@runtime_checkable
class RemoteDevice(Protocol):
    def flush(self) -> Future[None] | None:
        """Sends the calls made so far. Returns when they will be done, or None if none was left to send."""


class RemoteRunner(Protocol):
    ready: Future[None]  # once the machine has the weights, or has failed to; until then a step holds it up

    def submit_route(self, layer: int) -> Future[NDArray[np.int32]]:
        """In place of `route`: sends the calls made so far. The step may be given up here."""

    def submit(self) -> Future[Outcome]:
        """In place of `finish`: sends the calls made so far. Further steps may follow before it is done."""
