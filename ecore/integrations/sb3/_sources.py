"""Reads and checks the source of `extend_from`, a stretch at a time, in SB3's stored forms."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers

from ecore import replay
from ecore._fields.nesting import map_leaves
from ecore.integrations.sb3._forms import Forms, Steps

_STRETCH_BYTES = 1 << 24
_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Stretch(NamedTuple):
    """The arguments of a converter's `extend`, whose `first` marks where runs open, and any infos.

    Steps that have no environment axis all go to the first environment.
    """

    steps: Steps
    infos: Any = None


def require_same_actions(given: spaces.Space[Any], wanted: spaces.Space[Any]) -> None:
    """Stored actions are scaled by their space's bounds, so they mean nothing in another."""
    if given != wanted:
        raise ValueError(f"source's action space must be {wanted}, got {given}")


def require_storable(
    stretches: Iterable[Stretch], memory: replay.ReplayBuffer, needs_infos: bool, is_scaled: bool
) -> None:
    """Checks every step first, so that none is refused half way through."""
    for steps, infos in stretches:
        if infos is None and needs_infos:
            raise ValueError(
                "this buffer has copy_info_dict=True, but source kept no infos for "
                "compute_reward: build the algorithm with copy_info_dict=False"
            )
        extras = {"info_position": np.zeros(steps["first"].shape, int)} if needs_infos else None
        memory._converter.extend(**steps, extras=extras)
        if is_scaled and not -1 <= steps["action"].min() <= steps["action"].max() <= 1:
            raise ValueError(
                "source's actions must be scaled to [-1, 1], as an algorithm stores them, got "
                f"{steps['action'].min()} to {steps['action'].max()}. If they are the "
                "environment's own, put the steps in an ecore.ReplayBuffer, and pass that"
            )


def read_dataset(source: replay.ReplayBuffer, forms: Forms) -> Iterator[Stretch]:
    """The episodes of a buffer that holds an environment's own forms."""
    if source.durations:
        raise ValueError("source has durations, by which SB3's algorithms cannot discount")
    if source._config.reward is not None:
        raise ValueError(f"source must have one reward a step, got {source._config.reward}")
    for stretch in read_memory(source):
        yield Stretch(forms.from_env(stretch.steps))


def read_memory(source: replay.ReplayBuffer, infos: Any = None) -> Iterator[Stretch]:
    """The episodes of a memory, one after another. `infos` is its adapter's ring of them."""
    handles, ends = source._engine.runs()
    opens = np.zeros(len(handles) + 1, bool)
    opens[0] = opens[ends] = True
    count = max(_STRETCH_BYTES // source._layout.value_bytes, 1)
    fields = _KEYS if infos is None else (*_KEYS, "extras")
    for start in range(0, len(handles), count):
        places = np.arange(start, min(start + count, len(handles)))
        with source._lock:  # Another thread may have evicted some by now, which splits their run.
            is_live = source.is_live(handles[places])
            opens[places[~is_live] + 1] = True
            steps = source.get(handles[places[is_live]], n_step=1, fields=fields)
        found = None if infos is None else infos[steps.pop("extras")["info_position"]]
        if is_live.any():
            yield Stretch(steps | {"first": opens[places[is_live]], "env_ids": 0}, found)


def read_arrays(source: buffers.ReplayBuffer, n_envs: int) -> Iterator[Stretch]:
    """The rows of one of SB3's own buffers, oldest first: whole, if it has `n_envs` too."""
    arrays: Any = source.observations
    parts = arrays.values() if isinstance(arrays, dict) else [arrays]
    count = max(_STRETCH_BYTES // max(sum(part[0].nbytes for part in parts), 1), 1)
    # Under optimize_memory_usage, the newest next observation has taken the oldest step's place.
    oldest = source.pos + source.optimize_memory_usage if source.full else source.buffer_size
    stretches = [
        slice(start, min(start + count, stop))
        for begin, stop in ((oldest, source.buffer_size), (0, source.pos))
        for start in range(begin, stop, count)
    ]
    for envs in [slice(None)] if source.n_envs == n_envs else range(source.n_envs):
        left_at = None
        for rows in stretches:
            steps, infos = _read_rows(source, rows, envs)
            first = _find_resets(steps, left_at)
            left_at = map_leaves(operator.itemgetter(slice(-1, None)), steps["next_obs"])
            yield Stretch(steps | {"first": first, "env_ids": None if first.ndim > 1 else 0}, infos)


def _find_resets(steps: Steps, left_at: Any) -> NDArray[np.bool_]:
    """Which steps do not follow the last. SB3 resets at each `learn`, and sets no flag."""
    first = np.zeros(steps["reward"].shape, bool)

    def mark(rows: NDArray[np.bool_], obs: Any, last_next_obs: Any) -> None:
        bits = f"u{obs.itemsize}"  # A NaN then equals itself.
        differs = np.flatnonzero(obs.view(bits) != last_next_obs.view(bits))
        rows.flat[differs // (obs.size // max(rows.size, 1) or 1)] = True

    map_leaves(lambda a, b: mark(first[1:], a[1:], b[:-1]), steps["obs"], steps["next_obs"])
    if left_at is None:
        first[0] = True
    else:
        map_leaves(lambda a, b: mark(first[:1], a[:1], b), steps["obs"], left_at)
    return first


def _read_rows(source: Any, rows: slice, envs: Any) -> tuple[Steps, Any]:
    def read(arrays: Any, rows: Any = rows) -> Any:
        return map_leaves(lambda array: array[rows, envs], arrays)

    if source.optimize_memory_usage:
        following = np.arange(rows.start + 1, rows.stop + 1) % source.buffer_size
        next_obs = read(source.observations, following)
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
