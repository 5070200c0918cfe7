"""Statuses that would take a GPU, hundreds of files or lucky timing to get from a daemon."""

from msgspec.structs import replace

from nexamux.sizes import MIB
from nexamux.status import (
    DeviceStatus,
    Eviction,
    ModelStatus,
    NodeStatus,
    PageIn,
    Placement,
    Prefill,
    Rejection,
    Status,
)

UNIT_BYTES = 10 * MIB
HOSTILE = "<img src=x onerror=alert(1)>[red]\x1b[2J\u202e模型"
_TIERS = {"#": "device", "o": "host", ".": "file"}


def model(name, strip="##..|#", kv=0, **fields):
    """`strip` is as `nexamux status` draws it, with a space between one device's share and the next's."""
    placements, first = [], 0
    for device, share in enumerate(strip.replace("|", "").split(" ")):
        resident = share.count("#") * UNIT_BYTES
        placements.append(Placement(device, first, first := first + len(share), resident, kv * MIB, 0))
    tiers = [_TIERS[sign] for sign in strip if sign in _TIERS]
    made = ModelStatus(
        name=name,
        weight_bytes=len(tiers) * UNIT_BYTES,
        resident_bytes=strip.count("#") * UNIT_BYTES,
        kv_bytes=kv * MIB * len(placements),
        spilled_bytes=0,
        running=0,
        queued=0,
        context_length=8192,
        layers=strip.replace(" ", "").index("|"),
        resident_units=[tier == "device" for tier in tiers],
        pinned=False,
        priority=0,
        ttl=None,
        placements=placements,
        unit_tiers=tiers,
    )
    return replace(made, **fields)


def status(models, devices=1, budget=1000, **fields):
    def device(index):
        own = [p for model in models for p in model.placements if p.device == index]
        kv = sum(p.kv_bytes for p in own)
        used = sum(p.resident_bytes for p in own) + kv + MIB
        return DeviceStatus(
            f"Chip {'XYZ'[index]}",
            "opencl",
            budget * MIB,
            used,
            used,
            MIB,
            used,
            0,
            900 * MIB,
            0,
            kv_bytes=kv,
        )

    return replace(Status([device(index) for index in range(devices)], models, [], []), **fields)


def eventful():
    """Two devices, with one of everything that can be shown."""
    reading = {"prefills": [Prefill(1024, 4096)], "prefill_speed": 310.4, "decode_speed": 42.06}
    options = {"pinned": True, "priority": -3, "ttl": 300, "spilled_bytes": 5 * MIB}
    models = [
        model("split", "#" * 20 + " " + "##oo.." * 2 + "|##", kv=40, running=1, queued=2, **reading),
        model("kept", "#" * 24 + "|##", kv=8, decode_speed=180.2, **options),
        model(HOSTILE, "#.o." * 7 + "|."),
        model("vast", "." * 126 + "|....", context_length=0, placements=[]),
    ]
    made = status(
        models,
        devices=2,
        evictions=[Eviction(1, 1e9 + 1, HOSTILE, 21, 210 * MIB, "weights of split")],
        page_ins=[
            PageIn(1, 1e9, "kept", 26, 260 * MIB, 0.02),
            PageIn(2, 1e9 + 2, "split", 26, 260 * MIB, 1.5),
        ],
        rejected=[Rejection(f"{HOSTILE}.gguf", "It is not a GGUF file.")],
        problems=["`port` takes effect after a restart."],
        unread=7,
    )
    made.devices[0].staged_bytes, made.devices[0].spilled_bytes = 70 * MIB, 5 * MIB
    made.devices[1].notice = "Another program took memory, so the budget has shrunk."
    return made


def clustered():
    """Three nodes, of which one is refused, and a model with two replicas."""
    copies = [Placement(device, 0, 3, 3 * UNIT_BYTES, 0, 0, replica=device) for device in (0, 1)]
    made = status([model("busy", "##|#", replicas=2, placements=copies)], devices=2)
    figures = {"hop_seconds": 4e-4, "link_bytes_per_second": 110 * MIB, "cache_budget_bytes": 900 * MIB}
    made.nodes = [
        NodeStatus("attic", "10.0.0.1", "up", cache_bytes=30 * MIB, **figures),
        NodeStatus(f'{HOSTILE}"\\\n', "10.0.0.2", "up", **figures),
        NodeStatus("old", "10.0.0.3", "refused", f"Node old has NexaMux {HOSTILE}."),
    ]
    for device, node in zip(made.devices, made.nodes, strict=False):
        device.node = node.name
    return made


def crowded():
    """200 models, of which 30 hold something."""
    strips = ("#" + "." * 29 + "|.", "." * 30 + "|.")
    return status([model(f"model-{i:03}", strips[i % 6 != 5 or i >= 180]) for i in range(200)])
