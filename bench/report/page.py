"""Renders results as the tables of docs/benchmarks.md and the README.

Whatever stands between `<!-- NAME -->` and `<!-- end -->` is replaced by the tables of that part. A
block that names several parts joins their sections of the same title.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from bench.report.headlines import headlines
from bench.report.machine import Machine
from bench.report.results import Results, Row, Section

BLOCK = re.compile(r"(?s)<!-- ([\w ]+) -->.*?<!-- end -->")


def markdown(header: list[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def escaped(text: str) -> str:
    return text.replace("*", r"\*")


def bold_if_lost(text: str, row: Row) -> str:
    return f"**{text}**" if row.race.ratio < 1 else text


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
    """Each peer has a column of its own, with its ratio and its recall."""
    works = {row.work: row for row in rows}
    ratios: dict[str, dict[str, str]] = {}
    for row in rows:
        cell = bold_if_lost(str(row.result), row)
        if row.recall is not None:
            # Rounding down keeps a recall that is nearly 1 from looking exact.
            cell += f" ({math.floor(round(row.recall * 1e4, 6)) / 1e4:g})"
        ratios.setdefault(row.race.peer, {})[row.work] = cell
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
            "Result": [row.result for row in rows],
            "Floor": [row.floor for row in rows],
        }
    )


def tables(parts: Iterable[Results]) -> str:
    joined: dict[str, Section] = {}
    for section in (section for part in parts for section in part.sections if section.rows):
        joined.setdefault(section.title, dataclasses.replace(section, rows=[])).rows += section.rows
    return "\n\n".join(f"**{escaped(title)}**\n\n{table(x)}" for title, x in joined.items())


def hardware(machine: Machine) -> str:
    gpu = machine.gpu or "no GPU"
    return f"{machine.cores} cores of {machine.cpu}, {machine.memory_gib} GiB, {gpu}"


def software(machine: Machine) -> str:
    return ", ".join([machine.system, *map(" ".join, machine.software.items())])


def who_used(heading: str, describe: Callable[[Machine], str], parts: Mapping[str, Results]) -> str:
    """A table of the distinct descriptions, each with the parts that it applies to."""
    users: dict[str, list[str]] = {}
    for name, part in parts.items():
        users.setdefault(describe(part.machine), []).append(f"`{name}`")
    lines = [[text, ", ".join(names) if len(users) > 1 else "All"] for text, names in users.items()]
    return markdown([heading, "Parts"], lines)


def rendered(text: str, parts: Mapping[str, Results]) -> str:
    """The text with every block filled in. `machines` and `figures` draw on all the parts."""

    def contents(title: str) -> str:
        if title == "machines":
            kinds = ("Machine", hardware), ("Software", software)
            return "\n\n".join(who_used(*kind, parts) for kind in kinds)
        if title == "figures":
            return markdown(["Work", "Result"], headlines(parts))
        if missing := [name for name in title.split() if name not in parts]:
            raise LookupError(
                f"the page shows {missing[0]}, which has no results: run that part, and then "
                f"`python -m bench.report {missing[0]}`"
            )
        return tables(parts[name] for name in title.split())

    return BLOCK.sub(lambda x: f"<!-- {x[1]} -->\n\n{contents(x[1])}\n\n<!-- end -->", text)


def shown_parts(page: str) -> list[str]:
    """The parts that the page has blocks for, in its order."""
    return [name for title in BLOCK.findall(page) if title != "machines" for name in title.split()]
