"""Reads a buffer's episodes out one at a time, while it may go on changing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ecore.replay._buffer import ReplayBuffer

Handles = NDArray[np.int64]
#: `extend`'s arguments for some steps, or None if none is left, and how many handles that used up.
Stretch = tuple[dict[str, Any] | None, int]


def read_runs(
    read: Callable[[Handles], Stretch], handles: Handles, ends: NDArray[np.int64]
) -> Iterator[dict[str, Any]]:
    """Yields what is left of each run of these handles. `read` does as `read_stretch`."""
    start = 0
    for end in ends:
        while start < end:
            episode, used = read(handles[start:end])
            start += used
            if episode is not None:
                yield episode
            del episode  # Otherwise it would stay in memory while the next is read.


def read_stretch(buffer: ReplayBuffer, run: Handles) -> Stretch:
    """The first stretch of a run's steps that are still stored. Such neighbours stay linked."""
    with buffer._lock:
        live = np.append(buffer.is_live(run), False)
        if not live.any():
            return None, len(run)
        start = int(live.argmax())
        stop = start + int(live[start:].argmin())
        first = int(run[start])
        episode = buffer.get(first, length=stop - start, fields=buffer._layout.episode_keys)
        if buffer.snapshots:
            episode["snapshot"] = buffer.get_snapshots(run[start:stop])
        if buffer.demonstrations is not None:
            episode["pinned"] = bool(buffer.get(first, n_step=1, fields=["pinned"])["pinned"])
        return episode, stop
