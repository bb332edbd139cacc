"""Converted steps as plain arrays, on their way from a collector to a buffer elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class PackedSteps(NamedTuple):
    """`arrays` has the bytes of each input that was given, as (time, environment, bytes)."""

    arrays: dict[int, NDArray[np.uint8]]
    env_ids: NDArray[np.int64]
    pinned: bool
    may_hold_resets: bool

    @property
    def length(self) -> int:
        return len(next(iter(self.arrays.values())))

    def select(self, index: Any, env_ids: NDArray[np.int64]) -> PackedSteps:
        """Some of the rows, as steps of these environments."""
        arrays = {key: array[index] for key, array in self.arrays.items()}
        return self._replace(arrays=arrays, env_ids=env_ids)

    def time_steps(self) -> Iterator[PackedSteps]:
        return (self.select(np.s_[t : t + 1], self.env_ids) for t in range(self.length))


def joined(queue: Iterable[PackedSteps]) -> Iterator[PackedSteps]:
    """The same steps in the same order, with neighbours joined in time wherever they are alike."""

    def kind(steps: PackedSteps) -> object:
        return list(steps.arrays), steps.env_ids.tolist(), steps.pinned, steps.may_hold_resets

    for _, group in itertools.groupby(queue, kind):
        run = list(group)
        arrays = {key: np.concatenate([one.arrays[key] for one in run]) for key in run[0].arrays}
        yield run[0]._replace(arrays=arrays)
