"""The base class of every kNN backend."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.attributes import KeepsAttributes, is_ours
from ecore._core.checks import as_int, require_fit
from ecore._core.convert import as_array
from ecore._core.locks import call_plugin
from ecore._persistent.additions import is_plain
from ecore.backends import _filtering, _key_store
from ecore.backends._router import Router

API_VERSION = 1

Keys = NDArray[np.float32]
Slots = NDArray[np.int64]
Distances = NDArray[np.float64]
SearchResult = tuple[Distances, Slots]
#: A table, and where its queries start and stop among those of a call to several tables.
Span = tuple[Any, int, int]

_KEY_BYTES_PER_HOOK = 16 << 20
_NO_SLOTS = np.zeros(0, np.bool_)
# Noted as ecore is imported, since a backend's own module may first be imported after a fork.
_FIRST_PID = os.getpid()


def is_forked() -> bool:
    """Whether this process is a fork, in which OpenMP would wait forever for lost threads."""
    return os.getpid() != _FIRST_PID


class BackendUnavailableError(RuntimeError):
    """A backend is unknown, or cannot run here. The message gives the cause and the fix."""

    __module__ = "ecore"


class KnnBackend(KeepsAttributes):
    """A mutable nearest-neighbour index: ``capacity`` slots, each empty or holding one key.

    This class checks all input, holds the keys, and gives the final distances and order. A plug-in
    overrides `candidates`, and if it keeps a structure of its own, `on_set`, `on_remove` and
    `on_clear`. It leaves the other methods alone: memories write their keys without calling them.

    Hooks run one at a time, under the index's lock. Changes reach them in batches, just before the
    next search. If an ``on_`` hook raises, that search fails and no key is lost: the next search
    calls `on_clear`, then `on_set` with every key.

    An index may be used from several threads, and can be pickled. A pickled plug-in that overrides
    `on_set` keeps its plain data, and its constructor and hooks rebuild the rest. Any other keeps
    all that can be pickled.

    Args:
        capacity: The number of slots. Memory is committed as they fill.
        dim: The keys' width.
    """

    #: The version of the hooks. A plug-in states the one that it was written for.
    api_version: ClassVar[int] = API_VERSION
    #: The name that it was created by. It defaults to the class's name.
    name: str = "KnnBackend"
    #: False if `candidates` may miss a neighbour.
    exact: bool = True
    #: The share of true neighbours that `check_backend` demands if it is not exact.
    min_recall: float = 0.9
    #: What to do when `check_usable` raises.
    install_hint: ClassVar[str] = ""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    # Whether a memory hands the searches of all its tables to one call of `_search_tables`.
    _shares_trips: ClassVar[bool] = False
    # Set if each call goes either to a native tree or to `_search_tables`.
    _router: Router | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        index = super().__new__(cls)
        index._arguments = arguments, options  # For pickle, whatever a subclass's options are.
        return index

    def __init__(self, capacity: int, dim: int) -> None:
        self._capacity = as_int(capacity, "capacity", 1, 2**31 - 1)
        self._dim = as_int(dim, "dim", 1, 2**24)
        require_fit(
            4 * self._capacity * self._dim,
            f"{self._capacity:,} keys of width {self._dim}",
            "lower the capacity, or project the keys to a smaller width",
        )
        self._keys = _key_store.LockedKeyStore(self._capacity, self._dim)
        # Which slots the hooks hold keys for, as of this many clears; None if that is in doubt.
        self._known = _NO_SLOTS
        self._clears_seen: int | None = 0

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._capacity

    @property
    def dim(self) -> int:
        """The keys' width."""
        return self._dim

    @property
    def nbytes(self) -> int:
        """The bytes committed for the keys and the index, on the host and on any device."""
        with self._keys.lock:
            return self._keys.nbytes + self.index_nbytes()

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<{self.name} backend: {len(self)} of {self.capacity} keys, width {self.dim}>"

    def __reduce__(self) -> tuple[Any, ...]:
        with self._keys.lock:
            slots = self.slots()
            arguments = type(self), *self._arguments, self.name, slots, self.get(slots)
            added = self._pickled_attributes()
        return _rebuild, arguments, added

    def __getstate__(self) -> Any:
        """A plug-in's own structure and resources are left to its constructor and its hooks."""
        added = super().__getstate__()
        if is_ours(type(self)):
            return added
        is_kept = _pickles if is_ours(type(self).on_set) else is_plain
        return {name: value for name, value in added.items() if is_kept(value)}

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if not is_ours(type(self).on_set):
            self._clears_seen = (
                None  # Part of its structure may have come along, so it is refilled.
            )

    def set(self, slots: ArrayLike, keys: ArrayLike) -> None:
        """Inserts or overwrites (m, dim) keys at (m,) slots. The last duplicate wins.

        Raises IndexError for a slot outside [0, capacity), and ValueError for a wrong shape or a
        coordinate that is not within ±1e17. Nothing changes then.
        """
        self._keys.set(slots, keys)

    def remove(self, slots: ArrayLike) -> None:
        """Empties slots; some may be empty already. Raises IndexError outside [0, capacity)."""
        self._keys.remove(slots)

    def clear(self) -> None:
        """Empties every slot."""
        self._keys.clear()

    def get(self, slots: ArrayLike) -> Keys:
        """Fresh (m, dim) float32 keys, or (dim,) for one slot. An empty slot raises IndexError."""
        return self._keys.get(slots)

    def slots(self) -> Slots:
        """The slots that hold keys, as ascending int64."""
        return self._keys.live_slots()

    def search(self, queries: ArrayLike, k: int, *, allow: ArrayLike | None = None) -> SearchResult:
        """Finds the k nearest keys to each of (m, dim) queries; one (dim,) query counts as m = 1.

        Returns (m, k) float64 squared distances and (m, k) int64 slots, ranked by distance and then
        slot, and padded with inf and -1. Raises ValueError for queries that `set` would refuse as
        keys, or k < 1.

        With `allow`, a (capacity,) array of booleans, only the keys in the slots that it marks are
        found. The search is as exact as one without it. ``kdtree`` applies the mask as it
        searches. Other backends are asked for more neighbours, and the host answers the queries
        for which too few of those are allowed. If few keys are allowed at all, the host compares
        the queries with just those.
        """
        keys = self._keys
        if allow is not None:
            return self._search_allowed(queries, k, keys.as_mask(allow))
        if keys.indexed:
            return keys.search(queries, k)
        queries, k = keys.prepare(queries, k)
        with keys.lock:
            if not len(queries) or len(keys) <= k:  # Nothing to choose between.
                return keys.search(queries, k)
            if not type(self).__module__.startswith("ecore."):
                return call_plugin(self._search_plugin, queries, k)
            self._catch_up()
            return self._search(queries, k)

    @classmethod
    def check_usable(cls) -> None:
        """Hook: raises any exception, giving the cause, if the backend cannot run here."""

    def candidates(self, queries: Keys, k: int) -> ArrayLike:
        """Hook: returns (m, c) slots, for any c, that include each query's k nearest.

        `queries` is read-only, C-contiguous (m, dim) float32, with m >= 1 and 1 <= k < len(self).
        The order is free, and repeats, empty slots and -1 are skipped. Of keys at the same
        distance, the lower slot is the nearer.
        """
        raise NotImplementedError(f"{type(self).__name__} must override candidates()")

    def on_set(self, slots: Slots, keys: Keys) -> None:
        """Hook: these distinct slots were filled or overwritten. The arrays are yours to keep."""

    def on_remove(self, slots: Slots) -> None:
        """Hook: these distinct slots, all of which `on_set` has seen, are now empty."""

    def on_clear(self) -> None:
        """Hook: forget every key."""

    def index_nbytes(self) -> int:
        """Hook: the bytes that the plug-in's own structure takes."""
        return 0

    def _search_allowed(self, queries: ArrayLike, k: int, mask: NDArray[np.bool_]) -> SearchResult:
        """The mask allows no slot beyond its end."""
        keys = self._keys
        if keys.indexed and self._router is None:
            return keys.search(queries, k, mask)
        queries, k = keys.prepare(queries, k)
        with keys.lock:
            return _filtering.search_allowed(keys, self.search, queries, k, mask)

    def _search_plugin(self, queries: Keys, k: int) -> SearchResult:
        self._catch_up()
        # A child that another thread forks meanwhile keeps the None, and so refills the plug-in.
        seen, self._clears_seen = self._clears_seen, None
        try:
            return self._search(queries, k)
        finally:
            self._clears_seen = seen

    @classmethod
    def _join(cls, tables: Sequence[Any]) -> None:
        """Hears that these new indexes are the tables of one memory."""

    def _take_changes(self) -> tuple[Slots, NDArray[np.bool_]] | None:
        return self._keys.take_changes()

    def _search(self, queries: Keys, k: int) -> SearchResult:
        frozen = queries.view()
        frozen.flags.writeable = False
        what = f"the candidates of the backend {self.name!r}"
        found = as_array(self.candidates(frozen, k), np.dtype(np.int64), what)
        if found.ndim != 2 or len(found) != len(queries):
            raise ValueError(f"{what} must have shape ({len(queries)}, c), got {found.shape}")
        return self._keys.rank(queries, found, k)

    def _catch_up(self) -> None:
        """Tells the hooks what has changed since the last search."""
        clears = self._keys.clears
        in_step = self._clears_seen == clears
        self._clears_seen = None  # It stays so if a hook raises, or Ctrl-C comes.
        changes = self._take_changes()
        if not in_step:
            self._known = _NO_SLOTS
            self.on_clear()
            stored = self.slots()
            changes = stored, np.ones(len(stored), np.bool_)
        if changes is not None:
            self._note(*changes)
        self._clears_seen = clears

    def _note(self, slots: Slots, live: NDArray[np.bool_]) -> None:
        if not len(self._known):  # A native index never gets here, and so never pays for it.
            self._known = np.zeros(self._capacity, np.bool_)
        removed = slots[self._known[slots] & ~live]
        self._known[slots] = live
        self._apply(slots[live], removed)

    def _apply(self, stored: Slots, removed: Slots) -> None:
        if len(removed):
            self.on_remove(removed)
        if type(self).on_set is KnnBackend.on_set:
            return
        step = max(1, _KEY_BYTES_PER_HOOK // (4 * self._dim))
        for start in range(0, len(stored), step):
            part = stored[start : start + step]
            self.on_set(part, self.get(part))


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def _rebuild(
    cls: type[KnnBackend],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    name: str,
    slots: Slots,
    keys: Keys,
) -> KnnBackend:
    """Builds an index from its pickle."""
    index = cls(*arguments, **options)
    index.name = name
    index.set(slots, keys)
    return index
