"""A checkpoint as a source for loading.

An array is put together a window of items at a time. Each segment's part is read once, in order,
and the newer segments are laid over the older.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.checkpoints import manifest, segments
from ecore._persistent.checkpoints.byte_spans import copy_spans
from ecore._persistent.checkpoints.changes import Hashes, hash_items
from ecore._persistent.checkpoints.folder import reading_manifest
from ecore._persistent.checkpoints.manifest import Segment, Table
from ecore._persistent.checkpoints.segments import Column, Part, expand, starts_of
from ecore._persistent.checkpoints.update import Known
from ecore._persistent.header import Saved, blaming_the_file
from ecore._persistent.state import CHUNK_BYTES, CheckpointError, Indices, Shape, nbytes_of

Runs = tuple[Indices, Indices]

_LEAST_WINDOW_BYTES, _MAX_WINDOW_BYTES = 256 << 10, 32 << 20
# Each segment whose items are scattered is read for every window, so windows grow with them.
_WINDOW_BYTES_PER_SCATTERED_SEGMENT = 128 << 10
_FEW_RUNS = 16


class _Cursor:
    """Goes through one array's part of a segment."""

    def __init__(self, runs: Runs, part: Part, lengths: NDArray[Any] | None) -> None:
        self._starts, self._counts = runs
        self._run, self._lengths = 0, lengths
        self.part = part
        #: The first item that is not read yet.
        self.next: float = int(self._starts[0])

    def runs_before(self, stop: int) -> Runs:
        """Moves on to `stop`, which must be past `next`, and gives the runs on the way."""
        end = int(self._starts.searchsorted(stop))
        starts, counts = self._starts[self._run : end].copy(), self._counts[self._run : end].copy()
        counts[0] -= self.next - int(starts[0])
        starts[0] = self.next
        if (beyond := int(starts[-1] + counts[-1]) - stop) > 0:
            counts[-1] -= beyond
            self._run, self.next = end - 1, stop
        else:
            self._run = end
            self.next = int(self._starts[end]) if end < len(self._starts) else float("inf")
        return starts, counts

    def next_lengths(self, count: int) -> Indices:
        assert self._lengths is not None
        lengths, self._lengths = self._lengths[:count], self._lengths[count:]
        return lengths.astype(np.int64)


def _equal_items(cursors: list[_Cursor], first: int, stop: int, width: int) -> Column:
    window = np.empty((stop - first) * width, np.uint8)
    for cursor in cursors:
        starts, counts = cursor.runs_before(stop)
        if len(starts) == 1:
            start = (int(starts[0]) - first) * width
            cursor.part.read_into(window[start : start + int(counts[0]) * width])
        else:
            sizes = counts * width
            data = cursor.part.read(int(sizes.sum()))
            copy_spans(data, starts_of(sizes), window, (starts - first) * width, sizes)
    return Column(window, width)


def _varying_items(cursors: list[_Cursor], first: int, stop: int) -> Column:
    lengths, newest, pieces = np.zeros(stop - first, np.int64), np.zeros(stop - first, np.intp), []
    for number, cursor in enumerate(cursors):
        starts, counts = cursor.runs_before(stop)
        own, place = cursor.next_lengths(int(counts.sum())), int(starts[0]) - first
        if len(cursors) == 1:
            return Column(cursor.part.read(int(own.sum())), own)
        is_one_run = len(starts) == 1
        places = slice(place, place + len(own)) if is_one_run else expand(starts - first, counts)
        lengths[places], newest[places] = own, number
        pieces.append((places, own))
    window, starts = np.empty(lengths.sum(), np.uint8), starts_of(lengths)
    for number, (cursor, (places, own)) in enumerate(zip(cursors, pieces, strict=True)):
        size, live = int(own.sum()), newest[places] == number
        if isinstance(places, slice) and live.all():
            cursor.part.read_into(window[starts[places.start] :][:size])
        else:
            data = cursor.part.read(size)
            copy_spans(data, starts_of(own)[live], window, starts[places][live], own[live])
    return Column(window, lengths)


class Checkpoint(Saved):
    """A folder whose manifest agrees with the sizes and the item numbers of its segments."""

    def __init__(self, path: Path, text: bytes, *, progress: bool) -> None:
        self.folder, self._manifest_name, self._text = path.parent.resolve(), path.name, text
        header, self.tables = manifest.decode(text, path.name)
        listed = [segment for table in self.tables for segment in table.segments]
        for segment in listed:
            segments.require_present(self.folder, segment)
        size = len(text) + sum(sum(segment.sizes) for segment in listed)
        super().__init__(header, path.name, size, progress=progress)
        self._runs = {segment.file: segments.read_runs(self.folder, segment) for segment in listed}
        self._homes = {name: table for table in self.tables for name in table.widths}
        self._check_tables()
        self._hashes: dict[str, Hashes] = {}
        self._unverified = set(self._homes)
        self._begun: set[str] = set()

    def _check_tables(self) -> None:
        count = sum(len(table.widths) for table in self.tables)
        self.require(count == len(self._homes), "an array is in two tables")
        for name, layout in self.layouts.items():
            self.require(name in self._homes or not nbytes_of(layout), f"{name!r} is in no table")
        for table in self.tables:
            for place, (name, width) in enumerate(table.widths.items()):
                self.require(name in self, f"the array {name!r} is missing")
                nbytes, part = nbytes_of(self.layouts[name]), segments.array_part(table, place)
                self.require(
                    nbytes <= sum(segment.sizes[part] for segment in table.segments)
                    and (width is None or -(-nbytes // width) == table.num_items),
                    f"{name!r} has the shape {self.layouts[name][1]}, which its table cannot hold",
                )
            self.require(self._is_covered(table), f"some items of {table.name!r} are in no segment")

    def _is_covered(self, table: Table) -> bool:
        held = np.zeros(table.num_items, np.bool_)
        for segment in table.segments:
            starts, counts = self._runs[segment.file]
            if len(starts) <= _FEW_RUNS:
                for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
                    held[start : start + count] = True
            else:
                items = expand(starts, counts)
                held[items[: items.searchsorted(len(held))]] = True
        return bool(held.all())

    def _cursor(self, table: Table, segment: Segment, name: str) -> _Cursor:
        place = list(table.widths).index(name)
        varies = table.widths[name] is None
        lengths = segments.read_lengths(self.folder, table, segment, place) if varies else None
        part = Part(self.folder, segment, segments.array_part(table, place))
        return _Cursor(self._runs[segment.file], part, lengths)

    def _windows(self, name: str, chunk_bytes: int) -> Iterator[NDArray[np.uint8]]:
        """All the array's bytes. The last window comes once every checksum is verified."""
        table, nbytes = self._homes[name], nbytes_of(self.layouts[name])
        count, width = table.num_items, table.widths[name]
        cursors = [self._cursor(table, segment, name) for segment in table.segments]
        scattered = sum(segment.runs > _FEW_RUNS for segment in table.segments)
        wanted = min(scattered * _WINDOW_BYTES_PER_SCATTERED_SEGMENT, _MAX_WINDOW_BYTES)
        window_bytes = chunk_bytes * max(1, max(wanted, _LEAST_WINDOW_BYTES) // chunk_bytes)
        # Putting an item of varying length in its place takes some bytes of its own.
        step = max(1, window_bytes // (width or nbytes // max(count, 1) + 8))
        hashes, total = [], 0
        self._begun.add(name)
        for first in range(0, count, step):
            stop = min(first + step, count)
            due = [cursor for cursor in cursors if cursor.next < stop]
            if width:
                column = _equal_items(due, first, stop, width)
            else:
                column = _varying_items(due, first, stop)
            hashes += [hash_items(column)] if table.hashed else []
            total += len(column.data)
            if stop == count:
                for cursor in cursors:
                    cursor.part.skip_the_rest()
                self.require(width or total == nbytes, f"the items of {name!r} do not add up to it")
                self._unverified.discard(name)
                if table.hashed:
                    self._hashes[table.name] = np.concatenate(hashes)
            yield column.data
        self.require(count or not nbytes, f"the items of {name!r} do not add up to it")

    def _stream(self, name: str, shape: Shape, rows: int) -> Iterator[tuple[int, NDArray[Any]]]:
        row_bytes, firsts = nbytes_of((self.layouts[name][0], shape[1:])), range(0, shape[0], rows)
        windows = self._windows(name, rows * row_bytes) if row_bytes and name in self._homes else ()
        sizes = (min(rows, shape[0] - first) * row_bytes for first in firsts)
        with blaming_the_file(f"the array {name} is damaged"):
            for first, data in zip(firsts, segments.recut(windows, sizes), strict=True):
                part = self._as_rows(name, data, (min(rows, shape[0] - first), *shape[1:]))
                yield first, part if part.flags.aligned else part.copy()

    def _verify(self, *, only_begun: bool) -> None:
        for name in sorted(self._unverified & self._begun if only_begun else self._unverified):
            for window in self._windows(name, CHUNK_BYTES):
                self._meter.advance(len(window))

    def as_known(self) -> Known:
        """What the next checkpoint needs, once all is read."""
        tables = {table.name: table for table in self.tables}
        return Known(self._manifest_name, self._text, tables, self._hashes)


@contextlib.contextmanager
def open_checkpoint(path: Path, *, progress: bool) -> Iterator[Checkpoint]:
    """`path` is that of the manifest."""
    if not path.exists():
        raise CheckpointError(f"it holds no finished checkpoint: {path.name} is missing")
    with reading_manifest(path) as text:
        yield Checkpoint(path, text, progress=progress)
