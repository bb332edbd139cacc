"""The plots of docs/benchmarks.md, and the learning curves of docs/experiments.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from bench.report.headlines import bars
from bench.report.results import Results, Row
from bench.report.tables import times

#: The recall axis is logarithmic in the share missed. Fewer misses than this are drawn at its end.
FEWEST_MISSES = 1e-4
LEAST_RECALL = 0.85


def figures(parts: Mapping[str, Results], by_hand: Mapping[str, Results]) -> dict[str, Figure]:
    """The plots by their files' names. The learning curves need a kept curve for every game."""
    drawn = {
        "benchmarks.png": races(bars(parts)),
        "recall.png": speed_against_recall(**parts["knn_recall"].data),
    }
    games = [x for name, x in by_hand.items() if name.startswith("mfec_") and name != "mfec_recall"]
    curves = [game.data.get("learning_curve") for game in games]
    return drawn | {"mfec.png": learning_curves(curves)} if all(curves) else drawn


def races(panels: Mapping[str, Mapping[str, Row]]) -> Figure:
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(8, 1.5 + 0.3 * sum(heights)), layout="constrained")
    stacked = figure.subplots(len(panels), sharex=True, height_ratios=heights)
    everything = [row.race.ratio for rows in panels.values() for row in rows.values()]
    for axes, (title, rows) in zip(stacked, panels.items(), strict=True):
        ratios = [row.race.ratio for row in rows.values()]
        colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios]
        axes.barh(list(rows), [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
        for place, (peer, ratio) in enumerate(row.race for row in rows.values()):
            axes.text(1.04 * max(ratio, 1), place, f"{times(ratio)} {peer}", va="center")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    ticks = [0.25, 0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlim(0.85 * min(1, *everything), 2.6 * max(everything))
    axes.set_xlabel("The strongest peer's time over ecore's")
    return figure


def frontier(points: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    """Of some (seconds, recall) points, those that no faster one matches in recall."""
    kept: list[Sequence[float]] = []
    for point in sorted(points):
        if not kept or point[1] > kept[-1][1]:
            kept.append(point)
    return kept


def _line(axes: Axes, points: Sequence[Sequence[float]], **style: object) -> list[tuple]:
    places = [(max(1 - recall, FEWEST_MISSES), 1e6 * seconds) for seconds, recall in points]
    axes.plot([x for x, _ in places], [y for _, y in places], **style)
    return places


def speed_against_recall(asked: list[float], curves: dict[str, dict[str, list]]) -> Figure:
    figure = Figure(figsize=(3.4 * len(curves), 4.2), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False, sharey=True)[0]
    for axes, (title, points) in zip(panels, curves.items(), strict=True):
        ours = _line(axes, points["ecore"], label="ecore", marker="o", linewidth=2.5, zorder=3)
        # Several points may share the axis's end, so the names stand apart.
        for name, offset in (asked[0], (0, -14)), (0.99, (0, -14)), (1, (17, -3)):
            text, style = "exact" if name == 1 else f"asked {name}", {"color": "C0", "size": 8}
            place = ours[asked.index(name)]
            axes.annotate(text, place, offset, textcoords="offset points", ha="center", **style)
        for peer in list(points)[1:]:
            shown = [point for point in frontier(points[peer]) if point[1] >= LEAST_RECALL]
            _line(axes, shown, label=peer, marker=".", linewidth=1)
        axes.set(title=title, xscale="log", yscale="log", xlabel="recall reached")
        axes.set_xticks([0.1, 0.01, 0.001, FEWEST_MISSES], ["0.9", "0.99", "0.999", "≥ 0.9999"])
        axes.set_xticks([], minor=True)
        axes.set_xlim(1 - LEAST_RECALL, FEWEST_MISSES / 3)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("µs a query (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def learning_curves(curves: list[dict]) -> Figure:
    figure = Figure(figsize=(2.6 * len(curves), 2.8), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, curve in zip(panels, curves, strict=True):
        millions = [frames / 1e6 for frames in curve["frames"]]
        axes.plot(millions, curve["scores"], label="episodic control")
        axes.axhline(curve["random_score"], color="grey", linestyle="--", label="random play")
        axes.set(title=curve["game"], xlabel="million frames", ylim=0)
    panels[0].set_ylabel("score, mean of 20 episodes")
    panels[0].legend(fontsize="small")
    return figure
