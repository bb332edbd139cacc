"""Draws the steps and goals that SB3's own buffers would, with the same calls on NumPy's stream.

So a seeded run is the same run after the import is changed. The caller holds the memory's lock,
and the memory's ring of slots is read as SB3's arrays are: in rows of `num_envs` columns.
"""

# ruff: noqa: NPY002

from __future__ import annotations

import numpy as np
from numpy.random import randint
from numpy.typing import NDArray

from ecore import replay
from ecore.integrations.sb3._arrays import Handles, next_row

Integers = NDArray[np.int64]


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
    envs, size = memory.num_envs, len(memory)
    height, columns = memory.capacity // envs, np.arange(envs)
    # Each column's steps are one range of rows, which goes on past `height` if it wraps around.
    oldest = (memory._engine.next_position() - size) % memory.capacity
    starts = (oldest + envs - 1 - columns) // envs
    stops = (oldest + size + envs - 1 - columns) // envs
    starts += _lengths_by_column(memory, _cut_starts(memory))
    stops -= _lengths_by_column(memory, open_ends)
    stops = np.maximum(starts, stops)
    if (total := (stops - starts).sum()) == 0:
        return None
    slots = _find_slots(starts, stops, height, randint(0, total, count))
    handles: Handles = memory._engine.handles_at(slots)
    return handles


def _find_slots(starts: Integers, stops: Integers, height: int, ranks: Integers) -> Integers:
    """The slots of these ranks, counted row by row, within one range of rows for each column.

    Rows from `height` on wrap around. The cost does not depend on the ranges' lengths.
    """
    if len(starts) == 1:
        start, stop = int(starts[0]), int(stops[0])
        if start < height < stop:  # The rows that have wrapped around come first.
            return np.where(ranks < stop - height, ranks, ranks + start - (stop - height))
        return ranks + start % height

    # Split each range into the part before the wrap and the part after it.
    starts, stops = (
        np.array([np.minimum(row, height), np.maximum(row - height, 0)]) for row in (starts, stops)
    )
    # From one edge of a range to the next lies a band of rows, which all have the same columns.
    edges = np.concatenate([starts, stops], axis=None)
    order = edges.argsort()
    edges, widths = edges[order], np.where(order[:-1] < starts.size, 1, -1).cumsum()
    sizes = widths * (edges[1:] - edges[:-1])
    ends = sizes.cumsum()
    bands = ends.searchsorted(ranks, "right")
    rows, places = np.divmod(ranks - (ends - sizes)[bands], widths[bands])

    # List the columns of the bands that were drawn, one band after another.
    is_drawn = np.bincount(bands, minlength=len(sizes)) > 0
    tops = edges[:-1][is_drawn, None, None]
    listed = np.flatnonzero(((starts <= tops) & (tops < stops)).any(axis=1))
    columns = listed[(widths * is_drawn).cumsum()[bands] - widths[bands] + places] % starts.shape[1]
    return np.asarray((edges[bands] + rows) * starts.shape[1] + columns)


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


def _lengths_by_column(memory: replay.ReplayBuffer, handles: Handles) -> Integers:
    """The lengths of these steps' episodes, each at its column, and 0 at the other columns.

    It passes over an episode that `extend_from` has laid across the columns.
    """
    engine, envs = memory._engine, memory.num_envs
    found = np.zeros(envs, np.int64)
    if not len(handles):
        return found
    lengths: Integers = engine.places_in_episodes(handles)[1]
    if envs == 1:
        return lengths
    first, last = (
        engine.positions_of(engine.handles_in_episodes(handles, places))
        for places in (np.zeros_like(lengths), lengths - 1)
    )
    in_one_column = (last - first) % memory.capacity == (lengths - 1) * envs
    found[first[in_one_column] % envs] = lengths[in_one_column]
    return found


def draw_goals(memory: replay.ReplayBuffer, handles: Handles) -> Handles:
    """For each step, the step of its episode whose outcome becomes its goal."""
    places, lengths = memory._engine.places_in_episodes(handles)
    if (strategy := memory.hindsight.strategy) == "final":
        return memory._engine.handles_in_episodes(handles, lengths - 1)
    places = randint(places if strategy == "future" else 0, lengths)
    return memory._engine.handles_in_episodes(handles, places)
