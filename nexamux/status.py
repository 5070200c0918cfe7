"""The body of `GET /status`. It stands apart so that the client need not import the engine."""

from typing import Literal

from msgspec import Struct

Tier = Literal["device", "partly", "host", "file"]  # "partly" is on the device, but for some experts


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
    staged_bytes: int = 0  # weights that wait in pinned host memory, outside `used_bytes`
    kv_bytes: int = 0
    notice: str | None = None  # why its budget has shrunk, or why it is out of use
    node: str | None = None  # in `Status.nodes`, if it is a cluster's


class NodeStatus(Struct):
    """A machine of a cluster."""

    name: str
    address: str
    state: Literal["starting", "up", "lost", "refused"] = "starting"
    notice: str | None = None  # why it is not up
    version: str = ""  # of its NexaMux
    hop_seconds: float = 0  # an empty round trip, when it joined
    link_bytes_per_second: float = 0
    fetched_bytes: int = 0  # weights sent to it since it joined
    cache_bytes: int = 0  # of those, and earlier ones, on its disk
    cache_budget_bytes: int = 0


class Placement(Struct):
    """A range of a model's units, and what it holds of the device that runs it."""

    device: int  # in `Status.devices`
    first_unit: int
    stop_unit: int
    resident_bytes: int
    kv_bytes: int
    paged_in_bytes: int
    replica: int = 0  # which copy of the model, where a cluster runs several


class Prefill(Struct):
    """A prompt that is being read."""

    done_tokens: int
    prompt_tokens: int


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
    placements: list[Placement] = []
    unit_tiers: list[Tier] = []  # as `resident_units`
    prefills: list[Prefill] = []
    prefill_speed: float = 0  # tokens a second over its latest steps; 0 until it has had one
    decode_speed: float = 0
    prefilled_tokens: int = 0  # since start
    generated_tokens: int = 0
    paged_in_bytes: int = 0  # since start, wherever it was placed
    expires_in: float | None = None  # seconds until its TTL runs out
    embeds: bool = False  # and so can't chat
    replicas: int = 1  # with more, what is said of weights and units is of the first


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


class PageIn(Struct):
    """The units brought in for one model, with none of another's between."""

    serial: int  # counts up from 1
    time: float
    model: str
    units: int
    bytes: int
    seconds: float


class Alias(Struct):
    name: str
    model: str


class Status(Struct):
    devices: list[DeviceStatus]
    models: list[ModelStatus]
    rejected: list[Rejection]
    evictions: list[Eviction]  # the latest, oldest first
    page_ins: list[PageIn] = []
    aliases: list[Alias] = []
    unread: int = 0  # files whose headers are still to be read, and so are not in `models`
    problems: list[str] = []  # settings that are not in force, and why
    nodes: list[NodeStatus] = []
