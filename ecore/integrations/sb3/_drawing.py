"""Draws the steps and goals that SB3's own buffers would, with the same calls on NumPy's stream.

So a seeded run is the same run after the import is changed. The caller holds the memory's lock,
and the memory holds whole rows of `num_envs` steps.
"""

# ruff: noqa: NPY002

from __future__ import annotations

import numpy as np
from numpy.random import randint

from ecore import replay
from ecore.integrations.sb3._arrays import Handles, next_row


def draw_steps(memory: replay.ReplayBuffer, count: int, skips_oldest_row: bool) -> Handles:
    """Draws rows, and then an environment for each."""
    envs = memory.num_envs
    rows = len(memory) // envs
    if skips_oldest_row and rows > 1 and len(memory) == memory.capacity:
        slots = (randint(1, rows, count) + next_row(memory)) % rows
    else:
        slots = randint(0, rows, count)
    if envs > 1:
        slots = slots * envs + randint(0, envs, count)
    handles: Handles = memory._engine.handles_at(slots)
    return handles


def draw_from_whole_episodes(
    memory: replay.ReplayBuffer, count: int, open_ends: Handles
) -> Handles | None:
    """Leaves out the episodes in progress and those partly evicted. None if that leaves none."""
    engine, partial = memory._engine, open_ends
    if len(memory) == memory.capacity:
        oldest = (engine.next_position() + np.arange(memory.num_envs)) % memory.capacity
        oldest = engine.handles_at(oldest)
        opens_episode = memory.get(oldest, length=1, fields=["first"])["first"][:, 0]
        is_cut = (engine.places_in_episodes(oldest)[0] == 0) & ~opens_episode
        partial = np.concatenate([partial, oldest[is_cut]])
    lengths = engine.places_in_episodes(partial)[1]
    places = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    steps = engine.handles_in_episodes(np.repeat(partial, lengths), places)
    left_out = np.unique(engine.positions_of(steps))
    if len(left_out) == len(memory):
        return None
    ranks = randint(0, len(memory) - len(left_out), count)
    skipped = np.searchsorted(left_out - np.arange(len(left_out)), ranks, "right")
    handles: Handles = engine.handles_at(ranks + skipped)
    return handles


def draw_goals(memory: replay.ReplayBuffer, handles: Handles) -> Handles:
    """For each step, the step of its episode whose outcome becomes its goal."""
    places, lengths = memory._engine.places_in_episodes(handles)
    if (strategy := memory.hindsight.strategy) == "final":
        return memory._engine.handles_in_episodes(handles, lengths - 1)
    places = randint(places if strategy == "future" else 0, lengths)
    return memory._engine.handles_in_episodes(handles, places)
