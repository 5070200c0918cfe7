"""Draws each request's wait for its first token, beside the time that all of the traffic took."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.conversations import Served

_COLORS = ["#9a9fa8", "#1f6feb"]


def _format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def draw(
    path: Path, title: str, traffic: Mapping[str, list[Served]], figures: Mapping[str, list[float]]
) -> None:
    """`traffic` is by server, the peer first. Each of `figures` has its seconds in the same order."""
    figure = Figure(figsize=(9.5, 4.2), layout="constrained")
    figure.suptitle(f"{title}\n", fontweight="bold")
    grid = figure.add_gridspec(len(figures), 2, width_ratios=[3, 2], wspace=0.05)

    axes = figure.add_subplot(grid[:, 0])
    width = 0.4
    for side, (server, served) in enumerate(traffic.items()):
        places = [number + (side - 0.5) * width for number in range(1, len(served) + 1)]
        waits = [request.first_token_seconds for request in served]
        axes.bar(places, waits, width, color=_COLORS[side], label=server)
    axes.set(xlabel="Request", ylabel="Seconds to the first token", xlim=(0.3, places[-1] + 0.5))
    axes.locator_params("x", integer=True)
    axes.margins(y=0.12)
    axes.legend(frameon=False, loc="upper left", ncols=2)
    axes.spines[["top", "right"]].set_visible(False)

    for place, (name, (theirs, ours)) in enumerate(figures.items()):
        row = figure.add_subplot(grid[place, 1])
        bars = row.barh([1, 0], [theirs, ours], color=_COLORS)
        row.bar_label(bars, [_format_seconds(theirs), _format_seconds(ours)], padding=4)
        row.set_title(f"{name}: {theirs / ours:.1f}x", loc="left", fontsize="medium")
        row.set_xlim(0, max(theirs, ours) * 1.25)
        row.axis("off")

    # Without the salt and the date, every run would change lines that draw nothing.
    with matplotlib.rc_context({"svg.hashsalt": "traffic"}):
        figure.savefig(path, metadata={"Date": None})
