"""A node's Ray actor, and the calls to it."""

import pickle
from typing import Any

import ray
from ray._private.worker import global_worker
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nexamux.cluster.wire import MOST_DEVICES

Reference = Any

# A thread for each device keeps its messages in order, and fetching and the pulse out of their way.
_THREADS = {"pulse": 1, "weights": 8} | {f"device{index}": 1 for index in range(MOST_DEVICES)}


def _shell() -> type:
    """A local class travels by value, so a node can say its version whatever NexaMux it has, or lacks."""

    class NexaMux:
        host: Any = None

        def version(self) -> str:
            try:
                from nexamux import __version__
            except ImportError:
                return ""
            return __version__

        def start(self, making: bytes) -> tuple[object, str | None]:
            from nexamux.errors import NexaMuxError

            if self.host:
                return None, None
            try:
                self.host = pickle.loads(making)()
            except NexaMuxError as error:
                return None, str(error)
            return self.host.facts, None

        def step(self, message: bytes) -> Any:
            return self.host.step(message)

        def weights(self, *arguments: object) -> Any:
            return self.host.weights(*arguments)

        def pulse(self) -> Any:
            return self.host and self.host.pulse()

        def swallow(self, data: bytes) -> bytes:
            return b""

    return NexaMux


class Actor:
    def __init__(self, node_id: str) -> None:
        """Ray starts it afresh whenever it dies, for as long as its node lives."""
        options: dict[str, Any] = {
            "num_cpus": 0,
            "max_restarts": -1,
            "enable_task_events": False,
            "concurrency_groups": _THREADS,
            "allow_out_of_order_execution": False,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
        }
        self._handle: Any = ray.remote(**options)(_shell()).remote()

    def call(self, thread: str, method: str, *arguments: object, retries: int = 0) -> Reference:
        """Goes beneath `remote()`, whose checks would be paid for every token."""
        return self._handle._actor_method_call(
            method,
            args=arguments,
            kwargs={},
            num_returns=1,
            max_task_retries=retries,
            concurrency_group_name=thread,
            generator_backpressure_num_objects=-1,
            num_objects_per_yield=1,
            enable_task_events=False,
        )

    def restart(self) -> None:
        ray.kill(self._handle, no_restart=False)

    def end(self) -> None:
        ray.kill(self._handle)


def result_of(reference: Reference, seconds: float) -> Any:
    """Raises TimeoutError, or a RayError if the actor has died."""
    return ray.get(reference, timeout=seconds)


def unpickled(reference: Reference, seconds: float) -> Any:
    """The same for a method that returns a pickle, without `ray.get`'s own unpacking."""
    worker: Any = global_worker
    [(data, kind, _)] = worker.core_worker.get_objects([reference], int(seconds * 1000))
    return pickle.loads(data if kind == b"RAW" else result_of(reference, seconds))
