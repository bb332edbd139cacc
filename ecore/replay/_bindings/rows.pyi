from typing import final

import numpy as np
from numpy.typing import NDArray

@final
class StepRows:
    shape: tuple[int, ...]
    needs_history: bool
    env_ids: NDArray[np.int64]
