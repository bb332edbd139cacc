"""An intrinsic reward for reaching states that the present episode has not seen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_float, as_int
from ecore._core.convert import as_indices
from ecore._core.options import fixed_options
from ecore._persistent.state import Source, State
from ecore.episodic._base import MAX_TABLES, Backend, KeyedMemory
from ecore.episodic._bindings.novelty import Novelty

# Resident bytes for each environment of an empty memory: its table's and its backend's objects.
_BYTES_PER_ENV = 3000


@fixed_options()
class EpisodicNovelty(KeyedMemory, kind="EpisodicNovelty"):
    """Never Give Up's episodic reward (Badia et al. 2020), with a memory per environment.

    Let dⱼ² be the squared distances from a key to its k nearest in the episode, and μ the mean of
    all such distances so far, these included, over all environments and episodes. Then
    xⱼ = max(dⱼ²/μ − ξ, 0), s = √(Σ ε/(xⱼ + ε)) + c, and the reward is 1/s. It is 0 if s > s_max or
    the episode's memory is empty. Where μ is 0, so is each xⱼ.

    The formula and its defaults are those of rlax's `episodic_memory_intrinsic_rewards`, but the
    rewards differ in four ways:

    - A full memory evicts its least recently used key, where rlax evicts the oldest. Being a
      neighbour is a use, so a state that the agent keeps returning to stays familiar.
    - An empty memory has no neighbours, where rlax starts with k zero vectors.
    - Each key of a batch sees the earlier ones of its environment. In rlax it does not.
    - Distances are divided by μ, where rlax divides by μ + c.

    Args:
        capacity: The most keys per environment. Beyond it the least recently used one goes.
        dim: The width of a key.
        num_envs: The number of environments.
        k: The number of neighbours.
        epsilon: The kernel's ε.
        cluster_distance: ξ. A neighbour within this share of μ counts as the same state.
        offset: c, which caps the reward at 1/c.
        max_similarity: s_max. Since s is at most √k + c, the default matters only from k = 64.
        metric: ``"euclidean"``, or ``"cosine"``, which scales keys and queries to length 1 as they
            enter. A zero vector is then refused.
        backend: The kNN backend's name or class.
        backend_options: Keywords for that backend.
    """

    _tables_option = "num_envs"

    def __init__(
        self,
        capacity: int,
        dim: int,
        num_envs: int = 1,
        *,
        k: int = 10,
        epsilon: float = 1e-4,
        cluster_distance: float = 0.008,
        offset: float = 1e-3,
        max_similarity: float = 8.0,
        metric: str = "euclidean",
        backend: Backend = "auto",
        backend_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._options: dict[str, Any] = {
            "k": as_int(k, "k", 1),
            "epsilon": as_float(epsilon, "epsilon", 0, above=True),
            "cluster_distance": as_float(cluster_distance, "cluster_distance", 0),
            "offset": as_float(offset, "offset", 1e-100),
            "max_similarity": as_float(max_similarity, "max_similarity", 0, above=True),
        }
        num_envs = as_int(num_envs, "num_envs", 1, MAX_TABLES)
        super().__init__(
            capacity,
            dim,
            num_envs,
            threshold=0,
            metric=metric,
            backend=backend,
            backend_options=backend_options,
        )
        self._novelty = Novelty(self._tables, **self._options)

    def observe(
        self, keys: ArrayLike, ended: ArrayLike = False, *, env_ids: ArrayLike | None = None
    ) -> NDArray[np.float64]:
        """Returns each key's reward, (m,), and then adds the key to its environment's memory.

        `keys` is (m, dim), or (dim,) for one reward. `env_ids` is one environment or one per row,
        and may repeat: rows are taken in order. Without it, row i belongs to environment i, or
        every row to the only environment. Where `ended` is true the row is its episode's last, and
        that environment's memory is emptied after it.

        Raises ValueError for a bad key or shape and IndexError for an environment out of range,
        and then changes nothing.
        """
        return self._novelty.observe(keys, ended, env_ids)

    def peek(self, keys: ArrayLike, *, env_ids: ArrayLike | None = None) -> NDArray[np.float64]:
        """The reward that each key would get if it were observed next. It changes nothing."""
        return self._novelty.peek(keys, env_ids)

    def end_episodes(self, env_ids: ArrayLike | None = None) -> None:
        """Empties these environments' memories, or all. The running mean stays."""
        if env_ids is None:
            return self._tables.clear()
        with self._lock:
            for env in as_indices(env_ids, self.num_envs, "env_ids")[0].tolist():
                self._tables.clear(env)

    def get(self, handles: ArrayLike) -> dict[str, NDArray[Any]]:
        """These entries' `key`, (m, dim), and `env`, (m,). A stale handle raises IndexError."""
        handles, shape = self._as_handles(handles)
        with self._lock:
            entries: dict[str, NDArray[Any]] = {
                "key": self._tables.keys(handles),
                "env": self._tables.field("action", handles),
            }
        return self._shaped_like(shape, entries)

    def clear(self) -> None:
        """Empties every memory, and forgets the running mean."""
        with self._lock:
            self._tables.clear()
            self._novelty.distances_seen = 0.0, 0

    @property
    def nbytes(self) -> int:
        """The bytes committed so far. Even an empty environment takes about 3 KB."""
        return super().nbytes + _BYTES_PER_ENV * self.num_envs

    @property
    def num_envs(self) -> int:
        """The number of environments."""
        return self._tables.num_tables

    @property
    def mean_squared_distance(self) -> float:
        """μ, or 0 before any key has had a neighbour."""
        total, count = self._novelty.distances_seen
        return total / max(count, 1)

    def __repr__(self) -> str:
        return (
            f"<EpisodicNovelty({self.capacity}, {self.dim}, {self.num_envs}{self._metric_repr()}) "
            f"on {self.backend_name}: {len(self)} entries>"
        )

    def _state(self) -> State:
        state = self._table_state({"num_envs": self.num_envs, **self._options})
        total, count = self._novelty.distances_seen
        state.arrays["distance_sum"] = np.array(total, np.float64)
        state.arrays["distance_count"] = np.array(count, np.int64)
        return state

    def _load(self, source: Source) -> None:
        source.require("ids" not in source, "a novelty memory has no ids")
        super()._load(source)
        total = float(source.read("distance_sum", np.float64, ()))
        count = int(source.read("distance_count", np.int64, ()))
        source.require(0 <= total <= 1e200, "distance_sum is out of range")
        source.require(0 <= count <= 2**62, "distance_count is out of range")
        self._novelty.distances_seen = total, count
