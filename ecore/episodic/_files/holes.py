"""Saves and restores the slots that removals have left empty.

Slots break ties and are part of handles, so a memory resumes exactly only with its holes in place.
All else in a file names an entry by its rank: the number of its table's entries in lower slots.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.state import Source
from ecore.episodic._bindings.tables import Tables
from ecore.episodic._files.resizing import MAX_GENERATION, within


class Ranks:
    """Converts between one table's live slots and their ranks. It leaves -1 as it is."""

    def __init__(self, tables: Tables, table: int) -> None:
        self._holes = np.sort(tables.holes(table)[0])
        self._entries_below = self._holes - np.arange(len(self._holes))

    def of_slots(self, slots: NDArray[Any]) -> NDArray[np.int64]:
        return np.asarray(slots - np.searchsorted(self._holes, slots), np.int64)

    def to_slots(self, ranks: NDArray[Any]) -> NDArray[np.int64]:
        holes_below = np.searchsorted(self._entries_below, ranks, side="right")
        return np.asarray(ranks + holes_below, np.int64)


def hole_arrays(tables: Tables) -> dict[str, NDArray[Any]]:
    """The arrays to save. A memory without holes has none."""
    counts = tables.hole_counts()
    if not counts.any():
        return {}
    holes, generations = zip(*map(tables.holes, counts.nonzero()[0].tolist()), strict=True)
    return {
        "hole_counts": counts,
        "holes": np.concatenate(holes),
        "hole_generations": np.concatenate(generations),
    }


def restore_holes(tables: Tables, source: Source, sizes: NDArray[np.int64]) -> None:
    """Makes the saved holes in empty tables, which are then to take this many entries each."""
    if "hole_counts" not in source:
        return
    counts = source.read("hole_counts", np.int64, sizes.shape)
    fits = within(counts, tables.capacity) and within(sizes + counts, tables.capacity)
    source.require(fits, "a table's entries and holes are beyond its capacity")
    ends = counts.cumsum()
    all_holes = source.read("holes", np.int32, (int(ends[-1]),))
    generations = source.read("hole_generations", np.int64, all_holes.shape)
    source.require(within(generations, MAX_GENERATION), "a generation is out of range")
    for table in counts.nonzero()[0].tolist():
        rows = slice(ends[table] - counts[table], ends[table])
        holes, size = all_holes[rows], int(sizes[table])
        source.require(
            within(holes, size + len(holes) - 1) and len(np.unique(holes)) == len(holes),
            "holes must be distinct slots among their table's entries",
        )
        tables.restore_holes(table, size, holes, generations[rows])
