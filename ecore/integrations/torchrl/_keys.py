"""Which of a TensorDict's keys are observations, actions, rewards and extras, and the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict

from ecore._fields import Field
from ecore._fields.spaces import observation_field
from ecore.integrations.torchrl._steps import FLAGS, STEPS, Key, Steps


@dataclass
class Keys:
    """The form of a buffer's steps. It is plain data, so that a file can hold it.

    A key that is both at the root and under "next" is an observation, and so is stored once. The
    memory knows each key by its dotted name.
    """

    leaves: dict[Key, tuple[tuple[int, ...], str]]  # Each tensor's shape and dtype, for one step.
    branches: dict[Key, tuple[int, ...]]
    obs: list[Key]
    actions: list[Key]
    rewards: list[Key]
    extras: list[Key]

    @classmethod
    def of(cls, steps: Steps, reward_keys: Sequence[Key] | None) -> Keys:
        leaves = _leaves_of(steps)
        if reward_keys is None:
            rewards = sorted((k for k in leaves if (k[0], k[-1]) == ("next", "reward")), key=len)
        else:
            rewards = [("next", *key) for key in reward_keys]
        if not rewards or not set(rewards) <= set(leaves):
            raise ValueError(
                f"the steps must have the rewards {rewards or [('next', 'reward')]}, got "
                f"{list(leaves)}: name them with reward_keys=env.reward_keys"
            )
        others = {key: form for key, form in leaves.items() if key not in rewards}
        obs = [key for key, form in others.items() if others.get(("next", *key)) == form]
        if not obs:
            raise ValueError(
                "the steps must have an observation, of one shape and dtype at the root and under "
                f"'next', got {leaves}. A collector's compact_obs must be off: ecore stores each "
                "observation once by itself"
            )
        paired = {*obs, *(("next", *key) for key in obs)}
        rest = [key for key in others if key not in paired]
        actions = [key for key in rest if key[0] != "next" and key[-1] == "action"]
        if len({_name(key) for key in leaves}) < len(leaves):
            raise ValueError(f"the keys must differ when joined by dots, got {list(leaves)}")
        extras = [key for key in rest if key not in actions]
        return cls(leaves, steps.branches, obs, actions, rewards, extras)

    def declaration(self, steps: Steps) -> dict[str, Any]:
        """The memory's arguments that say what a step holds."""

        def declare(keys: list[Key], kind: Any) -> dict[str, Any]:
            arrays = {_name(key): steps.arrays[key] for key in keys}
            return {name: kind(array.shape[1:], array.dtype) for name, array in arrays.items()}

        size = sum(math.prod(self.leaves[key][0]) for key in self.rewards)
        return {
            "obs": declare(self.obs, observation_field),
            "action": declare(self.actions, Field),
            "extras": declare(self.extras, Field),
            "reward": Field(() if size == 1 else (size,)),
        }

    def require_same(self, steps: Steps) -> None:
        """New keys at the root are let through, and not stored, as in TorchRL's own buffer.

        They are a policy's other outputs, which a collector's first, random steps do not have.
        """
        given = {
            key: form
            for key, form in _leaves_of(steps).items()
            if key in self.leaves or key[0] in ("next", STEPS)
        }
        if given != self.leaves:
            key = next(k for k in (*given, *self.leaves) if given.get(k) != self.leaves.get(k))
            raise ValueError(
                f"every step must have the keys of the first, where {key} was "
                f"{self.leaves.get(key, 'absent')}, got {given.get(key, 'none')}: leave it out "
                "with the TensorDict's exclude, or with a collector's "
                "postproc=ExcludeTransform(...)"
            )

    def arguments(self, steps: Steps, rows: NDArray[np.int64]) -> dict[str, Any]:
        """The memory's arguments for these rows, which are shaped (time, environment)."""

        def pick(keys: list[Key], prefix: Key = ()) -> dict[str, Any]:
            return {_name(key): steps.arrays[prefix + key].take(rows, 0) for key in keys}

        rewards = [steps.arrays[key].take(rows, 0).reshape(*rows.shape, -1) for key in self.rewards]
        return {
            "obs": pick(self.obs),
            "action": pick(self.actions),
            "reward": np.concatenate(rewards, axis=-1),
            "next_obs": pick(self.obs, ("next",)),
            "terminated": steps.terminated[rows],
            "truncated": steps.truncated[rows],
            "extras": pick(self.extras),
        }

    @property
    def outcomes(self) -> list[str]:
        """The names of the extras that are under "next", such as what only `step` reports."""
        return [_name(key) for key in self.extras if key[0] == "next"]

    def tensordict(
        self, batch: dict[str, Any], more: dict[Key, NDArray[Any]], device: torch.device
    ) -> TensorDict:
        """The memory's batch in the form that the steps came in, with some `more` keys."""
        shape = batch["terminated"].shape
        terminated, truncated = batch["terminated"][..., None], batch["truncated"][..., None]
        arrays = dict(zip(FLAGS, (terminated | truncated, terminated, truncated), strict=True))
        for key in self.obs:
            name = _name(key)
            arrays[key], arrays[("next", *key)] = batch["obs"][name], batch["next_obs"][name]
        for group, keys in (("action", self.actions), ("extras", self.extras)):
            arrays |= {key: batch[group][_name(key)] for key in keys}
        rewards, start = batch["reward"].reshape(*shape, -1 if math.prod(shape) else 0), 0
        for key in self.rewards:
            own = self.leaves[key][0]
            part = rewards[..., start : (start := start + math.prod(own))]
            arrays[key] = np.ascontiguousarray(part).reshape(*shape, *own)

        parts: dict[Key, dict[str, Any]] = {path: {} for path in ((), *self.branches)}
        for key, array in (arrays | more).items():
            tensor = torch.from_numpy(np.asarray(array))
            # NumPy has no bfloat16, and the memory's rewards are all float32.
            if key in self.leaves and tensor.dtype != getattr(torch, self.leaves[key][1]):
                tensor = tensor.to(getattr(torch, self.leaves[key][1]))
            parts[key[:-1]][key[-1]] = tensor
        for path in reversed(self.branches):  # Inner ones come first.
            size = (*shape, *self.branches[path])
            parts[path[:-1]][path[-1]] = TensorDict(parts[path], size, device=device)
        return TensorDict(parts[()], shape, device=device)


def _name(key: Key) -> str:
    return ".".join(key)


def _leaves_of(steps: Steps) -> dict[Key, tuple[tuple[int, ...], str]]:
    return {key: (array.shape[1:], steps.dtypes[key]) for key, array in steps.arrays.items()}
