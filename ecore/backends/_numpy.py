"""The ``numpy`` backend: a brute force, and the shortest example of an exact plug-in."""

from __future__ import annotations

from typing import Any

import numpy as np

from ecore.backends._base import Keys, KnnBackend, Slots

_DISTANCES_AT_ONCE = 1 << 21


class NumpyBackend(KnnBackend):
    """Compares every query with every key, by one matrix product over its own copy of the keys."""

    name = "numpy"
    api_version = 1

    def __init__(self, capacity: int, dim: int) -> None:
        super().__init__(capacity, dim)
        # Products of keys this wide could overflow float32.
        self._dtype: np.dtype[Any] = np.dtype(np.float32 if self.dim <= 8192 else np.float64)
        self._forget_keys()

    def _forget_keys(self) -> None:
        self._rows = np.empty((0, self.dim), self._dtype)
        self._norms = np.empty(0, self._dtype)  # Squared, and infinite for an empty slot.
        self._end = 0  # No slot from here on has held a key.

    def on_set(self, slots: Slots, keys: Keys) -> None:
        self._end = max(self._end, int(slots.max()) + 1)
        if self._end > len(self._rows):
            extra = min(self._end * 3 // 2, self.capacity) - len(self._rows)
            self._rows = np.pad(self._rows, [(0, extra), (0, 0)])
            self._norms = np.pad(self._norms, (0, extra), constant_values=np.inf)
        self._rows[slots] = keys
        self._norms[slots] = np.einsum("ij,ij->i", keys, keys, dtype=self._dtype)

    def on_remove(self, slots: Slots) -> None:
        self._norms[slots] = np.inf

    def on_clear(self) -> None:
        self._forget_keys()

    def index_nbytes(self) -> int:
        return self._rows.nbytes + self._norms.nbytes

    def candidates(self, queries: Keys, k: int) -> Slots:
        step = max(1, _DISTANCES_AT_ONCE // self._end)
        blocks = [self._contenders(queries[i : i + step], k) for i in range(0, len(queries), step)]
        if len(blocks) == 1:
            return blocks[0]
        # Repeats are skipped, so a narrow block can be widened with copies of its last column.
        columns = np.arange(max(block.shape[1] for block in blocks))
        return np.concatenate([block.take(columns, axis=1, mode="clip") for block in blocks])

    def _contenders(self, queries: Keys, k: int) -> Slots:
        """The slots of all keys that, for all that rounding lets us tell, are among the k nearest.

        A score is ‖x‖² − 2q·x. Its rounding error is below `share` of ‖x‖² + ‖q‖² + `floor`.
        """
        limits, norms = np.finfo(self._dtype), self._norms[: self._end]
        share, floor = (self.dim + 8) * 2 * float(limits.eps), 4 * float(limits.tiny / limits.eps)
        lowest = (-2 * queries) @ self._rows[: self._end].T
        lowest += norms * (1 - share)
        nearest = lowest.argpartition(k - 1, axis=1)[:, :k]
        highest = lowest[np.arange(len(queries))[:, None], nearest] + 2 * share * norms[nearest]
        own = np.einsum("ij,ij->i", queries, queries, dtype=self._dtype)
        limit = highest.max(axis=1) + 2 * share * (own + floor)
        contending = np.flatnonzero(lowest <= limit[:, None])
        if len(contending) == nearest.size:
            return nearest.copy()
        rows, slots = np.divmod(contending, self._end)
        places = np.arange(len(rows)) - rows.searchsorted(rows)
        padded = nearest[:, :1].repeat(places.max() + 1, axis=1)
        padded[rows, places] = slots
        return padded
