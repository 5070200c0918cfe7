"""Draws a `Status`. Letters and signs carry the meaning, in ASCII; colour only repeats it."""

import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle
from string import ascii_uppercase
from textwrap import wrap
from typing import NamedTuple

from rich.text import Text

from nexamux.cli.terminal import printable
from nexamux.sizes import format_bytes
from nexamux.status import DeviceStatus, Eviction, ModelStatus, Status

_COLOURS = ("cyan", "green", "magenta", "blue", "red")
_WIDEST = 100
_EVICTIONS_SHOWN = 8


class Segment(NamedTuple):
    sign: str
    style: str
    label: str
    bytes: int


def status_lines(status: Status, width: int) -> Iterator[Text]:
    width = min(max(width, 40), _WIDEST)
    for device in status.devices:
        yield from _device_lines(device, status.models, width)
    yield Text()
    if status.models:
        yield Text.assemble(("Models", "bold"), "  (layers | output matrix: # resident, . not)")
    elif not status.unread:
        yield Text("No models yet. Try: nexamux pull HuggingFaceTB/SmolLM2-135M-Instruct")
    for model, segment in zip(status.models, model_segments(status.models), strict=True):
        yield from _model_lines(model, segment, width)
    if status.unread:
        yield Text(f"Still reading {status.unread} more.")
    for title, items in (
        ("Aliases", [f"{alias.name} is {alias.model}" for alias in status.aliases]),
        ("Settings not in force", status.problems),
    ):
        if items:
            yield from (Text(), Text(title, "bold"))
        for item in items:
            yield from _wrapped(printable(item), width, "  ", hanging=2)
    if status.rejected:
        yield from (Text(), Text("Rejected", "bold"))
    for rejection in status.rejected:
        yield Text(f"  {printable(rejection.file)}")
        yield from _wrapped(printable(rejection.reason), width, "    ")
    if status.evictions:
        yield from (Text(), Text("Recent evictions", "bold"))
    for eviction in status.evictions[-_EVICTIONS_SHOWN:]:
        when = time.strftime("%H:%M:%S", time.localtime(eviction.time))
        yield from _wrapped(f"{when}  {describe_eviction(eviction)}", width, "  ", hanging=10)


def model_segments(models: Sequence[ModelStatus]) -> list[Segment]:
    """With more models than letters, only those in the bar get one."""
    letters, colours = iter(ascii_uppercase), cycle(_COLOURS)
    return [
        Segment(next(letters, "*"), next(colours), printable(model.name), model.resident_bytes)
        if model.resident_bytes or len(models) <= len(ascii_uppercase)
        else Segment(" ", "", printable(model.name), 0)
        for model in models
    ]


def other_segments(device: DeviceStatus, models: Sequence[ModelStatus]) -> list[Segment]:
    return [
        Segment("=", "yellow", "KV", sum(model.kv_bytes for model in models)),
        Segment("+", "", "scratch", device.scratch_bytes),
        Segment(".", "dim", "free", device.budget_bytes - device.used_bytes),
    ]


def budget_bar(device: DeviceStatus, models: Sequence[ModelStatus], width: int) -> Text:
    segments = [s for s in model_segments(models) + other_segments(device, models) if s.bytes > 0]
    # Each segment gets a cell, however small it is, and the rest are shared out by size.
    least = 1 if len(segments) <= width - 2 else 0
    shared = width - 2 - least * len(segments)
    ends = list(accumulate((segment.bytes for segment in segments), initial=0))
    edges = [round(shared * end / max(ends[-1], 1)) for end in ends]
    cells = [(s.sign * (least + edges[i + 1] - edges[i]), s.style) for i, s in enumerate(segments)]
    return Text.assemble("[", *cells, "]")


def layer_map(model: ModelStatus, width: int) -> str:
    layers, output = model.resident_units[: model.layers], model.resident_units[model.layers :]
    output_cells = _squeezed(output, width // 6)
    return f"{_squeezed(layers, width - len(output_cells) - 1)}|{output_cells}"


def describe_totals(device: DeviceStatus) -> str:
    return (
        f"{format_bytes(device.used_bytes)} of {format_bytes(device.budget_bytes)} used, "
        f"peak {format_bytes(device.peak_bytes)}; paged in {format_bytes(device.paged_in_bytes)}, "
        f"evicted {format_bytes(device.evicted_bytes)}"
    )


def describe_eviction(eviction: Eviction) -> str:
    return printable(f"{eviction.model} gave up {format_bytes(eviction.bytes)} ({eviction.reason})")


def _device_lines(device: DeviceStatus, models: Sequence[ModelStatus], width: int) -> Iterator[Text]:
    yield Text(printable(f"{device.backend}: {device.name}"), "bold")
    yield budget_bar(device, models, width)
    weights = Segment("A-Z", "", "weights", sum(model.resident_bytes for model in models))
    legend = [weights, *other_segments(device, models)]
    yield Text("   ").join(
        Text.assemble((s.sign, s.style), f" {s.label} {format_bytes(s.bytes)}") for s in legend
    )
    yield from _wrapped(describe_totals(device), width, "")
    spilled, most = format_bytes(device.spilled_bytes), format_bytes(device.host_budget_bytes)
    yield from _wrapped(f"Spilled KV: {spilled} of the host budget of {most}", width, "")


def _model_lines(model: ModelStatus, segment: Segment, width: int) -> Iterator[Text]:
    name = Text.assemble((segment.sign, segment.style), " ", segment.label)
    sizes = f"{format_bytes(model.resident_bytes)} of {format_bytes(model.weight_bytes)}"
    yield from _spread(name, f"{sizes}, KV {format_bytes(model.kv_bytes)}", width)
    facts = {
        f"{model.running} running": model.running,
        f"{model.queued} queued": model.queued,
        "pinned": model.pinned,
        f"priority {model.priority}": model.priority,
        f"TTL {model.ttl or 0:.10g} s": model.ttl is not None,
        f"{format_bytes(model.spilled_bytes)} spilled": model.spilled_bytes,
    }
    notes = [note for note, applies in facts.items() if applies]
    notes.append(f"context {model.context_length}" if model.context_length else "needs a larger budget")
    yield from _spread(Text(f"  {layer_map(model, width - 2)}", segment.style), ", ".join(notes), width)


def _spread(left: Text, right: str, width: int) -> list[Text]:
    """One line, or more if they don't fit. Nothing is cut, since people copy names from here."""
    gap = width - left.cell_len - len(right)
    if gap >= 2:
        return [Text.assemble(left, " " * gap, right)]
    return [left, *(Text(line.rjust(width)) for line in wrap(right, width))]


def _squeezed(resident: Sequence[bool], width: int) -> str:
    """A cell a unit if there is room; otherwise `:` stands for a group that is partly resident."""
    cells = min(len(resident), width)
    groups = (resident[i * len(resident) // cells : (i + 1) * len(resident) // cells] for i in range(cells))
    return "".join("#" if all(group) else ":" if any(group) else "." for group in groups)


def _wrapped(text: str, width: int, indent: str, hanging: int = 0) -> Iterator[Text]:
    later = indent + " " * hanging
    return map(
        Text, wrap(text, width, initial_indent=indent, subsequent_indent=later, break_on_hyphens=False)
    )
