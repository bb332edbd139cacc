from typing import Any, final

import numpy as np

@final
class Column:
    def __new__(cls, number: int, kind: object) -> Column: ...
    kind: Any
    holds_blobs: bool
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

@final
class Inputs: ...
