"""Cuts a saved frame store down to the frames that the steps being loaded still show."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.edited import EditedSource, Indices
from ecore.replay._bindings.state_io import FIRST_PATCH, MAX_PATCH_DEPTH

_STREAM_WORDS = 3  # In a stream's row, its frames' ids come after so many words.


def keep_shown_frames(edited: EditedSource, leaf: str) -> None:
    """Drops the other frames of a leaf such as "obs.0", and renumbers the rest in their order."""
    source, prefix = edited.original, f"frames.{leaf}."
    num_whole = source.shape(f"{prefix}whole", np.uint8, (None, None))[0]
    patches = source.read(f"{prefix}patches", np.uint32, (None, 3))
    streams = source.read(f"{prefix}streams", np.uint32, (None, None))
    leaves = [leaf, f"next_{leaf}"] if leaf.startswith("obs.") else [leaf]
    names = [f"{rows}.{one}" for rows in ("steps", "waiting") for one in leaves]
    names = [name for name in names if name in source]

    def positions(ids: NDArray[Any]) -> Indices:
        """Numbers the frames without gaps: the zero frame, the whole ones, and then the patches."""
        wide = ids.astype(np.int64)
        is_patch = wide >= FIRST_PATCH
        exists = np.where(is_patch, wide - FIRST_PATCH < len(patches), wide <= num_whole)
        source.require(exists.all(), "a frame id names no stored frame")
        return np.where(is_patch, wide - FIRST_PATCH + 1 + num_whole, wide)

    is_shown = np.zeros(1 + num_whole + len(patches), np.bool_)
    is_shown[positions(streams[:, _STREAM_WORDS:])] = True
    for name in names:
        for _, ids in edited.chunks(name, np.uint32, (None, None)):
            is_shown[positions(ids)] = True
    # A patch needs its base. Each round finds the next link of every chain.
    found = np.flatnonzero(is_shown[1 + num_whole :])
    for _ in range(MAX_PATCH_DEPTH):
        bases = positions(patches[found, 0])
        bases = bases[~is_shown[bases]]
        is_shown[bases] = True
        found = bases[bases > num_whole] - 1 - num_whole
    source.require(not len(found), "a chain of frame patches is circular or too long")

    kept_whole = np.flatnonzero(is_shown[1 : 1 + num_whole])
    kept_patches = np.flatnonzero(is_shown[1 + num_whole :])
    new_ids = np.zeros(len(is_shown), np.uint32)
    new_ids[1 + kept_whole] = 1 + np.arange(len(kept_whole))
    new_ids[1 + num_whole + kept_patches] = FIRST_PATCH + np.arange(len(kept_patches))

    def renumbered(ids: NDArray[Any]) -> NDArray[Any]:
        return new_ids[positions(ids)]

    for name in names:
        edited.change(name, renumbered)
    streams[:, _STREAM_WORDS:] = renumbered(streams[:, _STREAM_WORDS:])
    edited.put(f"{prefix}streams", streams)
    edited.keep_rows(f"{prefix}whole", num_whole, kept_whole)
    rows = patches[kept_patches]
    rows[:, 0] = renumbered(rows[:, 0])
    stops = patches[:, 1].cumsum(dtype=np.int64)[kept_patches]
    num_pieces = int(patches[:, 1].sum(dtype=np.int64))
    edited.keep_spans(f"{prefix}pieces", num_pieces, (stops - rows[:, 1], stops))
    edited.put(f"{prefix}patches", rows)
