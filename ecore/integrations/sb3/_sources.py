"""Reads and checks the source of `extend_from`, a stretch at a time, in SB3's stored forms."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers

from ecore import replay
from ecore._fields.nesting import map_leaves
from ecore.integrations.sb3._forms import Forms, Steps

_STRETCH_BYTES = 1 << 24
_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Stretch(NamedTuple):
    """`extend`'s arguments, any infos, and the environments that end here: by default all."""

    steps: Steps
    infos: Any = None
    ended: Any = None

    @property
    def env_ids(self) -> int | None:
        """Steps that have no environment axis all go to the first environment."""
        return 0 if self.steps["reward"].ndim == 1 else None


def require_same_actions(given: spaces.Space[Any], wanted: spaces.Space[Any]) -> None:
    """Stored actions are scaled by their space's bounds, so they mean nothing in another."""
    if given != wanted:
        raise ValueError(f"source's action space must be {wanted}, got {given}")


def require_storable(
    stretches: Iterator[Stretch],
    memory: replay.ReplayBuffer,
    action_space: spaces.Space[Any],
    needs_infos: bool,
) -> None:
    """Tries every step on a memory of one row, so that none is refused half way through."""
    obs = map_leaves(lambda spec: replay.Field(spec.shape, spec.dtype), memory.obs_spec)
    action, n_envs = memory.action_spec, memory.num_envs
    if isinstance(action_space, spaces.Box) and not len(memory):
        action = replay.Field(action.shape)  # The first step would make it so.
    options: dict[str, Any] = {"num_envs": n_envs, "autoreset": "disabled"}
    if (index := memory.index) is not None:  # It refuses some keys.
        options["index"] = dataclasses.replace(index, backend="numpy", backend_options=None)
    trial = replay.ReplayBuffer(n_envs, obs=obs, action=action, **options)
    for stretch in stretches:
        if stretch.infos is None and needs_infos:
            raise ValueError(
                "this buffer has copy_info_dict=True, but source kept no infos for "
                "compute_reward: build the algorithm with copy_info_dict=False"
            )
        trial.extend(**stretch.steps, env_ids=stretch.env_ids)
        trial.end_episodes()


def read_dataset(source: replay.ReplayBuffer, forms: Forms) -> Iterator[Stretch]:
    """The episodes of a buffer that holds an environment's own forms."""
    if source.durations:
        raise ValueError("source has durations, by which SB3's algorithms cannot discount")
    if source._config.reward is not None:
        raise ValueError(f"source must have one reward a step, got {source._config.reward}")
    for episode in source.iter_episodes():
        yield Stretch(forms.from_env({key: episode[key] for key in _KEYS}))


def read_memory(source: replay.ReplayBuffer, infos: Any = None) -> Iterator[Stretch]:
    """The episodes of another adapter's memory. `infos` is that adapter's ring of them."""
    for episode in source.iter_episodes():
        found = None if infos is None else infos[episode["extras"]["info_position"]]
        yield Stretch({key: episode[key] for key in _KEYS}, found)


def read_arrays(source: buffers.ReplayBuffer, n_envs: int) -> Iterator[Stretch]:
    """The rows of one of SB3's own buffers, oldest first: whole, if it has `n_envs` too."""
    rows = (np.arange(source.size()) + source.pos * source.full) % source.buffer_size
    if source.optimize_memory_usage and source.full:
        rows = rows[1:]  # The newest step's next observation has taken the oldest one's place.
    arrays: Any = source.observations
    parts = arrays.values() if isinstance(arrays, dict) else [arrays]
    count = max(_STRETCH_BYTES // max(sum(part[0].nbytes for part in parts), 1), 1)
    for envs in [slice(None)] if source.n_envs == n_envs else range(source.n_envs):
        for start in range(0, len(rows), count):
            # One row more shows whether the last one is continued.
            steps, infos = _read_rows(source, rows[start : start + count + 1], envs)
            yield from _split_at_resets(steps, infos, count)


def _split_at_resets(steps: Steps, infos: Any, count: int) -> Iterator[Stretch]:
    """The first `count` rows. SB3 resets its environments at each `learn`, and sets no flag."""
    flagged = steps["terminated"] | steps["truncated"]
    is_cut = np.zeros_like(flagged)
    is_cut[-1] = True

    def compare(obs: Any, next_obs: Any) -> None:
        differs = (obs[1:] != next_obs[:-1]) & ~(np.isnan(obs[1:]) & np.isnan(next_obs[:-1]))
        is_cut[:-1] |= differs.any(axis=tuple(range(flagged.ndim, obs.ndim)))

    map_leaves(compare, steps["obs"], steps["next_obs"])
    is_cut = (is_cut & ~flagged).reshape(len(flagged), -1)[:count]
    stops = np.union1d(np.flatnonzero(is_cut.any(axis=1)) + 1, [len(is_cut)])
    for start, stop in itertools.pairwise([0, *stops]):
        part = map_leaves(operator.itemgetter(slice(start, stop)), steps)
        ended = np.flatnonzero(is_cut[stop - 1])
        yield Stretch(part, None if infos is None else infos[start:stop], ended)


def _read_rows(source: Any, rows: Any, envs: Any) -> tuple[Steps, Any]:
    def read(arrays: Any, rows: Any = rows) -> Any:
        return map_leaves(lambda array: array[rows, envs], arrays)

    if source.optimize_memory_usage:
        next_obs = read(source.observations, (rows + 1) % source.buffer_size)
    else:
        next_obs = read(source.next_observations)
    truncated = read(source.timeouts) != 0
    steps = {
        "obs": read(source.observations),
        "action": read(source.actions),
        "reward": read(source.rewards),
        "next_obs": next_obs,
        "terminated": (read(source.dones) != 0) & ~truncated,
        "truncated": truncated,
    }
    return steps, read(source.infos) if getattr(source, "copy_info_dict", False) else None
