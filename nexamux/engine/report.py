"""The engine's state as `GET /status` gives it. Any thread may ask, so it copies before it reads."""

import time
from collections import defaultdict
from collections.abc import Sequence
from math import inf

from nexamux.engine.generation import Generation
from nexamux.engine.model import Model
from nexamux.memory.memory import Memory
from nexamux.memory.pager import Pager
from nexamux.memory.spread import Spread
from nexamux.memory.staging import Staging
from nexamux.memory.tenant import Tenant
from nexamux.status import DeviceStatus, ModelStatus, Placement, Prefill, Tier

_STANDING_BY = "It takes over only if the GPU fails."


def device_statuses(memory: Memory, failed: Sequence[tuple[str, str]]) -> list[DeviceStatus]:
    """Those that never started come last."""
    host_budget = memory.host.budget_bytes
    return [
        *(_device_status(memory, pager, at in memory.usable) for at, pager in enumerate(memory.pagers)),
        *(DeviceStatus(name, "opencl", 0, 0, 0, 0, 0, 0, host_budget, 0, notice=why) for name, why in failed),
    ]


def _device_status(memory: Memory, pager: Pager, usable: bool) -> DeviceStatus:
    tenants = pager.tenants
    return DeviceStatus(
        name=pager.device.name,
        backend=pager.device.backend,
        budget_bytes=pager.ledger.budget_bytes,
        used_bytes=pager.ledger.used_bytes,
        peak_bytes=pager.ledger.peak_bytes,
        scratch_bytes=pager.scratch_bytes,
        paged_in_bytes=pager.paged_in_bytes,
        evicted_bytes=pager.evicted_bytes,
        host_budget_bytes=getattr(pager.device, "host_budget_bytes", memory.host.budget_bytes),
        spilled_bytes=sum(tenant.spilled_bytes for tenant in tenants),
        staged_bytes=sum(map(memory.staging.bytes_of, tenants)),
        kv_bytes=sum(tenant.kv_bytes for tenant in tenants),
        notice=pager.notice or (pager.device.notice if usable else _STANDING_BY),
        node=getattr(pager.device, "node", None),
    )


def model_statuses(models: Sequence[Model], generations: Sequence[Generation]) -> list[ModelStatus]:
    by_model: defaultdict[Model, list[Generation]] = defaultdict(list)
    for generation in generations:
        if not generation.over:
            by_model[generation.served].append(generation)
    return [_model_status(model, by_model[model]) for model in models]


def _model_status(model: Model, generations: Sequence[Generation]) -> ModelStatus:
    running = [generation for generation in generations if generation.kv_blocks]
    copies = _shown_copies(model)
    parts, all_parts = copies[0].parts, [part for copy in model.copies for part in copy.parts]
    tiers = [tier for part in parts for tier in _tiers(model.memory.staging, part)]
    return ModelStatus(
        name=model.name,
        weight_bytes=sum(part.weight_bytes for part in parts),
        resident_bytes=copies[0].resident_bytes,
        kv_bytes=sum(part.kv_bytes for part in all_parts),
        spilled_bytes=sum(part.spilled_bytes for part in all_parts),
        running=len(running),
        queued=len(generations) - len(running),
        context_length=model.context_length,
        layers=model.program.layers,
        resident_units=[tier == "device" for tier in tiers],
        pinned=model.pinned,
        priority=model.priority,
        ttl=None if model.options.ttl == inf else model.options.ttl,
        placements=[each for number, copy in enumerate(copies) for each in _placements(copy, number)],
        unit_tiers=tiers,
        prefills=[Prefill(g.computed, g.prompt_tokens) for g in running if g.prompt_left],
        prefill_speed=model.prefill.speed,
        decode_speed=model.decode.speed,
        prefilled_tokens=model.prefill.tokens,
        generated_tokens=model.decode.tokens,
        paged_in_bytes=sum(copy.paged_in_bytes for copy in model.copies),
        embeds=bool(model.pooling),
        expires_in=None if (expiry := model.expiry) is None else max(0.0, expiry - time.monotonic()),
        replicas=len(copies),
    )


def _shown_copies(model: Model) -> list[Spread]:
    """Those that hold weights or are getting them, the most resident first. At least one."""
    if not model.replicas:
        return [model]
    copies = sorted(model.copies, key=lambda copy: (copy.stranded, -copy.resident_bytes, not copy.placed))
    return [copy for copy in copies if (copy.has_weights or copy.fetching) and not copy.stranded] or copies[
        :1
    ]


def _placements(copy: Spread, replica: int) -> list[Placement]:
    pagers, parts = copy.memory.pagers.copy(), copy.parts
    if not copy.placed or any(part.pager.lost or part.pager not in pagers for part in parts):
        return []
    placements, first = [], 0
    for part in parts:
        device, stop = pagers.index(part.pager), first + len(part.unit_bytes)
        resident_bytes = part.resident_bytes
        placements.append(
            Placement(device, first, stop, resident_bytes, part.kv_bytes, part.paged_in_bytes, replica)
        )
        first = stop
    return placements


def _tiers(staging: Staging, part: Tenant) -> list[Tier]:
    def tier(unit: int) -> Tier:
        if unit in part.resident:
            return "partly" if part.lacks_experts(unit) else "device"
        return "host" if staging.holds(part, unit) else "file"

    return list(map(tier, range(len(part.unit_bytes))))
