"""The two ways in which steps enter an adapter's memory: SB3's `add`, and `extend_from`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ecore import replay
from ecore._core.convert import as_numbers
from ecore._fields.nesting import map_leaves
from ecore.integrations.sb3 import _sources
from ecore.integrations.sb3._forms import FORMS_OF, Forms
from ecore.integrations.sb3._layout import HasSb3Layout
from ecore.integrations.sb3._observations import Declaration, restack
from ecore.integrations.sb3._owner import ResetWatch, algorithm_inside


class StoresSteps(HasSb3Layout):
    """Gives the adapter its `add` and `extend_from`. A refused call stores nothing."""

    action_space: spaces.Space[Any]
    action_dim: int
    obs_shape: Any
    _obs_override: Any
    #: The environment's own observation space, once an algorithm is known to use this buffer.
    _env_space: spaces.Space[Any] | None = None
    _resets: ResetWatch | None = None

    if TYPE_CHECKING:

        def _keep(self, memory: replay.ReplayBuffer) -> None: ...
        def _meet(self, owner: OffPolicyAlgorithm | None) -> None: ...
        def _new_memory(self, obs: Declaration, action: Any) -> replay.ReplayBuffer: ...
        def _notice_assignment(self, method: str) -> None: ...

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
        self._notice_assignment("_store_transition")
        done, action = np.asarray(done, bool).reshape(-1), as_numbers(action, "action")
        if len(done) != self.n_envs:
            raise ValueError(
                f"this buffer holds the streams of {self.n_envs} environments, but the step has "
                f"{len(done)}: a loaded buffer needs as many as it was saved with. To change "
                "that, pass it to a new buffer's extend_from"
            )
        if isinstance(self.obs_shape, dict) and isinstance(obs, dict):
            # A wrapper may add keys that the space lacks. SB3's own buffer passes them over.
            obs, next_obs = (
                {key: part for key, part in given.items() if key in self.obs_shape}
                for given in (obs, next_obs)
            )
        truncated = self._time_limits(done, infos)
        terminated = done & ~truncated
        if action.size == self.n_envs * self.action_dim:
            action = action.reshape(self.n_envs, self.action_dim)
        steps = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        steps["terminated"], steps["truncated"] = terminated, truncated
        if len(self.memory):
            if self._resets is not None and self._resets.has_reset():
                self.memory.end_episodes()
            self._store(self.memory.add, steps, infos)
            return
        memory = self._memory_fitting(obs, next_obs, action)
        self._store(memory.add, steps, infos)
        self._meet(algorithm_inside("_store_transition"))
        self._keep(memory)

    def extend_from(self, source: buffers.ReplayBuffer | replay.ReplayBuffer) -> None:
        """Adds all the steps of another buffer, which is left as it is.

        `source` is one of SB3's own buffers or of this module's, with any number of environments.
        Or it is an ecore.ReplayBuffer in the environment's own forms, as `from_minari` gives: its
        actions are then scaled and its images transposed, as the algorithm would have done. Those
        forms are the ones before VecNormalize and VecTransposeImage, and after VecFrameStack. A
        buffer that no algorithm has built, loaded or filled cannot tell whether its actions are
        scaled, and refuses to convert them: use its `memory` directly.

        The steps get the priority of any new step. Unless `source` is SB3's own with as many
        environments, its episodes fill the arrays one after another, across the environment axis.

        Episodes in progress end, here and among the new steps. If there is too little room, the
        steps that were added first go. Raises ValueError, and changes nothing, if any step does
        not fit this buffer's spaces, as an action that is out of bounds does not.
        """
        if any(source is own for own in (self, self.memory)):
            raise ValueError("source must be another buffer, got this one")
        stretches = self._stretches(source)
        if not (read := list(itertools.islice(stretches, 2))):
            self._end_episodes()
            return
        memory, steps = self.memory, read[0].steps
        if not len(memory):
            first = (steps["obs"], steps["next_obs"], steps["action"])
            memory = self._memory_fitting(*map_leaves(lambda rows: rows[:1], first))
        is_scaled = self._env_space is not None and isinstance(self.action_space, spaces.Box)
        needs_infos = self._info_ring() is not None
        _sources.require_storable(itertools.chain(read, stretches), memory, needs_infos, is_scaled)

        def write(**steps: Any) -> None:
            memory._store.store(memory._converter.extend(**steps))

        self._end_episodes()
        self._keep(memory)
        # A long source is read again, so that only a little of it is in memory at a time.
        for steps, infos in read if len(read) == 1 else self._stretches(source):
            self._store(write, steps, infos)
        self._end_episodes()

    def _stretches(self, source: Any) -> Iterator[_sources.Stretch]:
        if isinstance(source, replay.ReplayBuffer):
            if source not in FORMS_OF:
                return _sources.read_dataset(source, self._forms())
            _sources.require_same_actions(FORMS_OF[source].action_space, self.action_space)
            return _sources.read_memory(source)
        if not isinstance(source, buffers.ReplayBuffer):
            raise TypeError(
                "source must be a replay buffer of SB3's or an ecore.ReplayBuffer, got "
                f"{type(source).__name__}"
            )
        _sources.require_same_actions(source.action_space, self.action_space)
        if isinstance(source, StoresSteps):
            return _sources.read_memory(source.memory, source._info_ring())
        return _sources.read_arrays(source, self.n_envs)

    def _info_ring(self) -> Any:
        """The info dict of each position in the memory, if a subclass keeps them."""
        return None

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

    def _store(self, write: Any, steps: dict[str, Any], infos: Any) -> None:
        """Calls a memory's `add` or `extend`. A subclass may keep the infos too."""
        write(**steps)

    def _forms(self) -> Forms:
        """How the stored steps differ from the environment's. Raises ValueError if not known."""
        space = self.action_space
        if self._env_space is not None:
            return Forms(self.observation_space, self._env_space, space)
        if isinstance(space, spaces.Box) and not np.all((space.low == -1) & (space.high == 1)):
            raise ValueError(
                "no algorithm has used this buffer, so it cannot tell whether its actions are "
                "scaled to [-1, 1]. Let the algorithm build it, as replay_buffer_class, or load "
                "it with load_replay_buffer. In a loop of your own, use its memory instead"
            )
        return Forms(self.observation_space, self.observation_space, space)
