"""Passes an algorithm's seeds on to its buffer.

SB3's own buffer follows `set_random_seed` by drawing from NumPy's global stream. This one has a
stream of its own, and SB3 tells it nothing, so the algorithms' method is extended to do so.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

# `set_random_seed` leaves `algorithm.seed` as it was. An attribute would enter the model's files.
_latest_seeds: dict[int, int] = {}  # By the algorithm's id, as a subclass need not be hashable.


def draw_seed(source: Any = np.random) -> int:
    """A buffer's seed, from NumPy's global stream or from one like it."""
    return int(source.randint(2**31))


def seed_of(algorithm: OffPolicyAlgorithm | None) -> int | None:
    """What the algorithm was last seeded with, if anything."""
    return None if algorithm is None else _latest_seeds.get(id(algorithm), algorithm.seed)


def after_each_seeding(notify: Callable[[Any, int], None]) -> None:
    """Has every off-policy algorithm's `set_random_seed` end with `notify(its buffer, seed)`."""
    original = OffPolicyAlgorithm.set_random_seed

    @functools.wraps(original)
    def set_random_seed(self: OffPolicyAlgorithm, seed: int | None = None) -> None:
        original(self, seed)
        if seed is not None:
            if id(self) not in _latest_seeds:
                weakref.finalize(self, _latest_seeds.pop, id(self))
            _latest_seeds[id(self)] = seed
            notify(getattr(self, "replay_buffer", None), seed)

    OffPolicyAlgorithm.set_random_seed = set_random_seed  # type: ignore[assignment, method-assign]
