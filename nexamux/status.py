"""The body of `GET /status`. It stands apart so that the client need not import the engine."""

from msgspec import Struct


class DeviceStatus(Struct):
    name: str
    backend: str
    budget_bytes: int
    used_bytes: int
    peak_bytes: int
    scratch_bytes: int
    paged_in_bytes: int
    evicted_bytes: int
    host_budget_bytes: int
    spilled_bytes: int  # KV that waits in host memory, outside `used_bytes`


class ModelStatus(Struct):
    name: str
    weight_bytes: int  # what is charged when all of it is resident
    resident_bytes: int
    kv_bytes: int  # on the device, in use or kept for a later turn
    spilled_bytes: int
    running: int
    queued: int
    context_length: int  # 0 if the budget is too small for the model
    layers: int
    resident_units: list[bool]  # the layers, then the ranges of the output matrix
    pinned: bool
    priority: int
    ttl: float | None


class Rejection(Struct):
    file: str
    reason: str


class Eviction(Struct):
    """The units taken from one model, for one reason, with no other eviction between."""

    serial: int  # counts up from 1
    time: float  # Unix seconds
    model: str
    units: int
    bytes: int
    reason: str


class Alias(Struct):
    name: str
    model: str


class Status(Struct):
    devices: list[DeviceStatus]
    models: list[ModelStatus]
    rejected: list[Rejection]
    evictions: list[Eviction]  # the latest, oldest first
    aliases: list[Alias] = []
    unread: int = 0  # files whose headers are still to be read, and so are not in `models`
    problems: list[str] = []  # settings that are not in force, and why
