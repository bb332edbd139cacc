"""What a memory's payloads are, and how those of any length are saved: as sizes and bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ecore._core.checks import as_dtype, as_int
from ecore._persistent.state import Chunks, Source, spans
from ecore.episodic._bindings.tables import Tables
from ecore.episodic._bindings.values import Values
from ecore.episodic._files.resizing import PAYLOADS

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
    return PAYLOADS.to_save(sizes, lambda *rows: values.joined_blobs(tables.numbered(*rows)))


def restore_blobs(tables: Tables, values: Values, source: Source) -> None:
    """Gives the restored entries their payloads."""
    for start, sizes, joined in PAYLOADS.read(source, len(tables)):
        values.restore_blobs(tables.numbered(start, start + len(sizes)), sizes, joined)
