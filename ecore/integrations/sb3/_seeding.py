"""Notices an algorithm's `set_random_seed`, which tells its buffer nothing.

SB3's own buffer follows it by drawing from NumPy's global stream. This one has a stream of its own.
But the call also gives a new generator to the action space, which the buffer shares with the
algorithm, and that generator remembers its seed.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

_MAX_SEED = 2**32 - 1  # NumPy's global stream takes no more. An unseeded space has 128 bits.


def draw_seed(source: Any = np.random) -> int:
    """A buffer's seed, from NumPy's global stream or from one like it."""
    return int(source.randint(2**31))


class SeedWatch:
    def __init__(self, action_space: spaces.Space[Any]) -> None:
        self._space = action_space
        self._generator, self._torch_seed = action_space.np_random, torch.initial_seed()

    def current(self) -> int | None:
        """The seed of a buffer built just after the last seeding, or None if there was none."""
        seed = self._algorithms_seed()
        return None if seed is None else draw_seed(np.random.RandomState(seed))

    def news(self) -> int | None:
        """As `current`, but None unless the algorithm was seeded since the last look."""
        if self._space.np_random is self._generator:
            return None
        before = self._torch_seed
        self._generator, self._torch_seed = self._space.np_random, torch.initial_seed()
        # Seeding the space alone, for its random actions, leaves torch's seed as it was.
        space_alone = self._torch_seed == before != self._algorithms_seed()
        return None if space_alone else self.current()

    def _algorithms_seed(self) -> int | None:
        seed = getattr(self._generator.bit_generator.seed_seq, "entropy", None)
        return seed if isinstance(seed, int) and seed <= _MAX_SEED else None
