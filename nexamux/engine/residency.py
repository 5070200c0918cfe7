"""What users decide about a model's memory: pins, priorities, idle time, loading and unloading.

Everything here runs on the engine's thread, between steps.
"""

from collections.abc import Collection, Mapping

from nexamux.engine.model import Model, served
from nexamux.engine.options import ModelOptions
from nexamux.engine.pins import Pins
from nexamux.errors import RequestError
from nexamux.memory.memory import Memory
from nexamux.memory.spread import Spread

# A GPU has other users, so its memory is given back once the daemon has been idle for this long.
GIVE_BACK_SECONDS = 600


class Residency:
    def __init__(self, memory: Memory, busy: Collection[Spread]) -> None:
        """`busy` is a live view of the models that have sequences."""
        self._memory = memory
        self._busy = busy
        self._loaded: set[Model] = set()  # that have run since they were last unloaded
        self._unloading: set[Model] = set()
        self._last_used = 0.0
        self._pins = Pins(memory)

    def configure(self, changes: Mapping[Model, ModelOptions]) -> None:
        self._pins.change(changes, self._busy)
        for model, options in changes.items():
            model.options, model.priority = options, options.priority

    def pins_not_resident(self) -> list[Model]:
        self._pins.restore(self._busy)
        return [model for model in self._pins.models if model.resident_bytes < model.weight_bytes]

    def touch(self, model: Model, now: float) -> None:
        model.last_used = self._last_used = now
        self._loaded.add(model)

    def keep_for(self, model: Model, seconds: float) -> None:
        if model in self._loaded:
            model.keep_seconds = seconds

    def cancel_unload(self, model: Model) -> None:
        self._unloading.discard(model)

    def unload(self, model: Model) -> None:
        if model.pinned:
            raise RequestError(f"{model.name} is pinned; unpin it first.", "model")
        if model in self._loaded:
            self._unloading.add(model)

    def sweep(self, now: float) -> float | None:
        """Gives back what is due. Returns the seconds until more may be."""
        self._pins.drop_retired()
        for each in list(self._memory.models):
            if each not in self._busy and served(each).retired:
                self.forget(each, "its file is gone or changed")
        waits = []
        for model in [model for model in self._loaded if not (self._is_busy(model) or model.pinned)]:
            if model in self._unloading:
                expiry, reason = now, "unloaded"
            elif (expiry_or_none := model.expiry) is not None:
                expiry, reason = expiry_or_none, f"idle for {model.ttl:g} s"
            elif not self._busy and not model.has_ttl and _uses_a_gpu(model):
                expiry, reason = self._last_used + GIVE_BACK_SECONDS, "the GPU is idle"
            else:
                continue
            if now < expiry:
                waits.append(expiry - now)
            else:
                self._drop_timers(model)
                for copy in model.copies:
                    if copy.warming:
                        self._memory.drop(copy, reason)
                    else:
                        self._memory.unload(copy, reason)
        return min(waits, default=None)

    def forget(self, copy: Spread, reason: str) -> None:
        model = served(copy)
        if not any(other.has_weights for other in model.copies if other is not copy):
            self._drop_timers(model)
        if copy is model:
            self._memory.forget(copy, reason)
        else:
            self._memory.drop(copy, reason)

    def _is_busy(self, model: Model) -> bool:
        return model in self._busy or any(replica in self._busy for replica in model.replicas)

    def _drop_timers(self, model: Model) -> None:
        model.last_used = model.keep_seconds = None
        self._loaded.discard(model)
        self._unloading.discard(model)


def _uses_a_gpu(model: Model) -> bool:
    return any(part.pager.device.backend != "cpu" for copy in model.copies for part in copy.parts)
