"""Stable-Baselines3's hindsight buffer interface, on an ecore.ReplayBuffer with Hindsight."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import os
import pickle
import warnings
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from ecore import replay
from ecore._core.checks import as_choice, as_flag, as_float
from ecore._core.public import public_in
from ecore._persistent.additions import is_plain, pack, unpack
from ecore._persistent.state import Source, State
from ecore.backends._saving import Backend
from ecore.integrations.sb3 import _drawing
from ecore.integrations.sb3._arrays import Handles, StoredArray, rows_of
from ecore.integrations.sb3._buffer import ReplayBuffer, Samples
from ecore.integrations.sb3._observations import Declaration
from ecore.replay._hindsight import Relabeler

# The steps of SB3's own `sample`, which this one does not take.
_UNUSED_HOOKS = ("_get_real_samples", "_get_virtual_samples", "_sample_goals")
_GOALS = ("achieved_goal", "desired_goal")


class EnvReward:
    """Hindsight's `compute_reward`: asks the first environment, with the arguments that SB3 gives.

    Info dicts may hold anything, so they stay here. Each step's extras give its info's position.
    """

    def __init__(self, env: VecEnv | None) -> None:
        self.env = env
        self.infos: NDArray[np.object_] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"env": None}  # Few environments can be pickled.

    def __call__(self, achieved: Any, desired: Any, extras: dict[str, Any]) -> Any:
        if self.env is None:
            raise RuntimeError(
                "this buffer has no environment to compute rewards, as files and copies hold "
                "none: call its set_env, or load it with the algorithm's load_replay_buffer"
            )
        infos: Any
        if self.infos is None:
            infos = [{} for _ in range(len(achieved))]
        else:
            infos = copy.deepcopy(self.infos[extras["info_position"]])
        return self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]


# SB3 gives the environment only to subclasses of its own class.
@public_in("ecore.integrations.sb3")
class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer, kind="sb3.HerReplayBuffer"):  # type: ignore[misc, override]
    """Replaces SB3's HerReplayBuffer as a `replay_buffer_class`, and takes the same arguments.

    A relabelled step gets its reward from the first environment's `compute_reward`. It draws the
    steps and goals that SB3's would: from whole episodes, with a fixed share relabelled. With
    `n_steps`, every reward of a relabelled window is computed anew. It differs from SB3's own in
    these ways:

    - With a `seed` or a `sampler` other than the default, or while no episode is whole, it draws as
      ecore.Hindsight does. Every stored step can then be drawn, and each is relabelled with
      probability `her_ratio`.
    - An episode that `extend_from` has laid across several environments' columns can still be
      drawn once it is partly evicted.
    - A reset in mid-episode starts a new episode, where SB3 joins the two.
    - `truncate_last_trajectory` marks steps as timed out, whatever `handle_timeout_termination` is.
    - Assigning to `her_ratio` or to an option raises.

    `load_replay_buffer` refuses this buffer for an algorithm without hindsight, and the reverse.
    Under `copy_info_dict` it refuses one without infos. `ecore.load` takes ``env=model.env``.

    Args:
        buffer_size: The most steps, over all environments together.
        observation_space: One environment's observation space.
        action_space: One environment's action space.
        env: The vector environment whose `compute_reward` is called.
        device: Where sampled tensors go.
        n_envs: The number of environments.
        optimize_memory_usage: Observations are stored once either way.
        handle_timeout_termination: With False, a time limit ends bootstrapping too.
        n_sampled_goal: The share n / (n + 1) of the drawn steps get a new goal.
        goal_selection_strategy: "future", "final" or "episode", or SB3's constant for one.
        copy_info_dict: Keeps the steps' info dicts, and gives them to `compute_reward`.
        **options: Those of this module's ReplayBuffer: `n_steps`, `gamma`, `obs`, `sampler`,
            `index`, `directory` and `seed`.

    Raises:
        ValueError: As for this module's ReplayBuffer.
        TypeError: A subclass overrides the private steps of SB3's `sample`, which would never be
            called.
    """

    _reward: EnvReward
    _copies_infos: bool
    _hindsight: replay.Hindsight

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv | None,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: float = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        for name in _UNUSED_HOOKS:
            if getattr(type(self), name, None) is not getattr(her.HerReplayBuffer, name, None):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which this buffer never calls: "
                    "override sample instead, or keep SB3's own HerReplayBuffer"
                )
        self._reward = EnvReward(env)
        self._copies_infos = as_flag(copy_info_dict, "copy_info_dict")
        self._hindsight = replay.Hindsight(
            self._reward,
            strategy=_strategy_name(goal_selection_strategy),
            k=as_float(n_sampled_goal, "n_sampled_goal", 0),
        )
        super().__init__(
            buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage,
            handle_timeout_termination, **options,
        )  # fmt: skip

    def _declared_obs(self) -> Declaration:
        """Relabelling puts one goal in the other's place, so both get a dtype that holds either."""
        declared, chosen = super()._declared_obs(), cast(Any, self._obs_override) or {}
        if isinstance(declared, dict) and declared.keys() >= set(_GOALS):
            dtype = np.result_type(*(declared[key].dtype for key in _GOALS))
            for key in _GOALS:
                if declared[key].dtype != dtype and key not in chosen:
                    declared[key] = replay.Field(declared[key].shape, dtype)
        return declared

    def _as_samples(self, batch: dict[str, Any], env: VecNormalize | None) -> Samples:
        dtype = self.observation_space["achieved_goal"].dtype
        for obs in (batch["obs"], batch["next_obs"]):
            obs["achieved_goal"] = obs["achieved_goal"].astype(dtype, copy=False)
        return super()._as_samples(batch, env)

    def _draw_as_sb3(self, batch_size: int, fields: Any) -> dict[str, Any] | None:
        memory = self.memory
        with memory._lock:
            handles = _drawing.draw_from_whole_episodes(memory, batch_size, self._open_ends())
            if handles is None:
                return None
            # SB3 relabels a fixed share of the steps, and moves those to the batch's end.
            count = int(self.her_ratio * batch_size)
            chosen = handles[:count]
            batch = memory.get(np.concatenate([handles[count:], chosen]), fields=fields)
            reached = "next_obs.achieved_goal"
            goals = memory.get(_drawing.draw_goals(memory, chosen), n_step=1, fields=[reached])
            wanted = ["valid", reached, *["extras"] * self._copies_infos]
            windows = memory.get(chosen, length=self.n_steps, fields=wanted)
        rows = np.arange(batch_size - count, batch_size)
        self._relabeler(batch, rows, goals, windows, memory.gamma)
        return batch

    @functools.cached_property
    def _relabeler(self) -> Relabeler:
        return Relabeler(self._hindsight, self.memory._layout)

    def _keep(self, memory: replay.ReplayBuffer) -> None:
        vars(self).pop("_relabeler", None)
        super()._keep(memory)

    def _chooses_rows_by_hook(self) -> bool:
        return False  # SB3's own hindsight buffer never calls `_get_samples` either.

    def _new_memory(self, obs: Declaration, action: Any, **more: Any) -> replay.ReplayBuffer:
        extras = {"info_position": replay.Field((), "int64")} if self._copies_infos else None
        memory = super()._new_memory(obs, action, extras=extras, **more)
        if self._copies_infos and self._reward.infos is None:
            self._reward.infos = np.empty(memory.capacity, object)
        return memory

    def _memory_options(self) -> dict[str, Any]:
        return super()._memory_options() | {"hindsight": self._hindsight}

    def _settings(self) -> dict[str, Any]:
        names = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")
        return super()._settings() | {name: getattr(self, name) for name in names}

    def _adopt(self, settings: dict[str, Any]) -> None:
        if settings.get("copy_info_dict") and not self._copies_infos:
            raise ValueError(
                "the algorithm has copy_info_dict=True, but the saved buffer kept no infos for "
                "compute_reward: build the algorithm with copy_info_dict=False"
            )
        super()._adopt(settings)
        strategy = _strategy_name(settings.get("goal_selection_strategy", "future"))
        k = settings.get("n_sampled_goal", 4)
        self._hindsight = dataclasses.replace(self._hindsight, strategy=strategy, k=k)

    def _state(self) -> State:
        state, ring = super()._state(), self._reward.infos
        if ring is not None:
            if not is_plain(infos := ring.tolist()):
                raise TypeError(
                    "files hold only infos of numbers, text and arrays, but some hold other "
                    "objects: use the algorithm's save_replay_buffer"
                )
            state.arrays |= pack("infos", infos)
        return state

    @classmethod
    def _restore(
        cls,
        source: Source,
        *,
        env: VecEnv | None = None,
        directory: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        backend_options: Mapping[str, Any] | None = None,
    ) -> Any:
        reward, copies_infos = EnvReward(env), source.config["engine"]["extras"] is not None
        options = {"directory": directory, "backend": backend, "backend_options": backend_options}
        more = {"env": env, "copy_info_dict": copies_infos}
        adapter = cls._around_memory(source, options | {"compute_reward": reward}, more)
        source.require(adapter.memory.hindsight, "its memory does not relabel goals")
        adapter._reward, adapter._hindsight = reward, adapter.memory.hindsight
        if copies_infos:
            reward.infos = np.fromiter(unpack(source, "infos"), object, adapter.memory.capacity)
        return adapter

    def _info_ring(self) -> Any:
        return self._reward.infos

    def _store(self, write: Any, steps: dict[str, Any], infos: Any) -> None:
        ring = self._reward.infos
        if ring is None:
            write(**steps)
            return
        # The infos form a ring as long as the memory, so each lasts as long as its step.
        shape = steps["truncated"].shape
        first = self.memory._engine.next_position()
        positions = (first + np.arange(math.prod(shape)).reshape(shape)) % len(ring)
        write(**steps, extras={"info_position": positions})
        ring[positions] = infos

    def set_env(self, env: VecEnv) -> None:
        """Gives a loaded buffer its environment. Raises ValueError if it has one, as SB3's does."""
        if self.env is not None:
            raise ValueError("this buffer already has an environment: assign to env to replace it")
        self.env = env

    def truncate_last_trajectory(self) -> None:
        """Ends the episodes in progress. Their last steps still bootstrap."""
        if self._end_episodes():
            # SB3's own buffer gives this notice, and programs filter it by its opening words.
            notice = "The last trajectory in the replay buffer will be truncated"
            warnings.warn(f"{notice}: pass truncate_last_traj=False to go on with it", stacklevel=2)

    @property
    def infos(self) -> Any:  # type: ignore[override]
        """A read-only (buffer_size, n_envs) array of info dicts: empty unless they are copied."""

        def read(handles: Handles) -> Any:
            if self._reward.infos is None:
                return [{} for _ in handles]
            return self._reward.infos[self._read("extras", handles, "info_position")]

        return StoredArray(self, read, object)

    @property
    def ep_start(self) -> Any:  # type: ignore[override]
        """A read-only (buffer_size, n_envs) array: the row of each episode's first stored step."""
        return StoredArray(self, lambda handles: self._episodes_of(handles)[0], np.int64)

    @property
    def ep_length(self) -> Any:  # type: ignore[override]
        """As `ep_start`: how many of the episode's steps are stored, or 0 while it goes on."""
        return StoredArray(self, lambda handles: self._episodes_of(handles)[1], np.int64)

    def _episodes_of(self, handles: Handles) -> tuple[NDArray[Any], NDArray[Any]]:
        engine = self.memory._engine
        lengths = engine.places_in_episodes(handles)[1]
        first = engine.handles_in_episodes(handles, np.zeros_like(lengths))
        is_open = np.isin(engine.handles_in_episodes(handles, lengths - 1), self._open_ends())
        return rows_of(self.memory, first), np.where(is_open, 0, lengths)

    def __deepcopy__(self, memo: dict[int, Any]) -> HerReplayBuffer:
        # A deep copy of `memory` would share this buffer's reward function, and so its infos.
        twin: HerReplayBuffer = pickle.loads(pickle.dumps(self))
        return twin

    @property
    def env(self) -> VecEnv | None:
        """The environments, of which the first computes rewards. None in a file or a copy."""
        return self._reward.env

    @env.setter
    def env(self, env: VecEnv | None) -> None:
        self._reward.env = env

    # The memory was built for these values, so assigning to one raises.

    @property
    def n_sampled_goal(self) -> float:  # type: ignore[override]
        """How many relabelled steps are drawn for each unchanged one, on average."""
        return self._hindsight.k

    @property
    def her_ratio(self) -> float:  # type: ignore[override]
        """The share of the drawn steps that are relabelled."""
        return 1 - 1 / (self._hindsight.k + 1)

    @property
    def goal_selection_strategy(self) -> GoalSelectionStrategy:  # type: ignore[override]
        """Which steps of its episode may give a step its new goal."""
        return GoalSelectionStrategy[self._hindsight.strategy.upper()]

    @property
    def copy_info_dict(self) -> bool:  # type: ignore[override]
        """Whether `compute_reward` is given the steps' info dicts."""
        return self._copies_infos


def _strategy_name(strategy: GoalSelectionStrategy | str) -> str:
    name = strategy.name if isinstance(strategy, GoalSelectionStrategy) else strategy
    name = name.lower() if isinstance(name, str) else name
    return as_choice(name, "goal_selection_strategy", ("future", "final", "episode"))
