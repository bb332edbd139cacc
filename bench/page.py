"""Writes the last run's figures into docs/benchmarks.md, with its plots: python -m bench.page.

The tables between `<!-- NAME -->` and `<!-- end -->` come from results/bench/NAME.json.
"""

from __future__ import annotations

import itertools
import json
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness import RESULTS, Row

DOCS = Path(__file__).parent.parent / "docs"
PLOTTED = {"kNN and episodic memory": ["knn", "episodic"], "replay": ["replay", "replay_frames"]}
PLOTS = {
    "mfec.png": RESULTS.parent / "mfec/mfec.png",
    "backends.png": RESULTS / "backends/sweep.png",
}
SWEEP_CASE = re.compile(r"([\d,]+)×(\d+), batch ([\d,]+)")


def rows_of(name: str) -> list[Row]:
    return [Row(**row) for row in json.loads((RESULTS / f"{name}.json").read_text())]


def markdown(header: list[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def grid(rows: list[Row]) -> str:
    """A sweep's ratios by width and size, with a cell's batches side by side and losses in bold."""
    cells: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        size, width, _ = SWEEP_CASE.fullmatch(row.work).groups()
        ratio = f"{row.speedup:.2f}" if row.speedup < 1.5 else f"{row.speedup:.1f}"
        cell = cells.setdefault(width, {}).setdefault(size, [])
        cell.append(ratio if row.speedup >= 1 else f"**{ratio}**")
    sizes = list(dict.fromkeys(itertools.chain(*cells.values())))
    lines = [[width, *(" / ".join(cells[width].get(n, [])) for n in sizes)] for width in cells]
    return markdown(["Width", *(f"{size} keys" for size in sizes)], lines)


def table(rows: list[Row]) -> str:
    if SWEEP_CASE.fullmatch(rows[0].work):
        return grid(rows)
    columns = {
        "Work": [row.work.replace("*", r"\*") for row in rows],
        "ecore": [row.ours for row in rows],
        "Peer": [row.peer for row in rows],
        "Result": [row.result for row in rows],
        "Target": [row.target + (" **missed**" if row.met is False else "") for row in rows],
        "Floor": [row.floor for row in rows],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    return markdown(list(columns), zip(*columns.values(), strict=True))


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
    if all((RESULTS / f"{name}.json").exists() for name in itertools.chain(*PLOTTED.values())):
        draw(DOCS / "img" / "benchmarks.png")
    for name, plot in PLOTS.items():
        if plot.exists():
            shutil.copy(plot, DOCS / "img" / name)
