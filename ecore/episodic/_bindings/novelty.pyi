from typing import final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore.episodic._bindings.tables import Tables

@final
class Novelty:
    distances_seen: tuple[float, int]
    def __new__(
        cls, tables: Tables, *, k: int, epsilon: float, cluster_distance: float, offset: float,
        max_similarity: float,
    ) -> Novelty: ...  # fmt: skip
    def peek(self, keys: ArrayLike, env_ids: ArrayLike | None) -> NDArray[np.float64]: ...
    def observe(
        self, keys: ArrayLike, ended: ArrayLike, env_ids: ArrayLike | None
    ) -> NDArray[np.float64]: ...
