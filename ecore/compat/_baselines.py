"""The two replay buffers of OpenAI Baselines."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ecore import replay
from ecore._core.checks import as_float, as_int
from ecore._core.global_streams import fill_from_python
from ecore._core.options import fixed_options
from ecore._core.streams import Seed
from ecore._fields.spaces import observation_field
from ecore._persistent.state import Source, State
from ecore.compat._replay_adapter import TRANSITION, ReplayAdapter, like_first


def _declare(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _declare(part, f"{name}[{key!r}]") for key, part in value.items()}
    try:
        array = like_first(value, name)
    except (TypeError, ValueError):
        if not isinstance(value, tuple):
            raise
        # A tuple of numbers is one array, as in Baselines. One of unlike parts stays a tuple.
        return tuple(_declare(part, f"{name}[{i}]") for i, part in enumerate(value))
    return observation_field(array.shape, array.dtype)


@fixed_options()
class ReplayBuffer(ReplayAdapter, kind="compat.ReplayBuffer"):
    """A ring of `size` steps, sampled uniformly.

    The first step fixes the shapes and dtypes; a later one that does not fit them raises
    ValueError. Images of uint8 are stored as compressed frames. Every stored step can be drawn.

    Of Baselines' private names, `_maxsize` and `_next_idx` can be read, and `_encode_sample`
    called. There is no `_storage`.

    Args:
        size: The most steps.
        seed: Gives the buffer a random stream of its own. By default it follows Python's `random`.
    """

    _fill_words = staticmethod(fill_from_python)

    def __init__(self, size: int, *, seed: Seed = None) -> None:
        size = as_int(size, "size", 1)
        super().__init__(size, seed, {"size": size})
        self._sampler: replay.Uniform | replay.Prioritized = replay.Uniform()
        self._done_dtype = np.dtype(np.bool_)

    @property
    def _maxsize(self) -> int:
        return self._capacity

    @property
    def _next_idx(self) -> int:
        """The ring position of the next step. Programs read it, although the name is private."""
        return 0 if self._buffer is None else self._buffer._engine.next_position()

    def add(self, obs_t: Any, action: Any, reward: Any, obs_tp1: Any, done: Any) -> None:
        """Stores one step, over the oldest if the buffer is full."""
        if (buffer := self._buffer) is None:
            return self._add_first(obs_t, action, reward, obs_tp1, done)
        with self._lock:
            buffer.add(obs_t, action, reward, obs_tp1, done)

    def _add_first(self, obs_t: Any, action: Any, reward: Any, obs_tp1: Any, done: Any) -> None:
        def build() -> replay.ReplayBuffer:
            self._done_dtype = like_first(done, "done").dtype
            fields = {"obs": _declare(obs_t, "obs_t"), "action": _declare(action, "action")}
            return self._new_buffer(**fields, sampler=self._sampler)

        self._write(build, lambda buffer: buffer.add(obs_t, action, reward, obs_tp1, done))

    def sample(self, batch_size: int) -> tuple[Any, ...]:
        """Returns (obs, actions, rewards, next_obs, dones). Rewards are float32."""
        with self._lock:
            return self._transitions(self._draw_batch(batch_size, fields=TRANSITION))

    def _encode_sample(self, idxes: Any) -> tuple[Any, ...]:
        """As `sample`, at these ring positions, for programs that draw their own."""
        with self._lock:
            buffer = self._filled()
            handles = np.atleast_1d(buffer._engine.handles_at(idxes))
            return self._transitions(buffer.get(handles, fields=TRANSITION))

    def _transitions(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        dones = batch["terminated"].astype(self._done_dtype, copy=False)
        return batch["obs"], batch["action"], batch["reward"], batch["next_obs"], dones

    def _state(self) -> State:
        state = super()._state()
        state.config["done_dtype"] = self._done_dtype.name
        return state

    @classmethod
    def _restore(cls, source: Source) -> Any:
        adapter = super()._restore(source)
        adapter._done_dtype = np.dtype(source.config["done_dtype"])
        source.require(adapter._done_dtype.kind in "biuf", "dones must be numbers")
        return adapter


@fixed_options()
class PrioritizedReplayBuffer(ReplayBuffer, kind="compat.PrioritizedReplayBuffer"):
    """A ring of `size` steps, drawn in proportion to priority ** alpha.

    A new step gets the largest priority seen so far. Nothing is added to the priorities given.
    `_max_priority` and `_alpha` can be read, but there is no `_it_sum`.

    Args:
        size: The most steps.
        alpha: The priorities' exponent. With 0, all steps are drawn equally often.
        seed: Gives the buffer a random stream of its own. By default it follows Python's `random`.
    """

    def __init__(self, size: int, alpha: float, *, seed: Seed = None) -> None:
        super().__init__(size, seed=seed)
        self._arguments["alpha"] = alpha = as_float(alpha, "alpha", 0)
        self._sampler = replay.Prioritized(alpha=alpha, epsilon=0.0)

    @property
    def _alpha(self) -> float:
        return float(self._arguments["alpha"])

    _max_priority = property(ReplayAdapter._largest_priority)  # Training loops log this name.

    def sample(self, batch_size: int, beta: float = 0.4) -> tuple[Any, ...]:
        """Returns (obs, actions, rewards, next_obs, dones, weights, idxes).

        `idxes` are ring positions, so one that is overwritten before its update names the new step.
        """
        with self._lock:
            fields = (*TRANSITION, "weight", "handle")
            batch = self._draw_batch(batch_size, beta=beta, fields=fields)
            idxes = self._filled()._engine.positions_of(batch["handle"])
            return *self._transitions(batch), batch["weight"], idxes

    def update_priorities(self, idxes: Any, priorities: Any) -> None:
        """Raises IndexError for an unfilled position, and ValueError for a bad priority."""
        self._update_priorities(idxes, priorities)
