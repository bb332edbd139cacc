"""Knows which segment holds each item of a table, and so how much of each segment is still needed.

It takes two bytes an item, and eight more where the items' lengths vary.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.checkpoints import segments
from ecore._persistent.checkpoints.manifest import Segment, Table
from ecore._persistent.state import Indices


class Ledger:
    """Segments have numbers from 1, which are used again. An item counts one byte more than it
    has, so that a segment is needed exactly while it has live bytes.
    """

    def __init__(self, folder: Path, table: Table) -> None:
        """Reads the item numbers and lengths of the segments that the table has so far."""
        self.table = table
        #: Oldest first.
        self.segments: dict[int, Segment] = {}
        self._live = np.zeros(1, np.int64)
        self._owners: NDArray[Any] = np.zeros(table.num_items, np.uint16)
        self._varying = np.zeros(table.num_items if table.num_varying else 0, np.int64)
        places = [place for place, width in enumerate(table.widths.values()) if width is None]
        for segment in table.segments:
            items = segments.expand(*segments.read_runs(folder, segment))
            count = int(np.searchsorted(items, table.num_items))
            lengths = [segments.read_lengths(folder, table, segment, p)[:count] for p in places]
            self.add(segment, items[:count], lengths)

    def resize(self, table: Table) -> None:
        """Goes on to the same table with another number of items."""
        count, before = table.num_items, self.table.num_items
        self._release(np.arange(count, before))
        self.table = table
        if count > len(self._owners):
            more = count + count // 8 - len(self._owners)
            self._owners = np.pad(self._owners, (0, more))
            self._varying = np.pad(self._varying, (0, more if table.num_varying else 0))

    def add(self, segment: Segment, items: Indices, lengths: list[NDArray[Any]]) -> None:
        """Notes a newest segment, given its items' lengths in the arrays where they vary."""
        number = next(n for n in itertools.count(self._least_free()) if n not in self.segments)
        if number >= len(self._live):
            self._live = np.pad(self._live, (0, number + 1))
        if number > np.iinfo(self._owners.dtype).max:
            self._owners = self._owners.astype(np.uint32)
        self.segments[number] = segment
        self._release(items)
        self._owners[items] = number
        if lengths:
            self._varying[items] = sum(lengths, np.zeros_like(items))
        self._live[number] = self._costs(items).sum()

    def _least_free(self) -> int:
        return 1 + int(np.argmin(np.append(self._live[1:], 0) > 0))

    def _costs(self, items: Indices) -> Indices:
        costs = np.full(len(items), self.table.fixed_bytes + 1)
        return costs + self._varying[items] if self.table.num_varying else costs

    def _release(self, items: Indices) -> None:
        freed = np.bincount(self._owners[items], self._costs(items), len(self._live))
        self._live -= freed.astype(np.int64)
        self._owners[items] = 0

    def live_bytes(self, number: int) -> int:
        return int(self._live[number])

    def dead_bytes(self, number: int) -> int:
        segment = self.segments[number]
        held = segment.items + sum(segment.sizes[segments.array_part(self.table, 0) :])
        return held - self.live_bytes(number)

    def live_places(self, number: int, items: Indices) -> Indices:
        """Where those of a segment's items are that no newer segment has."""
        present = items[: np.searchsorted(items, self.table.num_items)]
        return np.flatnonzero(self._owners[present] == number)

    def drop_unneeded(self) -> None:
        self.segments = {n: segment for n, segment in self.segments.items() if self._live[n]}

    def listed(self) -> Table:
        return self.table._replace(segments=list(self.segments.values()))

    def total_bytes(self) -> int:
        """The bytes of all the table's arrays, as its segments hold them."""
        return int(self._live[1:].sum()) - self.table.num_items


def segments_to_clean(ledgers: list[Ledger], file_cost: int) -> list[tuple[Ledger, int]]:
    """The segments whose live items should move to new ones, so that they can be deleted.

    A segment wastes its dead bytes, and `file_cost` for being a file. Those that waste most for
    the bytes to move go first, until the folder wastes at most a quarter of what it needs, and no
    table more than it needs.
    """
    candidates, excess, folder_excess = [], {}, 0.0
    for ledger in ledgers:
        wastes = {number: ledger.dead_bytes(number) + file_cost for number in ledger.segments}
        needed, wasted = ledger.total_bytes(), sum(wastes.values())
        excess[ledger] = wasted - needed - 2 * file_cost
        folder_excess += wasted - needed / 4 - file_cost
        candidates += [(w / ledger.live_bytes(n), w, ledger, n) for n, w in wastes.items()]
    chosen = []
    for _, waste, ledger, number in sorted(candidates, key=lambda each: -each[0]):
        gains = len(ledger.segments) > 1 or waste > file_cost
        if gains and (folder_excess > 0 or excess[ledger] > 0):
            chosen.append((ledger, number))
            excess[ledger] -= waste
            folder_excess -= waste
    return chosen
