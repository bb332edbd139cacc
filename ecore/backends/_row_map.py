"""Packs the live slots into rows 0 to size - 1, so that a flat search never meets a hole."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ecore.backends._candidates import overwritten_rows

Indices = NDArray[np.int64]


class RowMap:
    """A bijection between stored slots and dense rows. Calls cost O(their own length)."""

    def __init__(self, capacity: int) -> None:
        # Zeroed pages cost nothing until written, so rows count from 1, and 0 stands for none.
        self._row_after = np.zeros(capacity, np.int64)
        self._slots = np.zeros(capacity, np.int64)
        self.size = 0

    @property
    def slots(self) -> Indices:
        """The slot of each row."""
        return self._slots[: self.size]

    @property
    def nbytes(self) -> int:
        return 2 * self.slots.nbytes

    def overwritten(self, slots: Indices, live: NDArray[np.bool_]) -> Indices | None:
        """The sorted rows of these changed slots, or None if any is new or now empty."""
        return overwritten_rows(slots, live, self._row_after)

    def update(self, stored: Indices, removed: Indices) -> Indices:
        """Apply changes to distinct slots, and return the rows that now hold another key, sorted.

        The removed ones must be present. A new slot takes a freed row, else one at the end.
        The last rows move into the other holes.
        """
        holes = self._row_after[removed] - 1
        self._row_after[removed] = 0
        fresh = stored[self._row_after[stored] == 0]
        size = self.size + len(fresh) - len(holes)

        beyond = self._slots[size : self.size]
        homeless = np.concatenate([fresh, beyond[self._row_after[beyond] > 0]])
        free = np.concatenate([np.sort(holes[holes < size]), np.arange(self.size, size)])
        self._slots[free] = homeless
        self._row_after[homeless] = free + 1
        self.size = size
        return np.union1d(free, self._row_after[stored] - 1)
