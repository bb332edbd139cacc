"""Reads Gymnasium's spaces, environments and `info` dicts, without importing Gymnasium."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ecore.replay._fields import Field, Frames

_ARRAY_SPACES = {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}
_AUTORESET_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}
_MIN_FRAME_BYTES = 64  # Below this, sharing frames saves less than their ids cost.
_MAX_CHANNELS = 32
_FRAME_NUMBER = "episode_frame_number"


def _gymnasium_classes(value: object) -> set[str]:
    """The names of the Gymnasium (or Gym) classes that `value` is an instance of."""
    return {
        cls.__name__
        for cls in type(value).__mro__
        if cls.__module__.partition(".")[0] in ("gymnasium", "gym")
    }


def is_space(value: object) -> bool:
    return "Space" in _gymnasium_classes(value)


def from_space(space: Any, *, images: bool = False) -> Any:
    """The Field, or the nested dict or tuple of them, that holds a space's samples exactly.

    With `images`, uint8 images become compressed Frames. Raises TypeError for a space whose
    samples have no fixed shape.
    """
    kinds = _gymnasium_classes(space)
    if "Dict" in kinds:
        return {key: from_space(part, images=images) for key, part in space.spaces.items()}
    if "Tuple" in kinds:
        return tuple(from_space(part, images=images) for part in space.spaces)
    if not kinds & _ARRAY_SPACES:
        raise TypeError(
            "a space must be a Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, "
            f"got {space!r}"
        )
    shape = tuple(map(int, space.shape))
    if images and "Box" in kinds:
        return observation_field(shape, space.dtype)
    return Field(shape, space.dtype)


def observation_field(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Field | Frames:
    """Compressed Frames for what looks like a uint8 image, and else a Field."""
    if dtype == np.uint8 and len(shape) >= 2:
        stack, axis = _likely_stacking(shape)
        if math.prod(shape) >= max(stack, 1) * _MIN_FRAME_BYTES:
            return Frames(shape, dtype, stack=stack, axis=axis, compress=True)
    return Field(shape, dtype)


def _likely_stacking(shape: tuple[int, ...]) -> tuple[int, int]:
    """Guesses an image's (stack, axis). A wrong guess costs memory, never exactness."""
    if len(shape) != 3:
        return (shape[0], 0) if len(shape) > 3 else (1, 0)
    first, _, last = shape
    if min(first, last) > _MAX_CHANNELS:
        return 1, 0
    if first <= last:
        # Three or six planes may be grey frames, and splitting colour planes costs little.
        return (first // 3 if first in (9, 12) else first), 0
    stack = last // 3 if last % 3 == 0 else last
    return (stack, 2) if stack > 1 else (1, 0)


def env_options(env: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """ReplayBuffer's keyword arguments for an environment, with the caller's `options` on top."""
    found: dict[str, Any] = {}
    if hasattr(env, "single_observation_space"):
        obs, action = env.single_observation_space, env.single_action_space
        found["num_envs"] = env.num_envs
        if "autoreset" not in options:
            found["autoreset"] = _vector_autoreset(env)
    elif hasattr(env, "step_wait"):
        raise TypeError(
            "env must be a Gymnasium environment or vector environment, got a "
            f"{type(env).__name__}: for Stable-Baselines3, use ecore.integrations.sb3"
        )
    elif hasattr(env, "observation_space") and hasattr(env, "action_space"):
        obs, action = env.observation_space, env.action_space
        if _has_autoreset_wrapper(env):
            found["autoreset"] = "next_step"
    else:
        raise TypeError(f"env must be a Gymnasium environment or vector environment, got {env!r}")
    return {
        **found,
        **options,
        "obs": _declare(obs, options.get("obs"), "obs"),
        "action": _declare(action, options.get("action"), "action"),
    }


def _declare(space: Any, override: Any, name: str) -> Any:
    """The override where there is one, key by key in a Dict space, and else the space's own."""
    if override is None:
        return from_space(space, images=name.startswith("obs"))
    if "Dict" not in _gymnasium_classes(space) or not isinstance(override, dict):
        return override
    if unknown := [key for key in override if key not in space.spaces]:
        raise ValueError(
            f"{name} must use the keys of the environment's space, {list(space.spaces)}, "
            f"got {unknown}"
        )
    return {
        key: _declare(part, override.get(key), f"{name}[{key!r}]")
        for key, part in space.spaces.items()
    }


def _vector_autoreset(envs: Any) -> str:
    # The attribute comes first: ale-py writes its mode into a metadata dict that is shared.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    if mode is None:
        mode = getattr(envs, "metadata", {}).get("autoreset_mode")
    name = _AUTORESET_MODES.get(str(getattr(mode, "value", mode)))
    if name is None:
        raise ValueError(
            f"the vector environment's autoreset mode is {mode!r}: "
            "pass autoreset='next_step', 'same_step' or 'disabled'"
        )
    return name


def _has_autoreset_wrapper(env: Any) -> bool:
    while "Wrapper" in (kinds := _gymnasium_classes(env)):
        if "Autoreset" in kinds:
            return True
        env = env.env
    return False


def frame_numbers(info: Any) -> Any:
    """Each row's frame number within its game, if `info` may report a lost life with no reset."""
    if isinstance(info, Mapping):
        return _frame_number(info)
    if not isinstance(info, list | tuple) or not all(isinstance(one, Mapping) for one in info):
        raise TypeError(f"info must be a dict or a list of dicts, got {type(info).__name__}")
    numbers = [_frame_number(one) for one in info]
    return None if any(number is None for number in numbers) else numbers


def _frame_number(info: Mapping[str, Any]) -> Any:
    # Only ale-py's own vector environment, which adds "env_id", goes on without a reset. Gymnasium
    # resets separate emulators at every termination, even if a wrapper keeps their game running.
    separate_emulators = "frame_number" in info and "env_id" not in info
    return None if separate_emulators else info.get(_FRAME_NUMBER)


def final_observation(info: Any, row: int | None, rows: int) -> Any:
    """The last observation of the episode that ended in one of `rows`, or None if it is missing.

    `info` is a dict, or a list with one for each row. A `row` of None means no row axis.
    """
    try:
        if isinstance(info, Mapping):
            return info["final_obs"] if row is None else _pick(info["final_obs"], row, rows)
        return _pick(info, row or 0, rows)["final_obs"]
    except (LookupError, TypeError):
        return None


def _pick(entries: Any, row: int, rows: int) -> Any:
    if isinstance(entries, Mapping):
        return {key: _pick(part, row, rows) for key, part in entries.items()}
    if len(entries) != rows:
        raise ValueError(
            f"info must have a 'final_obs' entry for each of the {rows} environments in this "
            f"call, in their order, got {len(entries)}"
        )
    return entries[row]
