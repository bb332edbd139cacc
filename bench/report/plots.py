"""The plots of docs/benchmarks.md."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.report.races import losses, main_wins
from bench.report.results import Results, Row


def draw_all(parts: Mapping[str, Results], folder: Path) -> None:
    """Draws every plot whose points the results hold. The others stay as they are."""
    wins_and_losses(parts, folder / "benchmarks.png")
    if sweep := parts["backends"].data.get("sweep"):
        backend_sweep(sweep["points"], sweep["axes"], folder / "backends.png")
    curves = [x.data.get("learning_curve") for name, x in parts.items() if name.startswith("mfec_")]
    if all(curves):
        learning_curves(curves, folder / "mfec.png")


def with_titles(sections: Mapping[str, list[Row]]) -> list[str | Row]:
    return [line for title, rows in sections.items() for line in (title, *rows)]


def panel(axes: Axes, rows: Sequence[str | Row], height: int, colour: str) -> None:
    places = [place for place, row in enumerate(rows) if isinstance(row, Row)]
    ratios = [rows[place].race.ratio for place in places]
    bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colour)
    labels = [f"{ratio:.2f}×" if ratio < 1.5 else f"{ratio:.1f}×" for ratio in ratios]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    names = [f"{row.work} / {row.race.peer}" if isinstance(row, Row) else row for row in rows]
    names = [textwrap.shorten(name.replace("`", ""), 72, placeholder="…") for name in names]
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    for row, label in zip(rows, axes.get_yticklabels(), strict=True):
        label.set_fontweight("normal" if isinstance(row, Row) else "bold")
    axes.tick_params(axis="y", length=0)
    axes.set(xscale="log", xlabel="peer's time or size over ours", ylim=(height, -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.3)


def wins_and_losses(parts: Mapping[str, Results], path: Path) -> None:
    won, lost = with_titles(main_wins(parts)), with_titles(losses(parts))
    height = max(len(won), len(lost))
    figure = Figure(figsize=(14, 1 + 0.18 * height), layout="constrained")
    left, right = figure.subplots(1, 2)
    panel(left, won, height, "C0")
    panel(right, lost, height, "C3")
    left.set_title("Main wins, against the strongest peer", fontsize=10)
    right.set_title("Every loss", fontsize=10)
    figure.savefig(path, dpi=90)


def backend_sweep(points: list[dict], cases_by_axis: dict[str, list[dict]], path: Path) -> None:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    panels = figure.subplots(1, len(cases_by_axis), sharey=True)
    for axes, (axis, cases) in zip(panels, cases_by_axis.items(), strict=True):
        for name in dict.fromkeys(point["backend"] for point in points):
            own = [point for point in points if point["backend"] == name]
            shown = [next((x for x in own if case.items() <= x.items()), {}) for case in cases]
            median, p99 = ([x.get(key, math.nan) * 1e6 for x in shown] for key in ("median", "p99"))
            (line,) = axes.plot(median, marker="o", label=name)
            axes.fill_between(range(len(cases)), median, p99, color=line.get_color(), alpha=0.15)
        axes.set_xticks(range(len(cases)), [f"{case[axis]:,}" for case in cases])
        axes.set(xlabel="share of overwrites" if axis == "overwrites" else axis, yscale="log")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("µs a step (median, shaded to p99)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=80)


def learning_curves(curves: list[dict], path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(curves), 2.8), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, curve in zip(panels, curves, strict=True):
        millions = [frames / 1e6 for frames in curve["frames"]]
        axes.plot(millions, curve["scores"], label="episodic control")
        axes.axhline(curve["random_score"], color="grey", linestyle="--", label="random play")
        axes.set(title=curve["game"], xlabel="million frames", ylim=0)
    panels[0].set_ylabel("score, mean of 20 episodes")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)
