"""Reads a buffer's episodes out one at a time, while it may go on changing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore.replay._bindings.engine import Engine
from ecore.replay._config import Config
from ecore.replay._layout import Layout

Handles = NDArray[np.int64]
#: `extend`'s arguments for some steps, or None if none is left, and how many handles that used up.
Stretch = tuple[dict[str, Any] | None, int]


def read_runs(
    read: Callable[[Handles], Stretch], handles: Handles, ends: NDArray[np.int64]
) -> Iterator[dict[str, Any]]:
    """Yields what is left of each run of these handles. `read` does as `read_stretch`."""
    start = 0
    for end in map(int, ends):
        while start < end:
            episode, used = read(handles[start:end])
            start += used
            if episode is not None:
                yield episode
            del episode  # Otherwise it would stay in memory while the next is read.


class RunReader(NamedTuple):
    config: Config
    layout: Layout
    engine: Engine
    get: Callable[..., dict[str, Any]]

    def read_stretch(self, run: Handles) -> Stretch:
        """The first stretch of a run's steps that are still stored.

        Consecutive steps that are still stored can be read as one sequence.
        """
        with self.engine.lock:
            live = self.engine.is_live(run).tobytes() + b"\0"  # Bytes are quicker to search.
            if (start := live.find(1)) < 0:
                return None, len(run)
            stop = live.find(0, start)
            first = int(run[start])
            episode = self.get(first, length=stop - start, fields=self.layout.episode_keys)
            if self.config.snapshots:
                episode["snapshot"] = self.engine.snapshots(run[start:stop])
            if self.config.demonstrations is not None:
                episode["pinned"] = bool(self.get(first, n_step=1, fields=["pinned"])["pinned"])
            return episode, stop
