"""What the memories with a table of values per action have in common."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_choice, as_float, as_int
from ecore._core.public import public_in
from ecore._persistent.state import Source, State
from ecore.episodic._base import MAX_TABLES, Backend, Handles, MatchingMemory
from ecore.episodic._bindings.values import KERNELS, UPDATES, Values
from ecore.episodic._payloads import Payloads, blob_arrays, restore_blobs

Floats = NDArray[np.float64]

MAX_K = 2**31 - 1


@public_in("ecore.episodic")
class Neighbors(NamedTuple):
    """The k nearest entries to each of m keys, nearest first.

    Where fewer than k qualify, the rest is padding: inf, -1, zeros and empty payloads.
    """

    #: (m, k) float64 squared distances.
    distances: Floats
    #: (m, k) int64.
    handles: Handles
    #: (m, k, dim) float32.
    keys: NDArray[np.float32]
    #: (m, k) float64.
    values: Floats
    #: (m, k, *payload_shape), or (m, k) objects for bytes and str. None if there are no payloads.
    payloads: NDArray[Any] | None


def as_update(update: Any) -> str | float:
    if isinstance(update, str):
        if update not in UPDATES:
            names = ", ".join(map(repr, UPDATES))
            raise ValueError(f"update must be one of {names}, or a rate in (0, 1], got {update!r}")
        return str(update)
    return as_float(update, "update", 0, 1, above=True)


def as_delta(delta: Any) -> float:
    # Within these bounds the kernel and its square are finite and above 0, for any keys.
    return as_float(delta, "delta", 1e-100, 1e100)


def kernel_options(kernel: Any, delta: Any, bandwidth: Any) -> dict[str, Any]:
    return {
        "kernel": as_choice(kernel, "kernel", KERNELS),
        "delta": as_delta(delta),
        "bandwidth": as_float(bandwidth, "bandwidth", 0, above=True),
    }


class ValuedMemory(MatchingMemory):
    """`options` are a subclass's checked keywords, for files; `rules` go to the native columns."""

    _tables_option = "num_actions"

    def __init__(
        self,
        capacity: int,
        dim: int,
        num_actions: int,
        options: dict[str, Any],
        rules: dict[str, Any],
        *,
        k: int,
        threshold: float,
        metric: str,
        backend: Backend,
        backend_options: Mapping[str, Any] | None,
        extra_bytes: int = 0,
    ) -> None:
        self._k = as_int(k, "k", 1, MAX_K)
        super().__init__(
            capacity,
            dim,
            as_int(num_actions, "num_actions", 1, MAX_TABLES),
            threshold=threshold,
            metric=metric,
            backend=backend,
            backend_options=backend_options,
            entry_bytes=16 + extra_bytes,
        )
        self._options = {"k": self._k, "threshold": self._threshold, **options}
        self._values = Values(self._tables, k=self._k, **rules)

    @property
    def num_actions(self) -> int:
        """The number of tables, each of `capacity` entries."""
        return self._tables.num_tables

    @property
    def k(self) -> int:
        """How many neighbours an estimate averages."""
        return self._k

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The (num_actions,) numbers of entries. `len` is their sum."""
        return self._tables.sizes()

    @property
    def nbytes(self) -> int:
        """The bytes committed so far, those of the search indexes included."""
        return super().nbytes + self._values.nbytes

    def __repr__(self) -> str:
        options = "".join(f", {n}={v!r}" for n, v in self._options.items() if v is not None)
        options += self._metric_repr()
        return (
            f"<{type(self).__name__}({self.capacity}, {self.dim}, {self.num_actions}{options}) "
            f"on {self.backend_name}: {len(self)} entries>"
        )

    def query(
        self,
        keys: ArrayLike,
        actions: ArrayLike | None = None,
        k: int | None = None,
        *,
        touch: bool = True,
        radius: float | None = None,
        among: ArrayLike | None = None,
    ) -> Neighbors:
        """Finds the k nearest entries to each of (m, dim) keys, in its action's table.

        `k` defaults to the memory's. The neighbours count as used, the nearest last, unless `touch`
        is false. Raises ValueError for a bad key or k, and IndexError for an action out of range.

        `radius` leaves out the entries beyond that plain distance. `among` leaves out all but the
        entries of those handles, which may be stale or belong to other actions. It is (n,) for all
        keys, or (m, n) with a row for each key, padded with -1.
        """
        if radius is not None:
            radius = as_float(radius, "radius", 0, finite=False)
        k = self._k if k is None else as_int(k, "k", 1, MAX_K)
        return Neighbors(*self._values.query(keys, actions, k, touch, radius, among))

    def find(
        self,
        keys: ArrayLike | None = None,
        actions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
    ) -> Handles:
        """The (m,) int64 handles of the entries that match, or -1. It does not count as a use.

        With `ids`, no keys are needed.
        """
        return self._tables.find(keys, actions, ids)

    def remove(self, handles: ArrayLike) -> int:
        """Removes entries, skipping stale handles and -1, and returns how many it removed.

        Later insertions take their room before any entry is evicted.
        """
        return self._values.remove(handles)

    def handles(self, action: int | None = None) -> Handles:
        """One action's int64 handles, or each action's in turn, the least recently used first."""
        return self._tables.handles(action)

    def get(
        self, handles: ArrayLike, *, fields: str | Iterable[str] | None = None
    ) -> dict[str, NDArray[Any]]:
        """Copies out (m,) entries, which does not count as a use.

        The dict has `key` (m, dim), and `action`, `value` and `count` (m,). Where the memory keeps
        them, it also has `id`, `internal`, `best_actions` and `payload`. Handles may have any
        shape, which then stands for (m,). `fields` names the only ones to copy. Raises
        IndexError for a stale handle, and ValueError for a field that the memory does not keep.
        """
        handles, shape = self._as_handles(handles)
        with self._lock:
            entries = {name: self._field(name, handles) for name in self._field_names(fields)}
        return self._shaped_like(shape, entries)

    def _field_names(self, fields: Any) -> list[str]:
        if type(fields) is str and fields in self._values.columns:  # Fast path: one column.
            return [fields]
        kept = ["key", "action", *self._values.columns]
        if self._values.blob_type:
            kept.append("payload")
        # An empty memory may yet be written with ids.
        if self._tables.has_ids or (fields is not None and not len(self)):
            kept.append("id")
        if fields is None:
            return kept
        names = [fields] if isinstance(fields, str) or not np.iterable(fields) else [*fields]
        for name in names:
            if not isinstance(name, str) or name not in kept:
                raise ValueError(f"fields must be among {', '.join(map(repr, kept))}, got {name!r}")
        return names

    def _field(self, name: str, handles: Handles) -> NDArray[Any]:
        if name in self._values.columns:
            return self._values.gather(name, handles)
        if name == "key":
            return self._tables.keys(handles)
        if name == "payload":
            return self._values.gather_blobs(handles)
        return np.array(self._tables.locate(handles)[0 if name == "action" else 3])

    def set_values(self, handles: ArrayLike, values: ArrayLike) -> int:
        """Overwrites (m,) entries' values, with no visit or use counted. The last duplicate wins.

        One value may serve all. Skips stale handles, and returns how many were live. Raises
        ValueError for a value that is not finite.
        """
        return self._values.scatter("value", handles, values)

    def clear(self) -> None:
        """Forgets every entry. All handles given out so far stay stale for good."""
        self._values.clear()

    def _state(self) -> State:
        state = self._table_state({"num_actions": self.num_actions, **self._options})
        for name, (dtype, shape) in self._values.columns.items():
            read = functools.partial(self._values.gather, name)
            state.arrays[name] = self._column(dtype, shape, read)
        if self._values.blob_type:
            state.arrays |= blob_arrays(self._tables, self._values)
        return state

    def _load(self, source: Source) -> None:
        super()._load(source)
        for name, (dtype, shape) in self._values.columns.items():
            write = functools.partial(self._load_rows, source, name)
            self._load_column(source, name, dtype, shape, write)
        if self._values.blob_type:
            restore_blobs(self._tables, self._values, source)

    def _load_rows(self, source: Source, name: str, handles: Handles, rows: NDArray[Any]) -> None:
        if name == "count":
            source.require(rows.min() >= 1 and rows.max() <= 2**62, "a count is out of range")
        self._values.scatter(name, handles, rows)


class PayloadMemory(ValuedMemory):
    """A memory whose entries have one value each, and may have a payload."""

    def lookup(
        self,
        keys: ArrayLike | None = None,
        actions: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        *,
        touch: bool = True,
    ) -> Floats:
        """The (m,) float64 values of the entries that a write would merge into, or NaN.

        With `ids`, no keys are needed.
        """
        return self._values.lookup(keys, actions, ids, touch)

    def set_payloads(self, handles: ArrayLike, payloads: Payloads) -> int:
        """Overwrites (m,) entries' payloads, with no visit or use counted.

        The last duplicate wins. Skips stale handles, and returns how many were live. Raises
        ValueError if the memory keeps no payloads.
        """
        return self._values.set_payloads(handles, payloads)
