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
    left_out = _positions_of_episodes(memory, np.concatenate([open_ends, _cut_starts(memory)]))
    if (size := len(memory) - len(left_out)) == 0:
        return None
    ranks = randint(0, size, count)
    skipped = (left_out - np.arange(len(left_out))).searchsorted(ranks, "right")
    handles: Handles = memory._engine.handles_at(ranks + skipped)
    return handles


def _cut_starts(memory: replay.ReplayBuffer) -> Handles:
    """The oldest stored step of each episode that has lost its first."""
    engine, capacity = memory._engine, memory.capacity
    if len(memory) < capacity:
        return np.empty(0, np.int64)
    oldest: Handles = engine.handles_at(
        (engine.next_position() + np.arange(memory.num_envs)) % capacity
    )
    opens_episode = memory.get(oldest, length=1, fields=("first",))["first"][:, 0]
    return np.asarray(oldest[(engine.places_in_episodes(oldest)[0] == 0) & ~opens_episode])


def _positions_of_episodes(memory: replay.ReplayBuffer, handles: Handles) -> Handles:
    """The positions of all the steps in these steps' episodes, in order and without repeats."""
    if not len(handles):
        return handles
    engine = memory._engine
    lengths = engine.places_in_episodes(handles)[1]
    stops = lengths.cumsum()
    places = np.arange(stops[-1]) - (stops - lengths).repeat(lengths)
    steps = engine.handles_in_episodes(handles.repeat(lengths), places)
    return np.unique(engine.positions_of(steps))


def draw_goals(memory: replay.ReplayBuffer, handles: Handles) -> Handles:
    """For each step, the step of its episode whose outcome becomes its goal."""
    places, lengths = memory._engine.places_in_episodes(handles)
    if (strategy := memory.hindsight.strategy) == "final":
        return memory._engine.handles_in_episodes(handles, lengths - 1)
    places = randint(places if strategy == "future" else 0, lengths)
    return memory._engine.handles_in_episodes(handles, places)
