"""Writes a part's results as Markdown tables."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from bench.report.results import Results, Row, Section, duration

#: The least that a plain baseline's time over ecore's should be, in the part `calls`.
CALLS_TARGET = 0.5


def markdown(header: list[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def escaped(text: str) -> str:
    return text.replace("*", r"\*")


def times(*ratios: float) -> str:
    """One ratio, or the range of several. A loss is never rounded up to 1."""
    return span([f"{x:.0f}×" if x >= 9.95 else f"{_under_one(x):#.2g}×" for x in sorted(ratios)])


def _under_one(ratio: float) -> float:
    return min(ratio, 0.99) if ratio < 1 else ratio


def span(ordered: Sequence[str]) -> str:
    return " to ".join(dict.fromkeys([ordered[0], ordered[-1]]))


def bold_if_lost(text: str, row: Row) -> str:
    return f"**{text}**" if row.race and row.race.ratio < 1 else text


def target(row: Row) -> str:
    return f"**{row.verdict}**" if row.missed else row.verdict


def without_empty_columns(columns: dict[str, list[object]]) -> str:
    kept = {title: [str(x or "") for x in cells] for title, cells in columns.items() if any(cells)}
    return markdown(list(kept), zip(*kept.values(), strict=True))


def grid(heading: str, rows: list[Row]) -> str:
    """The rows that share a cell have their ratios side by side."""
    lines: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        (line, column), ratio = row.cell, row.race.ratio
        text = f"{ratio:.2f}" if ratio < 1.5 else f"{ratio:.1f}"
        lines.setdefault(line, {}).setdefault(column, []).append(bold_if_lost(text, row))
    columns = list(dict.fromkeys(itertools.chain(*lines.values())))
    return markdown(
        [heading, *columns],
        ([line, *(" / ".join(cells.get(x, [])) for x in columns)] for line, cells in lines.items()),
    )


def by_peer(rows: list[Row]) -> str:
    """Each peer has a column of its own, with its ratio, its recall and any target against it."""
    works = {row.work: row for row in rows}
    ratios: dict[str, dict[str, str]] = {}
    for row in rows:
        cell = bold_if_lost(str(row.result), row)
        if row.recall is not None:
            # Rounding down keeps a recall that is nearly 1 from looking exact.
            cell += f" ({math.floor(round(row.recall * 1e4, 6)) / 1e4:g})"
        ratios.setdefault(row.race.peer, {})[row.work] = ", ".join(
            filter(None, [cell, target(row)])
        )
    return without_empty_columns(
        {
            "Keys": [escaped(work) for work in works],
            "ecore": [row.ours for row in works.values()],
            **{peer: [cells.get(work) for work in works] for peer, cells in ratios.items()},
            "Floor": [row.floor for row in works.values()],
        }
    )


def table(section: Section) -> str:
    rows = section.rows
    if section.by_peer:
        return by_peer(rows)
    if section.grid:
        return grid(section.grid, rows)
    return without_empty_columns(
        {
            "Work": [escaped(row.work) for row in rows],
            "ecore": [row.ours for row in rows],
            "Peer": [row.beside for row in rows],
            "Result": [bold_if_lost(str(row.result), row) for row in rows],
            "Target": [target(row) for row in rows],
            "Floor": [row.floor for row in rows],
        }
    )


def tables(part: Results) -> str:
    return "\n\n".join(f"**{escaped(x.title)}**\n\n{table(x)}" for x in part.sections if x.rows)


def calls_summary(timings: list[dict[str, Any]]) -> str:
    """A line for each interface, from the timings that the part `calls` keeps, worst first."""
    lines = []
    for name in sorted({x["interface"] for x in timings}, key=lambda name: (name != "ecore", name)):
        own = [x for x in timings if x["interface"] == name]
        ratios = [x["ratio"] for x in own]
        reached = statistics.mean(ratio >= CALLS_TARGET for ratio in ratios)
        worst = f"{times(ratios[0])}, `{own[0]['call'].removeprefix(f'{name}.')}`"
        median = times(statistics.median(ratios))
        lines.append([f"`{name}`", str(len(own)), median, f"{reached:.0%}", worst])
    return markdown(["Interface", "Timings", "Median", f"At least {CALLS_TARGET}×", "Worst"], lines)


def every_call(timings: list[dict[str, Any]]) -> str:
    def result(ratio: float) -> str:
        return f"**{times(ratio)}**" if ratio < CALLS_TARGET else times(ratio)

    return without_empty_columns(
        {
            "Call": [f"`{x['call']}`" for x in timings],
            "Size": [x["size"] for x in timings],
            "ecore": [x["ours"] and duration(x["ours"]) for x in timings],
            "Baseline": [x["baseline"] and duration(x["baseline"]) for x in timings],
            "Result": [result(x["ratio"]) for x in timings],
        }
    )
