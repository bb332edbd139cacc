"""What a memory's payloads are, and how those of any length are saved: as sizes and bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_dtype, as_int
from ecore._persistent.state import CHUNK_BYTES, Chunks, Source, spans
from ecore.episodic._bindings.tables import Tables
from ecore.episodic._bindings.values import Values
from ecore.episodic._resizing import payload_sizes

Payloads = ArrayLike | Sequence[bytes | bytearray | memoryview] | Sequence[str]

_BLOB_BYTES = 16  # An address and a size. The payloads themselves cannot be foreseen.


class PayloadSpec(NamedTuple):
    #: The constructor's keywords, for files.
    options: dict[str, Any]
    #: What `Values` takes as its `payload`.
    layout: Any
    #: What each entry needs at least.
    nbytes: int


def payload_spec(shape: Any, dtype: Any) -> PayloadSpec:
    """Checks `payload_shape` and `payload_dtype`."""
    if shape is None and dtype is None:
        return PayloadSpec({}, None, 0)
    lengths = _as_shape(shape)
    if kind := _blob_type(dtype):
        if lengths:
            raise ValueError(
                f"payload_shape must be None with payload_dtype={kind.__name__}, as each payload "
                f"has a length of its own, got {shape!r}"
            )
        return PayloadSpec({"payload_dtype": kind.__name__}, kind, _BLOB_BYTES)
    try:
        numbers = as_dtype("float32" if dtype is None else dtype, "payload_dtype")
    except TypeError as error:
        raise TypeError(f"{error}. It may also be bytes or str, for data of any length") from None
    options = {"payload_shape": lengths, "payload_dtype": numbers.name}
    return PayloadSpec(options, (numbers, lengths), numbers.itemsize * math.prod(lengths))


def _blob_type(dtype: Any) -> type | None:
    for kind in (bytes, str):
        if isinstance(dtype, str) and dtype == kind.__name__:
            return kind
        if isinstance(dtype, type) and issubclass(dtype, kind):
            return kind
    return None


def _as_shape(value: Any) -> tuple[int, ...]:
    lengths = () if value is None else value if np.ndim(value) else (value,)
    if len(lengths) > 16:
        raise ValueError(f"payload_shape must have at most 16 axes, got {len(lengths)}")
    return tuple(as_int(length, "payload_shape's lengths", 1, 2**31) for length in lengths)


def blob_arrays(tables: Tables, values: Values) -> dict[str, NDArray[Any] | Chunks]:
    """The arrays to save. The bytes are copied a chunk at a time."""
    sizes = np.empty(len(tables), np.int64)
    for start, stop in spans(np.int64, sizes.shape):
        sizes[start:stop] = values.blob_sizes(tables.numbered(start, stop))
    parts = (values.joined_blobs(tables.numbered(*group)) for group in _groups(sizes))
    return {"payload_sizes": sizes, "payload_bytes": Chunks(np.uint8, (int(sizes.sum()),), parts)}


def restore_blobs(tables: Tables, values: Values, source: Source) -> None:
    """Gives the restored entries their payloads."""
    sizes = payload_sizes(source, len(tables))
    chunks, waiting = source.chunks("payload_bytes", np.uint8, (None,)), bytearray()
    for start, stop in _groups(sizes):
        length = int(sizes[start:stop].sum())
        while len(waiting) < length:
            waiting += next(chunks)[1].data
        joined = bytes(memoryview(waiting)[:length])
        del waiting[:length]
        values.restore_blobs(tables.numbered(start, stop), sizes[start:stop], joined)
    next(chunks, None)  # A file checks an array's checksum as it reaches the end.


def _groups(sizes: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """The (start, stop) of runs of payloads that make about a chunk, or of one that is longer."""
    ends, start = np.cumsum(sizes + _BLOB_BYTES), 0
    while start < len(sizes):
        stop = int(np.searchsorted(ends, ends[start] + CHUNK_BYTES))
        yield start, stop
        start = stop
