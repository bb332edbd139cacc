import numpy as np
from numpy.typing import ArrayLike, NDArray

def discounted_sums(
    rewards: ArrayLike, count: int, gamma: float, name: str
) -> NDArray[np.float64]: ...
def visit_bonuses(
    counts: ArrayLike, matched: ArrayLike | None, beta: float, on_miss: float
) -> NDArray[np.float64]: ...
def pull_gradients(
    queries: ArrayLike, keys: ArrayLike, pulls: ArrayLike, dim: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
