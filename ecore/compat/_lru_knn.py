"""EMDQN's table of returns, on an EpisodicMemory."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_flag, as_int
from ecore._core.convert import as_shaped, require_finite
from ecore._core.options import fixed_options
from ecore._core.public import public_in
from ecore._persistent.atomic_file import replacing
from ecore._persistent.state import CheckpointError
from ecore.episodic import EpisodicMemory
from ecore.episodic._base import Backend

_FILES = ("states", "q_values_decay", "lru")


def _as_value(value: object) -> float:
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    name = "value_decay"
    return float(require_finite(as_shaped(value, np.dtype(np.float64), (), name), name))


@public_in("ecore.compat")
@fixed_options(stored=["env_name"])
class LRU_KNN:
    """One action's keys and best returns, evicted in LRU order. Writes are searchable at once.

    Args:
        capacity: The most entries.
        z_dim: The width of a key.
        env_name: Names the folder of `save` and `load`, ``./buffer/<env_name>``.
        backend: The kNN backend's name or class.
    """

    def __init__(
        self, capacity: int, z_dim: int, env_name: str, *, backend: Backend = "auto"
    ) -> None:
        self._memory = EpisodicMemory(capacity, z_dim, backend=backend)
        self._backend = backend
        self.env_name = env_name
        self.bufpath = f"./buffer/{env_name}"

    @property
    def capacity(self) -> int:
        """The most entries."""
        return self._memory.capacity

    @property
    def curr_capacity(self) -> int:
        """The number of entries."""
        return len(self._memory)

    @property
    def states(self) -> NDArray[np.float32]:
        """A read-only (capacity, z_dim) copy of the keys, with zeros from `curr_capacity` on."""
        return self._padded("key")

    @property
    def q_values_decay(self) -> NDArray[np.float64]:
        """A read-only (capacity,) copy of the values, in the order of `states`."""
        return self._padded("value")

    def peek(self, key: ArrayLike, value_decay: float | None, modify: bool) -> float | None:
        """The value of the nearest key if `numpy.allclose` holds it equal to `key`, else None.

        With `modify` the entry keeps, and this returns, the larger of its value and `value_decay`.
        """
        key, memory = self._one(key), self._memory
        offer = _as_value(value_decay) if as_flag(modify, "modify") else -np.inf
        with memory._lock:
            nearest = memory.query(key, k=1, touch=False)
            is_close = np.abs(nearest.keys[0] - key) <= 1e-8 + 1e-5 * np.abs(key)
            if nearest.handles[0] < 0 or not is_close.all():
                return None
            memory._tables.touch(nearest.handles)
            if offer > nearest.values[0]:
                memory.set_values(nearest.handles, offer)
            return max(offer, float(nearest.values[0]))

    def knn_value(self, key: ArrayLike, knn: int) -> float:
        """The mean value of the `knn` nearest entries, or of all there are. 0.0 when empty.

        They count as used from the nearest to the farthest, so the nearest is evicted first. That
        is EMDQN's order, and the opposite of ecore's own memories'.
        """
        k, memory = min(as_int(knn, "knn", 1), self.capacity), self._memory
        with memory._lock:
            nearest = memory.query(self._one(key), k=k, touch=False)
            memory._tables.touch(nearest.handles)
        return float(nearest.values.sum() / max(np.count_nonzero(nearest.handles >= 0), 1))

    def add(self, key: ArrayLike, value_decay: float) -> None:
        """Inserts an entry, even beside an equal key."""
        self._memory.write(self._one(key), _as_value(value_decay), merge=False)

    def update_kdtree(self) -> None:
        """Does nothing: the index is always up to date."""

    def save(self, action: int) -> None:
        """Writes ``states_<action>.npy``, ``q_values_decay_<action>.npy`` and ``lru_<action>.npy``.

        Each is renamed into place once all three are written, so a full disk spoils none.
        The saved timestamps keep the order of use, and not the times.
        """
        paths, memory = self._paths(action), self._memory
        with memory._lock:
            entries = self._entries()
            timestamps = np.empty(len(memory))
            slots = memory._tables.field("slot", memory.handles())
            timestamps[slots] = np.arange(len(memory)) * 0.01
        arrays = entries["key"], entries["value"], timestamps
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with replacing(paths[0]) as keys, replacing(paths[1]) as values, replacing(paths[2]) as lru:
            for file, array in zip((keys, values, lru), arrays, strict=True):
                np.save(file, array)
                file.flush()

    def load(self, action: int) -> None:
        """Replaces the contents with those of the three files, in their LRU order.

        Raises OSError for a missing file, and CheckpointError if the files are damaged, disagree
        or do not fit this table. Nothing changes then.
        """
        paths = self._paths(action)
        loaded = EpisodicMemory(self.capacity, self._memory.dim, backend=self._backend)
        try:
            keys, values, timestamps = (np.load(path, mmap_mode="r") for path in paths)
            count = len(timestamps)
            if (keys.shape, values.shape, timestamps.ndim) != ((count, loaded.dim), (count,), 1):
                shapes = keys.shape, values.shape, timestamps.shape
                raise ValueError(f"expected shapes (n, {loaded.dim}), (n,) and (n,), got {shapes}")
            if count > self.capacity:
                raise ValueError(f"they hold {count} entries, but the capacity is {self.capacity}")
            if not np.isfinite(timestamps).all():
                raise ValueError("the timestamps must be finite")
            handles = loaded.write(keys, values, merge=False)
        except (AttributeError, EOFError, TypeError, ValueError) as error:
            where = f"the files of action {action} in {self.bufpath}"
            raise CheckpointError(f"{where}: {error}") from error
        loaded._tables.touch(handles[np.argsort(timestamps, kind="stable")])
        self._memory = loaded

    def _one(self, key: ArrayLike) -> NDArray[np.float32]:
        return as_shaped(key, np.dtype(np.float32), (self._memory.dim,), "key")

    def _paths(self, action: int) -> list[Path]:
        return [Path(self.bufpath, f"{name}_{as_int(action, 'action')}.npy") for name in _FILES]

    def _entries(self) -> dict[str, NDArray[Any]]:
        """In slot order."""
        memory = self._memory
        with memory._lock:
            return memory.get(memory._tables.numbered(0, len(memory)))

    def _padded(self, name: str) -> NDArray[Any]:
        rows = self._entries()[name]
        padded = np.zeros((self.capacity, *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        padded.flags.writeable = False  # A write to a copy would be lost in silence.
        return padded
