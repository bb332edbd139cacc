"""The plot at the head of docs/benchmarks.md: the main wins, and every loss on the page."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.published import Race

#: The benchmarks whose wins are shown.
MAIN = "knn", "knn_synthetic", "estimate", "episodic", "replay", "replay_frames"
#: It is tuned to a lower recall, so it is no line's strongest peer. Losses to it are shown.
REFERENCE = "hnswlib"


def main_wins(races: Sequence[Race]) -> list[Race]:
    """Each line's race against its strongest peer."""
    rivals = [race for race in races if race.block in MAIN and race.peer != REFERENCE]
    lines = itertools.groupby(rivals, key=lambda race: (race.block, race.section, race.work))
    closest = [min(line, key=lambda race: race.ratio) for _, line in lines]
    return [race for race in closest if race.ratio >= 1]


def losses(races: Sequence[Race]) -> list[Race]:
    return [race for race in races if race.ratio < 1]


def by_section(races: Sequence[Race]) -> list[str | Race]:
    """Each section's title, and then its races."""
    sections: dict[str, list[Race]] = {}
    for race in races:
        sections.setdefault(race.section, []).append(race)
    return [row for title, members in sections.items() for row in (title, *members)]


def panel(axes: Axes, rows: Sequence[str | Race], height: int, colour: str) -> None:
    places = [place for place, row in enumerate(rows) if isinstance(row, Race)]
    ratios = [rows[place].ratio for place in places]
    bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colour)
    labels = [f"{ratio:.2f}×" if ratio < 1.5 else f"{ratio:.1f}×" for ratio in ratios]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    names = [f"{row.work} / {row.peer}" if isinstance(row, Race) else row for row in rows]
    names = [textwrap.shorten(name.replace("`", ""), 72, placeholder="…") for name in names]
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    for row, label in zip(rows, axes.get_yticklabels(), strict=True):
        label.set_fontweight("normal" if isinstance(row, Race) else "bold")
    axes.tick_params(axis="y", length=0)
    axes.set(xscale="log", xlabel="peer's time or size over ours", ylim=(height, -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.3)


def draw(races: Sequence[Race], path: Path) -> None:
    won, lost = by_section(main_wins(races)), by_section(losses(races))
    height = max(len(won), len(lost))
    figure = Figure(figsize=(14, 1 + 0.18 * height), layout="constrained")
    left, right = figure.subplots(1, 2)
    panel(left, won, height, "C0")
    panel(right, lost, height, "C3")
    left.set_title("Main wins, against the strongest peer", fontsize=10)
    right.set_title("Every loss", fontsize=10)
    figure.savefig(path, dpi=90)
