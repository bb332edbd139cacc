"""Chooses how observations are stored: first from their space, then from the first step.

SB3 tells a buffer nothing of the wrappers that stacked or transposed its images, and a shape is
ambiguous: (6, 84, 84) may be six grey frames or two in colour. One step settles it, because a
stack's successor is the same stack moved on by a frame. A wrong choice costs only memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import get_obs_shape

from ecore._fields import Field, Frames
from ecore._fields.spaces import from_space, has_any_length

Declaration = Field | Frames | dict[str, Any]

_MAX_STACK = 32
_MIN_FRAME_ITEMS = 64


def require_fixed_shapes(space: spaces.Space[Any], name: str) -> None:
    if has_any_length(space):
        raise TypeError(
            f"{name} is a {type(space).__name__} space, but SB3's policies take only arrays of "
            "fixed shapes: encode it in a wrapper, or use ecore.ReplayBuffer in a loop of your own"
        )
    for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else ():
        require_fixed_shapes(part, f"{name}[{key!r}]")


def declare(space: spaces.Space[Any], override: Any, name: str = "obs") -> Declaration:
    """Storage in the shapes that SB3's policies expect, or the user's `override`, checked."""
    if isinstance(space, spaces.Dict):
        override = {} if override is None else override
        if not isinstance(override, dict) or not override.keys() <= space.spaces.keys():
            raise ValueError(
                f"{name} must be a dict with keys among {list(space.spaces)}, got {override!r}"
            )
        return {
            key: declare(part, override.get(key), f"{name}[{key!r}]")
            for key, part in space.spaces.items()
        }
    shape = get_obs_shape(space)
    if override is None:
        is_box = isinstance(space, spaces.Box)
        return (
            from_space(space, name, images=True) if is_box else Field(shape, np.dtype(space.dtype))
        )
    if not isinstance(override, Field | Frames):
        raise TypeError(f"{name} must be an ecore.Field or ecore.Frames, got {override!r}")
    if override.shape != shape:
        raise ValueError(
            f"{name} must have the shape that the policy sees, {shape} (SB3 moves an image's "
            f"channels to the front), got {override.shape}"
        )
    return override


def restack(declared: Declaration, override: Any, obs: Any, next_obs: Any) -> Declaration:
    """Corrects the guessed stacks by one step of every environment. Overrides stay as given."""
    if isinstance(declared, dict):
        return {
            key: restack(part, (override or {}).get(key), obs[key], next_obs[key])
            for key, part in declared.items()
        }
    if override is not None or not isinstance(declared, Frames):
        return declared
    obs, next_obs = (np.reshape(value, (-1, *declared.shape)) for value in (obs, next_obs))
    stack, axis = next(
        (found for found in _stackings(declared) if _moves_on(obs, next_obs, *found)), (1, 0)
    )
    return Frames(declared.shape, declared.dtype, stack=stack, axis=axis, compress=True)


def _stackings(guess: Frames) -> Iterator[tuple[int, int]]:
    """Each plausible (stack, axis). The guess leads, because a blank screen fits them all."""
    if guess.stack > 1:
        yield guess.stack, guess.axis
    longest = min(_MAX_STACK, int(np.prod(guess.shape)) // _MIN_FRAME_ITEMS)
    for axis in sorted({0, len(guess.shape) - 1}, key=lambda axis: guess.shape[axis]):
        yield from ((n, axis) for n in range(longest, 1, -1) if guess.shape[axis] % n == 0)


def _moves_on(obs: NDArray[Any], next_obs: NDArray[Any], stack: int, axis: int) -> bool:
    """Whether the two share all frames but one, with the newest at either end."""
    old, new = (np.stack(np.split(value, stack, axis + 1)) for value in (obs, next_obs))
    return np.array_equal(old[1:], new[:-1]) or np.array_equal(old[:-1], new[1:])
