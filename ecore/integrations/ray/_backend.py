"""The ``ray`` kNN backend: slot s lives on shard s mod n, in that shard's slot s div n.

That keeps each shard's slots in order, so its ties break as the whole index's do.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore import backends
from ecore._core.checks import as_int
from ecore._core.options import fixed_options
from ecore.backends._base import Keys, Slots
from ecore.backends._gpu.choice import become_shard
from ecore.integrations.ray import _shards
from ecore.integrations.ray._shards import ShardError, Shards


class KnnShard:
    """The actor: one part of each of several indexes."""

    def __init__(self, shard: int) -> None:
        self._indexes: dict[int, backends.KnnBackend] = {}
        if os.environ.get("ECORE_BACKEND") == "ray":  # Inherited, and meant for the driver.
            del os.environ["ECORE_BACKEND"]

    def node(self) -> str:
        return str(_shards.import_ray().get_runtime_context().get_node_id())

    def take_rank(self, rank: int) -> None:
        """Ray hides no GPU from an actor that reserves none, so a node's shards take turns."""
        become_shard(rank)

    def open(self, number: int, backend: Any, options: dict[str, Any]) -> tuple[bool, float]:
        index = self._indexes[number] = backends.create(backend, **options)
        return index.exact, index.min_recall

    def drop(self, number: int) -> None:
        self._indexes.pop(number, None)

    def set(self, number: int, slots: Slots, keys: Keys) -> None:
        self._indexes[number].set(slots, keys)

    def remove(self, number: int, slots: Slots) -> None:
        self._indexes[number].remove(slots)

    def search(self, number: int, queries: Keys, k: int) -> Slots:
        return self._indexes[number].search(queries, k)[1]

    def nbytes(self, number: int) -> int:
        return self._indexes[number].nbytes


class _Pool(Shards):
    """Actors that serve many indexes, as a memory has one for each action."""

    def __init__(self, count: int, options: Mapping[str, Any] | None) -> None:
        super().__init__(KnnShard, count, options, "the next search sends its keys to new actors")
        self.failed = False
        self.unused: list[int] = []  # Finalisers only note these: calling Ray there may deadlock.
        nodes = self.call_all("node")
        self.call("take_rank", {i: (nodes[:i].count(node),) for i, node in enumerate(nodes)})

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        try:
            while self.unused:
                super().call("drop", dict.fromkeys(range(len(self)), (self.unused.pop(),)))
            return super().call(method, arguments)
        except ShardError:
            self.failed = True
            raise


_pools: weakref.WeakValueDictionary[str, _Pool] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@fixed_options()
class RayBackend(backends.KnnBackend):
    """Shards the search over Ray actors that each run another backend.

    This process still holds a copy of the keys. If a shard dies, one search raises `ShardError`,
    and the next fills new actors from that copy.

    Args:
        capacity: The number of slots, over all shards.
        dim: The keys' width.
        shards: The number of actors. Slot s lives on shard s mod `shards`. A process's indexes with
            equal `shards` and `actor_options` share their actors.
        backend: The name or class that each shard runs. This one is exact if that one is.
        backend_options: That backend's options. "faiss-gpu" shards on one node take the GPUs that
            they see in turn, unless `device` names one.
        actor_options: Ray's options for each actor, such as ``{"num_gpus": 1}``.
    """

    name = "ray"
    install_hint = "install ecore's `ray` extra, or `pip install ray`"

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        shards: int = 2,
        backend: str | type[backends.KnnBackend] = "auto",
        backend_options: Mapping[str, Any] | None = None,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(capacity, dim)
        self._count = as_int(shards, "shards", 1, 4096)
        if backend in ("ray", RayBackend):
            raise ValueError("backend must be a local one for the shards to run, got 'ray'")
        if ours := {"capacity", "dim"} & set(backend_options or ()):
            raise ValueError(f"backend_options must not set {', '.join(sorted(ours))}")
        shape = {"capacity": -(-self.capacity // self._count), "dim": self.dim}
        self._inner = backend, {**(backend_options or {}), **shape}
        self._actor_options = actor_options
        self._number = next(_numbers)
        self._join_pool()
        self.on_clear()

    @classmethod
    def check_usable(cls) -> None:
        _shards.import_ray()

    def on_clear(self) -> None:
        if self._pool.failed:
            self._join_pool()
        self.exact, self.min_recall = self._pool.call_all("open", self._number, *self._inner)[0]

    def on_set(self, slots: Slots, keys: Keys) -> None:
        parts = {
            shard: (self._number, slots[rows] // self._count, keys[rows])
            for shard, rows in self._split(slots)
        }
        self._pool.call("set", parts)

    def on_remove(self, slots: Slots) -> None:
        parts = {
            shard: (self._number, slots[rows] // self._count) for shard, rows in self._split(slots)
        }
        self._pool.call("remove", parts)

    def candidates(self, queries: Keys, k: int) -> Slots:
        found = self._pool.call_all("search", self._number, queries, k)
        # Padding stays negative, and so is skipped.
        return np.hstack([slots * self._count + shard for shard, slots in enumerate(found)])

    def index_nbytes(self) -> int:
        with_shards = not self._pool.failed
        return sum(self._pool.call_all("nbytes", self._number)) if with_shards else 0

    def _catch_up(self) -> None:
        if self._pool.failed:
            self._clears_seen = None
        super()._catch_up()

    def _join_pool(self) -> None:
        key = f"{_shards.connect()} {self._count} {self._actor_options}"
        pool = _pools.get(key)
        if pool is None or pool.failed:
            pool = _pools[key] = _Pool(self._count, self._actor_options)
        self._pool = pool
        weakref.finalize(self, pool.unused.append, self._number)

    def _split(self, slots: Slots) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        owners = slots % self._count
        return ((shard, owners == shard) for shard in np.unique(owners).tolist())
