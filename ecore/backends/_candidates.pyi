from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore.backends import _key_store
from ecore.backends._base import Distances, Keys, SearchResult, Slots, Span

LARGEST_SAFE_NORM: float

def address_of(array: NDArray[Any]) -> int: ...
def overwritten_rows(slots: Slots, live: NDArray[np.bool_], row_after: Slots) -> Slots | None: ...
def centre_keys(
    keys: _key_store.LockedKeyStore, slots: Slots, centre: Keys
) -> tuple[Keys, NDArray[np.float32], float]: ...
def centre_queries(trip: list[Span], queries: Keys) -> tuple[Keys, Distances, float]: ...
def settle_trip(
    trip: list[Span],
    queries: Keys,
    norms: Distances,
    found: tuple[NDArray[np.float32], Slots],
    product_roundoff: float,
    results: SearchResult,
) -> NDArray[np.bool_] | None: ...
