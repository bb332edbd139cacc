"""Stable-Baselines3's replay buffer interface, on an ecore.ReplayBuffer.

SB3's files are pickles that name this module and the class's attributes, so those names stay.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ecore import replay
from ecore._core.checks import as_flag, as_float, as_int
from ecore._core.convert import as_numbers
from ecore._core.streams import Seed
from ecore.integrations.sb3._observations import Declaration, declare, restack
from ecore.integrations.sb3._owner import algorithm_inside, check_loader, check_owner
from ecore.integrations.sb3._seeding import after_each_seeding, draw_seed, seed_of
from ecore.integrations.torch._tensors import to_tensors

Samples = ReplayBufferSamples | DictReplayBufferSamples

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "steps")


class WeightedSamples(NamedTuple):
    """SB3's `samples`, their float32 (B, 1) importance `weights`, and int64 (B,) `handles`."""

    samples: Samples
    weights: torch.Tensor
    handles: NDArray[np.int64]


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for SB3's and SBX's DQN, SAC and TD3, with any of their spaces.

    The algorithm passes the arguments up to `optimize_memory_usage`. The others go in its
    `replay_buffer_kwargs`.

    `memory` is the ecore.ReplayBuffer that holds the steps; the first `add` may replace it. There
    are no `observations` or `rewards` arrays: read `memory.get(memory.handles())`.

    Args:
        buffer_size: The most steps, over all environments together.
        observation_space: One environment's observation space.
        action_space: One environment's action space.
        device: Where sampled tensors go.
        n_envs: The number of environments.
        optimize_memory_usage: Must be False. Observations are stored once anyway.
        handle_timeout_termination: With False, a time limit ends bootstrapping too.
        n_steps: The length of n-step targets.
        gamma: The algorithm's discount. It is required when `n_steps` is above 1.
        obs: A Field or Frames, or a dict of them for some keys. Without it, uint8 images are kept
            as compressed frames, whose stacking is read from the first step.
        sampler: An ecore.Uniform, or an ecore.Prioritized for a `train` that calls
            `sample_weighted` and `update_priorities`.
        index: An ecore.KnnIndex of "obs", or of a part such as "obs.state", for `memory.nearest`.
            Its keys are the stored observations, which VecNormalize has not scaled.
        directory: Keeps the steps in scratch files there. `save_replay_buffer` and
            `load_replay_buffer` then stream, and the loaded buffer uses the same folder.
        seed: Gives the buffer a stream of its own. By default it follows the algorithm's `seed` and
            its `set_random_seed` method.

    Raises:
        ValueError: `optimize_memory_usage` is True, or the algorithm that builds the buffer has
            another `n_steps` or `gamma`, or would ignore its priorities.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        obs: Declaration | None = None,
        sampler: replay.Uniform | replay.Prioritized | None = None,
        index: replay.KnnIndex | None = None,
        directory: str | os.PathLike[str] | None = None,
        seed: Seed = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage must be False, got True: this buffer already stores each "
                "frame once, and lacks the arrays that SB3 edits under that option"
            )
        if not isinstance(sampler, replay.Uniform | replay.Prioritized | None):
            raise TypeError(f"sampler must be an ecore.Uniform or Prioritized, got {sampler!r}")
        self.optimize_memory_usage = False
        self.handle_timeout_termination = as_flag(
            handle_timeout_termination, "handle_timeout_termination"
        )
        self.n_steps = as_int(n_steps, "n_steps", 1)
        self.gamma = None if gamma is None else as_float(gamma, "gamma", 0, 1)
        if self.n_steps > 1 and gamma is None:
            raise ValueError(
                f"n_steps={n_steps} needs the algorithm's gamma in replay_buffer_kwargs too, "
                "as SB3 does not forward it"
            )
        prioritized = isinstance(sampler, replay.Prioritized)
        check_owner(n_steps=self.n_steps, gamma=self.gamma, prioritized=prioritized)

        # The direct parent would allocate SB3's own arrays. SB3 counts sizes per environment.
        n_envs = as_int(n_envs, "n_envs", 1)
        rows = max(as_int(buffer_size, "buffer_size", 1) // n_envs, 1)
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self._obs_override = obs
        self._follows_algorithm = seed is None
        self._algorithm_seed = seed_of(algorithm_inside("_setup_model"))
        start = draw_seed() if seed is None else seed
        dtype = np.dtype(action_space.dtype)
        action = replay.Field(self.action_dim, np.float32 if dtype == np.float64 else dtype)
        declared = declare(observation_space, obs)
        self.memory = self._new_memory(declared, action, sampler, index, directory)
        self.memory.reseed(start)
        self.memory._stream.seeded = seed is not None or self._algorithm_seed is not None

    def _new_memory(
        self, obs: Declaration, action: Any, sampler: Any, index: Any, directory: Any
    ) -> replay.ReplayBuffer:
        return replay.ReplayBuffer(
            self.buffer_size * self.n_envs,
            obs=obs,
            action=action,
            sampler=sampler,
            n_step=self.n_steps,
            gamma=self.gamma,
            num_envs=self.n_envs,
            index=index,
            directory=directory,
            **self._memory_options(),
        )

    def _memory_options(self) -> dict[str, Any]:
        """A subclass's further options for the memory."""
        return {}

    def _next_extras(self) -> dict[str, Any] | None:
        """The extras of the step being added, if a subclass has declared any."""
        return None

    def reseed(self, seed: Seed = None) -> None:
        """Starts the random stream anew, as `ecore.ReplayBuffer.reseed` does."""
        self.memory.reseed(seed)

    def _follow(self, algorithm_seed: int) -> None:
        """Starts the stream that a buffer would have if it were built under this seed."""
        self._algorithm_seed = algorithm_seed
        if self._follows_algorithm:
            self.memory.reseed(draw_seed(np.random.RandomState(algorithm_seed)))

    def __getstate__(self) -> dict[str, Any]:
        # A buffer that was assigned to its algorithm by hand has not heard of the seed.
        owner = algorithm_inside("save_replay_buffer")
        return vars(self) | ({} if owner is None else {"_algorithm_seed": seed_of(owner)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        owner = algorithm_inside("load_replay_buffer")
        seed = seed_of(owner)
        # Older files say neither whose seed they had nor which, so they are taken to be this run's.
        self._follows_algorithm = owner is None or owner.replay_buffer_kwargs.get("seed") is None
        self._algorithm_seed = seed
        vars(self).update(state)
        if owner is None:
            return
        prioritized = isinstance(self.memory.sampler, replay.Prioritized)
        check_loader(owner, n_steps=self.n_steps, gamma=self.gamma, prioritized=prioritized)
        # Under the seed that it was saved with, the stream goes on. Another run gets its own.
        if seed is not None and seed != self._algorithm_seed:
            self._follow(seed)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: Sequence[dict[str, Any]],
    ) -> None:
        """Stores one step of every environment. Each argument has the environment axis first."""
        done, action = np.asarray(done, bool).reshape(-1), as_numbers(action, "action")
        if len(done) != self.n_envs:
            raise ValueError(
                f"this buffer holds the streams of {self.n_envs} environments, but the step has "
                f"{len(done)}: a loaded buffer needs as many as it was saved with"
            )
        if isinstance(self.obs_shape, dict) and isinstance(obs, dict):
            # A wrapper may add keys that the space lacks. SB3's own buffer passes them over.
            obs, next_obs = (
                {key: part for key, part in given.items() if key in self.obs_shape}
                for given in (obs, next_obs)
            )
        terminated, truncated = done, np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination and done.any():
            truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
            terminated = done & ~truncated
        memory = self.memory if len(self.memory) else self._memory_fitting(obs, next_obs, action)
        if action.size == self.n_envs * self.action_dim:
            action = action.reshape(self.n_envs, self.action_dim)
        memory.add(obs, action, reward, next_obs, terminated, truncated, extras=self._next_extras())
        self.memory = memory
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _memory_fitting(self, obs: Any, next_obs: Any, action: NDArray[Any]) -> replay.ReplayBuffer:
        """The empty memory, or a new one if this first step shows that its guesses were wrong."""
        empty = self.memory
        try:
            declared = restack(empty.obs_spec, self._obs_override, obs, next_obs)
        except (LookupError, TypeError, ValueError):
            return empty  # Its own add explains what is wrong with the step.
        field = empty.action_spec
        # SAC and TD3 scale a Box's actions to [-1, 1], even if the Box holds integers.
        if (
            isinstance(self.action_space, spaces.Box)
            and action.dtype.kind == "f" != field.dtype.kind
        ):
            field = replay.Field(field.shape, np.float32)
        if (declared, field) == (empty.obs_spec, empty.action_spec):
            return empty
        memory = self._new_memory(declared, field, empty.sampler, empty.index, empty.directory)
        memory._stream.take_over(empty._stream)
        return memory

    def reset(self) -> None:
        """Forgets every step."""
        super().reset()
        self.memory.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        """Draws SB3's samples tuple, on `device`, normalised by `env` if there is one.

        Actions are (B, action_dim). Rewards, dones and discounts are float32 (B, 1). Dones leave
        out time limits. `discounts` is None at one step, so the algorithm's own gamma applies.
        """
        return self._as_samples(self.memory.sample(batch_size, fields=self._fields(env)), env)

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float | None = None
    ) -> WeightedSamples:
        """Draws as `sample` does, with weights at exponent `beta` (the sampler's own if None)."""
        fields = (*self._fields(env), "weight", "handle")
        batch = self.memory.sample(batch_size, beta=beta, fields=fields)
        weights = to_tensors(batch["weight"][:, None], self.device)
        return WeightedSamples(self._as_samples(batch, env), weights, batch["handle"])

    def update_priorities(self, handles: ArrayLike, priorities: ArrayLike | torch.Tensor) -> int:
        """Sets the drawn steps' priorities, (B,) or (B, 1). Returns how many were still stored."""
        return self.memory.update_priorities(handles, priorities)

    def _get_samples(self, batch_inds: NDArray[Any], env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        """SB3's hook for subclasses that choose rows themselves: each in a random environment."""
        envs = np.random.randint(self.n_envs, size=len(batch_inds))  # noqa: NPY002
        handles = self.memory._engine.handles_at(np.asarray(batch_inds) * self.n_envs + envs)
        return self._as_samples(self.memory.get(handles, fields=self._fields(env)), env)

    @staticmethod
    def _fields(env: VecNormalize | None) -> tuple[str, ...]:
        return _FIELDS if env is None else (*_FIELDS, "step_rewards")

    def _as_samples(self, batch: dict[str, Any], env: VecNormalize | None) -> Samples:
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        gamma = self.memory.gamma
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            # Normalising clips, so it must come before the sum. It keeps the padding at zero.
            powers = (gamma ** np.arange(self.n_steps)).astype(np.float32)
            reward = env.normalize_reward(batch["step_rewards"]) @ powers
        columns = [batch["terminated"], reward]
        if self.n_steps > 1:
            columns.append(gamma ** batch["steps"])
        columns = [column.astype(np.float32, copy=False)[:, None] for column in columns]
        kind = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(*to_tensors((obs, batch["action"], next_obs, *columns), self.device))


def _pass_on(buffer: Any, algorithm_seed: int) -> None:
    if isinstance(buffer, ReplayBuffer):
        buffer._follow(algorithm_seed)


after_each_seeding(_pass_on)
