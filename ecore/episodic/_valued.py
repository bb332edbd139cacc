"""What the memories with a table of values per action have in common."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_choice, as_float, as_int
from ecore._core.public import public_in
from ecore._fields.declaring import decode, encode
from ecore._fields.nesting import pruned
from ecore._persistent.state import Chunks, Source, State, spans
from ecore.episodic._base import MAX_TABLES, Backend, Handles, MatchingMemory
from ecore.episodic._bindings.values import KERNELS, UPDATES, Values
from ecore.episodic._columns import Extras, Payloads
from ecore.episodic._files.resizing import blob_arrays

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
        entry_bytes: int = 0,
        extras: Any = None,
    ) -> None:
        self._k = as_int(k, "k", 1, MAX_K)
        self._extras = None if extras is None else Extras(extras)
        if self._extras:
            options = {**options, "extras": self._extras.spec}
            entry_bytes += self._extras.nbytes
        super().__init__(
            capacity,
            dim,
            as_int(num_actions, "num_actions", 1, MAX_TABLES),
            threshold=threshold,
            metric=metric,
            backend=backend,
            backend_options=backend_options,
            entry_bytes=16 + entry_bytes,
        )
        self._options = {"k": self._k, "threshold": self._threshold, **options}
        self._values = Values(self._tables, k=self._k, extras=self._extras, **rules)
        of_extras = self._extras.kinds if self._extras else ()
        names = "key", "action", *self._values.columns
        #: The fields that `get` always has, each under its own name.
        self._plain_fields = {name: name for name in names if name not in of_extras}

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
        """The bytes committed so far, those of the search indexes included.

        Later payloads and extras take the room of those that have gone. It counts here until
        `clear` returns it to the system.
        """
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
        keys, or (m, n) with a row for each key, padded with -1. A key is compared with every entry
        of its row, so pass a long list that many keys share as one vector, in one call.

        Extras are not copied: pass the handles to `get`, without the -1 that pad them.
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

        Later insertions take their room before any entry is evicted. A removal takes constant time,
        plus the search index's update.
        """
        return self._values.remove(handles)

    def handles(self, action: int | None = None) -> Handles:
        """One action's int64 handles, or each action's in turn, the least recently used first."""
        return self._tables.handles(action)

    def get(
        self, handles: ArrayLike, *, fields: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Copies out (m,) entries, which does not count as a use.

        The dict has `key` (m, dim), and `action`, `value` and `count` (m,). Where the memory keeps
        them, it also has `id`, `internal`, `best_actions`, `payload` and `extras`. Handles may have
        any shape, which then stands for (m,). `fields` names the only ones to copy, and a dotted
        name such as "extras.user" a part of the extras. Raises IndexError for a stale handle, and
        ValueError for a field that the memory does not keep.
        """
        with self._lock:
            return self._values.get(handles, self._selected(fields))

    def _selected(self, fields: Any) -> dict[str, Any]:
        """What `get` returns, with names for leaves."""
        if type(fields) is str and fields in self._plain_fields:  # Fast path: one field.
            return {fields: fields}
        kept: dict[str, Any] = self._plain_fields.copy()
        # An empty memory may yet be written with ids.
        if self._tables.has_ids or (fields is not None and not len(self)):
            kept["id"] = "id"
        if fields is None:
            if self._extras:
                kept["extras"] = self._extras.stored
            return kept
        paths = self._extras.paths if self._extras else {}
        names = [fields] if isinstance(fields, str) or not np.iterable(fields) else [*fields]
        for name in names:
            if not isinstance(name, str) or not (name in kept or name in paths):
                known = ", ".join(map(repr, [*kept, *paths]))
                raise ValueError(f"fields must be among {known}, got {name!r}")
        kept = {name: name for name in names if name in kept}
        if self._extras and (parts := [paths[name] for name in names if name in paths]):
            kept["extras"] = pruned(self._extras.stored, parts)
        return kept

    def set_values(self, handles: ArrayLike, values: ArrayLike) -> int:
        """Overwrites (m,) entries' values, with no visit or use counted. The last duplicate wins.

        One value may serve all. Skips stale handles, and returns how many were live. Raises
        ValueError for a value that is not finite.
        """
        return self._values.set_values(handles, values)

    def clear(self) -> None:
        """Forgets every entry. All handles given out so far stay stale for good."""
        self._values.clear()

    def _state(self) -> State:
        state = self._table_state({"num_actions": self.num_actions, **self._options})
        if self._extras:
            state.config["extras"] = encode(self._extras.spec, "extras", {})
        for name, column in self._values.columns.items():
            if column.holds_blobs:
                state.arrays |= self._saved_blobs(name)
            else:
                read = functools.partial(self._values.gather, name)
                state.arrays[name] = self._column(column.dtype, column.shape, read)
        return state

    def _saved_blobs(self, name: str) -> dict[str, NDArray[Any] | Chunks]:
        values, numbered = self._values, self._tables.numbered
        sizes = np.empty(len(self), np.int64)
        for start, stop in spans(np.int64, sizes.shape):
            sizes[start:stop] = values.blob_sizes(name, numbered(start, stop))
        return blob_arrays(name).to_save(
            sizes, lambda start, stop: values.joined_blobs(name, numbered(start, stop))
        )

    @staticmethod
    def _arguments(config: dict[str, Any]) -> dict[str, Any]:
        return {name: decode(one) if name == "extras" else one for name, one in config.items()}

    def _load(self, source: Source) -> None:
        super()._load(source)
        columns, count = self._values.columns, len(self)
        # The first write makes room in every column, so check their widths before allocating.
        for name, column in columns.items():
            if not column.holds_blobs:
                source.shape(name, column.dtype, (count, *column.shape))
        for name, column in columns.items():
            if column.holds_blobs:
                for start, sizes, joined in blob_arrays(name).read(source, count):
                    handles = self._tables.numbered(start, start + len(sizes))
                    self._values.restore_blobs(name, handles, sizes, joined)
            else:
                write = functools.partial(self._load_rows, source, name)
                self._load_column(source, name, column.dtype, column.shape, write)

    def _load_rows(self, source: Source, name: str, handles: Handles, rows: NDArray[Any]) -> None:
        if name == "count":
            source.require(rows.min() >= 1 and rows.max() <= 2**62, "a count is out of range")
        self._values.scatter(name, handles, rows, name + "s")


class PayloadMemory(ValuedMemory):
    """A memory whose entries have one value each, and may have a payload and extras."""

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
        if "payload" not in self._values.columns:
            raise ValueError("this memory keeps no payloads: build it with payload_dtype=")
        return self._values.scatter("payload", handles, payloads, "payloads")

    def set_extras(self, handles: ArrayLike, extras: Any) -> int:
        """Overwrites some or all of (m,) entries' extras, with no visit or use counted.

        A dict may leave out the keys that are to stay. One value of a Field or a Text may serve
        all. The last duplicate wins. Skips stale handles, and returns how many were live. Raises
        ValueError if the memory keeps no extras.
        """
        if not self._extras:
            raise ValueError("this memory keeps no extras: build it with extras=")
        return self._values.set_extras(handles, extras)
