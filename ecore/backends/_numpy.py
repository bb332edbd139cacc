"""The ``numpy`` backend: a brute force, and the shortest example of an exact plug-in."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ecore.backends._base import KnnBackend

_DISTANCES_AT_ONCE = 1 << 21


class NumpyBackend(KnnBackend):
    """Compares every query with every key, in float64. It keeps nothing of its own."""

    name = "numpy"
    api_version = 1

    def candidates(self, queries: NDArray[np.float32], k: int) -> NDArray[np.int64]:
        slots = self.slots()
        keys = self.get(slots).astype(np.float64)
        step = max(1, _DISTANCES_AT_ONCE // len(keys))
        blocks = [
            _contenders(queries[start : start + step].astype(np.float64), keys, k)
            for start in range(0, len(queries), step)
        ]
        # Repeats are skipped, so a narrow block can be widened with copies of its last column.
        width = max(block.shape[1] for block in blocks)
        columns = [block.take(np.arange(width), axis=1, mode="clip") for block in blocks]
        return slots[np.concatenate(columns)]


def _contenders(
    queries: NDArray[np.float64], keys: NDArray[np.float64], k: int
) -> NDArray[np.int64]:
    """The rows of all keys that, for all that rounding lets us tell, are among the k nearest."""
    norms = np.einsum("ij,ij->i", queries, queries)[:, None] + np.einsum("ij,ij->i", keys, keys)
    distances = norms - 2 * queries @ keys.T
    error = norms * ((keys.shape[1] + 8) * 2.0**-50)
    lowest, highest = distances - error, distances + error
    limit = np.partition(highest, k - 1, axis=1)[:, k - 1, None]
    count = (lowest <= limit).sum(axis=1).max()
    return np.argpartition(lowest, count - 1, axis=1)[:, :count].copy()
