from typing import final

import numpy as np
from numpy.typing import NDArray

from ecore.replay._packed import PackedSteps

@final
class StepRows:
    shape: tuple[int, ...]
    env_ids: NDArray[np.int64]
    def pack(self) -> PackedSteps: ...
