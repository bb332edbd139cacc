"""An object's state as a JSON-able config plus named arrays: the basis of every copy and file."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

FORMAT_VERSION = 3
CHUNK_BYTES = 1 << 20

_ROW_OVERHEAD = 16  # Even empty rows take time, so each counts as this many bytes more.

Indices = NDArray[np.int64]
Shape = tuple[int, ...]
Layout = tuple[np.dtype[Any], Shape]
#: An expected shape, in which None stands for any length.
ShapePattern = tuple[int | None, ...]


class CheckpointError(ValueError):
    """A file is damaged, foreign, from a newer ecore, or holds impossible contents."""

    __module__ = "ecore"


class MissingArgumentError(TypeError):
    """Loading needs something that files do not hold, such as a user's callback."""


class UnusableArgumentError(ValueError):
    """The file is sound, but cannot be loaded as the caller asked."""


class Marks(NamedTuple):
    """An object's own account of which of some items have changed, such as a buffer's steps."""

    name: str
    num_items: int
    #: Gives a bit for each item that is new or changed since the last call, the lowest first.
    take: Callable[[], NDArray[np.uint64]]


class Tracked(NamedTuple):
    """Lets a checkpoint read only the changed items of an array. Without it, all are compared."""

    marks: Marks
    #: A copy of the rows of these items, which rise.
    read: Callable[[Indices], NDArray[Any]]
    #: How many rows each of these items has. Without it, each has one.
    lengths: Callable[[Indices], Indices] | None = None


class Chunks(NamedTuple):
    """An array that is never whole in memory: `parts` gives its rows in order, once."""

    dtype: DTypeLike
    shape: Shape
    parts: Iterable[NDArray[Any]]
    #: For items of any length, joined: how many rows each has. A checkpoint then compares item by
    #: item, and one that changes its length does not make all after it differ.
    lengths: Indices | None = None
    tracked: Tracked | None = None


@dataclass
class State:
    """All that an object needs to go on exactly as it would have.

    The arrays may be strided views of live storage. They are read in order, while the object's
    lock is still held. `unsaved` is for what no file can hold, such as callbacks: pickle and
    deepcopy pass it back to `_restore` as keywords, and after `save` the user passes it to `load`.
    """

    config: dict[str, Any]
    arrays: dict[str, NDArray[Any] | Chunks]
    unsaved: dict[str, Any] = field(default_factory=dict)


def nbytes_of(layout: Layout) -> int:
    return layout[0].itemsize * math.prod(layout[1])


def rows_per_chunk(dtype: DTypeLike, shape: Shape) -> int:
    """How many rows of such an array make about one chunk."""
    return max(1, CHUNK_BYTES // max(1, np.dtype(dtype).itemsize * math.prod(shape[1:])))


def spans(dtype: DTypeLike, shape: Shape) -> Iterator[tuple[int, int]]:
    """The (start, stop) rows of each chunk of such an array."""
    count, rows = shape[0], rows_per_chunk(dtype, shape)
    for start in range(0, count, rows):
        yield start, min(start + rows, count)


def groups_of(sizes: Indices, nbytes: int = CHUNK_BYTES) -> Iterator[tuple[int, int]]:
    """The (start, stop) of runs of rows that make about so many bytes, or of one that is longer."""
    ends, start = (sizes + _ROW_OVERHEAD).cumsum(), 0
    while start < len(sizes):
        stop = int(ends.searchsorted(ends[start] + nbytes))
        yield start, stop
        start = stop


def marked_array(
    dtype: DTypeLike, row_shape: Shape, tracked: Tracked, num_rows: int | None = None
) -> Chunks:
    """An array that is read only by `tracked`. With `lengths`, it needs the number of rows."""
    count = tracked.marks.num_items
    row_bytes = nbytes_of((np.dtype(dtype), row_shape))

    def parts() -> Iterator[NDArray[Any]]:
        for span in spans(np.int64, (count,)):
            items = np.arange(*span)
            lengths = tracked.lengths(items) if tracked.lengths else np.ones_like(items)
            for start, stop in groups_of(lengths * row_bytes):
                yield tracked.read(items[start:stop])

    shape = (count if num_rows is None else num_rows, *row_shape)
    return Chunks(dtype, shape, parts(), tracked=tracked)


def marked_view(view: NDArray[Any], marks: Marks) -> Chunks:
    """A view of live storage, with one row for each of the marks' items."""
    return Chunks(view.dtype, view.shape, [view], tracked=Tracked(marks, view.__getitem__))


def plain_elements(rows: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """The elements as a file holds them, flat and contiguous."""
    flat = np.ascontiguousarray(rows, dtype).reshape(-1)
    # NumPy takes any byte but 0 for True. Files hold only 1.
    return flat.view(np.uint8) != 0 if flat.dtype.kind == "b" else flat


def _pieces_of(array: NDArray[Any] | Chunks) -> Iterator[NDArray[Any]]:
    """The array's elements in C order, as pieces of about one chunk, which may be strided."""
    remaining = math.prod(array.shape)
    for part in array.parts if isinstance(array, Chunks) else (array,):
        remaining -= part.size
        if part.nbytes > CHUNK_BYTES:
            yield from (part[start:stop] for start, stop in spans(part.dtype, part.shape))
        elif part.size:
            yield part
    if remaining:
        raise RuntimeError(f"the parts of an array do not add up to its shape {array.shape}")


def parts_of(array: NDArray[Any] | Chunks) -> Iterator[NDArray[Any]]:
    """The array's elements in C order, as flat contiguous pieces of about one chunk."""
    return (plain_elements(piece, array.dtype) for piece in _pieces_of(array))


def whole_copy(array: NDArray[Any] | Chunks) -> NDArray[Any]:
    """A fresh array with the same contents."""
    flat, start = np.empty(math.prod(array.shape), array.dtype), 0
    for piece in _pieces_of(array):
        flat[start : start + piece.size].reshape(piece.shape)[...] = piece
        start += piece.size
    if flat.dtype.kind == "b":
        np.minimum(flat.view(np.uint8), 1, out=flat.view(np.uint8))  # As in `plain_elements`.
    return flat.reshape(array.shape)


class Source(ABC):
    """Saved state as `_restore` reads it. Nothing in it may be trusted.

    A source vouches for one thing: the bytes of every array exist. So an allocation is safe when
    an array's shape justifies it, and not when only the config or an array's values do.
    Arrays come back clean (contiguous, aligned, native), and maybe read-only.
    """

    def __init__(
        self, config: dict[str, Any], layouts: Mapping[str, Layout], version: int = FORMAT_VERSION
    ) -> None:
        self.config, self.version = config, version
        self.layouts = layouts

    def __contains__(self, name: str) -> bool:
        return name in self.layouts

    def require(self, condition: object, problem: str) -> None:
        """Raises CheckpointError, naming the problem, unless the condition holds."""
        if not condition:
            raise CheckpointError(f"impossible contents: {problem}")

    def argument(self, name: str, given: Any) -> Any:
        """Returns what the caller gave for an unsaved argument, or asks for it by name."""
        if given is None:
            raise MissingArgumentError(
                f"files do not hold functions or classes: call ecore.load(path, {name}=...)"
            )
        return given

    def shape(self, name: str, dtype: DTypeLike, expected: ShapePattern) -> Shape:
        """An array's shape, once its dtype and shape are seen to be as expected."""
        if name not in self.layouts:  # The messages are slow to make, so they wait until needed.
            self.require(False, f"the array {name!r} is missing")
        found, shape = self.layouts[name]
        if found != dtype:
            self.require(False, f"{name!r} must be {np.dtype(dtype)}, but is {found}")
        if shape != expected:
            self.require(
                len(shape) == len(expected)
                and all(want in (None, got) for want, got in zip(expected, shape, strict=True)),
                f"{name!r} must have shape {expected}, but has {shape}",
            )
        return shape

    def chunks(
        self, name: str, dtype: DTypeLike, expected: ShapePattern, *, rows: int | None = None
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """Streams (first row, rows) pairs. Several arrays may be streamed side by side."""
        shape = self.shape(name, dtype, expected)
        return self._stream(name, shape, rows or rows_per_chunk(dtype, shape))

    def side_by_side(
        self, arrays: Mapping[str, tuple[DTypeLike, Shape]]
    ) -> Iterator[tuple[int, list[NDArray[Any]]]]:
        """Streams the same rows of several arrays, as (first row, a part of each) pairs."""
        rows = min(rows_per_chunk(*layout) for layout in arrays.values())
        streams = [self.chunks(name, *layout, rows=rows) for name, layout in arrays.items()]
        for parts in zip(*streams, strict=True):
            yield parts[0][0], [part for _, part in parts]

    def read(self, name: str, dtype: DTypeLike, expected: ShapePattern) -> NDArray[Any]:
        """A whole array, fresh and writable. Use `chunks` or `read_into` for large ones."""
        array = np.empty(self.shape(name, dtype, expected), dtype)
        self._fill(name, array)
        return array

    def read_into(self, name: str, out: NDArray[Any]) -> None:
        """Fills `out`, which may be strided, from an array of the same dtype and shape."""
        self.shape(name, out.dtype, out.shape)
        self._fill(name, out)

    def _fill(self, name: str, out: NDArray[Any]) -> None:
        out = out if out.ndim else out[None]
        for start, part in self._stream(name, out.shape, rows_per_chunk(out.dtype, out.shape)):
            out[start : start + len(part)] = part

    @abstractmethod
    def _stream(self, name: str, shape: Shape, rows: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """The array, seen with this shape, `rows` at a time."""


class MemorySource(Source):
    """State that is already in memory, as pickle and deepcopy have it."""

    def __init__(
        self,
        config: dict[str, Any],
        arrays: Mapping[str, NDArray[Any]],
        version: int = FORMAT_VERSION,
    ) -> None:
        super().__init__(config, {name: (a.dtype, a.shape) for name, a in arrays.items()}, version)
        self._arrays = arrays

    def _stream(self, name: str, shape: Shape, rows: int) -> Iterator[tuple[int, NDArray[Any]]]:
        array = self._arrays[name].reshape(shape)
        for start in range(0, len(array), rows):
            flags = (part := array[start : start + rows]).flags
            yield start, part if flags.c_contiguous and flags.aligned else part.copy()
