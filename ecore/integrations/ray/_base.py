"""What every part of a sharded buffer needs: its options, its seeds, and the way to each shard."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_int
from ecore._core.convert import as_handle_array
from ecore._core.streams import Seed, as_seed
from ecore.integrations.ray._claims import new_sender
from ecore.integrations.ray._refusals import refuse_what_cannot_be_sharded
from ecore.integrations.ray._replay_shard import ReplayShard
from ecore.integrations.ray._shards import Shards
from ecore.integrations.ray._writing import raise_unread_losses
from ecore.replay import ReplayBuffer
from ecore.replay._bindings.converter import StepConverter, converter_for
from ecore.replay._bindings.packing import RemoteEnvironments
from ecore.replay._config import MAX_CAPACITY, Config
from ecore.replay._layout import Layout
from ecore.replay._writers.packed import PackedSteps


def random_for(entropy: int, *purpose: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=purpose))


def _shard_seed(entropy: int, shard: int) -> int:
    return int(random_for(entropy, 0, shard).integers(2**62))


def start_shards(count: int, actor_options: Mapping[str, Any] | None) -> Shards:
    """They are empty until they are opened or loaded."""
    advice = "restore_shard() brings it back"
    return Shards(ReplayShard, count, actor_options, advice, replaceable=True)


class SpreadSteps(NamedTuple):
    """One call's steps, and the replies of the shards that have stored their parts so far."""

    steps: PackedSteps
    replies: dict[int, Any]
    #: The replies that there were at each save since, by the save's tag.
    saved_replies: dict[str, dict[int, Any]]


class ShardedBase:
    """The state of one copy of a sharded buffer."""

    _shards: Shards
    _converter: StepConverter

    def _configure(self, capacity: int, options: dict[str, Any], count: int, entropy: int) -> None:
        inspect.signature(ReplayBuffer).bind(capacity, **options)  # This names a missing option.
        config = Config(1, **options)  # The true capacity need not fit this machine's memory.
        self._converter, self._environments = converter_for(config), RemoteEnvironments(config)
        refuse_what_cannot_be_sharded(config)
        streams = config.num_envs or 1
        if streams < count:
            raise ValueError(
                f"num_envs must be at least shards={count}, as each stream stays on one shard, "
                f"got {config.num_envs}"
            )
        capacity = as_int(capacity, "capacity", streams, MAX_CAPACITY)
        self._config = dataclasses.replace(config, capacity=capacity)
        self._count, self._entropy = count, entropy
        self._batches = dict.fromkeys(self._config.channels, 0)
        self._seeded, self._reseeded_at = True, 0
        self._warned: set[str] = set()
        self._sender = new_sender()
        # Whether the shards' last rows can only be this copy's own, so that its checks suffice.
        self._is_only_sender = True
        self._unfinished: list[SpreadSteps] = []  # The latest adds that a shard has missed.

    def __getstate__(self) -> dict[str, Any]:
        self._is_only_sender = False
        return vars(self) | {"_unfinished": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sender=new_sender())
        if not self._seeded:  # Or else every copy would split its batches over the shards alike.
            self._entropy = as_seed(None)

    def reseed(self, seed: Seed = None) -> None:
        """As `ReplayBuffer.reseed`. The shards' streams, which all copies share, start anew too."""
        entropy = as_seed(seed)
        calls: dict[int, Any] = {
            s: ("reseed", (_shard_seed(entropy, s),), {}) for s in range(self._count)
        }
        self._shards.call("call", calls)
        self._entropy, self._seeded = entropy, seed is not None
        self._reseeded_at = sum(self._batches.values())

    @property
    def _layout(self) -> Layout:
        return self._converter.layout

    def _opening(self, shard: int) -> tuple[dict[str, Any], int]:
        """A shard's options and seed."""
        streams = self._config.num_envs or 1
        shares = np.bincount(np.arange(streams) % self._count).tolist()
        start, stop = (
            self._config.capacity * sum(shares[:i]) // streams for i in (shard, shard + 1)
        )
        options = self._config.options() | {"capacity": stop - start, "num_envs": shares[shard]}
        return options, _shard_seed(self._entropy, shard)

    def _checked(self, handles: ArrayLike) -> NDArray[np.int64]:
        raise_unread_losses(self._shards)
        return as_handle_array(handles, self._largest_handle, "handles")

    def _largest_handle(self) -> int:
        """Only handles in a narrow type cost this round trip."""
        own: int = max(self._shards.call_living("largest_handle"), default=-1)
        return (own + 1) * self._count - 1

    def _route(self, numbers: NDArray[np.int64]) -> dict[int, tuple[Any, Any]]:
        """For handles or environments: each shard's own numbers for them, and which rows."""
        own, owners = np.divmod(numbers, self._count)
        return {s: (own[owners == s], owners == s) for s in np.unique(owners).tolist()}

    def _everywhere(self, method: str, *arguments: Any) -> list[Any]:
        raise_unread_losses(self._shards)
        return self._shards.call_all("call", method, arguments, {})
