"""The budget's bar and a model's strip of layers. Letters and shapes carry the meaning; colour repeats it."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, count, groupby, pairwise
from string import ascii_uppercase
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from nexamux.cli.terminal import printable
from nexamux.status import ModelStatus, Status, Tier

# Light enough for black text, and dark enough to read on white.
_COLOURS = tuple(f"color({number})" for number in (75, 72, 176, 173, 105, 38, 168, 107))


class Signs(NamedTuple):
    device: str
    partly: str  # a cell of whose units or experts only some are on the device
    host: str
    file: str
    divider: str
    kv: str
    scratch: str
    free: str


PLAIN = Signs("#", ":", "o", ".", "|", "=", "+", ".")
BLOCKS = Signs("■", "▪", "□", "·", "│", "▓", "▒", "░")


class Mark(NamedTuple):
    """What stands for something in the bar."""

    sign: str
    style: str


class Segment(NamedTuple):
    mark: Mark
    label: str
    bytes: int


def signs_for(console: Console) -> Signs:
    coloured = console.color_system and not console.no_color
    return BLOCKS if coloured and console.encoding.startswith("utf") else PLAIN


def in_use(model: ModelStatus) -> bool:
    held = model.resident_bytes or model.kv_bytes or model.spilled_bytes or "host" in model.unit_tiers
    return bool(held or model.running or model.queued or model.pinned)


def prompts_read(model: ModelStatus) -> tuple[int, int]:
    """Tokens done and in all, over the prompts that the model is reading."""
    return sum(p.done_tokens for p in model.prefills), sum(p.prompt_tokens for p in model.prefills)


class Marks:
    """A letter and a colour for each model, which it keeps from one update to the next."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def update(self, models: Sequence[ModelStatus]) -> None:
        """With more models than letters, only those in use get one."""
        names = [m.name for m in models if len(models) <= len(ascii_uppercase) or in_use(m)]
        kept = {name: self._places[name] for name in names if name in self._places}
        taken = set(kept.values())
        vacant = (place for place in count() if place not in taken)
        self._places = {name: kept[name] if name in kept else next(vacant) for name in names}

    def of(self, name: str) -> Mark:
        if (place := self._places.get(name)) is None:
            return Mark(" ", "")
        return Mark(ascii_uppercase[place : place + 1] or "*", _COLOURS[place % len(_COLOURS)])


def weight_segments(status: Status, device: int, marks: Marks) -> list[Segment]:
    return [
        Segment(
            marks.of(model.name),
            printable(model.name),
            sum(placement.resident_bytes for placement in model.placements if placement.device == device),
        )
        for model in status.models
    ]


def other_segments(status: Status, device: int, signs: Signs) -> list[Segment]:
    held = status.devices[device]
    return [
        Segment(Mark(signs.kv, "color(178)"), "KV", held.kv_bytes),
        Segment(Mark(signs.scratch, "color(245)"), "scratch", held.scratch_bytes),
        Segment(Mark(signs.free, "dim"), "free", max(held.budget_bytes - held.used_bytes, 0)),
    ]


def budget_bar(status: Status, device: int, marks: Marks, signs: Signs, width: int) -> Text:
    weights = [segment for segment in weight_segments(status, device, marks) if segment.bytes]
    others = [segment for segment in other_segments(status, device, signs) if segment.bytes]
    left, right = ("[", "]") if signs is PLAIN else ("", "")
    widths = _shares([segment.bytes for segment in weights + others], width - len(left + right))
    bar = Text(left)
    for index, (segment, cells) in enumerate(zip(weights + others, widths, strict=True)):
        if signs is BLOCKS and index < len(weights):
            bar.append(_caption(segment, cells), f"color(16) on {segment.mark.style}")
        else:
            bar.append(segment.mark.sign * cells, segment.mark.style)
    return bar.append(right)


def layer_strip(model: ModelStatus, style: str, signs: Signs, width: int, name_devices: bool) -> Text:
    """The layers, a divider, then the ranges of the output matrix; each device's share after its number."""
    pieces: list[tuple[str, Sequence[Tier]]] = []
    placements = [placement for placement in model.placements if not placement.replica]
    shares = [(f"{p.device}:" if name_devices else "", p.first_unit, p.stop_unit) for p in placements]
    for device, first, stop in shares or [("", 0, len(model.unit_tiers))]:
        label = f" {device}" if pieces else device
        middle = min(max(model.layers, first), stop)
        pieces.append((label, model.unit_tiers[first:middle]))
        if middle < stop:
            pieces.append((signs.divider if middle == model.layers else "", model.unit_tiers[middle:stop]))
    sizes = [len(tiers) for _, tiers in pieces]
    room = width - sum(len(label) for label, _ in pieces)
    strip = Text()
    for (label, tiers), cells in zip(pieces, _shares(sizes, min(room, sum(sizes))), strict=True):
        strip.append(label, "dim")
        for sign, run in groupby(_cells(tiers, min(cells, len(tiers)), signs)):
            strip.append("".join(run), "dim" if sign == signs.file else style)
    return strip


def strip_legend(signs: Signs) -> list[str]:
    tiers = [f"{signs.device} on the device", f"{signs.host} in host RAM", f"{signs.file} in the file"]
    return [*tiers, f"layers{signs.divider}output"]


def meter(share: float, style: str, signs: Signs, width: int) -> Text:
    if signs is PLAIN:
        done = int(share * (width - 2))
        return Text.assemble("[", (">" * done, style), " " * (width - 2 - done), "]")
    done = int(share * width)
    return Text.assemble(("━" * done, style), ("─" * (width - done), "dim"))


def _shares(sizes: Sequence[int], width: int) -> list[int]:
    """Cells in proportion to size. What is too small for one takes one from the widest."""
    ends = list(accumulate(sizes, initial=0))
    shares = [stop - start for start, stop in pairwise(round(width * end / max(ends[-1], 1)) for end in ends)]
    unseen = [index for index, size in enumerate(sizes) if size and not shares[index]]
    for index in unseen if len(sizes) <= width else []:
        shares[shares.index(max(shares))] -= 1
        shares[index] = 1
    return shares


def _caption(segment: Segment, cells: int) -> str:
    caption = f" {segment.mark.sign} {segment.label} "
    if cell_len(caption) > cells:
        caption = (
            f"{set_cell_size(caption, cells - 2)}…" if cells >= 12 else segment.mark.sign.rjust(cells // 2)
        )
    return set_cell_size(caption, cells)


def _cells(tiers: Sequence[Tier], cells: int, signs: Signs) -> Iterable[str]:
    for cell in range(cells):
        group = set(tiers[cell * len(tiers) // cells : (cell + 1) * len(tiers) // cells])
        if group & {"device", "partly"}:
            yield signs.device if group == {"device"} else signs.partly
        else:
            yield signs.host if "host" in group else signs.file
