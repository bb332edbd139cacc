"""Cuts a state into tables, and copies the items that differ from those of the last checkpoint.

This is all that happens while the object is locked. There are three kinds of table:

- Arrays that share `Marks` have their own items, and the object says which have changed.
- Any other large array is read in full, and the hashes of its items are compared.
- The small arrays together are one item, which is always written.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.checkpoints.byte_spans import hash_spans
from ecore._persistent.checkpoints.manifest import Table
from ecore._persistent.checkpoints.segments import Batch, Bytes, Column, recut
from ecore._persistent.state import (
    CHUNK_BYTES,
    Chunks,
    Indices,
    Marks,
    State,
    groups_of,
    parts_of,
    plain_elements,
    whole_copy,
)

Array = NDArray[Any] | Chunks
Bits = NDArray[np.uint64]
Hashes = NDArray[np.uint64]

SMALL = "small"
_SMALL_BYTES = 4096
# Smaller items would write less, but each takes ten bytes of memory for its hash and its segment.
_LEAST_HASHED_BYTES = 128
_WORDS_AT_ONCE = 1 << 14


def _row_bytes(array: Array) -> int:
    return np.dtype(array.dtype).itemsize * math.prod(array.shape[1:])


def _nbytes(array: Array) -> int:
    return np.dtype(array.dtype).itemsize * math.prod(array.shape)


def _marks(array: Array) -> Marks | None:
    return array.tracked.marks if isinstance(array, Chunks) and array.tracked else None


def all_marks(state: State) -> dict[str, Marks]:
    """By the name of their table."""
    return {f"marked:{marks.name}": marks for marks in map(_marks, state.arrays.values()) if marks}


def either(old: Bits, new: Bits) -> Bits:
    """The items that are marked in one or both. The table's length is that of `new`."""
    both, common = new.copy(), min(len(old), len(new))
    both[:common] |= old[:common]
    return both


def tables_of(state: State) -> list[Table]:
    """They have no segments yet. An array without bytes needs no table."""
    tables: dict[str, Table] = {}

    def widths(name: str, count: int, *, hashed: bool = False) -> dict[str, int | None]:
        return tables.setdefault(name, Table(name, count, {}, hashed, [])).widths

    for name, array in state.arrays.items():
        nbytes, row_bytes = _nbytes(array), _row_bytes(array)
        if not row_bytes:
            continue
        if isinstance(array, Chunks) and array.tracked:
            marks, width = array.tracked.marks, None if array.tracked.lengths else row_bytes
            widths(f"marked:{marks.name}", marks.num_items)[name] = width
        elif nbytes <= _SMALL_BYTES:
            if nbytes:
                widths(SMALL, 1)[name] = nbytes
        elif isinstance(array, Chunks) and array.lengths is not None:
            widths(f"hashed:{name}", len(array.lengths), hashed=True)[name] = None
        else:
            width = min(row_bytes * math.ceil(_LEAST_HASHED_BYTES / row_bytes), CHUNK_BYTES)
            widths(f"hashed:{name}", -(-nbytes // width), hashed=True)[name] = width
    return list(tables.values())


def small_batch(state: State, table: Table) -> Batch:
    arrays = (whole_copy(state.arrays[name]).reshape(-1).view(np.uint8) for name in table.widths)
    return Batch(np.zeros(1, np.int64), [Column(data, len(data)) for data in arrays])


def _marked_items(count: int, bits: Bits | None) -> Iterator[Indices]:
    for first in range(0, count, 64 * _WORDS_AT_ONCE):
        size = min(64 * _WORDS_AT_ONCE, count - first)
        if bits is None:
            yield np.arange(first, first + size)
        else:
            octets = bits[first // 64 : first // 64 + _WORDS_AT_ONCE].view(np.uint8)
            flags = np.unpackbits(octets, count=size, bitorder="little").view(np.bool_)
            yield first + np.flatnonzero(flags)


def marked_batches(
    state: State, table: Table, bits: Bits | None, batch_bytes: int
) -> Iterator[Batch]:
    """The marked items, or with no `bits` all of them."""
    arrays: list[Any] = [state.arrays[name] for name in table.widths]

    def read(array: Any, items: Indices) -> Bytes:
        return plain_elements(array.tracked.read(items), array.dtype).view(np.uint8)

    def batches() -> Iterator[Batch]:
        for items in _marked_items(table.num_items, bits):
            lengths: list[Any] = [
                width or array.tracked.lengths(items) * _row_bytes(array)
                for array, width in zip(arrays, table.widths.values(), strict=True)
            ]
            for start, stop in groups_of(sum(lengths, np.zeros_like(items)), batch_bytes):
                some = items[start:stop]
                columns = [
                    Column(read(array, some), each if isinstance(each, int) else each[start:stop])
                    for array, each in zip(arrays, lengths, strict=True)
                ]
                yield Batch(some, columns)

    return _gathered(batches(), batch_bytes)


def hash_items(column: Column) -> Hashes:
    return hash_spans(column.data, *column.spans())


def _columns(array: Array, count: int, width: int | None) -> Iterator[Column]:
    """All the items in order, about a chunk at a time."""
    lengths: list[Any]
    if width is None:
        assert isinstance(array, Chunks) and array.lengths is not None  # noqa: PT018
        each = array.lengths * _row_bytes(array)
        lengths = [each[start:stop] for start, stop in groups_of(each)]
        totals = [int(group.sum()) for group in lengths]
    else:
        step = CHUNK_BYTES // width
        totals = [min(step, count - first) * width for first in range(0, count, step)]
        lengths = [width] * len(totals)
    pieces = recut((part.view(np.uint8) for part in parts_of(array)), totals)
    return (Column(*pair) for pair in zip(pieces, lengths, strict=True))


def hashed_batches(
    state: State, table: Table, old: Hashes | None, new: Hashes, batch_bytes: int
) -> Iterator[Batch]:
    """The items whose hashes are not the `old` ones. It fills `new` as it goes."""
    ((name, width),) = table.widths.items()
    known = np.empty(0, np.uint64) if old is None else old

    def batches() -> Iterator[Batch]:
        first = 0
        for column in _columns(state.arrays[name], table.num_items, width):
            hashes = hash_items(column)
            new[first : first + len(hashes)] = hashes
            differs, before = np.ones(len(hashes), np.bool_), known[first : first + len(hashes)]
            differs[: len(before)] = hashes[: len(before)] != before
            if len(places := np.flatnonzero(differs)):
                yield Batch(first + places, [column.pick(places)])
            first += len(hashes)

    return _gathered(batches(), batch_bytes)


def _gathered(batches: Iterable[Batch], batch_bytes: int) -> Iterator[Batch]:
    """Joins small batches, since each becomes a file."""
    waiting: list[Batch] = []
    nbytes = 0
    for batch in batches:
        waiting.append(batch)
        nbytes += batch.nbytes
        if 2 * nbytes >= batch_bytes:
            yield Batch.joined(waiting) if len(waiting) > 1 else batch
            waiting, nbytes = [], 0
    if waiting:
        yield Batch.joined(waiting) if len(waiting) > 1 else waiting[0]
