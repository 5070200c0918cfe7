"""Lays a `Status` out in lines, for `status` and `top`. Nothing is cut: people copy names from here."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from nexamux.cli import gauges
from nexamux.cli.terminal import printable
from nexamux.sizes import format_bytes, round_up
from nexamux.status import Eviction, ModelStatus, NodeStatus, PageIn, Status

_NARROWEST, _WIDEST = 50, 110
_EVENTS_SHOWN = 8
# With more models than this, those that hold nothing are only named.
_MODELS_IN_FULL = 12
_COLUMNS = {"RESIDENT": 18, "KV": 11, "TOK/S": 7, "RUN": 4, "QUEUE": 6}


class StatusPage:
    def __init__(self, status: Status, console: Console, marks: gauges.Marks, every_model: bool) -> None:
        marks.update(status.models)
        self._status = status
        self._console = console
        self._marks = marks
        self._every_model = every_model or len(status.models) <= _MODELS_IN_FULL
        self._signs = gauges.signs_for(console)
        self._width = min(max(console.width, _NARROWEST), _WIDEST)

    def whole(self) -> Text:
        sections = [self.devices(), self.models(), *self.remarks(), self.events(_EVENTS_SHOWN)]
        return Text("\n").join(stacked(sections))

    def devices(self) -> list[Text]:
        return stacked([self._nodes(), *map(self._device, range(len(self._status.devices)))])

    def models(self) -> list[Text]:
        models, unread = self._status.models, self._status.unread
        if not models and not unread:
            return self._wrapped("No models yet. Try: nexamux pull HuggingFaceTB/SmolLM2-135M-Instruct")
        shown = [model for model in models if self._every_model or gauges.in_use(model)]
        resting = [model for model in models if not (self._every_model or gauges.in_use(model))]
        reading = [Text(f"Still reading {unread} more.")] if unread else []
        return stacked([self._table(shown), self._resting(resting), reading])

    def remarks(self) -> Iterator[list[Text]]:
        status = self._status
        for title, items in (
            ("Aliases", [f"{alias.name} is {alias.model}" for alias in status.aliases]),
            ("Settings not in force", status.problems),
            ("Rejected", [f"{rejection.file}: {rejection.reason}" for rejection in status.rejected]),
        ):
            if items:
                lines = (line for item in items for line in self._wrapped(printable(item), 2, hanging=2))
                yield [Text(title, "bold"), *lines]

    def events(self, most: int) -> list[Text]:
        """The newest is first."""
        events: list[PageIn | Eviction] = [*self._status.evictions, *self._status.page_ins]
        latest = sorted(events, key=lambda event: event.time)[::-1][:most]
        lines = [line for event in latest for line in self._wrapped(self._event(event), 2, hanging=26)]
        return [Text("Latest paging", "bold"), *lines] if lines else []

    def _nodes(self) -> list[Text]:
        lines = [Text("Nodes", "bold")] if self._status.nodes else []
        for node in self._status.nodes:
            title = Text.assemble(
                f"{printable(node.name)}  ",
                (node.state, "" if node.state == "up" else "bold yellow"),
                (f"  {printable(node.address)}", "dim"),
            )
            lines += self._flowed([title, *(Text(fact, "dim") for fact in describe_link(node))], indent=2)
            if node.notice:
                lines += self._wrapped(Text(f"! {printable(node.notice)}", "bold yellow"), 4, hanging=2)
        return lines

    def _device(self, index: int) -> list[Text]:
        status, device = self._status, self._status.devices[index]
        number = f"{index}: " if len(status.devices) > 1 else ""
        backend = "" if device.name.lower().startswith(device.backend) else f"  {device.backend}"
        title = Text.assemble((number + printable(device.name), "bold"), (printable(backend), "dim"))
        used = Text.assemble(
            (format_bytes(device.used_bytes), "bold"), f" of {format_bytes(device.budget_bytes)} used"
        )
        weights = sum(segment.bytes for segment in gauges.weight_segments(status, index, self._marks))
        legend = [
            Text.assemble(segment.mark, f" {segment.label} {format_bytes(segment.bytes)}")
            for segment in [
                gauges.Segment(gauges.Mark("A-Z", ""), "weights", weights),
                *gauges.other_segments(status, index, self._signs),
            ]
        ]
        totals = [
            f"peak {format_bytes(device.peak_bytes)}",
            f"paged in {format_bytes(device.paged_in_bytes)}",
            f"evicted {format_bytes(device.evicted_bytes)}",
        ]
        if device.spilled_bytes or device.staged_bytes:
            totals.append(
                f"host RAM {format_bytes(device.staged_bytes)} weights + "
                f"{format_bytes(device.spilled_bytes)} KV of {format_bytes(device.host_budget_bytes)}"
            )
        notice = Text(f"! {printable(device.notice or '')}", "bold yellow")
        return [
            *self._spread(title, used),
            gauges.budget_bar(status, index, self._marks, self._signs, self._width),
            *self._flowed(legend),
            *self._flowed(Text(total, "dim") for total in totals),
            *(self._wrapped(notice, hanging=2) if device.notice else []),
        ]

    def _table(self, models: Sequence[ModelStatus]) -> list[Text]:
        if not models:
            return []
        if len(models) > _MODELS_IN_FULL:
            models = sorted(models, key=lambda model: not (model.running or model.queued))
        return [
            *self._spread(Text("  MODEL", "bold"), _row(_COLUMNS, "bold")),
            *(line for model in models for line in self._model(model)),
            *self._flowed((Text(item, "dim") for item in gauges.strip_legend(self._signs)), indent=2),
        ]

    def _model(self, model: ModelStatus) -> Iterator[Text]:
        mark, busy = self._marks.of(model.name), model.running or model.queued
        name = Text.assemble(mark, " ", (printable(model.name), "bold" if busy else ""))
        figures = [
            f"{_percent(model.resident_bytes, model.weight_bytes)} of {format_bytes(model.weight_bytes):>9}",
            format_bytes(model.kv_bytes) if model.kv_bytes else "-",
            format_speed(model.decode_speed) if model.decode_speed else "-",
            str(model.running or "-"),
            str(model.queued or "-"),
        ]
        yield from self._spread(name, _row(figures, "" if gauges.in_use(model) else "dim"))
        several = len(self._status.devices) > 1
        strip = gauges.layer_strip(model, mark.style, self._signs, self._width - 2, several)
        yield from self._spread(Text("  ") + strip, Text(", ".join(_notes(model)), "dim"))
        if model.prefills:
            done, total = gauges.prompts_read(model)
            prompts = "a prompt" if len(model.prefills) == 1 else f"{len(model.prefills)} prompts"
            speed = f", {format_speed(model.prefill_speed)} tok/s" if model.prefill_speed else ""
            meter = gauges.meter(done / max(total, 1), mark.style, self._signs, 20)
            yield from self._spread(
                Text.assemble("  ", meter, f" reading {prompts}"),
                Text(f"{done:,} of {total:,} tokens{speed}"),
            )

    def _resting(self, models: Sequence[ModelStatus]) -> list[Text]:
        if not models:
            return []
        names = (printable(m.name) + ("" if m.context_length else " (needs a larger budget)") for m in models)
        total = format_bytes(sum(model.weight_bytes for model in models))
        title = Text.assemble((f"{len(models)} only in their files", "bold"), (f"  {total}", "dim"))
        return [title, *self._flowed(map(Text, names), indent=2, columns=3)]

    def _event(self, event: PageIn | Eviction) -> Text:
        if isinstance(event, PageIn):
            way, detail = "in", f"took {format_seconds(event.seconds)}"
        else:
            way, detail = "out", re.sub(r"^(?=(weights|KV|scratch) of )", "for ", printable(event.reason))
        return Text.assemble(
            (time.strftime("%H:%M:%S", time.localtime(event.time)), "dim"),
            f"  {way:<3} {format_bytes(event.bytes):>10}  ",
            (printable(event.model), self._marks.of(event.model).style),
            (f" ({detail})", "dim"),
        )

    def _spread(self, left: Text, right: Text) -> list[Text]:
        """One line, or more if they don't fit."""
        gap = self._width - left.cell_len - right.cell_len
        if gap >= 1:
            return [Text.assemble(left, " " * gap, right)]
        lines = self._wrapped(right)
        return [
            *self._wrapped(left, hanging=2),
            *(Text(" " * (self._width - line.cell_len)) + line for line in lines),
        ]

    def _flowed(self, items: Iterable[Text], indent: int = 0, columns: int = 0) -> list[Text]:
        """As many items to a line as fit; with `columns`, each starts at one of that many tab stops."""
        lines: list[Text] = []
        stop = (self._width - indent) // columns if columns else 1
        for item in items:
            used = lines[-1].cell_len if lines else self._width
            start = indent + round_up(used - indent + 3, stop)
            if start + item.cell_len <= self._width:
                lines[-1] = Text.assemble(lines[-1], " " * (start - used), item)
            else:
                lines += self._wrapped(item, indent)
        return lines

    def _wrapped(self, text: Text | str, indent: int = 0, hanging: int = 0) -> list[Text]:
        text = Text(text) if isinstance(text, str) else text
        lines = [text]
        if text.cell_len > self._width - indent:
            first = text.wrap(self._console, self._width - indent)[0]
            rest = text[len(first) :]
            rest = rest[len(rest) - len(rest.plain.lstrip()) :]
            lines = [first, *rest.wrap(self._console, self._width - indent - hanging)]
            for line in lines:
                line.rstrip()
        return [Text(" " * (indent + (hanging if i else 0))) + line for i, line in enumerate(lines)]


def stacked(sections: Iterable[list[Text]]) -> list[Text]:
    """With a blank line between those that have anything."""
    return [line for section in sections if section for line in (Text(), *section)][1:]


def describe_link(node: NodeStatus) -> list[str]:
    if node.state != "up":
        return []
    return [
        f"hop {format_seconds(node.hop_seconds)}, {format_bytes(round(node.link_bytes_per_second))}/s",
        f"cache {format_bytes(node.cache_bytes)} of {format_bytes(node.cache_budget_bytes)}",
    ]


def format_speed(tokens_a_second: float) -> str:
    return f"{tokens_a_second:.{1 if tokens_a_second < 100 else 0}f}"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"


def _row(cells: Iterable[str], style: str) -> Text:
    widths = _COLUMNS.values()
    return Text("".join(f" {cell}".rjust(width) for cell, width in zip(cells, widths, strict=True)), style)


def _percent(part: int, whole: int) -> str:
    """0% and 100% mean just that."""
    return f"{min(max(round(100 * part / max(whole, 1)), part > 0), 100 - (part < whole)):d}%"


def _notes(model: ModelStatus) -> list[str]:
    others = [
        "+".join(str(placement.device) for placement in model.placements if placement.replica == replica)
        for replica in range(1, model.replicas)
    ]
    facts = {
        "pinned": model.pinned,
        f"also on {' '.join(others)}": others,
        f"priority {model.priority}": model.priority,
        f"TTL {model.ttl or 0:.10g} s": model.ttl is not None,
        f"{format_bytes(model.spilled_bytes)} spilled": model.spilled_bytes,
        f"context {model.context_length}": model.context_length,
        "needs a larger budget": not model.context_length,
    }
    return [note for note, applies in facts.items() if applies]
