"""A replay buffer whose streams are spread over Ray actors."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import inspect
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_flag, as_int
from ecore._core.convert import as_handle_array, as_handles, as_shaped
from ecore._core.streams import Seed, as_seed
from ecore._fields.nesting import map_leaves, reshaped
from ecore._persistent.state import CheckpointError
from ecore.integrations.ray import _checkpoints
from ecore.integrations.ray._drawing import (
    global_handles,
    merged,
    nearest_of_all,
    owners_of_draws,
)
from ecore.integrations.ray._folder import Manifest, saving_into
from ecore.integrations.ray._refusals import refuse_restricted_draws, refuse_what_cannot_be_sharded
from ecore.integrations.ray._replay_shard import ReplayShard, mask_bits
from ecore.integrations.ray._shards import Shards
from ecore.integrations.ray._writing import ShardWriter, share_maxima, split
from ecore.replay import LinearSchedule, Prioritized, ReplayBuffer
from ecore.replay._adding import AddsSteps
from ecore.replay._bindings.batch import copied_to
from ecore.replay._bindings.converter import converter_for
from ecore.replay._bindings.packing import RemoteEnvironments, pack
from ecore.replay._bindings.rows import StepRows
from ecore.replay._config import MAX_CAPACITY, Config, encode
from ecore.replay._exporting import Stretch, read_runs
from ecore.replay._gymnasium.environments import env_options
from ecore.replay._layout import Layout
from ecore.replay._nearest import Nearest, as_search
from ecore.replay._policies import beta_at
from ecore.replay._writers.base import repeat_warnings

Batch = dict[str, Any]

_ADVICE = "restore_shard() brings it back"


def _random(entropy: int, *purpose: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=purpose))


def _shard_seed(entropy: int, shard: int) -> int:
    return int(_random(entropy, 0, shard).integers(2**62))


def _summed(name: str) -> Any:
    doc = f"{getattr(ReplayBuffer, name).__doc__} Over all shards."
    return property(lambda self: sum(self._everywhere("__getattribute__", name)), doc=doc)


class ShardedReplayBuffer(AddsSteps):
    """A `ReplayBuffer` over several Ray actors, with draws and weights as if it were one.

    Environment e's stream stays on shard e mod `shards`. Each shard holds its streams' share of
    `capacity`, and evicts its own oldest steps. A new step gets the largest priority seen on any
    shard. Call `ray.init()` first, or set RAY_ADDRESS.

    Passing the buffer to a Ray task or actor shares it: copies reach the same shards. Those live
    until `close`, until no copy is left, or until the process that made them ends. Any call that
    needs a dead shard raises `ShardError`. `add` and `extend` wait for the shards, so collectors
    should use `writer`.

    Input is checked in the calling process, so no shard stores a part of a refused call. A failing
    callback, or a shard that is full of pinned steps, fails on that shard alone.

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
        count = as_int(shards, "shards", 1, 4096)
        self._configure(capacity, options, count, as_seed(seed))
        self._seeded = seed is not None
        self._shards = Shards(ReplayShard, count, actor_options, _ADVICE, replaceable=True)
        self._shards.call("open", {shard: (*self._opening(shard), 0) for shard in range(count)})

    def _configure(self, capacity: int, options: dict[str, Any], count: int, entropy: int) -> None:
        inspect.signature(ReplayBuffer).bind(capacity, **options)  # This names a mistyped option.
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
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
        streams = self.num_envs or 1
        shares = np.bincount(np.arange(streams) % self._count).tolist()
        start, stop = (self.capacity * sum(shares[:i]) // streams for i in (shard, shard + 1))
        options = self._config.options() | {"capacity": stop - start, "num_envs": shares[shard]}
        return options, _shard_seed(self._entropy, shard)

    @classmethod
    def for_env(cls, env: Any, capacity: int, **options: Any) -> ShardedReplayBuffer:
        """As `ReplayBuffer.for_env`."""
        return cls(capacity, **env_options(env, options))

    def writer(self, *, batch_size: int = 1024, max_pending: int = 4) -> ShardWriter:
        """A fast `add` and `extend` that give no handles. Use it in a `with` block.

        It sends steps within a tenth of a second, and sooner once it has `batch_size` of them or 4
        MB. It waits only when a shard already has `max_pending` of its messages to store.
        """
        return ShardWriter(self._shards, self._converter.config, batch_size, max_pending)

    def _store_converted_rows(self, rows: StepRows) -> Any:
        self._environments.check(rows)
        steps = pack(rows)
        parts = {shard: (part,) for shard, part in split(steps, self._count).items()}
        if rows.needs_history and len(parts) > 1:  # No shard may store a call that another refuses.
            self._shards.call("check", parts)
        replies = self._shards.call("store", parts)
        self._environments.note_rows(rows)
        share_maxima(self._shards, (maxima for _, maxima, _ in replies.values()))
        handles = np.empty((steps.length, len(steps.env_ids)), np.int64)
        for shard, (own, _, warnings) in replies.items():
            repeat_warnings(warnings, self._warned)
            lanes = steps.env_ids % self._count == shard
            handles[:, lanes] = global_handles(own, shard, self._count)
        return handles.reshape(rows.shape) if rows.shape else handles.item()

    def end_episodes(
        self, env_ids: ArrayLike | None = None, *, bootstrap: Any = None, discard: bool = False
    ) -> None:
        """As `ReplayBuffer.end_episodes`. Flush any writer of these environments first."""
        envs, bootstrap, discard = self._converter.end_episodes(env_ids, bootstrap, discard)
        calls = {}
        for shard, (own, rows) in self._route(envs.env_ids).items():
            values = None if bootstrap is None else bootstrap[rows]
            calls[shard] = "end_episodes", (own,), {"bootstrap": values, "discard": discard}
        self._shards.call("call", calls)
        self._environments.note_ending(envs)

    def sample(self, batch_size: int, **options: Any) -> Batch:
        """As `ReplayBuffer.sample`, with probabilities and weights over all shards.

        Raises ValueError for `newest` and `pinned_fraction`.
        """
        return self._draw("sample", batch_size, self._layout.window_keys, **options)

    def sample_sequences(self, batch_size: int, length: int, **options: Any) -> Batch:
        """As `ReplayBuffer.sample_sequences`, with probabilities and weights over all shards.

        Raises ValueError for `full`, `newest` and `pinned_fraction`.
        """
        keys = self._layout.sequence_keys
        return self._draw("sample_sequences", batch_size, keys, length=length, **options)

    def _draw(
        self,
        method: str,
        batch_size: int,
        usual: tuple[str, ...],
        /,
        *,
        beta: float | LinearSchedule | None = None,
        step: int | None = None,
        fields: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Batch:
        refuse_restricted_draws(options)
        count = as_int(batch_size, "batch_size", 0, MAX_CAPACITY)
        name = list(self._config.channels)[self._converter.channel_number(options.get("channel"))]
        sampler: Any = self._config.channels[name]
        beta = getattr(sampler, "beta", 0.0) if beta is None else beta
        power = beta_at(beta, self._batches[name] if step is None else step)
        keys = usual if fields is None else (fields,) if isinstance(fields, str) else (*fields,)

        if self._count == 1:  # Its own totals are the whole's, which spares a round trip.
            call = method, (count,), options | {"fields": keys, "beta": power}
            batch = merged(self._shards.call("call", {0: call}), np.zeros(count, np.int64), 1)
        else:
            batch = self._draw_by_totals(method, count, name, keys, power, options)
        result: Batch = copied_to(batch, out)
        self._batches[name] += 1
        return result

    def _draw_by_totals(
        self,
        method: str,
        count: int,
        channel: str | None,
        keys: tuple[str, ...],
        beta: float,
        options: dict[str, Any],
    ) -> Any:
        sampler: Any = self._config.channels[channel]
        weighted = isinstance(sampler, Prioritized) and "weight" in keys
        options = options | {"fields": (*keys, "priority") if weighted else keys}
        stats = self._everywhere("_priority_stats", channel, options.get("pinned_only", False))
        _, masses, least, _ = np.array(stats).T
        if not masses.any():
            raise ValueError("there is nothing to draw: no shard has a step of positive priority")
        random = _random(self._entropy, 1, sum(self._batches.values()) - self._reseeded_at)
        owners = owners_of_draws(random, sampler.draw, masses, count)
        counts = collections.Counter(owners.tolist()) or {int(masses.argmax()): 0}
        calls = {shard: (method, (rows,), options) for shard, rows in counts.items()}
        batch = merged(self._shards.call("call", calls), owners, self._count)

        if weighted:
            priorities = batch["priority"] if "priority" in keys else batch.pop("priority")
            # The batch's own count too: another process may have lowered them since the totals.
            smallest = priorities.min(
                initial=least.min() if sampler.normalize == "buffer" else np.inf
            )
            batch["weight"][:] = (smallest / priorities) ** (sampler.alpha * beta)
        return batch

    def get(self, handles: ArrayLike, *, out: Any = None, **options: Any) -> Batch:
        """As `ReplayBuffer.get`."""
        batch: Batch = copied_to(self._read("get", handles, options), out)
        return batch

    def nearest(self, keys: ArrayLike, k: int, *, pinned_only: bool = False) -> Nearest:
        """As `ReplayBuffer.nearest`. Every shard searches its own steps, with its own backend."""
        keys, k, pinned_only = as_search(self._config, self._layout, keys, k, pinned_only)
        return nearest_of_all(self._shards.call_all("nearest", keys, k, pinned_only), k)

    def get_priorities(self, handles: ArrayLike, *, channel: str | None = None) -> Any:
        """As `ReplayBuffer.get_priorities`."""
        return self._read("get_priorities", handles, {"channel": channel})

    def is_live(self, handles: ArrayLike) -> Any:
        """Whether each handle still names a stored step."""
        return self._read("is_live", handles, {})

    def _read(self, method: str, handles: ArrayLike, options: dict[str, Any]) -> Any:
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
        refuse_restricted_draws({"newest": newest})
        parts = enumerate(self._shards.call_all("handles"))
        return np.concatenate([global_handles(own, shard, self._count) for shard, own in parts])

    def episodes(self) -> dict[str, NDArray[Any]]:
        """As `ReplayBuffer.episodes`, shard by shard."""
        parts = self._everywhere("episodes")
        owners = np.repeat(np.arange(self._count), [len(part["handle"]) for part in parts])
        return dict(merged(dict(enumerate(parts)), owners, self._count))

    def iter_episodes(self) -> Iterator[dict[str, Any]]:
        """As `ReplayBuffer.iter_episodes`, shard by shard."""

        def read(shard: int, run: NDArray[np.int64]) -> Stretch:
            stretch: Stretch = self._shards.call("read_stretch", {shard: (run,)})[shard]
            return copy.deepcopy(stretch)  # Arrays from Ray's object store are read-only.

        listed = enumerate(self._shards.call_all("runs"))
        parts = (read_runs(functools.partial(read, shard), *runs) for shard, runs in listed)
        return itertools.chain.from_iterable(parts)

    def clear(self) -> None:
        """Forgets every step and priority. All handles become stale."""
        self._shards.call_all("clear")
        self._batches, self._reseeded_at = dict.fromkeys(self._batches, 0), 0

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Has each shard write its own file. Every node must see `folder` at the same path.

        The folder holds the old save until all of the new one is written. Flush writers first.
        """
        folder = Path(folder).absolute()
        manifest = self._new_manifest()
        with saving_into(folder):
            calls = {shard: (manifest.path(folder, shard),) for shard in range(self._count)}
            manifest.masks += self._shards.call("save", calls).values()
            manifest.write(folder)

    def checkpoint(self, folder: str | os.PathLike[str], *, wait: bool = True) -> Future[None]:
        """As `ReplayBuffer.checkpoint`. Every node must see `folder` at the same path.

        The folder holds the old checkpoint until every shard has written its part of the new one.
        Flush writers first.
        """
        manifest = dataclasses.replace(self._new_manifest(), is_checkpoint=True)
        folder, wait = Path(folder).absolute(), as_flag(wait, "wait")
        return _checkpoints.checkpoint(self._shards, manifest, folder, wait=wait)

    def _new_manifest(self) -> Manifest:
        tag, batches = secrets.token_hex(8), list(self._batches.values())
        return Manifest(
            tag,
            self._count,
            self.num_envs,
            self._entropy,
            batches,
            [],
            self._reseeded_at,
            self._seeded,
        )

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        actor_options: Mapping[str, Any] | None = None,
        **callbacks: Any,
    ) -> ShardedReplayBuffer:
        """Starts new shards from a save.

        Handles stay as they were saved. `seed`, callbacks and errors are as for `ecore.load`.
        """
        if callbacks.get("capacity") is not None:
            raise TypeError("capacity cannot change as a sharded buffer loads: leave it out")
        seeds = [callbacks.pop("seed")] if "seed" in callbacks else []
        folder = Path(folder).absolute()
        saved = Manifest.read(folder)
        buffer = cls.__new__(cls)
        buffer._shards = Shards(ReplayShard, saved.shards, actor_options, _ADVICE, replaceable=True)
        calls = {s: (saved.path(folder, s), callbacks, None, m) for s, m in enumerate(saved.masks)}
        parts = list(buffer._shards.call("load", calls).values())
        options = parts[0] | {"num_envs": saved.num_envs}
        del options["capacity"]
        capacity = sum(part["capacity"] for part in parts)
        buffer._configure(capacity, options, saved.shards, saved.entropy)
        expected = tuple(buffer._opening(shard)[0] for shard in range(saved.shards))
        alike = encode(tuple(parts), "", {}) == encode(expected, "", {})
        if not alike or len(saved.batches) != len(buffer._batches):
            raise CheckpointError(f"the files in {folder} are not the shards of one buffer")
        buffer._batches = dict(zip(buffer._batches, saved.batches, strict=True))
        buffer._reseeded_at = saved.reseeded_at
        for seed in seeds or [None] * (not saved.seeded):
            buffer.reseed(seed)
        return buffer

    def restore_shard(self, shard: int, folder: str | os.PathLike[str] | None = None) -> None:
        """Restarts a shard if it is dead, and fills it from a save, or with no folder empties it.

        The other shards keep their steps, and other copies of the buffer find the new actor.
        All handles that the shard has given out become stale, so late updates skip it, and
        `handles` gives its steps' new ones. Raises ShardError, and changes nothing, if the shard is
        out of reach but may be alive.
        """
        shard = as_int(shard, "shard", 0, self._count - 1)
        options, seed = self._opening(shard)
        method, arguments = "open", tuple[Any, ...]((options, seed))
        if folder is not None:
            folder, callbacks = Path(folder).absolute(), dict[str, Any]()
            encode(options, "", callbacks)
            if index := self._config.index:
                callbacks["backend"] = index.backend
                callbacks["backend_options"] = index.backend_options or {}
            method, arguments = (
                "load",
                (Manifest.read(folder).path(folder, shard), callbacks, options),
            )
        self._shards.replace_if_dead(shard)
        self._shards.call(method, {shard: (*arguments, secrets.randbits(mask_bits(self._count)))})
        share_maxima(self._shards, self._shards.call_living("maxima"))

    def close(self) -> None:
        """Ends the shards, for every copy of the buffer. What is not saved is lost.

        It first waits for a checkpoint that this copy has begun.
        """
        _checkpoints.await_unfinished(self._shards)
        self._shards.close()

    def _checked(self, handles: ArrayLike) -> NDArray[np.int64]:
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
        return self._shards.call_all("call", method, arguments, {})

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
