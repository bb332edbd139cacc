"""Reads the tables of docs/benchmarks.md back, and finds the races in them.

The page is the one record of the published figures. So the plot and the README agree with it, even
where the machine in hand has run only some of the benchmarks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

BLOCK = re.compile(r"(?s)<!-- (\w+) -->(.*?)<!-- end -->")
QUANTITY = re.compile(r"([\d,.]+(?:e[-+]\d+)?) ?(ns|µs|ms|s|B|MB|GB|/s|×)$")
#: Each unit's size and kind.
UNITS = {
    **{unit: (1000.0**-i, "time") for i, unit in enumerate(["s", "ms", "µs", "ns"])},
    **{"B": (1.0, "size"), "MB": (1e6, "size"), "GB": (1e9, "size")},
    **{"/s": (1.0, "rate"), "×": (1.0, "ratio")},
}
#: What a Peer column may name that is no rival: ecore without an option, or a whole run.
NOT_RIVALS = "plain", "in memory", "wall time"


class Line(NamedTuple):
    """A line of a table. `work` is its first cell, and `cells` has the others by column."""

    block: str
    section: str
    work: str
    cells: dict[str, str]


class Race(NamedTuple):
    """`ratio` is below 1 where ecore loses."""

    block: str
    section: str
    work: str
    peer: str
    ratio: float


def unescaped(text: str) -> str:
    return text.replace("**", "").replace(r"\*", "*").strip()


def lines_of(page: str) -> Iterator[Line]:
    for block, body in BLOCK.findall(page):
        section, header = "", []
        for text in body.splitlines():
            cells = [unescaped(cell) for cell in text.split("|")[1:-1]]
            if text.startswith("**"):
                section, header = unescaped(text), []
            elif not header:
                header = cells
            elif cells and cells[0] != "---":
                yield Line(block, section, cells[0], dict(zip(header[1:], cells[1:], strict=True)))


def quantity(cell: str) -> tuple[float, str] | None:
    """The amount that a cell ends with, and its kind."""
    if match := QUANTITY.search(cell):
        size, kind = UNITS[match[2]]
        return float(match[1].replace(",", "")) * size, kind
    return None


def races_in(line: Line) -> Iterator[Race]:
    block, section, work, cells = line
    if "Result" in cells:
        peer = cells.get("Peer", "").rpartition(", ")[2]
        ours, theirs = quantity(cells.get("ecore") or cells["Result"]), quantity(peer)
        if ours and theirs and ours[1] == theirs[1] and not peer.startswith(NOT_RIVALS):
            less_is_better = ours[1] in ("time", "size")
            ratio = theirs[0] / ours[0] if less_is_better else ours[0] / theirs[0]
            yield Race(block, section, work, QUANTITY.sub("", peer).strip(), ratio)
    elif "ecore" in cells:  # A column for each peer.
        for peer, cell in cells.items():
            if "×" in cell:
                yield Race(block, section, work, peer, quantity(cell.partition(" (")[0])[0])
    else:  # A sweep, whose cells end with the largest batch.
        for size, cell in cells.items():
            ratios = cell.split(" / ") if cell else []
            for batch, ratio in zip(["1,024", "32", "1"], reversed(ratios), strict=False):
                case = f"{size} of width {work}, batch {batch}"
                yield Race(block, section, case, "the fastest peer", float(ratio))
