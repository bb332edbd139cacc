"""Splits a draw over shards so that it follows the whole buffer's distribution."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._fields import Ragged
from ecore._fields.nesting import concatenated, indexed, map_leaves
from ecore.integrations.ray._replay_shard import handle_keys
from ecore.replay._nearest import Nearest


def owners_of_draws(
    random: np.random.Generator, draw: str, masses: NDArray[np.float64], count: int
) -> NDArray[np.int64]:
    """The shard of each of `count` draws, given each shard's total mass. Some mass is positive."""
    if draw == "distinct":  # Uniform only, so a mass is a number of steps.
        if count > masses.sum():
            raise ValueError(
                f"batch_size must be at most the {masses.sum():.0f} steps that can be drawn "
                f"without replacement, got {count}"
            )
        points = random.choice(int(masses.sum()), count, replace=False)
        return np.searchsorted(masses.cumsum(), points, side="right")
    shares = random.random(count)
    if draw == "stratified":
        shares = (random.permutation(count) + shares) / count
    edges = (masses / masses.max()).cumsum()
    owners = np.searchsorted(edges, shares * edges[-1], side="right")
    return np.asarray(np.minimum(owners, np.flatnonzero(masses)[-1]))  # Rounding may overshoot.


def global_handles(handles: Any, shard: int, count: int) -> NDArray[np.int64]:
    """A handle is its shard's own times the number of shards, plus the shard. -1 stays -1."""
    return np.where(handles < 0, -1, handles * count + shard)


def merged(parts: dict[int, Any], owners: NDArray[np.int64], count: int) -> Any:
    """Fresh arrays in which row i is the next unused row of the part `owners[i]`."""
    for shard, part in parts.items():
        for key in handle_keys(part):
            part[key] = global_handles(part[key], shard, count)
        if isinstance(part, dict) and "env_id" in part:
            part["env_id"] = np.where(part["env_id"] < 0, 0, part["env_id"] * count + shard)
    if all(isinstance(part, dict) and "step_rewards" in part for part in parts.values()):
        _pad_step_rewards(list(parts.values()))
    places = [np.flatnonzero(owners == shard) for shard in parts]

    def merge(*arrays: Any) -> Any:
        if isinstance(arrays[0], Ragged.Rows):
            return indexed(concatenated(*arrays), np.argsort(np.concatenate(places)))
        whole = np.empty((len(owners), *arrays[0].shape[1:]), arrays[0].dtype)
        for rows, array in zip(places, arrays, strict=True):
            whole[rows] = array
        return whole

    return map_leaves(merge, *parts.values())


def nearest_of_all(parts: list[Nearest], k: int) -> Nearest:
    """The k nearest of every shard's own k nearest. Ties go to the lower shard."""
    distances = np.hstack([own for own, _ in parts])
    handles = np.hstack([global_handles(own, s, len(parts)) for s, (_, own) in enumerate(parts)])
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(handles, order, 1)


def _pad_step_rewards(parts: list[dict[str, Any]]) -> None:
    """With an `n_step` for each row, a shard's "step_rewards" are as wide as its own longest."""
    widest = max(part["step_rewards"].shape[1] for part in parts)
    for part in parts:
        rewards = part["step_rewards"]
        padding = [(0, 0)] * rewards.ndim
        padding[1] = 0, widest - rewards.shape[1]
        part["step_rewards"] = np.pad(rewards, padding)
