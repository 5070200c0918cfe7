"""Failures that users are told about. Each message is a sentence that names the cause."""


class NexaMuxError(Exception):
    pass


class ModelError(NexaMuxError):
    """A model file is broken, unsupported, or changed while in use."""


class DeviceError(NexaMuxError):
    """A device is missing or has failed."""


class DeviceFullError(DeviceError):
    """Another program has the device's memory. Nothing is lost, and the step may be run again."""

    def __init__(self, message: str, usable_bytes: int) -> None:
        super().__init__(message)
        self.usable_bytes = usable_bytes


class NoNodeError(DeviceError):
    """A cluster has lost the nodes that a request needs; it may succeed once one joins."""


class BusyError(NexaMuxError):
    """The queue is full; the same request may succeed later."""


class RequestError(NexaMuxError):
    """The caller asked for something that can't be done; `field` is the part at fault."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class UnknownModelError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "model", "model_not_found")
