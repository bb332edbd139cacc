"""Exact search on top of an inexact float32 flat search: all the host logic of three backends.

A `Device` holds the keys, less a common centre, in dense rows, and ranks them by
|q|^2 + |x|^2 - 2 q.x in float32. That formula cancels, so its answer is only a list of candidates.
They are scored again exactly, and the result stands if a bound on the rounding error proves that no
other row can belong in it. Otherwise more are fetched, and in the end the host scans every key.
"""

from __future__ import annotations

import abc
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore.backends._base import Distances, Keys, KnnBackend, SearchResult, Slots, Span
from ecore.backends._candidates import LARGEST_SAFE_NORM, centre_keys, centre_queries, settle_trip
from ecore.backends._row_map import RowMap

_UPLOAD_BYTES = 4 << 20
_TRIP_BYTES = 8 << 20  # Of queries and candidates. This bounds the wait for Ctrl-C too.
_FIRST_ROWS = 256
_CENTRE_SAMPLE = 128
_FETCH_GROWTH = 8

#: One search of a trip: a device, its number of queries, and its number of rows.
Piece = tuple[Any, int, int]


class Device(abc.ABC):
    """Rows of float32 keys with their squared norms, and an inexact search over the first few."""

    #: The most neighbours, and the most queries, that one `search` may be asked for.
    max_k = 2048
    max_queries = 1024

    @abc.abstractmethod
    def allocate(self, rows: int) -> None:
        """Drop all rows, then make room for this many. Raise MemoryError if they do not fit."""

    @abc.abstractmethod
    def write(self, rows: Slots, keys: Keys, norms: NDArray[np.float32]) -> None:
        """Overwrite some rows, given in ascending order. The arrays are the device's to keep."""

    @abc.abstractmethod
    def search(self, queries: Keys, size: int, k: int) -> tuple[NDArray[np.float32], Slots]:
        """Return the squared distances and rows, each (m, k), of the nearest of ``size`` rows.

        There is at least one query, and 1 <= k <= size.
        """

    def search_all(
        self, pieces: Sequence[Piece], queries: Keys, k: int
    ) -> tuple[NDArray[np.float32], Slots]:
        """As `search`, on this device or its like, for each of the queries' consecutive pieces."""
        ends = itertools.accumulate(count for _, count, _ in pieces)
        found = [
            device.search(queries[end - count : end], size, k)
            for (device, count, size), end in zip(pieces, ends, strict=True)
        ]
        distances, rows = zip(*found, strict=True)
        return np.concatenate(distances), np.concatenate(rows)

    def is_reachable(self) -> bool:
        """Tell whether this process may use the device. A GPU does not survive a fork."""
        return True

    def prefers_span(self, rows: Slots) -> bool:
        """Tell whether writing every row from the first of these to the last would be faster."""
        return False

    def product_roundoff(self) -> float:
        """The relative error of the factors in a product, if they are rounded below float32."""
        return 0.0


def _squared_norms(rows: NDArray[np.floating]) -> Distances:
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


class FlatBackend(KnnBackend):
    """Mirrors the stored keys on a `Device`, and makes its answers exact."""

    _shares_trips = True

    def __init__(self, capacity: int, dim: int) -> None:
        super().__init__(capacity, dim)
        self._device: Device  # Each subclass supplies its own.
        self._rows = RowMap(self.capacity)
        self._room = 0
        self._centre = np.zeros(self.dim, np.float32)
        self._largest_norm = 0.0
        self._changes_until_drift_check = 0

    def index_nbytes(self) -> int:
        return self._rows.nbytes + self._room * (self.dim + 1) * 4

    def on_clear(self) -> None:
        self._rows = RowMap(self.capacity)

    def _note(self, slots: Slots, live: NDArray[np.bool_]) -> None:
        if not self._device.is_reachable():
            return
        rows = self._rows.overwritten(slots, live)  # A full memory makes no other changes.
        if rows is None:
            super()._note(slots, live)
        else:
            self._refresh(rows)

    def _apply(self, stored: Slots, removed: Slots) -> None:
        was_empty = not self._rows.size
        rows = self._rows.update(stored, removed)
        outgrown = self._rows.size > self._room
        if outgrown:
            self._grow()
        if outgrown or was_empty:
            self._upload_all()
        else:
            self._refresh(rows)

    def _refresh(self, rows: Slots) -> None:
        if self._has_drifted(len(rows)):
            self._upload_all()
        elif len(rows):
            spanned = self._device.prefers_span(rows)
            self._upload(np.arange(rows[0], rows[-1] + 1) if spanned else rows)

    def _grow(self) -> None:
        # The old rows go first and come again from the host, so two buffers never coexist.
        size = self._rows.size
        self._room = 0
        room = min(self.capacity, max(_FIRST_ROWS, size + size // 2))
        try:
            self._device.allocate(room)
        except MemoryError:
            room = size
            self._device.allocate(room)
        self._room = room

    def _sample(self) -> Keys:
        return self.get(self._rows.slots[:: max(1, self._rows.size // _CENTRE_SAMPLE)])

    def _has_drifted(self, changes: int) -> bool:
        """Now and then, tell whether a new centre would cut the rounding error fourfold."""
        self._changes_until_drift_check -= changes
        if self._changes_until_drift_check > 0:
            return False
        self._changes_until_drift_check = self._rows.size // 4
        sample = self._sample()
        spread = np.median(_squared_norms(sample - np.median(sample, axis=0)))
        return bool(np.median(_squared_norms(sample - self._centre)) > 4 * spread)

    def _upload_all(self) -> None:
        self._centre = np.median(self._sample(), axis=0)  # Outliers would drag a mean away.
        self._changes_until_drift_check = self._rows.size // 4
        self._largest_norm = 0.0
        self._upload(np.arange(self._rows.size))

    def _upload(self, rows: Slots) -> None:
        step = max(1, _UPLOAD_BYTES // (4 * self.dim))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            keys, norms, largest = centre_keys(self._keys, self._rows.slots[part], self._centre)
            self._largest_norm = max(self._largest_norm, largest)
            self._device.write(part, keys, norms)

    def _search(self, queries: Keys, k: int) -> SearchResult:
        return _Call(queries, k).answer([(self, 0, len(queries))])

    def _search_tables(self, spans: Sequence[Span], queries: Keys, k: int) -> SearchResult | None:
        """As `search`, for checked queries to several tables of one memory."""
        for table, _, _ in spans:
            if len(table._keys) > k:  # Otherwise it is scanned, and needs no device.
                table._catch_up()
        return _Call(queries, k).answer(spans)


class _Call:
    """One attempt at some queries' k nearest, from a number of candidates for each."""

    def __init__(self, queries: Keys, k: int, fetch: int | None = None) -> None:
        self.queries, self.k, self.fetch = queries, k, fetch or k + max(5, k // 4)
        self.distances = np.empty((len(queries), k))
        self.slots = np.empty((len(queries), k), np.int64)

    def answer(self, spans: Sequence[Span]) -> SearchResult:
        first: FlatBackend = spans[0][0]
        device, reachable = first._device, first._device.is_reachable()
        if not reachable:
            warnings.warn(
                f"the {first.name} backend's GPU cannot be used after a fork, so this process "
                "scans the keys on the CPU; start processes with 'spawn' to keep the GPU",
                RuntimeWarning,
                stacklevel=2,
            )
        trip: list[Span] = []
        room = most = _TRIP_BYTES // (4 * first.dim + 12 * self.fetch)
        for table, start, stop in spans:
            on_device = reachable and self.fetch <= device.max_k and self.fetch < len(table._keys)
            if not on_device or table._largest_norm >= LARGEST_SAFE_NORM:
                self._scan(table, start, stop)
                continue
            for at in range(start, stop, device.max_queries):
                trip.append((table, at, min(stop, at + device.max_queries)))
                room -= trip[-1][2] - at
                if room <= 0:
                    self._make(trip)
                    trip, room = [], most
        if trip:
            self._make(trip)
        return self.distances, self.slots

    def _scan(self, table: FlatBackend, start: int, stop: int) -> None:
        found = table._keys.search(self.queries[start:stop], self.k)
        self.distances[start:stop], self.slots[start:stop] = found

    def _make(self, trip: list[Span]) -> None:
        """Answer these spans from one `search_all`, and try again where that is in doubt."""
        first: FlatBackend = trip[0][0]
        centred, norms, largest = centre_queries(trip, self.queries)
        if largest >= LARGEST_SAFE_NORM:
            for span in trip:
                self._scan(*span)
            return
        pieces = [(table._device, stop - start, table._rows.size) for table, start, stop in trip]
        found = first._device.search_all(pieces, centred, self.fetch)
        roundoff, results = first._device.product_roundoff(), (self.distances, self.slots)
        doubtful = settle_trip(trip, self.queries, norms, found, roundoff, results)
        if doubtful is not None:
            self._retry(trip, doubtful)

    def _retry(self, trip: list[Span], doubtful: NDArray[np.bool_]) -> None:
        """Fetch more candidates for these of the trip's queries."""
        where = np.concatenate([np.arange(start, stop) for _, start, stop in trip])[doubtful]
        ranges = ((table, *np.searchsorted(where, ends).tolist()) for table, *ends in trip)
        spans = [(table, start, stop) for table, start, stop in ranges if start < stop]
        again = _Call(self.queries[where], self.k, self.fetch * _FETCH_GROWTH)
        self.distances[where], self.slots[where] = again.answer(spans)
