"""Writes the last run's figures into docs/benchmarks.md, and draws its plot: python -m bench.page.

The tables between `<!-- NAME -->` and `<!-- end -->` come from results/bench/NAME.json.
"""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness import RESULTS, Row

DOCS = Path(__file__).parent.parent / "docs"
PLOTTED = {"kNN and episodic memory": ["knn", "episodic"], "replay": ["replay", "replay_frames"]}


def rows_of(name: str) -> list[Row]:
    return [Row(**row) for row in json.loads((RESULTS / f"{name}.json").read_text())]


def table(rows: list[Row]) -> str:
    columns = {
        "Work": [row.work.replace("*", r"\*") for row in rows],
        "ecore": [row.ours for row in rows],
        "Peer": [row.peer for row in rows],
        "Result": [row.result for row in rows],
        "Target": [row.target + (" **missed**" if row.met is False else "") for row in rows],
        "Floor": [row.floor for row in rows],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    lines = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def refreshed(block: re.Match[str]) -> str:
    name = block[1]
    if not (RESULTS / f"{name}.json").exists():
        return block[0]
    sections = itertools.groupby(rows_of(name), key=lambda row: row.section.replace("*", r"\*"))
    tables = [f"**{title}**\n\n{table(list(rows))}" for title, rows in sections]
    return "\n\n".join([f"<!-- {name} -->", *tables, "<!-- end -->"])


def draw(path: Path) -> None:
    """One bar for each race against a peer that has a target."""
    bars = [
        (row, f"C{colour}")
        for colour, names in enumerate(PLOTTED.values())
        for name in names
        for row in rows_of(name)
        if row.speedup and row.target
    ]
    figure = Figure(figsize=(10, 1 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    widths, colours = [row.speedup - 1 for row, _ in bars], [colour for _, colour in bars]
    drawn = axes.barh(range(len(bars)), widths, left=1, color=colours)
    axes.bar_label(drawn, [row.result for row, _ in bars], padding=3, fontsize="small")
    axes.set_yticks(range(len(bars)), [row.work for row, _ in bars], fontsize="small")
    axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(bars), -1))
    axes.margins(x=0.15)
    axes.legend(handles=[Patch(color=f"C{i}", label=area) for i, area in enumerate(PLOTTED)])
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    page = DOCS / "benchmarks.md"
    text = re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", refreshed, page.read_text("utf-8"))
    page.write_text(text, "utf-8")
    draw(DOCS / "img" / "benchmarks.png")
