"""The keys that the kNN benchmarks search: real Atari frames, and noise.

Each function returns (stored, queries). No query equals a stored key, since a memory finds those
without a search.
"""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

import ecore
from bench.data.atari import CACHE, FRAME_SHAPE, recording

Keys = NDArray[np.float32]

DIM = 64
GAMES = {
    "qbert": "Q*bert",
    "ms_pacman": "Ms. Pac-Man",
    "frostbite": "Frostbite",
    "space_invaders": "Space Invaders",
}
#: Frames of play that give 140,000 distinct keys for the first two games, and 120,000 for the rest.
STORED_FRAMES = {
    "qbert": 292_000,
    "ms_pacman": 188_000,
    "frostbite": 174_000,
    "space_invaders": 152_000,
}
#: Frames of Ms. Pac-Man that give 217,000 distinct keys.
LONG_PLAY = 292_000
QUERY_FRAMES = 8_000
QUERIES = 1024


def atari_keys(game: str, frames: int | None = None) -> tuple[Keys, Keys]:
    """Distinct keys of width 64 in the order of play. Queries come from the play that follows."""
    frames = frames or STORED_FRAMES[game]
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


def gaussian(count: int = 1_000_000, dim: int = DIM) -> tuple[Keys, Keys]:
    """Noise, which has no structure to prune by."""
    points = np.random.default_rng(0).standard_normal((count + QUERIES, dim), np.float32)
    return points[:count], points[count:]


def uniform(count: int, dim: int) -> tuple[Keys, Keys]:
    """Noise that fills the unit cube."""
    points = np.random.default_rng(0).random((count + QUERIES, dim), np.float32)
    return points[:count], points[count:]


def like_atari(count: int, dim: int = DIM) -> tuple[Keys, Keys]:
    """A stand-in that needs no recording: a few axes hold most of its spread."""
    spreads = 1 / np.arange(1, dim + 1, dtype=np.float32)
    stored, queries = gaussian(count, dim)
    return stored * spreads, queries * spreads
