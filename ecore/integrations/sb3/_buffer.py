"""Stable-Baselines3's replay buffer interface, on an ecore.ReplayBuffer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ecore import replay
from ecore._core.checks import as_flag, as_float, as_int
from ecore._core.convert import as_numbers
from ecore._core.global_streams import FollowsGlobalStream
from ecore._core.public import public_in
from ecore._core.streams import Seed
from ecore._persistent import upgrade
from ecore.integrations.sb3._moving import move_steps
from ecore.integrations.sb3._observations import Declaration, declare, restack
from ecore.integrations.sb3._owner import algorithm_inside, buffer_settings, check_owner
from ecore.integrations.torch._tensors import to_tensors
from ecore.replay._directory import as_directory

Samples = ReplayBufferSamples | DictReplayBufferSamples

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "steps")

_BUILD_ANOTHER = "give it to a new algorithm, and call its load_replay_buffer to keep the steps"
#: What the memory was built for, and what to do instead of assigning to it.
_FIXED = {
    **dict.fromkeys(("n_steps", "gamma", "sampler", "index", "directory"), _BUILD_ANOTHER),
    **dict.fromkeys(
        ("memory", "buffer_size", "n_envs", "observation_space", "action_space"),
        "build another buffer",
    ),
    **dict.fromkeys(("pos", "full"), "it follows the stored steps, which add and reset change"),
    "seed": "call reseed",
}


@public_in("ecore.integrations.sb3")
class WeightedSamples(NamedTuple):
    """SB3's `samples`, their float32 (B, 1) importance `weights`, and int64 (B,) `handles`."""

    samples: Samples
    weights: torch.Tensor
    handles: NDArray[np.int64]


@public_in("ecore.integrations.sb3")
class ReplayBuffer(FollowsGlobalStream, buffers.ReplayBuffer):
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
            `load_replay_buffer` then stream.
        seed: Gives the buffer a stream of its own. By default it draws from NumPy's global one,
            as SB3's buffer does, which the algorithm's `seed` and `set_random_seed` start.

    Raises:
        ValueError: `optimize_memory_usage` is True, or the algorithm that builds the buffer has
            another `n_steps` or `gamma`, or would ignore its priorities.
    """

    memory: replay.ReplayBuffer
    _options: dict[str, Any]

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
        dtype = np.dtype(action_space.dtype)
        action = replay.Field(self.action_dim, np.float32 if dtype == np.float64 else dtype)
        declared = declare(observation_space, obs)
        sampler = sampler or replay.Uniform()
        directory = None if directory is None else as_directory(directory)
        self._options = {"sampler": sampler, "index": index, "directory": directory, "seed": seed}
        vars(self)["memory"] = self._new_memory(declared, action)
        self.memory.reseed(seed)
        self._follows_global = seed is None
        self._before_draw()  # A seeded run then repeats even if it draws from `memory` directly.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_options" in vars(self):  # The constructor has set them by then.
            raise AttributeError(f"this buffer's {name} cannot be assigned: {_FIXED[name]}")
        super().__setattr__(name, value)

    def _new_memory(self, obs: Declaration, action: Any, **more: Any) -> replay.ReplayBuffer:
        capacity, options = self.buffer_size * self.n_envs, self._memory_options()
        return replay.ReplayBuffer(capacity, obs=obs, action=action, **options, **more)

    def _memory_options(self) -> dict[str, Any]:
        """The memory's options, each of which it also shows as an attribute."""
        options = {name: self._options[name] for name in ("sampler", "index", "directory")}
        if self.n_steps > 1:
            options["gamma"] = self.gamma
        # SB3 passes each step's true next observation, and never a row that only resets.
        return options | {"n_step": self.n_steps, "num_envs": self.n_envs, "autoreset": "disabled"}

    def _next_extras(self) -> dict[str, Any] | None:
        """The extras of the step being added, if a subclass has declared any."""
        return None

    def _stream_owner(self) -> replay.ReplayBuffer:
        return self.memory

    def _draw_batch(self, batch_size: int, **options: Any) -> dict[str, Any]:
        if not self.memory._stream.seeded:  # A seed given to `memory.reseed` counts too.
            self._before_draw()
        return self.memory.sample(batch_size, **options)

    def __getstate__(self) -> dict[str, Any]:
        follows = self._follows_global and not self.memory._stream.seeded
        state = {name: value for name, value in vars(self).items() if name != "_options"}
        return state | {"_follows_global": follows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade.sb3_buffer_attributes(state))
        saved = self.memory
        if self._follows_global:
            saved._stream.seeded = False  # Loading has marked it as seeded.
        self._options = {name: getattr(saved, name) for name in ("sampler", "index", "directory")}
        if (owner := algorithm_inside("load_replay_buffer")) is not None:
            self._require_same_kind(owner.replay_buffer_class)
            self._adopt(buffer_settings(owner))
        if any(getattr(saved, name) != value for name, value in self._memory_options().items()):
            vars(self)["memory"] = self._new_memory(saved.obs_spec, saved.action_spec)
            move_steps(saved, self.memory)

    def _require_same_kind(self, wanted: Any) -> None:
        relabels = isinstance(self, her.HerReplayBuffer)
        if relabels != issubclass(wanted, her.HerReplayBuffer):
            raise ValueError(
                f"the algorithm uses a {wanted.__name__}, but the saved {type(self).__name__} "
                f"{'relabels' if relabels else 'does not relabel'} goals: give the algorithm "
                f"replay_buffer_class={type(self).__name__}"
            )

    def _settings(self) -> dict[str, Any]:
        """The options that a buffer which is loaded in this one's place takes over."""
        names = ("n_steps", "handle_timeout_termination")
        return self._options | {name: getattr(self, name) for name in names}

    def _adopt(self, settings: dict[str, Any]) -> None:
        """Takes the loading algorithm's settings. The stored steps do not depend on them."""
        vars(self).update(n_steps=settings["n_steps"], gamma=settings["gamma"])
        self.handle_timeout_termination = settings.get("handle_timeout_termination", True)
        self._options["sampler"] = settings["sampler"] or replay.Uniform()
        self._options |= {k: settings[k] for k in ("index", "seed") if settings.get(k) is not None}
        if settings.get("directory") is not None:
            self._options["directory"] = as_directory(settings["directory"])
        if self._follows_global and "seed" in self._options:
            self.reseed(self._options["seed"])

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
        truncated = self._time_limits(done, infos)
        terminated = done & ~truncated
        memory = self.memory if len(self.memory) else self._memory_fitting(obs, next_obs, action)
        if action.size == self.n_envs * self.action_dim:
            action = action.reshape(self.n_envs, self.action_dim)
        memory.add(obs, action, reward, next_obs, terminated, truncated, extras=self._next_extras())
        pos = (self.pos + 1) % self.buffer_size
        vars(self).update(memory=memory, pos=pos, full=self.full or pos == 0)

    def _time_limits(self, done: NDArray[np.bool_], infos: Any) -> NDArray[np.bool_]:
        """Which environments ran out of time."""
        handles = self.handle_timeout_termination
        if not handles and not done.any():
            return done
        if isinstance(infos, list | tuple | np.ndarray) and len(infos) in (1, len(done)):
            limited = np.zeros(len(done), bool)
            limited[:] = [bool(info.get("TimeLimit.truncated")) for info in infos]
            return limited if handles else limited & done
        if handles:
            raise ValueError(
                f"infos must be a list of {len(done)} dicts, as a VecEnv gives, got {infos!r:.60}: "
                "if done leaves out time limits, pass handle_timeout_termination=False"
            )
        return np.zeros_like(done)  # SB3 then never reads infos, so loops pass anything.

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
        memory = self._new_memory(declared, field)
        memory._stream.take_over(empty._stream)
        return memory

    def reset(self) -> None:
        """Forgets every step."""
        vars(self).update(pos=0, full=False)
        self.memory.clear()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        """Draws SB3's samples tuple, on `device`, normalised by `env` if there is one.

        Actions are (B, action_dim). Rewards, dones and discounts are float32 (B, 1). Dones leave
        out time limits. `discounts` is None at one step, so the algorithm's own gamma applies.
        """
        return self._as_samples(self._draw_batch(batch_size, fields=self._fields(env)), env)

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float | None = None
    ) -> WeightedSamples:
        """Draws as `sample` does, with weights at exponent `beta` (the sampler's own if None)."""
        fields = (*self._fields(env), "weight", "handle")
        batch = self._draw_batch(batch_size, beta=beta, fields=fields)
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

    def _fields(self, env: VecNormalize | None) -> tuple[str, ...]:
        fields = _FIELDS if self.handle_timeout_termination else (*_FIELDS, "truncated")
        return fields if env is None else (*fields, "step_rewards")

    def _as_samples(self, batch: dict[str, Any], env: VecNormalize | None) -> Samples:
        obs, next_obs, reward = batch["obs"], batch["next_obs"], batch["reward"]
        gamma = self.memory.gamma
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            # Normalising clips, so it must come before the sum. It keeps the padding at zero.
            powers = (gamma ** np.arange(self.n_steps)).astype(np.float32)
            reward = env.normalize_reward(batch["step_rewards"]) @ powers
        if not self.handle_timeout_termination:
            batch["terminated"] |= batch["truncated"]
        columns = [batch["terminated"], reward]
        if self.n_steps > 1:
            columns.append(gamma ** batch["steps"])
        columns = [column.astype(np.float32, copy=False)[:, None] for column in columns]
        kind = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(*to_tensors((obs, batch["action"], next_obs, *columns), self.device))
