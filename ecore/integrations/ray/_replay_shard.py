"""The actor behind one shard of a replay buffer, and the nested arrays that it trades in."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore._persistent import load
from ecore._state import CheckpointError
from ecore.integrations.ray._shards import ShardError
from ecore.replay import ReplayBuffer
from ecore.replay._config import encode

#: The largest priority of each channel in which it has risen, for the other shards to adopt.
Maxima = dict[str | None, float]


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies a function to the matching leaves of nested dicts and tuples."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def take(tree: Any, index: Any) -> Any:
    return map_leaves(operator.itemgetter(index), tree)


class Steps(NamedTuple):
    """The arguments of one `extend`, or of consecutive `add` calls, as (T, n, ...) arrays."""

    arrays: dict[str, Any]
    env_ids: NDArray[np.int64]
    pinned: bool
    real: bool  # Every row is a real transition, so one `extend` stores them all.


class ReplayShard:
    """A local buffer. Handles and environment numbers are its own here."""

    def __init__(self, number: int) -> None:
        self._held: ReplayBuffer | None = None
        self._number = number
        self._shared: Maxima = {}

    @property
    def _buffer(self) -> ReplayBuffer:
        if self._held is None:
            raise ShardError(f"shard {self._number} is not restored yet", self._number)
        return self._held

    def open(self, options: dict[str, Any], seed: int) -> None:
        self._held, self._shared = ReplayBuffer(**options, seed=seed), {}

    def load(
        self, path: str, callbacks: dict[str, Any], expected: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Takes up a saved shard, if it has the options expected, and returns its options."""
        buffer = load(path, **callbacks)
        if not isinstance(buffer, ReplayBuffer):
            raise CheckpointError(f"{path} does not hold a replay buffer")
        options = buffer._config.options()
        if expected and encode(options, "", {}) != encode(expected, "", {}):
            raise CheckpointError(f"{path} is from a buffer with other options")
        self._held, self._shared = buffer, {}
        return options

    def call(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return getattr(self._buffer, method)(*arguments, **options)

    def attribute(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def write(self, batches: list[Steps]) -> tuple[NDArray[np.int64], Maxima]:
        """Stores the batches in order. Returns the last one's (T, n) handles."""
        for arrays, env_ids, pinned, real in batches:
            if real:
                handles = self._buffer.extend(**arrays, env_ids=env_ids, pinned=pinned)
            else:
                steps = (take(arrays, t) for t in range(len(arrays["reward"])))
                handles = [self._buffer.add(**s, env_ids=env_ids, pinned=pinned) for s in steps]
        return np.asarray(handles), self.risen_maxima()

    def update(self, handles: Any, priorities: Any, channel: str | None) -> tuple[int, Maxima]:
        live = self._buffer.update_priorities(handles, priorities, channel=channel)
        return live, self.risen_maxima()

    def clear(self) -> None:
        self._buffer.clear()
        self._shared = {}

    def maxima(self) -> Maxima:
        channels = self._buffer._config.prioritized_channels()
        return {channel: self._buffer._priority_stats(channel)[3] for channel in channels}

    def risen_maxima(self) -> Maxima:
        risen = {name: p for name, p in self.maxima().items() if p > self._shared.get(name, 1)}
        self._shared.update(risen)
        return risen

    def adopt(self, maxima: Maxima) -> None:
        for channel, priority in maxima.items():
            self._buffer._raise_max_priority(priority, channel)
            self._shared[channel] = max(priority, self._shared.get(channel, 1))
