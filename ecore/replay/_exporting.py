"""Reads a buffer's episodes out one at a time, while it may go on changing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ecore.replay._buffer import ReplayBuffer


def read_runs(
    buffer: ReplayBuffer, handles: NDArray[np.int64], ends: NDArray[np.int64]
) -> Iterator[dict[str, Any]]:
    """Yields what is left of each run of these handles. No lock is held between runs."""
    start = 0
    for end in ends:
        while start < end:
            with buffer._lock:
                # Steps may have gone since the runs were listed. Neighbours that both remain
                # are still linked.
                live = np.append(buffer._engine.is_live(handles[start:end]), False)
                if not live.any():
                    break
                skipped = int(live.argmax())
                length = int(live[skipped:].argmin())
                start += skipped + length
                episode = _read_run(buffer, handles[start - length : start])
            yield episode
            del episode  # Otherwise it would stay in memory while the next is read.
        start = int(end)


def _read_run(buffer: ReplayBuffer, handles: NDArray[np.int64]) -> dict[str, Any]:
    first = int(handles[0])
    episode = buffer.get(first, length=len(handles), fields=buffer._layout.episode_keys)
    if buffer.snapshots:
        episode["snapshot"] = buffer.get_snapshots(handles)
    if buffer.demonstrations is not None:
        episode["pinned"] = bool(buffer.get(first, n_step=1, fields=["pinned"])["pinned"])
    return episode
