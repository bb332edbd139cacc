"""The base of every episodic memory: keyed LRU tables over backends, and their saved state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ecore import backends
from ecore._core.checks import as_choice, as_float, as_int, require_fit
from ecore._core.convert import as_handles, as_shaped
from ecore._core.locks import Lock
from ecore._persistent import Persistent
from ecore._persistent.state import Chunks, Shape, Source, State, spans
from ecore.backends._registry import create_tables
from ecore.backends._saving import backend_to_save, loading_backend, save_backend
from ecore.episodic._bindings.tables import Tables
from ecore.episodic._files.holes import hole_arrays, restore_holes
from ecore.episodic._files.resizing import MAX_GENERATION, resized, within

Backend = str | type[backends.KnnBackend]
Handles = NDArray[np.int64]

MAX_TABLES = 2**16
_BOOKKEEPING_BYTES = 38  # Per entry: LRU links, handle, hash cells, and the key store's flags.


class KeyedMemory(Persistent):
    """Holds `num_tables` tables of `capacity` entries, each searched through its own backend.

    A subclass keeps its columns by slot. `entry_bytes` is their size, for the check that all fits.
    """

    #: The constructor's argument that gives the number of tables, if there may be several.
    _tables_option: ClassVar[str | None] = None

    def __init__(
        self,
        capacity: int,
        dim: int,
        num_tables: int,
        *,
        threshold: float,
        metric: str,
        backend: Backend,
        backend_options: Mapping[str, Any] | None,
        entry_bytes: int = 0,
    ) -> None:
        capacity = as_int(capacity, "capacity", 1, 2**31 - 1)
        dim = as_int(dim, "dim", 1, 2**24)
        self._threshold = as_float(threshold, "threshold", 0)
        is_cosine = as_choice(metric, "metric", ("euclidean", "cosine")) == "cosine"
        if not isinstance(backend_options, Mapping | None):
            raise TypeError(f"backend_options must be a dict or None, got {backend_options!r}")
        self._backend_options = options = dict(backend_options or {})
        require_fit(
            num_tables * capacity * (4 * dim + _BOOKKEEPING_BYTES + entry_bytes),
            f"{num_tables:,} × {capacity:,} entries of width {dim}",
            "lower the capacity, or project the keys to a smaller width",
        )
        tables = create_tables(backend, num_tables, capacity, dim, options)
        self._backend = backend_to_save(backend, options, tables[0])
        self._tables = Tables(tables, self._threshold, is_cosine, isinstance(self, MatchingMemory))

    @property
    def _lock(self) -> Lock:
        return self._tables._lock

    @property
    def capacity(self) -> int:
        """The most entries that one table holds."""
        return self._tables.capacity

    @property
    def dim(self) -> int:
        """The keys' width."""
        return self._tables.dim

    @property
    def backend_name(self) -> str:
        """The name of the backend that searches the keys."""
        return self._tables.backends[0].name

    @property
    def nbytes(self) -> int:
        """The bytes committed so far, those of the search indexes included."""
        return self._tables.nbytes

    def __len__(self) -> int:
        return len(self._tables)

    def handles(self) -> Handles:
        """Every entry's int64 handle: table by table, the least recently used first."""
        return self._tables.handles()

    def _metric_repr(self) -> str:
        return ", metric='cosine'" if self._tables.is_cosine else ""

    def _as_handles(self, handles: ArrayLike) -> tuple[Handles, Shape]:
        """A user's handles as (m,) int64, and the shape that their results have."""
        return as_handles(handles, self._tables.largest_handle, "handles")

    @staticmethod
    def _shaped_like(shape: Shape, entries: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Gives arrays that have one row for each handle the handles' own axes."""
        if len(shape) == 1:
            return entries
        if not shape:
            return {name: rows[0] for name, rows in entries.items()}
        return {name: rows.reshape(shape + rows.shape[1:]) for name, rows in entries.items()}

    # Files list the entries table by table, in slot order. Columns go in and out by handle, a
    # chunk at a time, so saving and loading need no second copy of them.

    def _column(
        self, dtype: DTypeLike, row_shape: Shape, read: Callable[[Handles], NDArray[Any] | None]
    ) -> Chunks:
        """An array to save, whose rows `read` gives for some handles."""
        shape = (len(self), *row_shape)
        parts = (np.asarray(read(self._tables.numbered(*span))) for span in spans(dtype, shape))
        return Chunks(dtype, shape, parts)

    def _load_column(
        self,
        source: Source,
        name: str,
        dtype: DTypeLike,
        row_shape: Shape,
        write: Callable[[Handles, NDArray[Any]], object],
    ) -> None:
        """Streams a saved array into `write`, which takes handles and their rows."""
        for start, rows in source.chunks(name, dtype, (len(self), *row_shape)):
            write(self._tables.numbered(start, start + len(rows)), rows)

    def _table_state(self, options: Mapping[str, Any] | None = None) -> State:
        """The tables' arrays, with the constructor's other `options` in the config."""
        tables = self._tables
        state = State(
            {"capacity": self.capacity, "dim": self.dim, **(options or {})},
            {
                "sizes": tables.sizes(),
                "first_generations": np.array(tables.first_generations(), np.int64),
                "keys": self._column(np.float32, (self.dim,), tables.keys),
                "generations": self._column(np.int64, (), partial(tables.field, "generation")),
                "lru_order": tables.lru_order(),
            },
        )
        state.arrays |= hole_arrays(tables)
        if tables.is_cosine:
            state.config["metric"] = "cosine"
        if tables.has_ids:
            state.arrays["ids"] = self._column(np.int64, (), partial(tables.field, "id"))
        save_backend(state, self._backend, self._backend_options)
        return state

    @classmethod
    def _restore(
        cls,
        source: Source,
        *,
        capacity: int | None = None,
        backend: Backend | None = None,
        backend_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Builds the memory whose constructor's arguments are the config, and fills it."""
        num_tables = source.config[cls._tables_option] if cls._tables_option else 1
        source.shape("sizes", np.int64, (as_int(num_tables, "the number of tables"),))
        config = cls._arguments(source.config)
        if capacity is not None:
            config["capacity"] = capacity
        with loading_backend(source, backend, backend_options) as choice:
            memory = cls(**config | choice)
        memory._load(source if capacity is None else resized(source, capacity))
        return memory

    @staticmethod
    def _arguments(config: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, from a saved config."""
        return dict(config)

    def _load(self, source: Source) -> None:
        """Puts the saved entries in the slots that they had. A subclass adds its own arrays."""
        tables = self._tables
        sizes = source.read("sizes", np.int64, (tables.num_tables,))
        source.require(within(sizes, self.capacity), "a table's size is beyond its capacity")
        first = source.read("first_generations", np.int64, sizes.shape)
        source.require(within(first, MAX_GENERATION), "a first generation is out of range")
        tables.restore_first_generations(first)

        count = int(sizes.sum())
        # Check the sizes against the stored keys before allocating by them.
        source.shape("keys", np.float32, (count, self.dim))
        restore_holes(tables, source, sizes)
        tables.start_restoring(sizes, "ids" in source)
        names = ("generations", "ids") if "ids" in source else ("generations",)
        arrays = dict.fromkeys(names, (np.int64, (count,)))
        keys = {"keys": (np.float32, (count, self.dim))}
        for _, (part, generation, *ids) in source.side_by_side(keys | arrays):
            source.require(within(generation, MAX_GENERATION), "a generation is out of range")
            tables.restore_rows(sizes, part, ids[0] if ids else None, generation)
        tables.restore_lru_order(source.read("lru_order", np.int32, (count,)))


class MatchingMemory(KeyedMemory):
    """A memory whose entries are found again, by their keys or ids."""

    def set_keys(self, handles: ArrayLike, keys: ArrayLike) -> int:
        """Gives (m,) entries new (m, dim) keys, as after training an encoder.

        All else stays: handles, values, counts, edges and the LRU order. Entries are not merged,
        even if their keys become equal: the one in the lowest slot then matches. The last
        duplicate wins. Skips stale handles, and returns how many were live.
        """
        handles, shape = self._as_handles(handles)
        if len(shape) > 1:
            keys = as_shaped(keys, np.dtype(np.float32), (*shape, self.dim), "keys")
            keys = keys.reshape(-1, self.dim)
        return self._tables.move_keys(handles, keys)
