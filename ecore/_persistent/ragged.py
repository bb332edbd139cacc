"""Saves rows of any length as two arrays: each row's size, and all their bytes joined."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.edited import EditedSource, Indices
from ecore._persistent.state import CHUNK_BYTES, Chunks, Source

_ROW_OVERHEAD = 16  # Even empty rows take time, so each counts as this many bytes more.


class RaggedArrays(NamedTuple):
    """The names of the two arrays, and what the rows are called in errors."""

    sizes: str
    joined: str
    what: str

    def to_save(
        self, sizes: Indices, join: Callable[[int, int], NDArray[np.uint8]]
    ) -> dict[str, NDArray[Any] | Chunks]:
        """`join(start, stop)` gives those rows' bytes. It is asked for about a chunk at a time."""
        parts = (join(*group) for group in _groups(sizes))
        return {self.sizes: sizes, self.joined: Chunks(np.uint8, (int(sizes.sum()),), parts)}

    def read(self, source: Source, count: int) -> Iterator[tuple[int, Indices, bytes]]:
        """Streams the `count` saved rows as (first row, some sizes, those rows' bytes)."""
        for _ in self._ends(source, count):
            pass  # All sizes are checked before any is used.
        sizes = source.read(self.sizes, np.int64, (count,))
        chunks, waiting = source.chunks(self.joined, np.uint8, (None,)), bytearray()
        for start, stop in _groups(sizes):
            length = int(sizes[start:stop].sum())
            while len(waiting) < length:
                waiting += next(chunks)[1].data
            yield start, sizes[start:stop], bytes(memoryview(waiting)[:length])
            del waiting[:length]
        next(chunks, None)  # A file checks an array's checksum as it reaches the end.

    def keep_rows(self, edited: EditedSource, count: int, *runs: Indices) -> None:
        """As `EditedSource.keep_rows`. It holds the sizes of only the rows that it keeps."""
        spans, total = [(np.empty_like(run), np.empty_like(run)) for run in runs], 0
        for first, sizes, ends in self._ends(edited.original, count):
            for run, (starts, stops) in zip(runs, spans, strict=True):
                here = slice(*np.searchsorted(run, [first, first + len(sizes)]))
                stops[here] = ends[run[here] - first]
                starts[here] = stops[here] - sizes[run[here] - first]
            total = int(ends[-1])
        edited.keep_rows(self.sizes, count, *runs)
        edited.keep_spans(self.joined, total, *spans)

    def _ends(self, source: Source, count: int) -> Iterator[tuple[int, Indices, Indices]]:
        """Streams (first row, sizes, where those rows end), and checks that the sizes add up."""
        problem = f"the {self.what}' sizes do not add up to their bytes"
        (total,), end = source.shape(self.joined, np.uint8, (None,)), 0
        for first, sizes in source.chunks(self.sizes, np.int64, (count,)):
            # Sizes within the total cannot make their running sum wrap before it passes the total.
            ends = end + sizes.cumsum()
            source.require(((sizes >= 0) & (sizes <= total) & (ends <= total)).all(), problem)
            yield first, sizes, ends
            end = int(ends[-1])
        source.require(end == total, problem)


def _groups(sizes: Indices) -> Iterator[tuple[int, int]]:
    """The (start, stop) of runs of rows that make about a chunk, or of one that is longer."""
    ends, start = np.cumsum(sizes + _ROW_OVERHEAD), 0
    while start < len(sizes):
        stop = int(np.searchsorted(ends, ends[start] + CHUNK_BYTES))
        yield start, stop
        start = stop
