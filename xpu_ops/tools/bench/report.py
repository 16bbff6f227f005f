"""Prints and draws what `bench` measured."""

import math
from collections.abc import Sequence
from pathlib import Path

from .ops import COPY, OURS, PEERS, Result

_COLORS = {
    OURS: "#0068b5",
    "eager": "#b8b8b8",
    "built-in": "#009e73",
    "unfused": "#56b4e9",
    "compile": "#e69f00",
    "Liger": "#5b5b5b",
}


def table(result: Result) -> str:
    lines = [
        f"{result.title} ({result.dtype}, {result.rows} rows, {result.bytes / 1e6:.4g} MB)",
        f"  {'':8}{'time us':>12}{'GB/s':>9}{'of copy':>9}{'host us':>12}{'peak MB':>9}",
    ]
    for name, found in result.figures.items():
        lines.append(
            f"  {name:8}{found.device_us:12.1f}{found.gigabytes_per_second:9.1f}{found.share_of_copy:9.0%}"
            f"{found.host_us:12.1f}{found.peak_bytes / 1e6:9.1f}"
        )
    lines += [f"  {name}: {note}" for name, note in result.notes.items()]
    return "\n".join(lines)


def plot(results: Sequence[Result], hardware: str, path: Path) -> None:
    """Bars of each contender's speed as a share of the copy's, and of its host time for one token."""
    from matplotlib.figure import Figure

    panels = [
        ([r for r in results if r.rows > 1], "share_of_copy", "Speed as a share of a copy's (higher is better)"),
        ([r for r in results if r.rows == 1], "host_us", "Host time of a call in microseconds (lower is better)"),
    ]
    panels = [panel for panel in panels if panel[0]]
    heights = [len(shown) + 0.5 for shown, _, _ in panels]
    figure = Figure(figsize=(9, 1.8 + 0.42 * sum(heights)), layout="constrained")
    figure.suptitle(f"xpu_ops on {hardware}")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    names = [name for name in (OURS, *PEERS) if any(name in result.figures for result in results)]
    height = 0.8 / len(names)
    for axes, (shown, measure, label) in zip(grid, panels, strict=True):
        for place, name in enumerate(names):
            values = [getattr(r.figures[name], measure) if name in r.figures else math.nan for r in shown]
            rows = [row + height * (place - (len(names) - 1) / 2) for row in range(len(shown))]
            axes.barh(rows, values, height, label=name, color=_COLORS[name])
        if measure == "share_of_copy":
            axes.axvline(1, color="black", linewidth=0.8, label=COPY)
        axes.set_yticks(range(len(shown)), [result.title for result in shown])
        axes.set(xlabel=label, ylim=(len(shown) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names) + 1, frameon=False)
    figure.savefig(path, dpi=100)
