"""Real Atari play for the benchmarks, recorded once by a seeded random policy and cached."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CACHE = Path(os.environ.get("ECORE_BENCH_CACHE", Path.home() / ".cache" / "ecore-bench"))
FRAME_SHAPE = (84, 84)


class Recording(NamedTuple):
    """One row per frame. Row i holds a frame and the action, reward and ending that led to it.

    `first` marks an episode's opening frame, which no action led to. `frames` is memory-mapped.
    """

    frames: NDArray[np.uint8]
    actions: NDArray[np.int64]
    rewards: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    first: NDArray[np.bool_]


def recording(game: str, rows: int) -> Recording:
    """The first `rows` frames of the game's one seeded run, played now if not yet cached."""
    folder = CACHE / game
    if not folder.exists() or len(np.load(folder / "first.npy", mmap_mode="r")) < rows:
        _record(game, rows, folder)
    return Recording(
        *(np.load(folder / f"{name}.npy", mmap_mode="r")[:rows] for name in Recording._fields)
    )


def _play(game: str) -> Iterator[tuple[Any, ...]]:
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv(game, 1, num_threads=1, stack_num=1, reward_clipping=False)
    rng = np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    yield obs[0, 0], 0, 0.0, False, True
    ended = False
    while True:
        action = rng.integers(env.single_action_space.n, size=1)
        obs, reward, terminated, truncated, _ = env.step(action)
        yield obs[0, 0], action[0], reward[0], terminated[0], ended
        ended = terminated[0] or truncated[0]


def _record(game: str, rows: int, folder: Path) -> None:
    from tqdm import trange

    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    shapes = [(rows, *FRAME_SHAPE)] + [(rows,)] * 4
    dtypes = ["uint8", "int64", "float32", "bool", "bool"]
    columns = [
        np.lib.format.open_memmap(partial / f"{name}.npy", "w+", dtype, shape)
        for name, dtype, shape in zip(Recording._fields, dtypes, shapes, strict=True)
    ]
    steps = trange(rows, desc=f"recording {game}", disable=None)
    for i, row in zip(steps, _play(game), strict=False):
        for column, value in zip(columns, row, strict=True):
            column[i] = value
    for column in columns:
        column.flush()
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
