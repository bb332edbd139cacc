"""Converts steps between an environment's forms and those that an SB3 algorithm stores.

The algorithm scales a Box's actions to [-1, 1] and flattens them, moves an image's channels to the
front, and gives a Discrete value an axis. It stores observations and rewards before VecNormalize.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize, VecTransposeImage

from ecore import replay

Steps = dict[str, Any]

#: The forms of each memory that an algorithm fills, so that it is never taken for a plain buffer.
FORMS_OF: weakref.WeakKeyDictionary[replay.ReplayBuffer, Forms] = weakref.WeakKeyDictionary()


def env_observation_space(env: Any) -> spaces.Space[Any]:
    """A vector environment's observation space, before its images are transposed or normalised."""
    while isinstance(env, VecEnvWrapper) and (
        isinstance(env, VecTransposeImage | VecNormalize)
        or env.observation_space == env.venv.observation_space
    ):
        env = env.venv
    space: spaces.Space[Any] = env.observation_space
    return space


class Forms(NamedTuple):
    """The observation space that the policy sees, the environment's, and the action space."""

    policy_space: spaces.Space[Any]
    env_space: spaces.Space[Any]
    action_space: spaces.Space[Any]

    def dataset_spaces(self) -> dict[str, spaces.Space[Any]]:
        """The spaces of what `to_env` gives."""
        action = self.action_space
        if isinstance(action, spaces.Box) and np.dtype(action.dtype).kind != "f":
            # SB3 gives such an environment fractions too.
            action = spaces.Box(action.low, action.high, action.shape, np.float32)
        return {"observation_space": self.env_space, "action_space": action}

    def to_env(self, steps: Steps) -> Steps:
        """Stored steps, as the environment gave and took them."""
        space = self.action_space
        action = steps["action"].reshape(-1, *space.shape or ())
        if isinstance(space, spaces.Box):
            action = space.low + 0.5 * (action + 1.0) * (space.high - space.low)
        obs, next_obs = (_obs_to_env(steps[key], self.env_space) for key in ("obs", "next_obs"))
        outcome = {key: steps[key] for key in ("reward", "terminated", "truncated")}
        return {"obs": obs, "action": action, "next_obs": next_obs, **outcome}

    def from_env(self, steps: Steps) -> Steps:
        """An environment's steps, as the algorithm would have stored them."""
        space, action = self.action_space, steps["action"]
        shape = space.shape or ()
        if not isinstance(action, np.ndarray) or action.shape[1:] not in (shape, _flat(shape)):
            raise ValueError(f"source's actions must have the shape {shape}, got {_shape(action)}")
        action = action.reshape(-1, *shape)
        if isinstance(space, spaces.Box):
            action = _scaled(action, space)
        elif isinstance(space, spaces.Discrete) and not 0 <= action.min() <= action.max() < space.n:
            raise ValueError(
                f"source's actions must be in {space}, got {action.min()} to {action.max()}"
            )
        observed = {k: _obs_from_env(steps[k], self.policy_space) for k in ("obs", "next_obs")}
        return steps | observed | {"action": action.reshape(len(action), -1)}


def _scaled(action: Any, space: spaces.Box) -> Any:
    """Actions in [-1, 1], where the policy's are. Only rounding may put one out of bounds."""
    low, high = space.low.astype(float), space.high.astype(float)
    slack = 4 * np.finfo(np.float32).eps * np.maximum(abs(low), abs(high))
    fits = ((action >= low - slack) & (action <= high + slack)).reshape(len(action), -1).all(axis=1)
    if not fits.all():
        raise ValueError(
            f"source's actions must be in {space}, got {action[fits.argmin()]}: if the "
            "environment clips its actions, clip the source's too, and else widen the action space"
        )
    return np.clip(2.0 * ((action - low) / (high - low)) - 1.0, -1.0, 1.0)


def _flat(shape: tuple[int, ...]) -> tuple[int]:
    return (int(np.prod(shape)),)


def _shape(rows: Any) -> Any:
    return rows.shape[1:] if isinstance(rows, np.ndarray) else f"a {type(rows).__name__}"


def _obs_to_env(rows: Any, space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _obs_to_env(rows[key], part) for key, part in space.spaces.items()}
    if rows.ndim == 4 and rows.shape[1:] != space.shape:
        rows = rows.transpose(0, 2, 3, 1)
    return rows.reshape(-1, *space.shape or ()).astype(space.dtype, copy=False)


def _obs_from_env(rows: Any, space: spaces.Space[Any], name: str = "obs") -> Any:
    if isinstance(space, spaces.Dict):
        if not isinstance(rows, dict) or not rows.keys() >= space.spaces.keys():
            found = list(rows) if isinstance(rows, dict) else "no dict"
            raise ValueError(f"source's obs must have the keys {list(space.spaces)}, got {found}")
        return {k: _obs_from_env(rows[k], part, f"obs[{k!r}]") for k, part in space.spaces.items()}
    shape: Any = get_obs_shape(space)
    if _shape(rows) in (shape, space.shape):
        return rows.reshape(len(rows), *shape)
    if len(shape) == 3 and _shape(rows) == (*shape[1:], shape[0]):
        return rows.transpose(0, 3, 1, 2)
    raise ValueError(
        f"source's {name} must have the environment's shape, which the policy sees as "
        f"{space.shape}, got {_shape(rows)}"
    )
