"""Saved state with some arrays cut down or replaced, as loading at another capacity needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ecore._persistent.state import Indices as Indices
from ecore._persistent.state import Layout, Shape, Source

Parts = Iterable[NDArray[Any]]


class EditedSource(Source):
    """Shows another source's arrays, but for those that it is told to change.

    Nothing is read until it is asked for, and then a chunk at a time. What it shows is as little
    trusted as the original, so the usual loading code checks it.
    """

    def __init__(self, original: Source) -> None:
        self.original = original
        self._edited_layouts = dict(original.layouts)
        self._makers: dict[str, Callable[[], Parts]] = {}
        super().__init__(dict(original.config), self._edited_layouts)

    def names(self, prefix: str) -> list[str]:
        """The arrays whose names start so."""
        return [name for name in self.layouts if name.startswith(prefix)]

    def put(self, name: str, array: NDArray[Any]) -> None:
        """Replaces an array by this one."""
        self.put_parts(name, array.dtype, array.shape, lambda: [np.atleast_1d(array)])

    def put_parts(
        self, name: str, dtype: DTypeLike, shape: Shape, make: Callable[[], Parts]
    ) -> None:
        """Replaces an array by the rows that `make` gives, in parts of any lengths."""
        self._edited_layouts[name] = np.dtype(dtype), shape
        self._makers[name] = make

    def rename(self, old: str, new: str) -> None:
        layout = self._edited_layouts.pop(old)
        self.put_parts(new, *layout, lambda: (p for _, p in self.original.chunks(old, *layout)))

    def change(self, name: str, function: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        """Passes each part of an array through a function that keeps its layout."""

        def as_saved() -> Parts:
            return (part for _, part in self.original.chunks(name, *self.layouts[name]))

        make = self._makers.get(name, as_saved)
        self._makers[name] = lambda: map(function, make())

    def keep_rows(self, name: str, count: int, *runs: Indices) -> None:
        """Cuts an array of `count` rows down to these. Each run rises, and costs one pass."""
        dtype, shape = self._saved_layout(name, count)

        def make() -> Parts:
            for run in runs:
                for first, part in self._chunks_before(name, run[-1] + 1 if len(run) else 0):
                    low, high = np.searchsorted(run, [first, first + len(part)])
                    yield part if high - low == len(part) else part[run[low:high] - first]

        self.put_parts(name, dtype, (sum(map(len, runs)), *shape[1:]), make)

    def keep_spans(self, name: str, count: int, *runs: tuple[Indices, Indices]) -> None:
        """As `keep_rows`, for runs of (starts, stops) that do not overlap."""
        dtype, shape = self._saved_layout(name, count)

        def make() -> Parts:
            for starts, stops in runs:
                for first, part in self._chunks_before(name, stops[-1] if len(stops) else 0):
                    low = np.searchsorted(stops, first, side="right")
                    high = np.searchsorted(starts, first + len(part))
                    edges = np.stack([starts[low:high], stops[low:high]], axis=1).ravel() - first
                    lengths = np.diff(edges.clip(0, len(part)), prepend=0, append=len(part))
                    # Gaps and spans alternate, with a gap at each end.
                    yield part[np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)]

        total = sum(int((stops - starts).sum()) for starts, stops in runs)
        self.put_parts(name, dtype, (total, *shape[1:]), make)

    def _saved_layout(self, name: str, count: int) -> Layout:
        self.require(name in self, f"the array {name!r} is missing")
        dtype, shape = self.original.layouts[name]
        return dtype, self.original.shape(name, dtype, (count, *shape[1:]))

    def _chunks_before(self, name: str, stop: int) -> Iterator[tuple[int, NDArray[Any]]]:
        for first, part in self.original.chunks(name, *self.original.layouts[name]):
            yield first, part
            if first + len(part) >= stop:
                return

    def _stream(self, name: str, shape: Shape, rows: int) -> Iterator[tuple[int, NDArray[Any]]]:
        if name not in self._makers:
            return self.original._stream(name, shape, rows)
        return _in_even_chunks(self._makers[name](), self.layouts[name][0], shape or (1,), rows)


def _in_even_chunks(
    parts: Parts, dtype: np.dtype[Any], shape: Shape, rows: int
) -> Iterator[tuple[int, NDArray[Any]]]:
    parts, rest = iter(parts), np.empty(0)
    for first in range(0, shape[0], rows):
        chunk, filled = np.empty((min(rows, shape[0] - first), *shape[1:]), dtype), 0
        while filled < len(chunk):
            rest = rest if len(rest) else next(parts)
            taken, rest = rest[: len(chunk) - filled], rest[len(chunk) - filled :]
            chunk[filled : filled + len(taken)] = taken.reshape(len(taken), *shape[1:])
            filled += len(taken)
        yield first, chunk


def places_in(kept: Indices, wanted: NDArray[Any]) -> Indices:
    """Where each wanted number is among the sorted `kept`, or -1."""
    if not len(kept):
        return np.full(wanted.shape, -1, np.int64)
    places = np.searchsorted(kept, wanted).clip(max=len(kept) - 1)
    return np.where(kept[places] == wanted, places, -1)


def bits_for(count: int) -> int:
    """How many of a handle's bits tell that many slots or tables apart."""
    return (count - 1).bit_length()
