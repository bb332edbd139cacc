"""The attributes through which programs read one of SB3's buffers, worked out from the memory."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore import replay
from ecore.integrations.sb3._arrays import (
    Handles,
    StoredArray,
    StoredArrays,
    has_every_row,
    next_row,
    slots_at,
)


class HasSb3Layout:
    """Gives the adapter SB3's `pos`, `full` and arrays. Rows that were never written are zero."""

    memory: replay.ReplayBuffer
    buffer_size: int
    n_envs: int
    observation_space: Any
    optimize_memory_usage: bool
    handle_timeout_termination: bool
    #: The handles of steps whose episodes were ended afterwards, which their own flags do not show.
    _ended: tuple[int, ...] = ()

    @property
    def pos(self) -> int:
        """The row that the next `add` fills."""
        return next_row(self.memory)

    @property
    def full(self) -> bool:
        """Whether every row has been filled."""
        return has_every_row(self.memory)

    @property
    def observations(self) -> Any:
        """A read-only (buffer_size, n_envs, *obs_shape) array, or a dict of them."""
        return self._observed("obs")

    @property
    def next_observations(self) -> Any:
        """As `observations`, for the observation after each step."""
        return self._observed("next_obs")

    @property
    def actions(self) -> Any:
        """A read-only (buffer_size, n_envs, action_dim) array."""
        spec = self.memory.action_spec
        return StoredArray(self, functools.partial(self._read, "action"), spec.dtype, spec.shape)

    @property
    def rewards(self) -> Any:
        """A read-only float32 (buffer_size, n_envs) array of one-step rewards."""
        return StoredArray(self, functools.partial(self._read, "reward"), np.float32)

    @property
    def dones(self) -> Any:
        """As `rewards`: 1 where an episode ended, in any way."""
        return StoredArray(self, self._are_done, np.float32, write=self._end_newest)

    @property
    def timeouts(self) -> Any:
        """As `rewards`: 1 where an episode ended, but its last step still bootstraps."""

        def read(handles: Handles) -> Any:
            limited = self._read("truncated", handles) & ~self._read("terminated", handles)
            return (limited & self.handle_timeout_termination) | np.isin(handles, self._ended)

        return StoredArray(self, read, np.float32)

    def _read(self, key: str, handles: Handles, part: str | None = None) -> Any:
        field = key if part is None else f"{key}.{part}"
        found = self.memory.get(handles, n_step=1, fields=[field])[key]
        return found if part is None else found[part]

    def _observed(self, key: str) -> Any:
        def array(part: str | None, spec: Any, space: Any) -> StoredArray:
            read = functools.partial(self._read, key, part=part)
            return StoredArray(self, read, space.dtype, spec.shape)

        spec, space = self.memory.obs_spec, self.observation_space
        if isinstance(spec, dict):
            return StoredArrays({part: array(part, spec[part], space[part]) for part in spec})
        return array(None, spec, space)

    def _are_done(self, handles: Handles) -> NDArray[np.bool_]:
        flags = self.memory.get(handles, n_step=1, fields=["terminated", "truncated"])
        return np.asarray(flags["terminated"] | flags["truncated"] | np.isin(handles, self._ended))

    def _handles_at(self, rows: NDArray[Any], envs: NDArray[Any]) -> Any:
        """Raises IndexError for a row that was never written."""
        rows = np.where(rows < 0, rows + self.buffer_size, rows)
        if rows.min(initial=0) < 0:
            raise IndexError(f"a row is out of bounds for {self.buffer_size} rows")
        return self.memory._engine.handles_at(slots_at(self.memory, rows, envs))

    def _open_ends(self) -> Handles:
        """The newest step of each episode in progress."""
        newest = self.memory.handles(newest=self.n_envs)
        found = self.memory.get(newest, n_step=2, fields=("steps", "terminated", "truncated"))
        ends = newest[(found["steps"] == 1) & ~(found["terminated"] | found["truncated"])]
        if ended := set(self._ended[-self.n_envs :]):
            return np.array([end for end in ends.tolist() if end not in ended], np.int64)
        return np.asarray(ends)

    def _end_episodes(self) -> int:
        """Returns how many were in progress."""
        ends = self._open_ends()
        self.memory.end_episodes()
        if len(ends):
            ended = np.array([*self._ended, *ends.tolist()])
            self._ended = tuple(ended[self.memory.is_live(ended)].tolist())
        return len(ends)

    def _end_newest(self, key: Any, value: Any) -> bool:
        """Takes `dones[pos - 1] = True`, SB3's way to end episodes under optimize_memory_usage."""
        is_newest = isinstance(key, int | np.integer) and key == (self.pos - 1) % self.buffer_size
        if not (self.optimize_memory_usage and is_newest and value is True):
            return False
        self._end_episodes()
        return True
