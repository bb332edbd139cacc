"""Picks out the races that the plot and the README show: the main wins, and every loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from bench.report.results import Results, Row

#: The parts whose wins the plot shows.
MAIN = "knn", "knn_learned", "knn_synthetic", "estimate", "episodic", "replay", "replay_frames"
#: This peer is tuned to a lower recall, so it never counts as the strongest. Losses to it do count.
REFERENCE = "hnswlib"


def strongest(rows: Iterable[Row]) -> list[Row]:
    """Each work's race against its strongest peer, from the rows of one section."""
    works: dict[str, list[Row]] = {}
    for row in rows:
        if row.race and row.race.peer != REFERENCE:
            works.setdefault(row.work, []).append(row)
    return [min(rivals, key=lambda row: row.race.ratio) for rivals in works.values()]


def main_wins(parts: Mapping[str, Results]) -> dict[str, list[Row]]:
    main = [part for name, part in parts.items() if name in MAIN]
    return _by_title(main, lambda rows: [row for row in strongest(rows) if row.race.ratio >= 1])


def losses(parts: Mapping[str, Results]) -> dict[str, list[Row]]:
    return _by_title(parts.values(), lambda rows: [x for x in rows if x.race and x.race.ratio < 1])


def _by_title(
    parts: Iterable[Results], pick: Callable[[list[Row]], list[Row]]
) -> dict[str, list[Row]]:
    picked: dict[str, list[Row]] = {}
    for part in parts:
        for section in part.sections:
            if rows := pick(section.rows):
                picked.setdefault(section.title, []).extend(rows)
    return picked
