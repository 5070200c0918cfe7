"""The engine's state as `GET /status` gives it. Any thread may ask, so it copies before it reads."""

from collections import Counter
from collections.abc import Sequence

from nexamux.engine.generation import Generation
from nexamux.engine.model import Model
from nexamux.memory.pager import Pager
from nexamux.status import DeviceStatus, ModelStatus


def device_status(pager: Pager) -> DeviceStatus:
    return DeviceStatus(
        name=pager.device.name,
        backend=pager.device.backend,
        budget_bytes=pager.ledger.budget_bytes,
        used_bytes=pager.ledger.used_bytes,
        peak_bytes=pager.ledger.peak_bytes,
        scratch_bytes=pager.scratch_bytes,
        paged_in_bytes=pager.paged_in_bytes,
        evicted_bytes=pager.evicted_bytes,
        host_budget_bytes=pager.host.budget_bytes,
        spilled_bytes=pager.host.used_bytes,
    )


def model_statuses(models: Sequence[Model], generations: Sequence[Generation]) -> list[ModelStatus]:
    counts = Counter((g.model, bool(g.kv_blocks)) for g in generations if not g.over)
    return [_model_status(model, counts[model, True], counts[model, False]) for model in models]


def _model_status(model: Model, running: int, queued: int) -> ModelStatus:
    resident = model.resident.copy()
    return ModelStatus(
        name=model.name,
        weight_bytes=model.weight_bytes,
        resident_bytes=model.bytes_of(resident),
        kv_bytes=model.kv_bytes,
        spilled_bytes=model.spilled_bytes,
        running=running,
        queued=queued,
        context_length=model.context_length,
        layers=model.program.layers,
        resident_units=[unit in resident for unit in range(len(model.unit_bytes))],
        pinned=model.pinned,
        priority=model.priority,
        ttl=model.options.ttl,
    )
