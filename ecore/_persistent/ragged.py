"""Saves rows of any length as two arrays: each row's size, and all their bytes joined."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ecore._persistent.edited import EditedSource, Indices
from ecore._persistent.state import Chunks, Marks, Source, Tracked, groups_of, marked_view


class RaggedArrays(NamedTuple):
    """The names of the two arrays, and what the rows are called in errors."""

    sizes: str
    joined: str
    what: str

    def to_save(
        self,
        sizes: Indices,
        join: Callable[[int, int], NDArray[np.uint8]],
        marks: Marks | None = None,
    ) -> dict[str, NDArray[Any] | Chunks]:
        """`join(start, stop)` gives those rows' bytes. It is asked for about a chunk at a time.

        With `marks` that cover every change to the rows, a checkpoint need not read them all.
        """

        def read(rows: Indices) -> NDArray[np.uint8]:
            runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
            return np.concatenate([join(int(run[0]), int(run[-1]) + 1) for run in runs])

        parts = (join(*group) for group in groups_of(sizes))
        joined = Chunks(np.uint8, (int(sizes.sum()),), parts, lengths=sizes)
        if marks is None:
            return {self.sizes: sizes, self.joined: joined}
        return {
            self.sizes: marked_view(sizes, marks),
            self.joined: joined._replace(tracked=Tracked(marks, read, sizes.take)),
        }

    def read(self, source: Source, count: int) -> Iterator[tuple[int, Indices, bytes]]:
        """Streams the `count` saved rows as (first row, some sizes, those rows' bytes)."""
        for _ in self._ends(source, count):
            pass  # All sizes are checked before any is used.
        sizes = source.read(self.sizes, np.int64, (count,))
        chunks, waiting = source.chunks(self.joined, np.uint8, (None,)), bytearray()
        for start, stop in groups_of(sizes):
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
