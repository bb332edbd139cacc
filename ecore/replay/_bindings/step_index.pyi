from typing import final

import numpy as np
from numpy.typing import NDArray

from ecore.backends import KnnBackend
from ecore.replay._bindings.engine import Engine

@final
class StepIndex:
    def __new__(cls, engine: Engine, backend: KnnBackend) -> StepIndex: ...
    def index_loaded_steps(self) -> None: ...
    def search(
        self, queries: NDArray[np.float32], k: int, pinned_only: bool
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]: ...
