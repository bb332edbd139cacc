"""Converted calls as plain arrays, on their way from a collector to a buffer elsewhere."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray


class PackedSteps(NamedTuple):
    """The steps of `add` or `extend`, as `records` of shape (time, environment, bytes).

    A record holds the inputs that were given, side by side. `sizes` has the number and the bytes
    of each. `snapshots` is indexed by time and then by environment.
    """

    records: NDArray[np.uint8]
    sizes: list[tuple[int, int]]
    env_ids: NDArray[np.int64]
    pinned: bool
    traits: int  # The Trait flags of replay/steps.hpp.
    snapshots: list[list[bytes]] | None
    #: The bytes of each Text and Ragged, which no record holds: (time, environment), by input.
    entries: dict[int, NDArray[np.object_]]
    #: Under next-step autoreset, what the sender knows of each environment's first row: 1 if it
    #: only resets, 0 if it is a step, and else -1. A shard that has been restored needs it.
    resets: NDArray[np.int8] | None = None

    @property
    def length(self) -> int:
        return len(self.records)

    def at_times(self, index: Any) -> PackedSteps:
        """Some of the time steps. With snapshots, `index` must be a slice."""
        snapshots = self.snapshots and self.snapshots[index]
        return self._part(index)._replace(snapshots=snapshots)

    def in_lanes(self, lanes: NDArray[np.bool_], env_ids: NDArray[np.int64]) -> PackedSteps:
        """Some environments' steps, under new numbers. Shards need this, and have no snapshots."""
        resets = None if self.resets is None else self.resets[lanes]
        return self._part(np.s_[:, lanes])._replace(env_ids=env_ids, resets=resets)

    def _part(self, index: Any) -> PackedSteps:
        entries = {number: values[index] for number, values in self.entries.items()}
        return self._replace(records=self.records[index], entries=entries)


class Ending(NamedTuple):
    """A call to `end_episodes`."""

    env_ids: NDArray[np.int64]
    bootstrap: NDArray[np.float32] | None
    discard: bool

    def in_lanes(self, lanes: NDArray[np.bool_], env_ids: NDArray[np.int64]) -> Ending:
        """The call for some of the environments, under new numbers."""
        return Ending(
            env_ids, None if self.bootstrap is None else self.bootstrap[lanes], self.discard
        )


Call: TypeAlias = PackedSteps | Ending
