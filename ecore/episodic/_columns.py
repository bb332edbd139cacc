"""The columns that a user declares for a memory: its payloads and its extras."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ecore._core.checks import as_dtype, as_int
from ecore._fields import Field, Frames
from ecore._fields.declaring import Spec, as_spec
from ecore._fields.nesting import Path, paths_in

Payloads = ArrayLike | Sequence[bytes | bytearray | memoryview] | Sequence[str]

_BLOB_BYTES = 4  # An id. Values of any length cannot be foreseen.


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


class Extras:
    """A memory's checked `extras`. Each of their arrays is a column, named as in a file."""

    def __init__(self, declared: Any) -> None:
        self.spec = as_spec(declared, "extras")
        #: What each column holds, as a native Column takes it.
        self.kinds: dict[str, Any] = {}
        #: What each entry needs at least.
        self.nbytes = 0
        #: The declaration, with the columns' names for leaves.
        self.tree = self._numbered(self.spec, "extras")
        #: The same without the keys that are left out, which is the form that `get` gives.
        self.stored = _without_nones(self.tree)
        #: The path that each dotted name in `fields=` stands for.
        self.paths: dict[str, Path] = {
            ".".join(map(str, ("extras", *path))): path for path in paths_in(self.tree)
        }

    def _numbered(self, spec: Spec, name: str) -> Any:
        if spec is None:  # A key that is left out.
            return None
        if isinstance(spec, dict):
            return {key: self._numbered(part, f"{name}[{key!r}]") for key, part in spec.items()}
        if isinstance(spec, tuple):
            return tuple(self._numbered(part, f"{name}[{i}]") for i, part in enumerate(spec))
        if isinstance(spec, Frames):
            raise TypeError(
                f"{name} is Frames, which only a buffer takes, as its steps share them: declare "
                f"{Field(spec.shape, spec.dtype)}"
            )
        column = f"extras_{len(self.kinds)}"
        if not isinstance(spec, Field):
            self.kinds[column] = spec
            self.nbytes += _BLOB_BYTES
        elif spec.is_bfloat16:
            raise TypeError(
                f"{name} is a bfloat16 Field, which only DeviceReplayBuffer takes: declare "
                "float32, which holds its values exactly"
            )
        else:
            self.kinds[column] = spec.dtype, spec.shape
            self.nbytes += spec.dtype.itemsize * math.prod(spec.shape)
        return column


def _without_nones(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _without_nones(part) for key, part in tree.items() if part is not None}
    return tuple(map(_without_nones, tree)) if isinstance(tree, tuple) else tree
