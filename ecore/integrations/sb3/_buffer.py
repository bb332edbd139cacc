"""Stable-Baselines3's replay buffer interface, on an ecore.ReplayBuffer."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ecore import replay
from ecore._core.checks import as_flag, as_float, as_int
from ecore._core.global_streams import FollowsGlobalStream
from ecore._core.public import public_in
from ecore._core.streams import Seed
from ecore._persistent import upgrade
from ecore.integrations.sb3 import _drawing
from ecore.integrations.sb3._arrays import HOW_TO_WRITE
from ecore.integrations.sb3._forms import FORMS_OF, Forms, env_observation_space
from ecore.integrations.sb3._moving import move_steps
from ecore.integrations.sb3._observations import Declaration, declare, require_fixed_shapes
from ecore.integrations.sb3._owner import (
    ResetWatch,
    algorithm_inside,
    buffer_settings,
    builder,
    check_owner,
)
from ecore.integrations.sb3._saving import SavesMemory
from ecore.integrations.sb3._storing import StoresSteps
from ecore.integrations.torch._tensors import to_tensors
from ecore.replay._directory import as_directory
from ecore.replay._policies import beta_at

Samples = ReplayBufferSamples | DictReplayBufferSamples

_UNIFORM = replay.Uniform()
_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "steps")

_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
#: What the memory was built for or works out, and what to do instead of assigning to it.
_FIXED = {
    **dict.fromkeys(
        ("n_steps", "gamma", "sampler", "index", "directory"),
        "give it to a new algorithm, and call its load_replay_buffer to keep the steps",
    ),
    **dict.fromkeys(
        ("buffer_size", "n_envs", "observation_space", "action_space"),
        "build another buffer, and call its extend_from to keep the steps",
    ),
    **dict.fromkeys(
        ("pos", "full"), "it follows the stored steps, which add, extend_from and reset change"
    ),
    **dict.fromkeys((*_ARRAYS, "infos", "ep_start", "ep_length"), HOW_TO_WRITE),
    "memory": "call extend_from, which brings a buffer's steps into SB3's forms",
    "seed": "call reseed",
}


@public_in("ecore.integrations.sb3")
class WeightedSamples(NamedTuple):
    """SB3's `samples`, their float32 (B, 1) importance `weights`, and int64 (B,) `handles`."""

    samples: Samples
    weights: torch.Tensor
    handles: NDArray[np.int64]


@public_in("ecore.integrations.sb3")
class ReplayBuffer(  # type: ignore[override]
    StoresSteps, FollowsGlobalStream, SavesMemory, buffers.ReplayBuffer, kind="sb3.ReplayBuffer"
):
    """A `replay_buffer_class` for SB3's and SBX's DQN, SAC and TD3, with any of their spaces.

    The algorithm passes the arguments up to `optimize_memory_usage`. The others go in its
    `replay_buffer_kwargs`.

    `memory` is the ecore.ReplayBuffer that holds the steps; the first step may replace it.
    SB3's arrays, such as `observations` and `rewards`, are read-only views of it. They have SB3's
    layout, with zeros in unwritten rows, and fetch only the rows that an index names.
    `np.array(view)` gives a real array. Actions of an integer Box are stored as float32, since SAC
    and TD3 scale them. Each reset by the algorithm, as at a second `learn`, ends the episodes.

    Of the options, only `device`, `optimize_memory_usage` and `handle_timeout_termination` can be
    assigned later. Assigning to `pos` or `full` is refused, as unwritten rows would be drawn.

    After `load_replay_buffer`, the algorithm's `n_steps`, `gamma`, `handle_timeout_termination`,
    `sampler` and hindsight options hold, and so do its `index` and `directory` if it has them.
    A prioritized algorithm keeps the saved priorities, or starts with equal ones. `buffer_size`,
    `n_envs` and any random stream of the buffer's own are the file's.

    Args:
        buffer_size: The most steps, over all environments together.
        observation_space: One environment's observation space.
        action_space: One environment's action space.
        device: Where sampled tensors go.
        n_envs: The number of environments.
        optimize_memory_usage: Observations are stored once either way. When SB3 marks the newest
            `dones` under this option, the episodes end there, and their last steps still bootstrap.
        handle_timeout_termination: With False, a time limit ends bootstrapping too.
        n_steps: The length of n-step targets. An algorithm's own `n_steps` sets it too, although
            SB3 warns that a custom buffer ignores it.
        gamma: The discount of n-step targets, by default the algorithm's. It takes the place of the
            algorithm's own only if that was left at its default.
        obs: A Field or Frames, or a dict of them for some keys. Without it, uint8 images are kept
            as compressed frames, whose stacking is read from the first step. A blank first screen
            leaves a guess from the shape, which can cost memory but never exactness.
            `memory.obs_spec` shows the choice. Declare the shape that the policy sees, channels
            first, as in ``Frames((9, 84, 84), "uint8", stack=3, axis=0)``.
        sampler: An ecore.Uniform, or an ecore.Prioritized for a `train` that calls
            `sample_weighted` and `update_priorities`.
        index: An ecore.KnnIndex of "obs", or of a part such as "obs.state", for `memory.nearest`.
            Its keys are the stored observations, which VecNormalize has not scaled.
        directory: Keeps the steps in scratch files there. `save_replay_buffer` and
            `load_replay_buffer` then stream.
        seed: Gives the buffer a stream of its own. By default it draws from NumPy's global one,
            which the algorithm's `seed` starts, and then picks the very steps that SB3's would.

    Raises:
        ValueError: The algorithm that builds the buffer was given another `n_steps` or `gamma`, or
            would ignore its priorities. Or a subclass has a `sampler` or a `seed` beside its own
            `_get_samples`, which is given rows that NumPy has drawn: override `sample` instead.
    """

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
        if not isinstance(sampler, replay.Uniform | replay.Prioritized | None):
            raise TypeError(f"sampler must be an ecore.Uniform or Prioritized, got {sampler!r}")
        self.optimize_memory_usage = as_flag(optimize_memory_usage, "optimize_memory_usage")
        self.handle_timeout_termination = as_flag(
            handle_timeout_termination, "handle_timeout_termination"
        )
        self.n_steps = as_int(n_steps, "n_steps", 1)
        self.gamma = None if gamma is None else as_float(gamma, "gamma", 0, 1)
        if (owner := builder()) is not None:
            self.n_steps = owner.n_steps if self.n_steps == 1 else self.n_steps
            self.gamma = owner.gamma if gamma is None else self.gamma
            prioritized = isinstance(sampler, replay.Prioritized)
            check_owner(owner, n_steps=self.n_steps, gamma=self.gamma, prioritized=prioritized)
        if self.n_steps > 1 and self.gamma is None:
            raise ValueError(
                f"n_steps={n_steps} needs gamma too, as no algorithm builds this buffer"
            )

        # The direct parent would allocate SB3's own arrays. SB3 counts sizes per environment.
        n_envs = as_int(n_envs, "n_envs", 1)
        rows = max(as_int(buffer_size, "buffer_size", 1) // n_envs, 1)
        require_fixed_shapes(observation_space, "observation_space")
        require_fixed_shapes(action_space, "action_space")
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self._obs_override = obs
        sampler = sampler or replay.Uniform()
        directory = None if directory is None else as_directory(directory)
        self._options = {"sampler": sampler, "index": index, "directory": directory, "seed": seed}
        self._follows_global = seed is None
        self._meet(owner)
        # A model that is loaded may only predict, on a machine that could not hold its buffer.
        if owner is None or owner is not algorithm_inside("load", "model"):
            _ = self.memory

    @property
    def memory(self) -> replay.ReplayBuffer:  # type: ignore[override]
        """The steps, in the forms that SB3 stores. A loaded model makes it at its first use."""
        memory: replay.ReplayBuffer | None = vars(self).get("memory")
        if memory is not None:
            return memory
        dtype = np.dtype(self.action_space.dtype)
        action = replay.Field(self.action_dim, np.float32 if dtype == np.float64 else dtype)
        memory = self._new_memory(self._declared_obs(), action)
        memory.reseed(self._options["seed"])
        self._keep(memory)
        # A seeded run then repeats even if it draws from `memory` directly. SB3's own buffer takes
        # nothing from NumPy's stream here, so that is put back.
        if self._follows_global:
            state = np.random.get_state(legacy=False)  # noqa: NPY002
            self._before_draw()
            np.random.set_state(state)  # noqa: NPY002
        return memory

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_options" in vars(self):  # The constructor has set them by then.
            raise AttributeError(f"this buffer's {name} cannot be assigned: {_FIXED[name]}")
        if name not in ("pos", "full"):  # SB3's constructor sets these, which are worked out here.
            super().__setattr__(name, value)

    def _keep(self, memory: replay.ReplayBuffer) -> None:
        if (old := vars(self).get("memory", memory)) is not memory:
            memory._take_over_checkpoints(old)
        vars(self)["memory"] = memory
        if self._env_space is not None:
            FORMS_OF[memory] = Forms(self.observation_space, self._env_space, self.action_space)

    def _meet(self, owner: OffPolicyAlgorithm | None) -> None:
        """Notes that an algorithm uses this buffer, and so that the steps have SB3's forms."""
        if owner is None:
            return
        self._resets = ResetWatch(owner)
        if owner.env is not None:
            self._env_space = env_observation_space(owner.env)
        elif self._env_space is None:
            self._env_space = self.observation_space

    def _declared_obs(self) -> Declaration:
        return declare(self.observation_space, self._obs_override)

    def _chooses_rows_by_hook(self) -> bool:
        """Whether a subclass has its own `_get_samples`, which SB3's `sample` would call."""
        return type(self)._get_samples is not ReplayBuffer._get_samples

    def _new_memory(self, obs: Declaration, action: Any, **more: Any) -> replay.ReplayBuffer:
        capacity, options = self.buffer_size * self.n_envs, self._memory_options()
        is_plain = self._is_uniform and self._options.get("seed") is None
        if self._chooses_rows_by_hook() and not is_plain:
            raise ValueError(
                f"{type(self).__name__} overrides _get_samples, which is given rows that NumPy "
                "has drawn uniformly: leave out sampler and seed, or override sample instead"
            )
        return replay.ReplayBuffer(capacity, obs=obs, action=action, **options, **more)

    def _memory_options(self) -> dict[str, Any]:
        """The memory's options, each of which it also shows as an attribute."""
        options = {name: self._options[name] for name in ("sampler", "index", "directory")}
        if self.n_steps > 1:
            options["gamma"] = self.gamma
        # SB3 passes each step's true next observation, and never a row that only resets.
        return options | {"n_step": self.n_steps, "num_envs": self.n_envs, "autoreset": "disabled"}

    def _stream_owner(self) -> replay.ReplayBuffer:
        return self.memory

    def _draw_batch(self, batch_size: int, fields: Any, beta: Any = None) -> dict[str, Any]:
        memory = self.memory
        if not memory._stream.seeded:  # A seed given to `memory.reseed` counts too.
            # A forked child shares NumPy's stream, but must not draw its parent's batches.
            if self._follows_global and not memory._stream.lineage and self._is_uniform:
                batch = self._draw_as_sb3(as_int(batch_size, "batch_size", 0), fields)
                if batch is not None:
                    return batch
            self._before_draw()
        return memory.sample(batch_size, fields=fields, beta=beta)

    @property
    def _is_uniform(self) -> bool:
        return bool(self._options["sampler"] == _UNIFORM)

    def _draw_as_sb3(self, batch_size: int, fields: Any) -> dict[str, Any] | None:
        """The batch that SB3's own buffer would give, or None if it could not hold these steps."""
        memory = self.memory
        with memory._lock:
            if not len(memory) or len(memory) % self.n_envs:
                return None
            handles = _drawing.draw_steps(memory, batch_size, self.optimize_memory_usage)
            return memory.get(handles, fields=fields)

    def __getstate__(self) -> dict[str, Any]:
        follows = not self.memory._stream.seeded and self._follows_global
        left_out = ("_options", "_resets", "_awaits_algorithm", "_relabeler")
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return state | {"_follows_global": follows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade.sb3_buffer_attributes(state))
        if self._follows_global:
            self.memory._stream.seeded = False  # Loading has marked it as seeded.
        self._go_on_under(algorithm_inside("load_replay_buffer"))

    def _go_on_under(self, owner: OffPolicyAlgorithm | None) -> None:
        """Gives a loaded buffer the settings of the algorithm that now has it, if there is one."""
        saved = memory = self.memory
        self._options = {name: getattr(saved, name) for name in ("sampler", "index", "directory")}
        if owner is not None:
            self._require_same_kind(owner.replay_buffer_class)
            self._adopt(buffer_settings(owner, self))
            self.optimize_memory_usage = owner.optimize_memory_usage
            self._meet(owner)
        if any(getattr(saved, name) != value for name, value in self._memory_options().items()):
            memory = self._new_memory(saved.obs_spec, saved.action_spec)
            move_steps(saved, memory)
        self._keep(memory)

    def _notice_assignment(self, method: str) -> None:
        """SB3 tells no buffer that it has become `replay_buffer`, but then calls it from there."""
        owner = algorithm_inside(method) if self._awaits_algorithm else None
        if owner is not None and owner.replay_buffer is self:
            self._go_on_under(owner)
            self._awaits_algorithm = False
            self.memory.end_episodes()  # It may have reset its environments, unseen.

    def _require_same_kind(self, wanted: Any) -> None:
        relabels = isinstance(self, her.HerReplayBuffer)
        if relabels != issubclass(wanted, her.HerReplayBuffer):
            raise ValueError(
                f"the algorithm uses a {wanted.__name__}, but the saved {type(self).__name__} "
                f"{'relabels' if relabels else 'does not relabel'} goals: give the algorithm "
                f"replay_buffer_class={type(self).__name__}, or pass the unpickled buffer to "
                "model.replay_buffer.extend_from"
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

    def reset(self) -> None:
        """Forgets every step."""
        self.memory.clear()
        self._ended = ()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Samples:  # type: ignore[override]
        """Draws SB3's samples tuple, on `device`, normalised by `env` if there is one.

        Actions are (B, action_dim). Rewards, dones and discounts are float32 (B, 1). Dones leave
        out time limits. `discounts` is None at one step, so the algorithm's own gamma applies.
        """
        self._notice_assignment("train")
        if self._chooses_rows_by_hook():
            return buffers.BaseBuffer.sample(self, batch_size, env)  # type: ignore[no-any-return]
        return self._as_samples(self._draw_batch(batch_size, fields=self._fields(env)), env)

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, *, beta: float | None = None
    ) -> WeightedSamples:
        """Draws as `sample` does, with weights at exponent `beta` (the sampler's own if None)."""
        self._notice_assignment("train")
        if beta is not None and self._is_uniform:
            beta_at(beta, 0)  # Such a draw has no use for it, but still refuses a bad one.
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
        handles = self._handles_at(np.asarray(batch_inds), envs)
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
