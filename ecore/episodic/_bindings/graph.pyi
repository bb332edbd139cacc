from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore.episodic._bindings.tables import Tables

_Floats = NDArray[np.float64]
_Reading = tuple[_Floats, _Floats, NDArray[np.bool_], NDArray[np.int64]]

@final
class Graph:
    def __new__(
        cls, tables: Tables, num_actions: int, maximum: bool, gamma: float, tolerance: float
    ) -> Graph: ...
    num_edges: int
    pending: int
    nbytes: int
    def add(
        self, keys: ArrayLike, actions: ArrayLike, rewards: ArrayLike, next_keys: ArrayLike,
        terminated: ArrayLike, ids: ArrayLike | None, next_ids: ArrayLike | None, budget: int,
    ) -> NDArray[np.int64]: ...  # fmt: skip
    def remove(self, handles: ArrayLike) -> int: ...
    def sweep(self, budget: int) -> int: ...
    def read(
        self, keys: ArrayLike, ids: ArrayLike | None, k: int, bandwidth: float,
        pseudo_counts: bool, touch: bool, default: float,
    ) -> _Reading: ...  # fmt: skip
    def describe(self, handles: ArrayLike) -> _Reading: ...
    def passed_values(self, handles: ArrayLike) -> _Floats: ...
    def edges(self, handles: ArrayLike) -> tuple[NDArray[np.int32], _Floats]: ...
    def edge_columns(self, handles: ArrayLike) -> dict[str, NDArray[Any]]: ...
    def clear(self) -> None: ...
    def restore_states(self) -> None: ...
    def restore_edges(self, links: NDArray[np.int32], tallies: _Floats) -> None: ...
    def restore_values(
        self, slots: NDArray[np.int64], values: _Floats, passed: _Floats
    ) -> None: ...
