"""Segments: files that hold some items of a table.

A segment's parts are its runs of item numbers, as (gap, length) pairs; then the items' lengths in
each array where they vary; and then their bytes in each array. Numbers take as few bytes as fit.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.checkpoints.byte_spans import copy_spans
from ecore._persistent.checkpoints.manifest import Segment, Table
from ecore._persistent.state import CHUNK_BYTES, CheckpointError, Indices

Bytes = NDArray[np.uint8]

_MAX_ITEM = 2**48


def starts_of(lengths: Indices) -> Indices:
    """Where each span starts, if they follow one another."""
    return np.cumsum(lengths) - lengths


def expand(starts: Indices, lengths: Indices) -> Indices:
    """All the numbers in these runs."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


class Column(NamedTuple):
    """One array's bytes for some items, and the length of each: one number if they are equal."""

    data: Bytes
    lengths: Indices | int

    def spans(self) -> tuple[Indices, Indices]:
        if not isinstance(self.lengths, int):
            return starts_of(self.lengths), self.lengths
        starts = np.arange(0, len(self.data), self.lengths)
        return starts, np.full(len(starts), self.lengths)

    def pick(self, places: Indices) -> Column:
        """A copy of some of the items."""
        if isinstance(self.lengths, int):
            rows = self.data.reshape(-1, self.lengths).take(places, axis=0)
            return Column(rows.reshape(-1), self.lengths)
        lengths = self.lengths[places]
        data = np.empty(lengths.sum(), np.uint8)
        copy_spans(self.data, starts_of(self.lengths)[places], data, starts_of(lengths), lengths)
        return Column(data, lengths)


class Batch(NamedTuple):
    """Some items of a table, with a column for each of its arrays."""

    items: Indices
    columns: list[Column]

    @property
    def nbytes(self) -> int:
        return self.items.nbytes + sum(len(column.data) for column in self.columns)

    def pick(self, places: Indices) -> Batch:
        return Batch(self.items[places], [column.pick(places) for column in self.columns])

    @staticmethod
    def joined(batches: list[Batch]) -> Batch:
        columns = []
        for parts in zip(*(batch.columns for batch in batches), strict=True):
            lengths = parts[0].lengths
            if not isinstance(lengths, int):
                lengths = np.concatenate([part.lengths for part in parts])
            columns.append(Column(np.concatenate([part.data for part in parts]), lengths))
        return Batch(np.concatenate([batch.items for batch in batches]), columns)


def _narrowed(numbers: Indices) -> Bytes:
    return numbers.astype(np.min_scalar_type(numbers.max())).reshape(-1).view(np.uint8)


def write_segment(folder: Path, batch: Batch, mode: int | None) -> Segment:
    """Writes a batch whose items rise into a new file, which is not synced yet."""
    items = batch.items
    firsts = np.flatnonzero(np.diff(items, prepend=-2) != 1)
    lengths = np.diff(firsts, append=len(items))
    gaps = np.diff(items[firsts] + lengths, prepend=0) - lengths
    parts = [_narrowed(np.stack([gaps, lengths], axis=1))]
    parts += [_narrowed(each) for _, each in batch.columns if not isinstance(each, int)]
    parts += [column.data for column in batch.columns]
    name, checksums = f"{os.urandom(8).hex()}.segment", []
    with open(folder / name, "xb") as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        for part in parts:
            checksums.append(zlib.crc32(part.data))
            file.write(part.data)
    return Segment(name, len(items), len(firsts), [len(part) for part in parts], checksums)


def damaged(segment: Segment, cause: str) -> CheckpointError:
    return CheckpointError(f"the segment {segment.file} is damaged: {cause}")


def require_present(folder: Path, segment: Segment) -> None:
    try:
        size = os.stat(f"{folder}/{segment.file}").st_size
    except FileNotFoundError:
        raise CheckpointError(f"the segment {segment.file} is missing") from None
    if size != sum(segment.sizes):
        raise damaged(segment, f"it has {size:,} bytes, and should have {sum(segment.sizes):,}")


class Part:
    """Reads one part of a segment in order. Reading its last byte verifies its checksum.

    The file is open only during a read, as a folder may have more files than a process may open.
    """

    def __init__(self, folder: Path, segment: Segment, number: int) -> None:
        self._path, self._segment = f"{folder}/{segment.file}", segment
        self._position, self.remaining = sum(segment.sizes[:number]), segment.sizes[number]
        self._checksum, self._expected = 0, segment.checksums[number]

    def read_into(self, out: Bytes) -> None:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            raise CheckpointError(f"the segment {self._segment.file} is missing") from None
        try:
            rest = out.data
            while len(rest):
                if not (count := os.preadv(descriptor, [rest], self._position)):
                    raise damaged(self._segment, "it ends early")
                self._position, rest = self._position + count, rest[count:]
        finally:
            os.close(descriptor)
        self.remaining -= len(out)
        self._checksum = zlib.crc32(out.data, self._checksum)
        if not self.remaining and self._checksum != self._expected:
            raise damaged(self._segment, "its checksum is wrong")

    def read(self, size: int | None = None) -> Bytes:
        data = np.empty(self.remaining if size is None else size, np.uint8)
        self.read_into(data)
        return data

    def skip_the_rest(self) -> None:
        while self.remaining:
            self.read(min(self.remaining, CHUNK_BYTES))


def _read_numbers(folder: Path, segment: Segment, number: int, count: int) -> NDArray[Any]:
    data = Part(folder, segment, number).read()
    numbers = data.view(f"<u{len(data) // count}")
    # A sum in floating point cannot wrap.
    if numbers.itemsize == 8 and numbers.sum(dtype=np.float64) > _MAX_ITEM:
        raise damaged(segment, "its numbers are out of range")
    return numbers


def read_runs(folder: Path, segment: Segment) -> tuple[Indices, Indices]:
    """The starts and lengths of the segment's runs of items, which rise."""
    pairs = _read_numbers(folder, segment, 0, 2 * segment.runs).astype(np.int64)
    lengths = pairs[1::2].copy()
    if lengths.sum() != segment.items or not lengths.all():
        raise damaged(segment, "its runs do not add up to its items")
    return pairs.cumsum()[::2].copy(), lengths


def read_lengths(folder: Path, table: Table, segment: Segment, place: int) -> NDArray[Any]:
    """The items' lengths in the table's array at this place, which must be one where they vary."""
    number = 1 + list(table.widths.values())[:place].count(None)
    lengths = _read_numbers(folder, segment, number, segment.items)
    if lengths.sum(dtype=np.int64) != segment.sizes[array_part(table, place)]:
        raise damaged(segment, "its lengths do not add up to its bytes")
    return lengths


def array_part(table: Table, place: int) -> int:
    return 1 + table.num_varying + place


def read_segment(folder: Path, table: Table, segment: Segment) -> Batch:
    columns = [
        Column(
            Part(folder, segment, array_part(table, place)).read(),
            width or read_lengths(folder, table, segment, place).astype(np.int64),
        )
        for place, width in enumerate(table.widths.values())
    ]
    return Batch(expand(*read_runs(folder, segment)), columns)


def recut(parts: Iterable[Bytes], lengths: Iterable[int]) -> Iterator[Bytes]:
    """The same bytes in pieces of these lengths, with zeros after the end. It copies few."""
    parts, rest = filter(len, parts), np.empty(0, np.uint8)
    for length in lengths:
        pieces = []
        while length > len(rest):
            pieces += [rest] if len(rest) else []
            length -= len(rest)
            more = next(parts, None)
            rest = np.zeros(length, np.uint8) if more is None else more
        piece, rest = rest[:length], rest[length:]
        yield np.concatenate([*pieces, piece]) if pieces else piece
    for _ in parts:
        pass  # The parts' maker may check them at their end.
