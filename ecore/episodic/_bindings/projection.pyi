import numpy as np
from numpy.typing import ArrayLike, NDArray

def project(
    signs: NDArray[np.uint8], input_shape: tuple[int, ...], dim: int, observations: ArrayLike
) -> NDArray[np.float32]: ...
