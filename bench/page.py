"""Writes the last run's figures into docs/benchmarks.md and the README: python -m bench.page.

The tables between `<!-- NAME -->` and `<!-- end -->` come from results/bench/NAME.json, and stay as
they are if there is no such file. The plot and the README's figures then come from the page.
"""

from __future__ import annotations

import itertools
import json
import math
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.harness import RESULTS, Row
from bench.headlines import headlines
from bench.keys import GAMES
from bench.plot import draw
from bench.published import BLOCK, lines_of, races_in

ROOT = Path(__file__).parent.parent
SWEEP_CASE = re.compile(r"([\d,]+)×(\d+), batch ([\d,]+)")


def escaped(text: str) -> str:
    return text.replace("*", r"\*")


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


def without_empty_columns(columns: dict[str, list[str]]) -> str:
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    return markdown(list(columns), zip(*columns.values(), strict=True))


def by_peer(rows: list[Row]) -> str:
    """Each peer's ratio and recall in a column of its own, with losses in bold."""
    firsts = {row.work: row for row in rows}
    ratios: dict[str, dict[str, str]] = {}
    for row in rows:
        cell = row.result if row.speedup >= 1 else f"**{row.result}**"
        if row.recall is not None:
            cell += f" ({math.floor(row.recall * 1e4) / 1e4:g})"
        peer = row.peer.rsplit(" ", 2)[0]
        ratios.setdefault(peer, {})[row.work] = cell
    return without_empty_columns(
        {
            "Keys": [escaped(work) for work in firsts],
            "ecore": [row.ours for row in firsts.values()],
            **{peer: [cells.get(work, "") for work in firsts] for peer, cells in ratios.items()},
            "Floor": [row.floor for row in firsts.values()],
        }
    )


def table(rows: list[Row]) -> str:
    if rows[0].by_peer:
        return by_peer(rows)
    if SWEEP_CASE.fullmatch(rows[0].work):
        return grid(rows)
    columns = {
        "Work": [escaped(row.work) for row in rows],
        "ecore": [row.ours for row in rows],
        "Peer": [row.peer for row in rows],
        "Result": [row.result for row in rows],
        "Floor": [row.floor for row in rows],
    }
    return without_empty_columns(columns)


def with_unplayed_games(rows: list[Row], block: str) -> list[Row]:
    """bench.mfec can play one game alone, and the others then keep their published lines."""
    merged = {
        work: Row(section, work, cells["ecore"], cells["Peer"], cells["Result"], "", None)
        for _, section, work, cells in lines_of(block)
    }
    return list((merged | {row.work: row for row in rows}).values())


def refreshed(block: re.Match[str], results: Path) -> str:
    name = block[1]
    if not (results / f"{name}.json").exists():
        return block[0]
    rows = [Row(**row) for row in json.loads((results / f"{name}.json").read_text())]
    if name == "mfec":
        rows = with_unplayed_games(rows, block[0])
    sections = itertools.groupby(rows, key=lambda row: escaped(row.section))
    tables = [f"**{title}**\n\n{table(list(rows))}" for title, rows in sections]
    return "\n\n".join([f"<!-- {name} -->", *tables, "<!-- end -->"])


def refreshed_page(page: str, results: Path) -> str:
    return BLOCK.sub(lambda block: refreshed(block, results), page)


def refreshed_readme(readme: str, page: str) -> str:
    figures = markdown(["Work", "Result"], headlines(list(lines_of(page))))
    text, count = BLOCK.subn(lambda _: f"<!-- figures -->\n\n{figures}\n\n<!-- end -->", readme)
    if count != 1:
        raise ValueError(f"the README must have one block of figures, but it has {count}")
    return text


def main() -> None:
    path, readme, images = ROOT / "docs/benchmarks.md", ROOT / "README.md", ROOT / "docs/img"
    page = refreshed_page(path.read_text("utf-8"), RESULTS)
    path.write_text(page, "utf-8")
    readme.write_text(refreshed_readme(readme.read_text("utf-8"), page), "utf-8")
    draw([race for line in lines_of(page) for race in races_in(line)], images / "benchmarks.png")
    if (sweep := RESULTS / "backends/sweep.png").exists():
        shutil.copy(sweep, images / "backends.png")
    played = RESULTS.parent / "mfec"
    if all((played / f"mfec_{game}.json").exists() for game in GAMES):
        shutil.copy(played / "mfec.png", images)


if __name__ == "__main__":
    main()
