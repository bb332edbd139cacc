"""A replay buffer whose streams are spread over Ray actors."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_int
from ecore._core.convert import as_handles, as_shaped
from ecore._core.streams import Seed, as_seed
from ecore._fields.nesting import map_leaves, reshaped
from ecore.integrations.ray import _checkpoints
from ecore.integrations.ray._adding import AddsToShards
from ecore.integrations.ray._base import start_shards
from ecore.integrations.ray._drawing import (
    global_handles,
    merged,
    nearest_of_all,
)
from ecore.integrations.ray._refusals import refuse_restricted_draws, refuse_unknown_options
from ecore.integrations.ray._sampling import DrawsFromShards
from ecore.integrations.ray._saving import SavesShards
from ecore.integrations.ray._writing import ShardWriter, raise_unread_losses, share_maxima
from ecore.replay import ReplayBuffer
from ecore.replay._bindings.batch import copied_to
from ecore.replay._bindings.packing import pack
from ecore.replay._bindings.rows import StepRows
from ecore.replay._gymnasium.environments import env_options
from ecore.replay._nearest import Nearest, as_search
from ecore.replay._reading import Batch
from ecore.replay._writers.packed import Ending

_HANDLES_A_TRIP = 1 << 14


def _summed(name: str) -> Any:
    doc = f"{getattr(ReplayBuffer, name).__doc__} Over all shards."
    return property(lambda self: sum(self._everywhere("__getattribute__", name)), doc=doc)


class ShardedReplayBuffer(AddsToShards, DrawsFromShards, SavesShards):
    """A `ReplayBuffer` over several Ray actors, with draws and weights as if it were one.

    Environment e's stream stays on shard e mod `shards`. Each shard holds its streams' share of
    `capacity`, and evicts its own oldest steps. A new step gets the largest priority seen on any
    shard. Call `ray.init()` first, or set RAY_ADDRESS.

    Passing the buffer to a Ray task or actor shares it: copies reach the same shards. Those live
    until `close`, until no copy is left, or until the process that made them ends. Any call that
    needs a dead shard raises `ShardError`. `add` and `extend` wait for the shards, so collectors
    should use `writer`.

    Input is checked first, so no shard stores a part of a refused call. Only these fail on one
    shard alone: a callback, a lack of room, environments that take turns under one of `env_ids`,
    and two processes' calls for one environment at the same moment. After a `ShardError`, the
    other shards have stored their parts. If the next call for those environments is the same one,
    only the shards that missed it store it.

    Args:
        capacity: The most steps, over all shards together.
        shards: The number of actors.
        actor_options: Ray's options for each actor, such as `resources`. By default the actors are
            spread over the nodes and reserve no CPU. Options that would repeat, reorder or drop
            writes are refused: `max_task_retries`, `max_restarts`, `max_concurrency`,
            `max_pending_calls` and `allow_out_of_order_execution`.
        seed: Starts every shard's random stream, as `reseed` does. Without one, each copy splits
            its batches over the shards by a stream of its own.
        **options: Those of `ecore.ReplayBuffer`. `num_envs` must be at least `shards`.

    Raises:
        ValueError: An option cannot work across shards.
        RuntimeError: Ray is not running, and RAY_ADDRESS is not set.
    """

    def __init__(
        self,
        capacity: int,
        *,
        shards: int = 2,
        actor_options: Mapping[str, Any] | None = None,
        seed: Seed = None,
        **options: Any,
    ) -> None:
        refuse_unknown_options(type(self).__name__, options)
        count = as_int(shards, "shards", 1, 4096)
        self._configure(capacity, options, count, as_seed(seed))
        self._seeded = seed is not None
        self._shards = start_shards(count, actor_options)
        self._shards.call("open", {shard: (*self._opening(shard), 0) for shard in range(count)})

    @classmethod
    def for_env(cls, env: Any, capacity: int, **options: Any) -> ShardedReplayBuffer:
        """As `ReplayBuffer.for_env`."""
        return cls(capacity, **env_options(env, options))

    def writer(self, *, batch_size: int = 1024, max_pending: int = 4) -> ShardWriter:
        """A fast `add` and `extend` that give no handles. Use it in a `with` block.

        It sends steps within a tenth of a second, and sooner once it has `batch_size` of them or 4
        MB. It waits only when a shard already has `max_pending` of its messages to store.
        """
        raise_unread_losses(self._shards)
        self._is_only_sender = False
        return ShardWriter(self._shards, self._converter.config, batch_size, max_pending)

    def end_episodes(
        self, env_ids: ArrayLike | None = None, *, bootstrap: Any = None, discard: bool = False
    ) -> None:
        """As `ReplayBuffer.end_episodes`. Flush any writer of these environments first."""
        raise_unread_losses(self._shards)
        envs, bootstrap, discard = self._converter.end_episodes(env_ids, bootstrap, discard)
        calls = {}
        for shard, (own, rows) in self._route(envs.env_ids).items():
            values = None if bootstrap is None else bootstrap[rows]
            calls[shard] = own, values, discard
        self._shards.call("end_episodes", calls)
        self._environments.note_ending(envs)
        self._give_up_unfinished(Ending(envs.env_ids, None, discard))

    def get(self, handles: ArrayLike, *, out: Any = None, **options: Any) -> Batch:
        """As `ReplayBuffer.get`."""
        batch: Batch = copied_to(self._read("get", handles, options), out)
        return batch

    def nearest(self, keys: ArrayLike, k: int, *, pinned_only: bool = False) -> Nearest:
        """As `ReplayBuffer.nearest`. Every shard searches its own steps, with its own backend."""
        raise_unread_losses(self._shards)
        keys, k, pinned_only = as_search(self._config, self._layout, keys, k, pinned_only)
        return nearest_of_all(self._shards.call_all("nearest", keys, k, pinned_only), k)

    def get_priorities(self, handles: ArrayLike, *, channel: str | None = None) -> Any:
        """As `ReplayBuffer.get_priorities`."""
        return self._read("get_priorities", handles, {"channel": channel})

    def is_live(self, handles: ArrayLike) -> Any:
        """Whether each handle still names a stored step."""
        return self._read("is_live", handles, {})

    def _read(self, method: str, handles: ArrayLike, options: dict[str, Any]) -> Any:
        raise_unread_losses(self._shards)
        given, shape = as_handles(handles, self._largest_handle, "handles")
        lengths = options.get("n_step")
        calls = {s: (method, own, options) for s, (own, _) in self._route(given).items()}
        if isinstance(lengths, list | tuple) or getattr(lengths, "ndim", 0) > 0:
            lengths = as_shaped(lengths, np.dtype(np.int64), shape, "n_step").reshape(-1)
            options = options | {"n_step": lengths}
            for shard, (own, rows) in self._route(given).items():
                calls[shard] = method, own, options | {"n_step": lengths[rows]}
        try:
            parts = self._shards.call("call_on", calls or {0: (method, given, options)})
        except IndexError:  # The shard's message would give its own number for the handle.
            stale = given[~self.is_live(given)]
            raise IndexError(f"handles must be live, but {stale[0]} is stale") from None
        result = merged(parts, given % self._count, self._count)
        if not shape and not isinstance(result, dict):
            return result.item()
        return map_leaves(lambda leaf: reshaped(leaf, shape), result)

    def update_priorities(
        self, handles: ArrayLike, priorities: Any, *, channel: str | None = None
    ) -> int:
        """As `ReplayBuffer.update_priorities`."""
        handles = self._checked(handles)
        _, given, values, _ = self._converter.update_priorities(handles, priorities, channel)
        calls = {s: (own, values[rows], channel) for s, (own, rows) in self._route(given).items()}
        replies = self._shards.call("update", calls).values()
        share_maxima(self._shards, (maxima for _, maxima in replies))
        return int(sum(live for live, _ in replies))

    def set_extras(self, handles: ArrayLike, extras: Any) -> int:
        """As `ReplayBuffer.set_extras`."""
        handles = self._checked(handles)
        return self._overwrite(handles, self._converter.set_extras(handles, extras))

    def set_rewards(self, handles: ArrayLike, rewards: Any) -> int:
        """As `ReplayBuffer.set_rewards`."""
        handles = self._checked(handles)
        return self._overwrite(handles, self._converter.set_rewards(handles, rewards))

    def _overwrite(self, handles: NDArray[np.int64], values: StepRows) -> int:
        packed, routes = pack(values), self._route(handles.reshape(-1))
        calls = {s: (own, packed.at_times(rows)) for s, (own, rows) in routes.items()}
        return int(sum(self._shards.call("overwrite", calls).values()))

    def handles(self, *, newest: int | None = None) -> NDArray[np.int64]:
        """The handles of all stored steps: shard by shard, and oldest first within each.

        Raises ValueError for `newest`, as steps on different shards have no order.
        """
        raise_unread_losses(self._shards)
        refuse_restricted_draws({"newest": newest})
        parts = enumerate(self._shards.call_all("handles"))
        return np.concatenate([global_handles(own, shard, self._count) for shard, own in parts])

    def episodes(self) -> dict[str, NDArray[Any]]:
        """As `ReplayBuffer.episodes`, shard by shard."""
        parts = self._everywhere("episodes")
        owners = np.repeat(np.arange(self._count), [len(part["handle"]) for part in parts])
        return dict(merged(dict(enumerate(parts)), owners, self._count))

    def iter_episodes(self) -> Iterator[dict[str, Any]]:
        """As `ReplayBuffer.iter_episodes`, shard by shard.

        It fetches whole runs, about 4 MB at a time, and yields them as they were then.
        """
        raise_unread_losses(self._shards)
        listed = enumerate(self._shards.call_all("runs"))
        return itertools.chain.from_iterable(self._read_runs(s, *runs) for s, runs in listed)

    def _read_runs(
        self, shard: int, handles: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> Iterator[dict[str, Any]]:
        start = 0
        while start < len(handles):
            first, last = np.searchsorted(ends, [start, start + _HANDLES_A_TRIP], side="right")
            offered = ends[first : max(last, first + 1)]
            runs = handles[start : offered[-1]], offered - start
            pickles, used = self._shards.call("read_episodes", {shard: runs})[shard]
            start += used
            pickles.reverse()
            while pickles:  # Each is let go as it is read.
                yield pickle.loads(pickles.pop())

    def clear(self) -> None:
        """Forgets every step and priority. All handles become stale."""
        self._shards.call_all("clear")
        self._unfinished = []
        self._batches, self._reseeded_at = dict.fromkeys(self._batches, 0), 0

    def close(self) -> None:
        """Ends the shards, for every copy of the buffer. What is not saved is lost.

        It first waits for a checkpoint that this copy has begun.
        """
        _checkpoints.await_unfinished(self._shards)
        self._shards.close()

    def __len__(self) -> int:
        return int(sum(self._everywhere("__len__")))

    def __repr__(self) -> str:
        return f"ShardedReplayBuffer(capacity={self.capacity}, shards={self._count})"

    @property
    def shards(self) -> int:
        """The number of shards."""
        return self._count

    capacity = property(lambda self: self._config.capacity, doc="The most steps over all shards.")
    nbytes = _summed("nbytes")
    num_pinned = _summed("num_pinned")
    num_waiting = _summed("num_waiting")
    num_cuts = _summed("num_cuts")
    batch_keys = ReplayBuffer.batch_keys
    obs_spec = ReplayBuffer.obs_spec
    action_spec = ReplayBuffer.action_spec
    extras_spec = ReplayBuffer.extras_spec
    sampler = ReplayBuffer.sampler
    n_step = ReplayBuffer.n_step
    gamma = ReplayBuffer.gamma
    num_envs = ReplayBuffer.num_envs
    autoreset = ReplayBuffer.autoreset
    durations = ReplayBuffer.durations
    demonstrations = ReplayBuffer.demonstrations
    hindsight = ReplayBuffer.hindsight
    admission = ReplayBuffer.admission
    index = ReplayBuffer.index
