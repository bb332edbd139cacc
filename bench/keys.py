"""Keys of real Atari frames, as episodic control stores and queries them."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

import ecore
from bench.atari import CACHE, FRAME_SHAPE, recording

DIM = 64
#: Frames of play that give 140,000 distinct keys for the first two games, and 120,000 for the rest.
STORED_FRAMES = {
    "qbert": 292_000,
    "ms_pacman": 188_000,
    "frostbite": 174_000,
    "space_invaders": 152_000,
}
QUERY_FRAMES = 8_000


def atari_keys(game: str) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """(stored, queries): distinct keys of width 64, each array in the order of play.

    The queries come from the play that follows. None equals a stored key, since a memory finds
    those without a search.
    """
    frames = STORED_FRAMES[game]
    path = CACHE / f"{game}-keys-{frames}.npz"
    if not path.exists():
        project = ecore.RandomProjection(FRAME_SHAPE, DIM, seed=0)
        keys = project(recording(game, frames + QUERY_FRAMES).frames)
        _, first_seen = np.unique(keys.view(f"V{keys[0].nbytes}").ravel(), return_index=True)
        first_seen.sort()
        stored = first_seen < frames
        partial = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, stored=keys[first_seen[stored]], queries=keys[first_seen[~stored]])
        partial.replace(path)
    with np.load(path) as cached:
        return cached["stored"], cached["queries"]
