"""``allow=`` for a backend whose own search knows nothing of masks.

The backend is asked for more neighbours than are wanted. If k of them are allowed, those are the k
nearest allowed keys. The host answers the other queries, and all of them if few keys are allowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ecore.backends._key_store import LockedKeyStore

Result = tuple[NDArray[np.float64], NDArray[np.int64]]

_MOST_FETCHED = 1024
_RESULTS_AT_ONCE = 1 << 20


def search_allowed(
    keys: LockedKeyStore,
    search: Callable[[NDArray[np.float32], int], Result],
    queries: NDArray[np.float32],
    k: int,
    mask: NDArray[np.bool_],
) -> Result:
    """Answers checked queries through an unfiltered `search`. The caller holds the keys' lock."""
    size, allowed = len(keys), keys.count_allowed(mask)
    if allowed == size:
        return search(queries, k)
    # If the allowed keys are spread evenly, this many neighbours nearly always include k of them.
    fetch = math.ceil((k + 3 * math.sqrt(k) + 3) * size / max(allowed, 1))
    # A native tree applies the mask itself, so a device beside it gains only on a short list.
    most = min(_MOST_FETCHED, 8 * k + 32) if keys.indexed else _MOST_FETCHED
    if fetch > most or fetch >= allowed or not len(queries):
        return keys.search(queries, k, mask)

    distances, slots = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)
    short = np.empty(len(queries), np.bool_)
    step = _RESULTS_AT_ONCE // fetch
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        found_distances, found = search(queries[rows], fetch)
        kept = (found >= 0) & (found < len(mask)) & mask.take(found, mode="clip")
        first = np.argsort(~kept, axis=1, kind="stable")[:, :k]
        distances[rows] = np.take_along_axis(found_distances, first, axis=1)
        slots[rows] = np.take_along_axis(found, first, axis=1)
        short[rows] = kept.sum(axis=1) < k
    if short.any():
        distances[short], slots[short] = keys.search(queries[short], k, mask)
    return distances, slots
